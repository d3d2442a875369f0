"""Every contender runs each case in turn, so that a drifting machine affects all alike."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from ..workspace import progress
from .contenders import Case, Contender, Result
from .workers import Worker


@dataclass
class Entrant:
    """A contender: how to start it, and then what it did."""

    spec: str
    build: Callable[[], Contender]
    isolated: bool  # in a process of its own
    caches: bool = False  # its first start leaves files that speed up the next
    records: bool = False  # it records each shape of a pass when that first occurs
    usage: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)


def race(entrants: list[Entrant], cases: list[Case], threads: int, after_case: Callable[[], None]) -> None:
    """Fills in each entrant's usage and results. All are in memory at once."""
    warm_up = replace(cases[0], prompts=[ids[-64:] for ids in cases[0].prompts])
    if pixels := cases[0].pixels:  # its negative: an image that was seen before would cost the tower nothing
        warm_up = replace(cases[0], pixels=pixels | {"pixel_values": -pixels["pixel_values"]})
    with ExitStack() as stack:
        workers = []
        for entrant in progress(entrants, desc="Loading"):
            if entrant.caches:
                with closing(Worker(isolated=True)) as first:
                    first.start(entrant.build, warm_up, threads)
                entrant.usage = {f"first_{name}": value for name, value in first.usage.items()}
            workers.append(worker := stack.enter_context(closing(Worker(entrant.isolated))))
            worker.start(entrant.build, warm_up, threads)
            worker.run(replace(warm_up, max_new_tokens=8) if warm_up.fork_at is None else warm_up)
            if entrant.records:
                worker.run(warm_up if pixels else cases[0])
        pairs = list(zip(entrants, workers, strict=True))
        for case in progress(cases, desc="Timing", unit="case"):
            for entrant, worker in pairs:
                entrant.results.append(worker.run(case))
            pairs.append(pairs.pop(0))  # each takes its turn at going first
            after_case()
        for entrant, worker in pairs:
            entrant.usage |= worker.usage | {"peak_bytes": worker.peak()}
