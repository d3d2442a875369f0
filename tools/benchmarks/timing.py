"""The race itself. Every contender runs each case in turn, so that a drifting machine affects all alike."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from ..console import progress
from .contenders import Case, Contender, Result
from .workers import Worker

WARM_UP_PROMPT_TOKENS = 64
WARM_UP_NEW_TOKENS = 8


@dataclass
class Entrant:
    """A contender in a race: how to start it, and then what it did."""

    spec: str
    build: Callable[[], Contender]
    isolated: bool  # It runs in a process of its own.
    fills_disk_cache: bool = False  # Its first start leaves files that speed up the next, so both are measured.
    captures_graphs: bool = False  # It captures a CUDA graph for each shape of a pass, when that first occurs.
    command: list[str] | None = None  # This is how it is started, if it is a server.
    usage: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)


def race(entrants: list[Entrant], cases: list[Case], threads: int, after_case: Callable[[], None]) -> None:
    """Fill in each entrant's usage and results. All of them are in memory at once."""
    with ExitStack() as open_workers:
        lineup: deque[tuple[Entrant, Worker]] = deque()
        for entrant in progress(entrants, desc="Loading"):
            if entrant.fills_disk_cache:
                _measure_first_start(entrant, cases[0], threads)
            worker = open_workers.enter_context(closing(Worker(entrant.isolated)))
            _warm_up(entrant, worker, cases[0], threads)
            lineup.append((entrant, worker))
        for case in progress(cases, desc="Timing", unit="case"):
            for entrant, worker in lineup:
                entrant.results.append(worker.run(case))
            lineup.rotate(-1)  # Each takes its turn at going first.
            after_case()
        for entrant, worker in lineup:
            entrant.usage |= worker.usage | {"peak_bytes": worker.peak_bytes()}


def _warm_up_case(case: Case) -> Case:
    """Return a case like this one, which leaves nothing in a cache that would make this one quicker."""
    if case.pixels:
        negative = -case.pixels["pixel_values"]
        return replace(case, pixels=case.pixels | {"pixel_values": negative})
    return replace(case, prompts=[prompt[-WARM_UP_PROMPT_TOKENS:] for prompt in case.prompts])


def _measure_first_start(entrant: Entrant, case: Case, threads: int) -> None:
    with closing(Worker(isolated=True)) as worker:
        worker.start(entrant.build, _warm_up_case(case), threads)
    entrant.usage = {f"first_{name}": value for name, value in worker.usage.items()}


def _warm_up(entrant: Entrant, worker: Worker, case: Case, threads: int) -> None:
    warm_up = _warm_up_case(case)
    worker.start(entrant.build, warm_up, threads)
    worker.run(replace(warm_up, max_new_tokens=WARM_UP_NEW_TOKENS) if warm_up.fork_at is None else warm_up)
    if entrant.captures_graphs:  # It must meet the shapes of a whole answer.
        worker.run(warm_up if case.pixels else case)
