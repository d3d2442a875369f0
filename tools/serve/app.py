"""The ASGI application: each protocol's routes, /health and /metrics, behind the checks of access."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from ...engine.decode.method import Engine
from .access import Access
from .body import parse_body, receive_body
from .errors import ApiError
from .exchange import CLIENT_LEFT, Exchange, error_response
from .limits import Limits
from .middleware import access_checks, route_path
from .protocols.anthropic.routes import ANTHROPIC
from .protocols.base import Protocol
from .protocols.ollama.routes import OLLAMA
from .protocols.openai.routes import OPENAI
from .server import Server

PROTOCOLS = (OPENAI, ANTHROPIC, OLLAMA)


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
        for route in protocol.answering:
            app.add_route(route, partial(_answer, server, protocol, route), ["POST"], name=route)
        for method, route in protocol.describing:
            app.add_route(route, partial(_describe, server, method, route), [method], name=route)
    app.add_route("/health", partial(_health, server), ["GET"], name="/health")
    app.add_route("/metrics", partial(_metrics, server), ["GET"], name="/metrics")
    app.add_exception_handler(HTTPException, partial(_no_route, server))
    return app


async def _answer(server: Server, protocol: Protocol, route: str, http: HttpRequest) -> Response:
    return Exchange(server, protocol, route)


async def _describe(server: Server, method: str, route: str, http: HttpRequest) -> Response:
    """The server has one model, so it makes no difference which one the path or the body names."""
    if method == "POST":
        try:
            with server.memory.reservation() as reservation:
                parse_body(await receive_body(http, server.limits, reservation))
        except ApiError as refusal:
            return _refuse(server, http.scope, refusal)
        except ClientDisconnect:
            server.record(route, CLIENT_LEFT)
            return Response(status_code=CLIENT_LEFT)
    server.record(route, 200)
    return JSONResponse(_protocol_of(http.scope).describing[method, route](server.card))


async def _health(server: Server, http: HttpRequest) -> Response:
    if server.worker.thread.is_alive():
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "stopped"}, 503)


async def _metrics(server: Server, http: HttpRequest) -> Response:
    return Response(generate_latest(server.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _no_route(server: Server, http: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = (
        f"{error.detail}. The endpoints are in docs/serving.md. The base URL ends in /v1 for OpenAI's clients, "
        "and has no path for Anthropic's and Ollama's."
    )
    return _refuse(server, http.scope, ApiError(message, status=error.status_code))


def _refuse(server: Server, scope: Scope, error: ApiError) -> Response:
    """Refuse a request that no exchange has taken on. A path that is no route is the client's text, and not logged."""
    protocol = _protocol_of(scope)
    path = route_path(scope)
    server.record(path if path in protocol.routes else "(another path)", error.status, code=error.code)
    return error_response(protocol, error)


def _protocol_of(scope: Scope) -> Protocol:
    """OpenAI's and Anthropic's clients both ask for /v1/models, and only a header tells them apart."""
    path = route_path(scope)
    if path.startswith("/api/"):
        return OLLAMA
    asks_anthropic = path.startswith("/v1/models") and "anthropic-version" in Headers(scope=scope)
    return ANTHROPIC if asks_anthropic or path.startswith("/v1/messages") else OPENAI
