"""The entry point of `diffusion-lfm`. Heavy imports wait until the arguments are parsed, so that help is quick."""

import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Sequence

from .arguments import build_parser, command_parser
from .messages import flags_by_argument, showing_messages
from .streams import write_utf8

# A shell reports 128 plus the number of the signal that ended a program.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A mistake gets one line on stderr."""
    write_utf8()
    args = build_parser().parse_args(argv)
    flags = flags_by_argument(command_parser(args.command), args)
    try:
        with showing_messages(flags):
            return _run(args)
    except KeyboardInterrupt:
        is_resumable = args.command in ("generate", "train") and args.output
        print("\nInterrupted. Repeat the command to resume." if is_resumable else "\nInterrupted.", file=sys.stderr)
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
        from . import cache

        return cache.run(clear=args.action == "clear", model=args.model)
    from .threads import use_threads

    use_threads(args.threads)
    command = importlib.import_module(f"{__package__}.{args.command.replace('-', '_')}")
    return command.run(args) or 0
