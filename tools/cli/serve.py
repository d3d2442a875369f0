"""`diffusion-lfm serve` loads the model, and hands it to the server in `tools/serve`."""

from argparse import Namespace
from contextvars import copy_context
from typing import Any

from ...engine.spelling import using_flags
from ..serve import command
from .loading import load_model
from .threads import use_threads


def run(args: Namespace) -> None:
    """Errors in loading name flags. Those that a client gets do not, since it has given none."""
    with_flags = copy_context()
    with using_flags({}):
        command.run(args, lambda: with_flags.run(load_model, args))


def serving_app(args: Namespace, servers: int = 1) -> Any:
    """Return the ASGI application, for a host such as Ray Serve that runs so many `servers` itself."""
    use_threads(args.threads)
    return command.build_app(args, lambda: load_model(args), servers)
