"""What all requests share: the limits, the model's preparer and worker, the memory, and the metrics."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...engine.decode.method import Engine
from .card import read_card
from .events import Usage
from .limits import Limits
from .log import log_request
from .memory import RequestMemory, Reservation, plan_memory
from .metrics import Metrics
from .preparation import Preparer
from .prepared import Prepared
from .request import Request
from .worker import Worker

PREPARING_THREADS = 4


class Server:
    def __init__(self, model: Any, engine: Engine, limits: Limits, servers: int = 1) -> None:
        self.limits = limits
        self.budgets = plan_memory(limits, model.device, servers)
        self.memory = RequestMemory(self.budgets.requests)
        self.worker = Worker(engine, limits, self.budgets.kv_cache)
        assert self.worker.scheduler.budget
        self.preparer = Preparer(model, limits, engine.backend, self.worker.scheduler.budget)
        self.card = read_card(model, engine, self.preparer.context, limits.max_new_tokens)
        self.metrics = Metrics(self.worker, self.memory)
        # A schema can take seconds to compile, and so can an image to encode. Other requests must not queue behind
        # either. Images have one thread, so that only one request's pixels are in memory at a time.
        self._plain_threads = ThreadPoolExecutor(PREPARING_THREADS)
        self._grammar_threads = ThreadPoolExecutor(PREPARING_THREADS)
        self._image_thread = ThreadPoolExecutor(1)

    def start(self) -> None:
        self.worker.thread.start()

    def stop(self) -> None:
        self.worker.stop()
        for threads in (self._plain_threads, self._grammar_threads, self._image_thread):
            threads.shutdown()

    def record(self, route: str, status: int, usage: Usage | None = None, code: str | None = None) -> None:
        """Count and log a request that has ended. `code` is that of its error."""
        self.metrics.requests.labels(status).inc()
        log_request(route, status, usage, code)

    async def prepare(self, request: Request, scope: bytes, reservation: Reservation) -> Prepared:
        """Make a request's choices in another thread, so that the event loop goes on."""
        if request.images:
            threads = self._image_thread
        elif request.needs_grammar:
            threads = self._grammar_threads
        else:
            threads = self._plain_threads
        return await asyncio.wrap_future(threads.submit(self.preparer.prepare, request, scope, reservation))
