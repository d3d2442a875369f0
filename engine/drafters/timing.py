"""Timing passes and drafts on this machine. It is only done for a backend whose text can't depend on the result."""

import time
from dataclasses import astuple, replace
from itertools import accumulate
from random import Random
from statistics import median, median_high
from typing import NamedTuple

import torch

from ..backends.base import Backend, PassCosts
from ..disk_cache import Entry, code_digest
from ..model.batch import Segment
from .base import Drafter
from .draft import ALTERNATIVES, Draft
from .pacing import DraftCosts, Pacer

TIMED_ROWS = (1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 18, 32)
"""Passes are timed at these sizes, which lie on both sides of each size at which a kernel's tile is full."""
PREFIX_LENGTH = 48
LONG_DRAFT = 6
MIN_SWEEPS = 3
MIN_SECONDS = 1.0
"""Each figure is the median of at least MIN_SWEEPS sweeps over the sizes, which go on for at least this long."""
QUIET_CPU_SHARE = 0.85
"""If the timing got less of its cores than this, other programs disturbed it."""
DISTURBED_LIFETIME = 3600
"""Costs from a disturbed timing serve for only this many seconds."""


def calibrate(backend: Backend, drafter: Drafter, trusting: bool) -> None:
    """Put measured costs in place of the estimates. If `trusting`, those of an earlier start serve."""
    entry = _cache_entry(backend, drafter)
    stored = entry.read() if entry and trusting else None
    if stored and (stored["quiet"] or time.time() < stored["when"] + DISTURBED_LIFETIME):
        backend.costs = PassCosts(tuple(map(tuple, stored["pass"])), seconds=stored["seconds"])
        drafter.costs = DraftCosts(*stored["draft"])
        return
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    backend.costs, drafter.costs = measure(backend, drafter)
    cpu_seconds = time.process_time() - cpu_start
    available_seconds = torch.get_num_threads() * (time.perf_counter() - wall_start)
    if entry:
        entry.write(
            {
                "pass": backend.costs.curve,
                "seconds": backend.costs.seconds,
                "draft": astuple(drafter.costs),
                "quiet": cpu_seconds > QUIET_CPU_SHARE * available_seconds,
                "when": time.time(),
            }
        )


def _cache_entry(backend: Backend, drafter: Drafter) -> Entry | None:
    label = backend.backbone.label
    if not (label and backend.identity):
        return None
    return Entry(
        "costs", label, backend.identity, code_digest(), torch.get_num_threads(), drafter.kind, drafter.weights
    )


class _DraftTime(NamedTuple):
    seconds: float
    head_steps: int


class _Stopwatch:
    """Times passes and drafts behind a short prefix of random tokens."""

    def __init__(self, backend: Backend, drafter: Drafter) -> None:
        rng = Random(0)
        self.backend = backend
        self.drafter = drafter
        self.ids = [rng.randrange(backend.backbone.config.vocab_size) for _ in range(PREFIX_LENGTH + TIMED_ROWS[-1])]
        self.cache = backend.kv_pool().open([], expected=len(self.ids))
        self.pacer = Pacer(backend.costs, drafter.costs)

    def read_prefix(self) -> None:
        output = self.backend.forward(self.backend.batch([Segment(self.cache, self.ids[:PREFIX_LENGTH])]))
        self.drafter.observe(output)
        output.commit([range(PREFIX_LENGTH)])

    def time_pass(self, rows: int) -> float:
        backend = self.backend
        started = time.perf_counter()
        output = backend.forward(backend.batch([Segment(self.cache, self.ids[PREFIX_LENGTH : PREFIX_LENGTH + rows])]))
        backend.best(backend.logits(output.hidden(0)))
        return time.perf_counter() - started

    def time_draft(self, depth: int) -> _DraftTime:
        # With a negative floor, no token is too unlikely, and the draft reaches its full depth.
        draft = Draft(self.cache, self.ids[: PREFIX_LENGTH + 1], depth, floor=-1.0, spare=ALTERNATIVES)
        started = time.perf_counter()
        self.drafter.grow([draft], self.pacer)
        return _DraftTime(time.perf_counter() - started, draft.steps)


def measure(backend: Backend, drafter: Drafter) -> tuple[PassCosts, DraftCosts]:
    """Time passes and drafts in turns, as in decoding, so that each finds the CPU's caches as the other leaves them."""
    stopwatch = _Stopwatch(backend, drafter)
    has_own_pass = drafter.denoises and not drafter.full_depth
    sweeps: list[list[float]] = []
    short_drafts = []
    long_drafts = []
    with stopwatch.cache.pool.lock, backend.running():
        stopwatch.read_prefix()
        started = time.perf_counter()
        while len(sweeps) < MIN_SWEEPS or time.perf_counter() < started + MIN_SECONDS:
            stopwatch.time_pass(1)  # discarded: right after the longest pass it takes up to a fifth longer
            sweeps.append([stopwatch.time_pass(rows) for rows in TIMED_ROWS])
            if has_own_pass:
                short_drafts.append(stopwatch.time_draft(1))
                stopwatch.time_pass(1)
                long_drafts.append(stopwatch.time_draft(LONG_DRAFT))

    seconds = _never_falling([median(times) for times in zip(*sweeps, strict=True)])
    unit = seconds[0]
    curve = tuple((rows, pass_seconds / unit) for rows, pass_seconds in zip(TIMED_ROWS, seconds, strict=True))
    draft_costs = drafter.costs
    if has_own_pass:  # only a head's step is needed, as the pacer clocks whole drafts itself
        step_seconds = _head_step_seconds(median_high(short_drafts), median_high(long_drafts))
        draft_costs = replace(draft_costs, head=step_seconds / unit)
    return PassCosts(curve, seconds=unit), draft_costs


def _never_falling(times: list[float]) -> list[float]:
    """Level out each dip, half from either side. More rows never take less time, so a dip is noise."""
    highest_so_far = accumulate(times, max)
    lowest_from_here = list(accumulate(reversed(times), min))[::-1]
    return [(high + low) / 2 for high, low in zip(highest_so_far, lowest_from_here, strict=True)]


def _head_step_seconds(short: _DraftTime, long: _DraftTime) -> float:
    extra_steps = long.head_steps - short.head_steps
    return max(long.seconds - short.seconds, 0) / extra_steps if extra_steps > 0 else 0
