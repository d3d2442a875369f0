"""The entry point of `diffusion-lfm`. Heavy imports wait until the arguments are parsed, so that help is quick."""

import importlib
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from . import cache
from .arguments import build_parser
from .streams import write_utf8

# A shell reports 128 plus the number of the signal that ended a program.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A mistake gets one line on stderr."""
    write_utf8()
    args = build_parser().parse_args(argv)
    try:
        return _run(args)
    except KeyboardInterrupt:
        print("\nInterrupted. Work with an --output resumes when you repeat the command.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader has what it wanted. Keep the interpreter's last flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (ValueError, TypeError, OSError, ImportError, RuntimeError) as error:
        if os.environ.get("DIFFUSION_LFM_TRACEBACK"):
            raise
        print(f"diffusion-lfm: error: {error}", file=sys.stderr)
        return 1


def _run(args: Namespace) -> int:
    """Call `run` in the module that is named after the command. It may return an exit status."""
    if args.command == "cache":
        return cache.run(clear=args.action == "clear")
    command = importlib.import_module(f"{__package__}.{args.command.replace('-', '_')}")
    with warnings.catch_warnings():
        # The commands give this warning themselves, for every answer and in the command line's terms.
        warnings.filterwarnings("ignore", "The token budget ended", UserWarning)
        return command.run(args) or 0
