"""The flags and the start-up of `diffusion-lfm serve`. This module is cheap to import, so that --help is quick."""

import os
import signal
import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ...engine.extras import require
from .access import Access
from .limits import Limits, flag_name
from .log import log_start, show_log

API_KEY_VARIABLE = "DIFFUSION_LFM_API_KEY"
MAX_PORT = 65535


def add_arguments(parser: ArgumentParser) -> None:
    """Add the server's own flags. Those that choose the model are the command line's."""
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: loopback only")
    add("--port", type=int, default=8000, help="default: 8000")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"guards every route but /health and /metrics; may be repeated (default: ${API_KEY_VARIABLE}, or none)",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a web page that may call the server, such as https://example.com; may be repeated (default: loopback)",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name by which a loopback server without a key may be called, as through a proxy; may be repeated",
    )
    # The key is read while parsing, so that it also reaches replicas that have another environment.
    parser.set_defaults(environment_key=os.environ.get(API_KEY_VARIABLE))
    group = parser.add_argument_group("limits")
    for limit in fields(Limits):
        group.add_argument(
            flag_name(limit.name), type=int, default=limit.default, metavar="N", help=limit.metadata["help"]
        )


def read_limits(args: Namespace) -> Limits:
    return Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)})


def read_access(args: Namespace) -> Access:
    environment_keys = [] if args.environment_key is None else [args.environment_key]
    api_keys = args.api_key or environment_keys
    return Access(tuple(api_keys), tuple(args.allow_origin), tuple(args.allow_host), args.host)


def build_app(args: Namespace, load_model: Callable[[], Any], servers: int = 1) -> Any:
    """Check the flags, load the model, and return the ASGI application. So many `servers` may share the machine."""
    limits = read_limits(args)
    access = read_access(args)
    for module in ("fastapi", "prometheus_client", "llguidance", "jsonschema"):
        require(module, "serve")
    from .app import create_app

    model = load_model()
    show_log()
    return create_app(model, model.engine(compile=args.compile), limits, access, servers)


def _check_address(host: str, port: int) -> None:
    """Try to listen now, since uvicorn would fail only after the model has loaded."""
    if not 1 <= port <= MAX_PORT:
        raise ValueError(f"--port must be from 1 to {MAX_PORT}, not {port}.")
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, flags=socket.AI_PASSIVE)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise OSError(f"Can't listen on {host}, port {port}: {error}. Give another --port or --host.") from error


def run(args: Namespace, load_model: Callable[[], Any]) -> None:
    """Serve until a signal ends the process."""
    uvicorn = require("uvicorn", "serve")
    _check_address(args.host, args.port)
    app = build_app(args, load_model)
    log_start(args.host, args.port, app.state.server)
    # uvicorn takes this signal over, finishes what is running, and then passes it on.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.run(app, host=args.host, port=args.port, access_log=False, timeout_graceful_shutdown=args.shutdown_seconds)
