"""Learning what passes and drafts cost on this machine, from those that really run.

A machine's speed comes and goes with its other work, so durations can't be compared over time. But two passes that
follow each other meet about the same speed, and the ratio of their durations tells the ratio of their sizes' costs.
The cost curve is the backend's estimate, corrected by a robust fit to the latest of those ratios. As ratios age, the
curve returns to the estimate, so no bad spell leaves a mark. Nothing is kept on disk.

What matters most is how a pass with drafts compares with a plain one. So a plain pass is due now and then, as an
*anchor*: often at first and whenever the curve has proved wrong, and ever more seldom while it proves right.
"""

import math
import threading
import time
from bisect import bisect_left
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np

from ..backends.base import PassCosts

SIZES = (*range(1, 15), 16, 18, 24, 32, 48, 64, 96, 128, 256, 512)
"""The numbers of rows at which the curve has its points."""
KEPT_RATIOS = 256
HALF_LIFE = 200
"""After so many passes a ratio counts half."""
CONTEXT_OFFSET = 256
"""Contexts are compared with this many tokens added, since among shorter ones attention hardly costs anything."""

TREND_SPREAD = 0.15
LOCAL_SPREAD = 0.08
"""How far the estimate's logarithm may be wrong: in every doubling of the rows alike, and in each interval alone."""
FIRST_JITTER = 0.04
LEAST_JITTER = 0.02
KEPT_JITTERS = 31
"""The *jitter* is how far the logarithm of a ratio scatters, which two passes of the same size show."""
OUTLIER_JITTERS = 3.0
"""A ratio that is this many jitters from the fit counts half, and a further one ever less."""
FIT_ROUNDS = 5
MOST_PASSES_BETWEEN_FITS = 32

FIRST_ANCHOR_GAP = 2
ANCHOR_GAP_GROWTH = 4
LONGEST_ANCHOR_GAP = 128
"""The passes from one anchor to the next."""
LEAST_SURPRISE = 0.15
"""An anchor proves the curve wrong if its ratio is an outlier, and its logarithm is off by at least this much."""
SPEED_CHANGE = 0.3
"""If the logarithm of the machine's speed moves this far, the curve may have changed too, and an anchor is due."""

RECENT = 9
"""The duration of a pass, a draft or a head's step is the median of so many."""
LONGEST_DRAFTING = 3.0
"""A draft that took more than this many times the usual was interrupted, and counts as if it had taken that long."""


def clock() -> float:
    """The seconds that all of pacing goes by."""
    return time.perf_counter()


class TimedPass(NamedTuple):
    rows: int
    sequences: int
    context: float  # the mean number of cached tokens in its sequences
    seconds: float

    @property
    def is_plain(self) -> bool:
        return self.rows == self.sequences

    @property
    def load(self) -> tuple[float, float]:
        """What else than the rows decides its cost, in doublings."""
        return math.log2(self.context + CONTEXT_OFFSET), math.log2(self.sequences)


class _Ratio(NamedTuple):
    rows: int
    earlier_rows: int
    excess: float  # the logarithm of the two passes' ratio, less the estimate's
    number: int  # of the later pass
    context_load: float
    sequences_load: float


def _design(rows: np.ndarray) -> np.ndarray:
    """For each number of rows, the share of each interval between SIZES that lies below it."""
    return np.clip((rows[:, None] - SIZES[:-1]) / np.diff(SIZES), 0, 1)


def _prior_precision() -> np.ndarray:
    doublings = np.diff(np.log2(SIZES))
    return np.linalg.inv(TREND_SPREAD**2 * np.outer(doublings, doublings) + LOCAL_SPREAD**2 * np.eye(len(doublings)))


_PRIOR_PRECISION = _prior_precision()


class Timings:
    """What one engine has learnt about its machine. All its pacers share it, from any thread."""

    def __init__(self, estimate: PassCosts) -> None:
        self.estimate = estimate
        self.costs = estimate
        self.most_compared_rows = 0  # in any pass that a ratio has been taken of
        self._lock = threading.Lock()
        self._passes = 0
        self._next_fit = 0
        self._jitters = deque([FIRST_JITTER] * 3, maxlen=KEPT_JITTERS)
        self._anchor_gap = FIRST_ANCHOR_GAP
        self._next_anchor = FIRST_ANCHOR_GAP
        self._was_surprised = False  # by the last anchor
        self._fitted_unit_seconds: float | None = None
        self._load = (0.0, 0.0)
        self._ratios: deque[_Ratio] = deque(maxlen=KEPT_RATIOS)
        self._last_timed: dict[int, int] = {}  # for a point of the curve, the number of the last pass near it
        self._recent_passes: deque[TimedPass] = deque(maxlen=RECENT)
        self._recent_drafts: deque[float] = deque(maxlen=RECENT)
        self._recent_steps: deque[float] = deque(maxlen=RECENT)

    def add_pass(self, timed: TimedPass, earlier: TimedPass | None) -> None:
        """Take in a pass. `earlier` is the one just before it, if there was one."""
        with self._lock:
            self._passes += 1
            self._load = timed.load
            self._recent_passes.append(timed)
            self._last_timed[_nearest_point(timed.rows)] = self._passes
            if earlier and earlier.sequences == timed.sequences:
                self._compare(timed, earlier)
            if timed.is_plain:
                self._next_anchor = self._passes + self._anchor_gap

    def _compare(self, timed: TimedPass, earlier: TimedPass) -> None:
        excess = _excess(timed, earlier, self.estimate)
        if timed.rows == earlier.rows:
            self._jitters.append(abs(excess))
            return
        self._ratios.append(_Ratio(timed.rows, earlier.rows, excess, self._passes, *self._load))
        self.most_compared_rows = max(self.most_compared_rows, timed.rows, earlier.rows)
        if timed.is_plain:
            self._check_curve(timed, earlier)

    def _check_curve(self, anchor: TimedPass, earlier: TimedPass) -> None:
        """One surprise may be an interruption. After two in a row the machine has changed, so older ratios go."""
        miss = abs(_excess(anchor, earlier, self.costs))
        is_surprised = miss > max(LEAST_SURPRISE, OUTLIER_JITTERS * self._jitter())
        if is_surprised and self._was_surprised:
            for _ in range(len(self._ratios) - RECENT):
                self._ratios.popleft()
            self._next_fit = 0
        if is_surprised:
            self._anchor_gap = FIRST_ANCHOR_GAP
        else:
            self._anchor_gap = min(self._anchor_gap * ANCHOR_GAP_GROWTH, LONGEST_ANCHOR_GAP)
        self._was_surprised = is_surprised

    @property
    def anchor_is_due(self) -> bool:
        return self._passes >= self._next_anchor

    def passes_since(self, rows: int) -> int:
        """How long ago a pass of about this size was timed."""
        return self._passes - self._last_timed.get(_nearest_point(rows), 0)

    def current_costs(self) -> PassCosts:
        """The cost curve, which is fitted again now and then: often at first, and less often as it settles."""
        with self._lock:
            if self._ratios and self._passes >= self._next_fit:
                self._watch_speed()
                self.costs = self._fit()
                self._fitted_unit_seconds = self._unit_seconds()
                self._next_fit = self._passes + min(max(self._passes // 4, 1), MOST_PASSES_BETWEEN_FITS)
            return self.costs

    def drafting_cost(self, seconds: float) -> float | None:
        """Take in the time that a round's drafts took, and return it as a cost, once passes have been timed."""
        with self._lock:
            self._recent_drafts.append(seconds)
            if not self._recent_passes:
                return None
            return min(seconds, LONGEST_DRAFTING * median(self._recent_drafts)) / self._unit_seconds()

    def add_step(self, seconds: float, sequences: int) -> None:
        """Take in the time of one step of a drafter's head."""
        with self._lock:
            if self._recent_passes:
                self._recent_steps.append(seconds / self._unit_seconds() / self.costs.full_pass(sequences))

    def step_share(self) -> float | None:
        """What a head's step costs, as a share of a plain pass for the same sequences, if any has been timed."""
        with self._lock:
            return median(self._recent_steps) if self._recent_steps else None

    def _unit_seconds(self) -> float:
        """How long a pass over a single token takes at present."""
        return median(timed.seconds / self.costs.full_pass(timed.rows) for timed in self._recent_passes)

    def _jitter(self) -> float:
        return max(median(self._jitters), LEAST_JITTER)

    def _watch_speed(self) -> None:
        earlier = self._fitted_unit_seconds
        if earlier and abs(math.log(self._unit_seconds() / earlier)) > SPEED_CHANGE:
            self._next_anchor = 0

    def _fit(self) -> PassCosts:
        """Fit the estimate's error in each interval between SIZES, by least squares, reweighted against outliers."""
        rows, earlier_rows, excess, numbers, *loads = np.array(self._ratios).T
        design = _design(rows) - _design(earlier_rows)
        distances = sum((load - present) ** 2 for load, present in zip(loads, self._load, strict=True))
        relevance = 0.5 ** ((self._passes - numbers) / HALF_LIFE) * np.exp(-distances)
        jitter = self._jitter()
        errors = np.zeros(len(SIZES) - 1)
        for _ in range(FIT_ROUNDS):
            residuals = excess - design @ errors
            weights = relevance / (2 * jitter**2) / (1 + (residuals / (OUTLIER_JITTERS * jitter)) ** 2)
            weighted = design.T * weights
            errors = np.linalg.solve(weighted @ design + _PRIOR_PRECISION, weighted @ excess)
        estimated = np.array([self.estimate.full_pass(size) for size in SIZES])
        costs = _never_falling(estimated * np.exp(np.cumsum([0, *errors])))
        return PassCosts(tuple(zip(SIZES, (costs / costs[0]).tolist(), strict=True)))


def _excess(timed: TimedPass, earlier: TimedPass, costs: PassCosts) -> float:
    """The logarithm of the ratio of two passes' durations, less that of their costs."""
    return math.log(timed.seconds / earlier.seconds * costs.full_pass(earlier.rows) / costs.full_pass(timed.rows))


def _nearest_point(rows: int) -> int:
    return bisect_left(SIZES, rows)


def _never_falling(costs: np.ndarray) -> np.ndarray:
    """Level out each dip, half from either side. More rows never take less time, so a dip is noise."""
    highest_so_far = np.maximum.accumulate(costs)
    lowest_from_here = np.minimum.accumulate(costs[::-1])[::-1]
    return (highest_so_far + lowest_from_here) / 2
