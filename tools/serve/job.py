"""Carries a request's answers from the worker's thread to the event loop."""

import asyncio
from collections import defaultdict, deque

import anyio

from .choice import Choice
from .echo import Scorer
from .errors import ApiError
from .events import Delta, join_deltas

Choices = list[Choice] | list[Scorer]


class Job:
    """The worker's thread calls `post` and `fail`, and the event loop that made the job awaits the other methods.

    Whenever the event loop wakes, it takes a core from the running pass. So a delta wakes it only if it waits for one.
    """

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.added = False  # The scheduler has got its sequences.
        self.unfinished = len(choices)  # The event loop has not taken the last delta of so many answers.
        self._running = len(choices)  # The worker has not posted the last delta of so many.
        self._deltas: deque[Delta] = deque()  # The answers' lengths bound it.
        self._error: ApiError | None = None
        self._loop = asyncio.get_running_loop()
        self._wants_news = False
        self._has_news = asyncio.Event()
        self._has_ended = asyncio.Event()

    def post(self, delta: Delta) -> None:
        self._deltas.append(delta)
        if delta.finish:
            self._running -= 1
        if not self._running:
            self._loop.call_soon_threadsafe(self._end)
        elif self._wants_news:
            self._loop.call_soon_threadsafe(self._has_news.set)

    def fail(self, error: ApiError) -> None:
        self._loop.call_soon_threadsafe(self._end, error)

    def _end(self, error: ApiError | None = None) -> None:
        self._error = error
        self._has_news.set()
        self._has_ended.set()

    async def wait_for_end(self, seconds: float | None = None) -> None:
        """Let the deltas pile up until the job has ended, or for at most so many seconds."""
        if self.unfinished:
            with anyio.move_on_after(seconds):
                await self._has_ended.wait()

    async def next_deltas(self) -> list[Delta]:
        """Wait for news, and return one delta for each answer that has any. An error follows the deltas before it."""
        self._wants_news = True  # This is set before looking, so that no delta can slip in between unannounced.
        while not self._deltas:
            if self._error:
                raise self._error
            self._has_news.clear()
            await self._has_news.wait()
        self._wants_news = False

        deltas_by_answer = defaultdict(list)
        while self._deltas:
            delta = self._deltas.popleft()
            deltas_by_answer[delta.index].append(delta)
            if delta.finish:
                self.unfinished -= 1
        return [join_deltas(deltas) for deltas in deltas_by_answer.values()]

    async def all_deltas(self) -> list[Delta]:
        """Wait until every answer is whole, and return their deltas."""
        await self.wait_for_end()
        deltas = []
        while self.unfinished:
            deltas += await self.next_deltas()
        return deltas
