"""One request for answers, from the first byte of its body to its last chunk."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import anyio
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from .access import scope_of
from .body import parse_body, receive_body
from .choice import Choice, count_usage
from .errors import ApiError, forget_frames, internal_error, log_failure
from .events import Delta, Usage, join_deltas
from .memory import Reservation, bytes_to_prepare
from .middleware import api_key
from .protocols.base import Protocol, Translate, Writer
from .request import Request
from .server import Server
from .worker import Job

CLIENT_LEFT = 499
"""The status that /metrics gives a request whose client left, or stopped reading."""

_PIECE_BYTES = 64 << 10
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def error_response(protocol: Protocol, error: ApiError) -> Response:
    return JSONResponse(protocol.error_body(error), error.status, _ERROR_HEADERS.get(error.status))


@dataclass(frozen=True)
class _Prepared:
    """All that is kept of a request once its answers can be scheduled. Its body, texts and images are gone by then."""

    choices: list[Choice]
    answers_per_prompt: int
    stream: bool


class Exchange(Response):
    """A response that does the request's work while it is being sent.

    Starlette's own responses notice a disconnect only when they send, and this one does while it waits, too. It sends
    no header before the first text, so that whatever fails until then has its own status.
    """

    writer: Writer

    def __init__(self, server: Server, protocol: Protocol, translate: Translate) -> None:
        super().__init__()
        self.server = server
        self.protocol = protocol
        self.translate = translate
        self.streaming = False  # The headers of a stream have been sent.
        self.outcome = CLIENT_LEFT  # This holds until all but the last bytes are sent.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.http = HttpRequest(scope, receive)
        self.send = send
        self.body_received = asyncio.Event()
        try:
            await _race(self._respond(), self._wait_for_disconnect())
        finally:
            self.server.metrics.requests.labels(self.outcome).inc()

    async def _wait_for_disconnect(self) -> None:
        await self.body_received.wait()
        while (await self.http.receive())["type"] != "http.disconnect":
            pass

    async def _respond(self) -> None:
        try:
            with self.server.memory.reservation() as reservation:
                prepared = await self._prepare(reservation)
                with self.server.worker.running(prepared.choices) as job:
                    await (self._stream(job, prepared) if prepared.stream else self._send_whole(job, prepared))
        except (ClientDisconnect, TimeoutError):  # The client has left, or has stopped reading.
            return
        except ApiError as refusal:
            forget_frames(refusal)
            await self._send_error(refusal)
        except Exception as error:
            log_failure("A request failed.", error)
            await self._send_error(internal_error())

    async def _read_request(self, reservation: Reservation) -> Request:
        body = await receive_body(self.http, self.server.limits, reservation)
        self.body_received.set()
        self.arrived = time.perf_counter()
        request, self.writer = self.translate(parse_body(body), self.server.card)
        reservation.resize(bytes_to_prepare(request, len(body)))
        return request

    async def _prepare(self, reservation: Reservation) -> _Prepared:
        request = await self._read_request(reservation)
        scope = scope_of(api_key(self.http.headers), request.user_ids)
        with self.server.worker.claim(request.answers):
            choices = await self.server.prepare(request, scope, reservation)
        return _Prepared(choices, request.n, request.stream)

    async def _stream(self, job: Job, prepared: _Prepared) -> None:
        while job.unfinished:
            await self._send_chunk(self.writer.chunk(await self._next_delta(job)))
        await self._send_chunk(self.writer.last_chunk(self._conclude(prepared)), last=True)

    async def _send_whole(self, job: Job, prepared: _Prepared) -> None:
        deltas_by_answer: list[list[Delta]] = [[] for _ in prepared.choices]
        while job.unfinished:
            delta = await self._next_delta(job)
            deltas_by_answer[delta.index].append(delta)
        answers = [join_deltas(deltas) for deltas in deltas_by_answer]
        await self._send_response(JSONResponse(self.writer.whole(answers, self._conclude(prepared))))

    async def _next_delta(self, job: Job) -> Delta:
        delta = await job.next_delta()
        if job.received == 1:
            self.server.metrics.first_token.observe(time.perf_counter() - self.arrived)
        return delta

    def _conclude(self, prepared: _Prepared) -> Usage:
        """Count the request as answered, and return its usage."""
        usage = count_usage(prepared.choices, prepared.answers_per_prompt)
        self.server.metrics.count_tokens(usage)
        self.outcome = 200
        return usage

    async def _send_error(self, error: ApiError) -> None:
        self.outcome = error.status
        if self.streaming:
            await self._send_chunk(self.writer.error_chunk(error), last=True)
        else:
            await self._send_response(error_response(self.protocol, error))

    async def _send_response(self, response: Response) -> None:
        """Send the body in pieces. The HTTP server would take it whole, and keep it for a client that never reads."""
        await self._send_in_time(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        for start in range(0, len(response.body), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            await self._send_body(bytes(response.body[start:end]), last=end >= len(response.body))

    async def _send_chunk(self, chunk: str, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            headers = [(b"content-type", self.writer.stream_type.encode()), (b"cache-control", b"no-cache")]
            await self._send_in_time({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send_body(chunk.encode(), last)

    async def _send_body(self, data: bytes, last: bool) -> None:
        await self._send_in_time({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send_in_time(self, message: Message) -> None:
        with anyio.fail_after(self.server.limits.client_seconds):
            await self.send(message)


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run the coroutines until the first one ends, and cancel the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
