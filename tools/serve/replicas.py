"""The same application as replicas on Ray Serve: `serve run diffusion_lfm.tools.serve.replicas:build`."""

import shlex
from argparse import Namespace
from typing import Any

from ...engine.extras import require
from ..cli.arguments import build_parser
from ..cli.serve import serving_app
from .command import read_access, read_limits

_DEFAULTS = {"replicas": 2, "cpus": 1, "gpus": 0, "flags": ""}


def build(arguments: dict[str, Any]) -> Any:
    """Ray calls this for the deployment. `cpus` and `gpus` are each replica's, and `flags` are the command's."""
    serve = require("ray.serve", "ray")
    unknown = sorted(arguments.keys() - _DEFAULTS.keys())
    if unknown:
        raise ValueError(f"{unknown[0]} is not an argument of this application. They are {', '.join(_DEFAULTS)}.")
    settings: dict[str, Any] = _DEFAULTS | arguments
    replicas = int(settings["replicas"])
    args = _parse_flags(settings["flags"])
    places = read_limits(args).places

    def load() -> Any:
        # Ray may put all replicas on one machine, so each takes only its share of the memory.
        return serving_app(args, servers=replicas)

    return serve.deployment(
        serve.ingress(load)(),
        name="diffusion-lfm",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": float(settings["cpus"]), "num_gpus": float(settings["gpus"])},
        max_ongoing_requests=2 * places,  # This is more than a replica takes, so that a full one answers with 429.
        max_queued_requests=places,
        graceful_shutdown_timeout_s=args.shutdown_seconds,
    ).bind()


def _parse_flags(flags: str) -> Namespace:
    """They are parsed before any replica starts, so that a key from this environment guards those elsewhere too."""
    args = build_parser().parse_args(["serve", *shlex.split(flags)])
    defaults = build_parser().parse_args(["serve"])
    if args.host != defaults.host or args.port != defaults.port:
        raise ValueError("Ray's proxy does the listening. Give the host and port as its http_options.")
    read_access(args)  # A bad flag should fail here, and not in every replica.
    return args
