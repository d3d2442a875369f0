"""One request for answers, from the first byte of its body to its last chunk."""

import asyncio
import time
from collections.abc import Coroutine, Mapping
from typing import Any

import anyio
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from .access import scope_of
from .body import parse_body, receive_body
from .errors import ApiError, forget_frames, internal_error, log_failure
from .events import Delta, Usage, join_deltas
from .job import Job
from .memory import Reservation, bytes_to_prepare, bytes_to_repeat
from .prepared import Prepared
from .protocols.base import Protocol, Writer
from .request import Request
from .server import Server

CLIENT_LEFT = 499
"""The status that /metrics gives a request whose client left, or stopped reading."""

CHUNK_SECONDS = 0.05
"""After a chunk, a stream collects text for so long, unless it ends. A chunk for each round would slow a fast model."""

_PIECE_BYTES = 64 << 10
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def error_response(protocol: Protocol, error: ApiError) -> Response:
    return JSONResponse(protocol.error_body(error), error.status, _ERROR_HEADERS.get(error.status))


class Exchange(Response):
    """A response that does the request's work while it is being sent.

    Starlette's own responses notice a disconnect only when they send, and this one does while it waits, too. It sends
    no header before the first text, so that whatever fails until then has its own status.
    """

    writer: Writer

    def __init__(self, server: Server, protocol: Protocol, route: str) -> None:
        super().__init__()
        self.server = server
        self.protocol = protocol
        self.route = route
        self.streaming = False  # The headers of a stream have been sent.
        self.outcome = CLIENT_LEFT  # This holds until all but the last bytes are sent.
        self.usage: Usage | None = None
        self.error_code: str | None = None
        self.param_names: Mapping[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.http = HttpRequest(scope, receive)
        self.send = send
        self.body_received = asyncio.Event()
        try:
            await _race(self._respond(), self._wait_for_disconnect())
        finally:
            self.server.record(self.route, self.outcome, self.usage, self.error_code)

    async def _wait_for_disconnect(self) -> None:
        await self.body_received.wait()
        while (await self.http.receive())["type"] != "http.disconnect":
            pass

    async def _respond(self) -> None:
        try:
            with self.server.memory.reservation() as reservation:
                prepared = await self._prepare(reservation)
                if prepared.scorers:
                    await self._score_prompts(prepared)
                with self.server.worker.running(prepared.choices) as job:
                    await (self._stream(job, prepared) if prepared.stream else self._send_whole(job, prepared))
        except (ClientDisconnect, TimeoutError):  # The client has left, or has stopped reading.
            return
        except ApiError as refusal:
            forget_frames(refusal)
            await self._send_error(refusal.renamed(self.param_names))
        except Exception as error:
            log_failure("A request failed.", error)
            await self._send_error(internal_error())

    async def _read_request(self, reservation: Reservation) -> Request:
        body = await receive_body(self.http, self.server.limits, reservation)
        self.body_received.set()
        self.arrived = time.perf_counter()
        translate = self.protocol.answering[self.route]
        request, self.writer = translate(parse_body(body), self.server.card)
        self.param_names = request.param_names
        reservation.resize(bytes_to_prepare(request, len(body)))
        return request

    async def _prepare(self, reservation: Reservation) -> Prepared:
        request = await self._read_request(reservation)
        scope = scope_of(self.http.state.api_key, request.user_ids)
        with self.server.worker.claim(request.answers):
            prepared = await self.server.prepare(request, scope, reservation)
        reservation.resize(reservation.size + bytes_to_repeat(self.writer.repeated_bytes))
        return prepared

    async def _score_prompts(self, prepared: Prepared) -> None:
        """Complete the echoes' log-probabilities. The answers keep their places in the queue meanwhile."""
        worker = self.server.worker
        unused_places = max(0, len(prepared.choices) - len(prepared.scorers))
        with worker.claim(unused_places), worker.running(prepared.scorers) as job:
            for delta in await job.all_deltas():
                prepared.echoes[delta.index].logprobs += delta.logprobs

    async def _stream(self, job: Job, prepared: Prepared) -> None:
        for delta in prepared.begin_answers():
            await self._stream_delta(delta, prepared)
        while job.unfinished:
            for delta in await job.next_deltas():
                await self._stream_delta(delta, prepared)
            await job.wait_for_end(CHUNK_SECONDS)
        await self._send_chunk(self.writer.last_chunk(self._conclude(prepared)), last=True)

    async def _stream_delta(self, delta: Delta, prepared: Prepared) -> None:
        opening = "" if self.streaming else self.writer.first_chunk(prepared.usage(self.arrived))
        await self._send_chunk(opening + self.writer.chunk(delta))

    async def _send_whole(self, job: Job, prepared: Prepared) -> None:
        deltas_by_answer: list[list[Delta]] = [[] for _ in range(prepared.answers)]
        for delta in prepared.begin_answers() + await job.all_deltas():
            deltas_by_answer[delta.index].append(delta)
        answers = [join_deltas(deltas) for deltas in deltas_by_answer]
        await self._send_response(JSONResponse(self.writer.whole(answers, self._conclude(prepared))))

    def _conclude(self, prepared: Prepared) -> Usage:
        """Count the request as answered, and return its usage."""
        self.usage = prepared.usage(self.arrived)
        if prepared.choices or prepared.scorers:
            self.server.metrics.count_answer(self.usage)
        self.outcome = 200
        return self.usage

    async def _send_error(self, error: ApiError) -> None:
        self.outcome = error.status
        self.error_code = error.code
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
