"""What passes and drafts cost on this machine, by the clock. Only where the text can't depend on the answer."""

import time
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from itertools import accumulate
from random import Random
from statistics import median

import torch

from ..backends.base import Backend, PassCosts
from ..disk_cache import Entry, code_digest
from ..model.batch import Segment
from .base import Drafter
from .draft import ALTERNATIVES, Draft
from .pacing import DraftCosts, Pacer

LADDER = (1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 18, 32)
"""Rows to time a pass at. It has both sides of each size at which a kernel's tile is full."""
CONTEXT, LONG_DRAFT = 48, 6
SWEEPS, SECONDS = 3, 1.0
"""Each figure is the median of at least so many sweeps, which go on for at least so long."""
RETRY_SECONDS = 3600
"""Costs that were measured while other programs took the cores serve for only so long."""


def calibrate(backend: Backend, drafter: Drafter, trusting: bool) -> None:
    """Put measured costs in place of the estimates: if `trusting`, those of an earlier start."""
    label, entry = backend.backbone.label, None
    if label and backend.identity:
        known = backend.identity, code_digest(), torch.get_num_threads(), drafter.kind, drafter.weights
        entry = Entry("costs", label, *known)
    stored = entry.read() if entry and trusting else None
    if stored and (stored["quiet"] or time.time() < stored["when"] + RETRY_SECONDS):
        backend.costs = PassCosts(tuple(map(tuple, stored["pass"])), seconds=stored["seconds"])
        drafter.costs = DraftCosts(*stored["draft"])
        return
    started, worked = time.perf_counter(), time.process_time()
    backend.costs, drafter.costs = measure(backend, drafter)
    quiet = time.process_time() - worked > 0.85 * torch.get_num_threads() * (time.perf_counter() - started)
    if entry:
        costs = {"pass": backend.costs.curve, "seconds": backend.costs.seconds, "draft": astuple(drafter.costs)}
        entry.write({**costs, "quiet": quiet, "when": time.time()})


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(backend: Backend, drafter: Drafter) -> tuple[PassCosts, DraftCosts]:
    """Passes and drafts take turns, as they do in decoding, so that each finds the caches as the other leaves them."""
    rng, size = Random(0), backend.backbone.config.vocab_size
    ids = [rng.randrange(size) for _ in range(CONTEXT + LADDER[-1])]
    cache, pacer = backend.kv_pool().open([], expected=len(ids)), Pacer(backend.costs, drafter.costs)

    def check(rows: int) -> None:
        output = backend.forward(backend.batch([Segment(cache, ids[CONTEXT : CONTEXT + rows])]))
        backend.best(backend.logits(output.hidden(0)))

    def draft(limit: int) -> tuple[float, int]:
        one = Draft(cache, ids[: CONTEXT + 1], limit, floor=-1.0, spare=ALTERNATIVES)  # nothing is too unlikely
        return _timed(partial(drafter.grow, [one], pacer)), one.steps

    passes: list[list[float]] = []
    short, long, timed = [], [], drafter.denoises and not drafter.full_depth
    with cache.pool.lock, backend.running():
        output = backend.forward(backend.batch([Segment(cache, ids[:CONTEXT])]))
        drafter.observe(output)
        output.commit([range(CONTEXT)])
        started = time.perf_counter()
        while len(passes) < SWEEPS or time.perf_counter() < started + SECONDS:
            check(1)  # straight after the longest pass, this takes up to a fifth longer than in decoding
            passes.append([_timed(partial(check, rows)) for rows in LADDER])
            if timed:
                short.append(draft(1))
                check(1)
                long.append(draft(LONG_DRAFT))
    # More rows never take less time, so a dip is noise: half of it on either side.
    medians = list(map(median, zip(*passes, strict=True)))
    above, below = accumulate(medians, max), reversed(list(accumulate(reversed(medians), min)))
    seconds = [(high + low) / 2 for high, low in zip(above, below, strict=True)]
    curve = tuple((rows, own / seconds[0]) for rows, own in zip(LADDER, seconds, strict=True))
    costs = PassCosts(curve, seconds=seconds[0])
    if not timed:
        return costs, drafter.costs
    (quick, few), (slow, many) = (sorted(times)[len(times) // 2] for times in (short, long))
    step = max(slow - quick, 0) / (many - few) if many > few else 0
    return costs, replace(drafter.costs, head=step / seconds[0])  # the pacer clocks whole drafts itself
