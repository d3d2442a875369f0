"""One request for answers, from its body to its last chunk."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from .choice import Choice
from .errors import ApiError, internal_error
from .metrics import Metrics
from .protocols.openai.responses import Writer, usage
from .worker import Job, Worker

logger = logging.getLogger("diffusion_lfm")

CLIENT_LEFT = 499
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def error_response(error: ApiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return JSONResponse(error.body(), error.status, headers)


class Exchange(Response):
    """Starlette's own responses notice a disconnect only once they send. This one does while it waits, too.

    No header is sent before the first text, so that whatever fails until then has its own status.
    """

    def __init__(
        self, worker: Worker, metrics: Metrics, writer: Writer, prepare: Callable[[], Awaitable[list[Choice]]]
    ) -> None:
        super().__init__()
        self.worker, self.metrics, self.writer, self.prepare = worker, metrics, writer, prepare
        self.arrived, self.streaming = time.perf_counter(), False
        self.outcome = CLIENT_LEFT  # until all but the last bytes are sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._connection = scope, receive, send
        answering, leaving = asyncio.create_task(self._respond()), asyncio.create_task(_disconnect(receive))
        try:
            await next(asyncio.as_completed((answering, leaving)))
        finally:
            self.metrics.requests.labels(self.outcome).inc()
            answering.cancel()
            leaving.cancel()

    async def _respond(self) -> None:
        try:
            with self.worker.claim(self.writer.request.answers):
                choices = await self.prepare()
            with self.worker.running(choices) as job:
                await self._answer(job)
            return
        except TimeoutError:  # it has stopped reading
            return
        except ApiError as refusal:
            error = refusal
        except Exception:
            logger.exception("A request failed.")
            error = internal_error()
        self.outcome = error.status
        await (self._event(error.body(), last=True) if self.streaming else error_response(error)(*self._connection))

    async def _answer(self, job: Job) -> None:
        request, pieces, unfinished = self.writer.request, [], len(job.choices)
        piece = await job.next()
        self.metrics.first_token.observe(time.perf_counter() - self.arrived)
        while True:
            if request.stream:
                await self._event(self.writer.chunk(piece))
            else:
                pieces.append(piece)
            if not (unfinished := unfinished - bool(piece.finish)):
                break
            piece = await job.next()
        self.metrics.count(used := usage(job.choices, request.n))
        self.outcome = 200
        if not request.stream:
            await JSONResponse(self.writer.whole(pieces, used))(*self._connection)
            return
        if request.stream_options.include_usage:
            await self._event(self.writer.usage_chunk(used))
        await self._event("[DONE]", last=True)

    async def _event(self, data: dict[str, Any] | str, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # In ASCII: some readers of lines also break at U+2028 and the like.
        text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
        await self._send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": not last})

    async def _send(self, message: Message) -> None:
        with anyio.fail_after(self.worker.limits.client_seconds):
            await self._connection[2](message)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
