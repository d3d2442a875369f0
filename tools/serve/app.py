"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...engine.decode.method import Engine
from .access import Access
from .choice import Choice
from .errors import ApiError
from .exchange import CLIENT_LEFT, Exchange, error_response
from .limits import Limits
from .metrics import Metrics
from .middleware import access_checks
from .preparation import Preparer
from .protocols.openai.requests import ChatRequest, CompletionRequest, read_request
from .protocols.openai.responses import ChatWriter, CompletionWriter, Writer
from .worker import Worker

PREPARING_THREADS = 4


class Server:
    def __init__(self, model: Any, engine: Engine, limits: Limits) -> None:
        self.limits, self.created = limits, int(time.time())
        self.name = str(model.config.base_model_name_or_path)
        self.preparer, self.worker = Preparer(model, limits), Worker(engine, limits)
        self.metrics = Metrics(self.worker)
        # A schema can take seconds to compile, and requests without one must not queue behind it.
        self.plain, self.structured = ThreadPoolExecutor(PREPARING_THREADS), ThreadPoolExecutor(PREPARING_THREADS)
        self.seeing = ThreadPoolExecutor(1)  # so can the vision tower, and only one request's pixels are held at a time

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self.worker.thread.start()
        yield
        self.worker.stop()
        self.plain.shutdown()
        self.structured.shutdown()
        self.seeing.shutdown()

    async def chat(self, http: Request) -> Response:
        request = read_request(ChatRequest, await self._body(http))
        writer = ChatWriter(request, request.model or self.name, request.logprobs)
        return self._exchange(
            writer, partial(self.preparer.chat, request), bool(request.tools), bool(request.image_urls)
        )

    async def completion(self, http: Request) -> Response:
        request = read_request(CompletionRequest, await self._body(http))
        writer = CompletionWriter(request, request.model or self.name, request.logprobs is not None)
        return self._exchange(writer, partial(self.preparer.completion, request))

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(self.name)]})

    async def model(self, name: str) -> Response:
        return JSONResponse(self._card(name))

    async def health(self) -> Response:
        alive = self.worker.thread.is_alive()
        return JSONResponse({"status": "ok" if alive else "stopped"}, 200 if alive else 503)

    async def report(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}. The endpoints are in docs/serving.md.", status=error.status_code)
        refusal = error if isinstance(error, ApiError) else ApiError("The client left.", status=CLIENT_LEFT)
        return self.refusal(refusal)

    def refusal(self, refusal: ApiError) -> Response:
        self.metrics.requests.labels(refusal.status).inc()
        return error_response(refusal)

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self.created, "owned_by": "diffusion-lfm"}

    def _exchange(
        self, writer: Writer, prepare: Callable[[], list[Choice]], tools: bool = False, images: bool = False
    ) -> Response:
        threads = self.structured if tools or writer.request.response_format.type != "text" else self.plain
        threads = self.seeing if images else threads
        return Exchange(self.worker, self.metrics, writer, lambda: asyncio.wrap_future(threads.submit(prepare)))

    async def _body(self, http: Request) -> bytes:
        def check(size: int) -> None:
            if size > self.limits.max_body_kib << 10:
                raise ApiError(f"The body is over the limit of {self.limits.max_body_kib} KiB. Shorten it.", status=413)

        check(int(http.headers.get("content-length", 0)))
        body = bytearray()
        with anyio.move_on_after(self.limits.client_seconds):
            async for part in http.stream():
                check(len(body) + len(part))
                body += part
            return bytes(body)
        raise ApiError(f"The body took over {self.limits.client_seconds} seconds to arrive.", status=408)


def create_app(model: Any, engine: Engine, limits: Limits | None = None, access: Access | str | None = None) -> FastAPI:
    """An ASGI application that answers with `engine`, which is `model.engine()`."""
    server = Server(model, engine, limits or Limits())
    if not isinstance(access, Access):
        access = Access((access,) if access else ())
    app = FastAPI(lifespan=server.lifespan, openapi_url=None, middleware=access_checks(access, server.refusal))
    app.state.server = server
    api = APIRouter(prefix="/v1")
    api.post("/chat/completions")(server.chat)
    api.post("/completions")(server.completion)
    api.get("/models")(server.models)
    api.get("/models/{name:path}")(server.model)
    app.include_router(api)
    app.get("/health")(server.health)
    app.get("/metrics")(server.report)
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, server.refuse)
    return app
