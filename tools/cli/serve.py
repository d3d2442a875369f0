"""`diffusion-lfm serve` loads the model, and hands it to the server in `tools/serve`."""

from argparse import Namespace
from typing import Any

from ..serve import command
from .loading import load_model
from .threads import use_threads


def run(args: Namespace) -> None:
    command.run(args, lambda: load_model(args))


def serving_app(args: Namespace, servers: int = 1) -> Any:
    """Return the ASGI application, for a host such as Ray Serve that runs so many `servers` itself."""
    use_threads(args.threads)
    return command.build_app(args, lambda: load_model(args), servers)
