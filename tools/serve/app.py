"""The ASGI application: each protocol's routes, /health and /metrics, behind the checks of access."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from ...engine.decode.method import Engine
from .access import Access
from .errors import ApiError
from .exchange import Exchange, error_response
from .limits import Limits
from .middleware import access_checks
from .protocols.base import Json, Protocol, Translate
from .protocols.openai.routes import OPENAI
from .server import Server

PROTOCOLS = (OPENAI,)
"""The first also shapes the errors on paths that belong to none."""


def create_app(
    model: Any, engine: Engine, limits: Limits | None = None, access: Access | None = None, servers: int = 1
) -> FastAPI:
    """An application that answers with `engine`, which is `model.engine()`. So many `servers` share the machine."""
    server = Server(model, engine, limits or Limits(), servers)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        server.start()
        yield
        server.stop()

    middleware = access_checks(access or Access(), partial(_refuse, server))
    app = FastAPI(lifespan=lifespan, middleware=middleware, openapi_url=None)
    app.state.server = server
    for protocol in PROTOCOLS:
        for path, translate in protocol.answering.items():
            app.add_route(path, partial(_answer, server, protocol, translate), ["POST"], name=path)
        for path, describe in protocol.describing.items():
            app.add_route(path, partial(_describe, server, describe), ["GET"], name=path)
    app.add_route("/health", partial(_health, server), ["GET"], name="/health")
    app.add_route("/metrics", partial(_metrics, server), ["GET"], name="/metrics")
    app.add_exception_handler(HTTPException, partial(_no_route, server))
    return app


async def _answer(server: Server, protocol: Protocol, translate: Translate, http: HttpRequest) -> Response:
    return Exchange(server, protocol, translate)


async def _describe(server: Server, describe: Callable[..., Json], http: HttpRequest) -> Response:
    return JSONResponse(describe(server.card, **http.path_params))


async def _health(server: Server, http: HttpRequest) -> Response:
    if server.worker.thread.is_alive():
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "stopped"}, 503)


async def _metrics(server: Server, http: HttpRequest) -> Response:
    return Response(generate_latest(server.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _no_route(server: Server, http: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    refusal = ApiError(f"{error.detail}. The endpoints are in docs/serving.md.", status=error.status_code)
    return _refuse(server, http.scope["path"], refusal)


def _refuse(server: Server, path: str, error: ApiError) -> Response:
    """Count a request that has reached no route, and refuse it in the protocol that its path belongs to."""
    server.metrics.requests.labels(error.status).inc()
    owners = [protocol for protocol in PROTOCOLS if path in protocol.answering or path in protocol.describing]
    return error_response(owners[0] if owners else PROTOCOLS[0], error)
