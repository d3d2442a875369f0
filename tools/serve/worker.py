"""The thread that drives the scheduler. It never waits for a client: pieces go into each request's own queue."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ...engine.decode.method import Engine
from ...engine.decode.prefixes import PrefixCache
from ...engine.decode.scheduler import Progress, Scheduler
from ...engine.decode.sequence import Sequence
from .choice import Choice, Piece
from .errors import ApiError, internal_error
from .limits import Limits

logger = logging.getLogger("diffusion_lfm")


class Job:
    """A request's answers, on their way from the worker to the event loop that made it."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices, self._loop = choices, asyncio.get_running_loop()
        self.added = False  # to the scheduler
        self._events: asyncio.Queue[Piece | ApiError] = asyncio.Queue()  # `max_new_tokens` bounds it

    def post(self, event: Piece | ApiError) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def next(self) -> Piece:
        event = await self._events.get()
        if isinstance(event, ApiError):
            raise event
        return event


class Worker:
    """Its public methods are for the event loop. Only its own thread touches the scheduler."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.engine, self.limits = engine, limits
        self.scheduler = self._new_scheduler()
        self._owners: dict[Sequence, tuple[Job, Choice]] = {}  # the answers that wait or run
        self._claimed = 0  # those that are being prepared
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="diffusion-lfm scheduler", daemon=True)

    @property
    def load(self) -> int:
        return self._claimed + len(self._owners)

    @contextmanager
    def claim(self, answers: int) -> Iterator[None]:
        """Hold places while a request is prepared, so that one too many is refused before it costs anything."""
        places = self.limits.places
        if answers > places:
            raise ApiError(f"n asks for {answers} answers in all, and this server holds {places}. Lower it.", "n")
        if self.load + answers > places:
            raise ApiError("The queue is full. Try again later.", status=429, code="rate_limit_exceeded")
        self._claimed += answers
        try:
            yield
        finally:
            self._claimed -= answers

    @contextmanager
    def running(self, choices: list[Choice]) -> Iterator[Job]:
        """Whatever has not ended when this is left is aborted before the next round."""
        job = Job(choices)
        self._owners.update({choice.sequence: (job, choice) for choice in choices})
        self._orders.put(partial(self._add, job))
        try:
            yield job
        finally:
            self._orders.put(partial(self._drop, job))

    def stop(self) -> None:
        self._orders.put(None)
        self.thread.join()

    def _new_scheduler(self) -> Scheduler:
        prefixes = PrefixCache(self.limits.prefix_cache_mib << 20)
        return Scheduler(self.engine, max_running=self.limits.max_running, prefixes=prefixes)

    def _run(self) -> None:
        while True:
            try:
                if self.scheduler.busy and self._orders.empty():
                    for progress in self.scheduler.step():
                        self._deliver(progress)
                elif order := self._orders.get():
                    order()
                else:
                    return
            except Exception:
                logger.exception("A pass failed, and with it the requests that it served.")
                self._recover()

    def _add(self, job: Job) -> None:
        job.added = True
        for choice in job.choices:
            self.scheduler.add(choice.sequence)

    def _drop(self, job: Job) -> None:
        for choice in job.choices:
            if self._owners.pop(choice.sequence, None):
                self.scheduler.abort(choice.sequence)

    def _fail(self, job: Job, error: ApiError) -> None:
        self._drop(job)
        job.post(error)

    def _deliver(self, progress: Progress) -> None:
        sequence = progress.sequence
        if sequence not in self._owners:  # another of its request's answers has just failed
            return
        job, choice = self._owners[sequence]
        try:
            piece = choice.read(progress.tokens)
        except ApiError as error:
            self._fail(job, error)
        except Exception:
            logger.exception("A request failed.")
            self._fail(job, internal_error())
        else:
            if piece.finish:
                del self._owners[sequence]
                if not sequence.finish:
                    self.scheduler.abort(sequence)
            if piece.finish or piece.content or piece.reasoning or piece.logprobs:
                job.post(piece)

    def _recover(self) -> None:
        """Nothing that the failed pass has touched is trusted. Requests that were still waiting go on."""
        waiting, self.scheduler = self.scheduler.waiting, self._new_scheduler()
        for sequence in waiting:
            self.scheduler.add(sequence)
        spared = set(waiting)
        for job in {job for sequence, (job, _) in self._owners.copy().items() if job.added and sequence not in spared}:
            self._fail(job, internal_error())
