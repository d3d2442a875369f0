"""The thread that drives the scheduler. It never waits for a client, as each request has its own queue of events."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ...engine.decode.method import Engine
from ...engine.decode.prefixes import PrefixCache
from ...engine.decode.scheduler import Progress, Scheduler
from ...engine.decode.sequence import Sequence
from .choice import Choice
from .echo import Scorer
from .errors import ApiError, forget_frames, internal_error, log_failure, too_busy
from .job import Choices, Job
from .limits import Limits

IDLE_SECONDS = 1.0
"""After so long without work, the KV cache shrinks to the kept prefixes. That copies them, so it is not done sooner."""


class _Owner(NamedTuple):
    job: Job
    choice: Choice | Scorer


class Worker:
    """Its public methods are for the event loop, and leave orders. Only its own thread drives the scheduler."""

    def __init__(self, engine: Engine, limits: Limits, kv_cache_bytes: int) -> None:
        self.limits = limits
        self.scheduler = Scheduler(
            engine,
            max_running=limits.max_running,
            prefixes=PrefixCache(limits.prefix_cache_mib << 20),
            memory_budget=kv_cache_bytes,
        )
        self.thread = threading.Thread(target=self._run, name="diffusion-lfm scheduler", daemon=True)
        self._owners: dict[Sequence, _Owner] = {}  # These answers wait or run.
        self._claimed = 0  # So many more are being prepared.
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._may_shrink = False  # Passes have run since the KV cache last shrank.
        self._stopped = False

    @property
    def load(self) -> int:
        """The number of answers that the server holds."""
        return self._claimed + len(self._owners)

    @contextmanager
    def claim(self, answers: int) -> Iterator[None]:
        """Hold places while a request is prepared, so that one too many is refused before it costs anything."""
        places = self.limits.places
        if answers > places:
            raise ApiError(f"n asks for {answers} answers in all, and this server holds {places}. Lower it.", "n")
        if self.load + answers > places:
            raise too_busy("The queue is full.")
        self._claimed += answers
        try:
            yield
        finally:
            self._claimed -= answers

    @contextmanager
    def running(self, choices: Choices) -> Iterator[Job]:
        """Run the choices. Any that has not ended when the block is left is aborted before the next round."""
        job = Job(choices)
        self._owners.update({choice.sequence: _Owner(job, choice) for choice in choices})
        self._orders.put(partial(self._add, job))
        try:
            yield job
        finally:
            self._orders.put(partial(self._drop, job))

    def stop(self) -> None:
        self._orders.put(self._stop)
        self.thread.join()

    def _stop(self) -> None:
        self._stopped = True

    def _run(self) -> None:
        while not self._stopped:
            try:
                self._work()
            except Exception as error:
                log_failure("A pass failed, and with it the requests that it served.", error)
                self._fail_running_jobs()

    def _work(self) -> None:
        """Carry out one order, or else run one pass. With neither to do, wait for an order."""
        if self.scheduler.busy and self._orders.empty():
            self._may_shrink = True
            for progress in self.scheduler.step():
                self._deliver(progress)
            return
        try:
            order = self._orders.get(timeout=IDLE_SECONDS if self._may_shrink else None)
        except queue.Empty:
            order = self._shrink
        order()

    def _shrink(self) -> None:
        self._may_shrink = False
        self.scheduler.release_memory()

    def _add(self, job: Job) -> None:
        job.added = True
        with self._failing_alone(job):
            for choice in job.choices:
                self.scheduler.add(choice.sequence)

    def _drop(self, job: Job) -> None:
        for choice in job.choices:
            if self._owners.pop(choice.sequence, None):
                self.scheduler.abort(choice.sequence)
            if choice.sequence.error:
                forget_frames(choice.sequence.error)

    def _fail(self, job: Job, error: ApiError) -> None:
        self._drop(job)
        job.fail(error)

    @contextmanager
    def _failing_alone(self, job: Job) -> Iterator[None]:
        """An error in this block ends the job, and no other."""
        try:
            yield
        except ApiError as refusal:
            forget_frames(refusal)
            self._fail(job, refusal)
        except Exception as error:
            log_failure("A request failed.", error)
            self._fail(job, internal_error())

    def _deliver(self, progress: Progress) -> None:
        sequence = progress.sequence
        if sequence not in self._owners:  # Another answer of its request has just failed.
            return
        job, choice = self._owners[sequence]
        with self._failing_alone(job):
            delta = choice.read(progress.tokens)
            if delta.finish:
                del self._owners[sequence]
                if not sequence.finish:  # A stop string has ended the answer.
                    self.scheduler.abort(sequence)
            if not delta.is_empty:
                job.post(delta)

    def _fail_running_jobs(self) -> None:
        """Nothing that a failed pass may have touched is trusted. Requests that were still waiting go on."""
        waiting = set(self.scheduler.waiting)
        owners = self._owners.copy()  # The event loop may add to them meanwhile.
        for job in {owner.job for sequence, owner in owners.items() if owner.job.added and sequence not in waiting}:
            self._fail(job, internal_error())
