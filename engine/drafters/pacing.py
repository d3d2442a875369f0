"""How much to draft. The aim is the most tokens per second, and not the most per pass.

Every drafted token adds a row to the pass that verifies it, and making the draft takes time too. The terms are these:

- A *cost* is a time, in units of one pass of the backbone over a single token.
- A *gain* is a number of tokens. A drafted token's expected gain is its reach probability.
- The *price* turns a cost into a gain: it is the tokens that the recent rounds would have made in that time. So a
  drafted token is worth verifying if its reach probability is above the price of its row.
- The *credit* is the time that drafting has saved so far, counted in rounds of plain decoding. While it is negative,
  drafting pauses.
- A *probe* is a round that verifies more or fewer tokens than the costs advise, to learn what that size really costs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..backends.base import PassCosts
from . import timing
from .draft import Draft
from .timing import TimedPass, Timings

MIN_REACH_PROBABILITY = 0.03
"""A less likely token is never drafted, however cheap its row."""
MAX_DOUBLING_COST = 1.9
"""If twice the rows cost this many times as much, even a certain draft gains nothing."""

FIRST_CREDIT = 0.8
MAX_CREDIT = 4.0
MAX_DEBT = 0.5
ALLOWANCE = 0.005
"""Every round adds this to the credit, so that paused drafts are tried again now and then."""
REPAID_SHARE = 0.1
"""A round takes back this share of the tokens that drafts were credited with and did not bring."""

PROBE_SHARE = 0.006
"""Probes may lose this share of the time, and at first FIRST_PROBE_BUDGET rounds."""
FIRST_PROBE_BUDGET = 1.0
LEAST_PROBE_COST = 0.15
"""A probe starts once this many rounds have been saved up for it, and is charged at least that."""
PROBE_FLOOR_SHARE = 0.25
"""A probe's drafts go on to this share of the usual floor, so that there are more tokens to verify."""

FIRST_SPEEDUP = 1.4
SPEEDUP_SMOOTHING = 0.1
"""The weight of the last round in the running mean of the speed-up."""
ACCEPTANCE_DECAY = 0.95
PRIOR_TOKENS = 4.0
PRIOR_TOKENS_PER_ROUND = 0.2
"""These count as both expected and accepted, which draws the ratio of the two towards 1 while there is little data."""


@dataclass(frozen=True)
class DraftCosts:
    """What a drafter's steps cost, in units of one pass of the backbone over a single token."""

    denoise: float = 1.0  # the drafter's pass
    rows: int = 3  # how many rows a sequence has in that pass
    head: float = 0.0  # one step of its head


@dataclass
class Ledger:
    """How the recent drafts have done. If threads that share one write at once, a round is lost, which does no harm."""

    credit: float = FIRST_CREDIT
    probe_budget: float = FIRST_PROBE_BUDGET  # in rounds
    speedup: float = FIRST_SPEEDUP  # over plain decoding
    # Decaying sums of drafted tokens. Their ratio corrects a drafter that is too sure, or not sure enough.
    accepted: float = PRIOR_TOKENS
    expected: float = PRIOR_TOKENS
    owed_tokens: float = 0.0  # credited to drafts, but not accepted


def reach_probabilities_of(drafts: Sequence[Draft]) -> list[float]:
    """Return the reach probabilities of all the drafts' nodes."""
    return [node.reach_probability for draft in drafts for node in draft.nodes]


class Pacer:
    """Decides whether to draft, and how much of a draft to verify. `sequences` is always how many share a pass.

    `costs` and `drafting` are estimates. With `timings` the clock corrects them, so the drafts then differ from run to
    run. That is only for a backend whose text can't depend on a pass's shape. There one `ledger` outlasts the calls
    too, so that short ones do not each give a useless drafter a new chance.
    """

    def __init__(
        self, costs: PassCosts, drafting: DraftCosts, timings: Timings | None = None, ledger: Ledger | None = None
    ) -> None:
        self.costs = costs
        self.drafting = drafting
        self.timings = timings
        self.ledger = ledger or Ledger()
        self._drafting_seconds = 0.0  # since the last `record`
        self._cheapest_row_costs: dict[int, float] = {}
        self._last_pass: TimedPass | None = None
        self._is_probing = False

    def should_draft(self, sequences: int) -> bool:
        """Whether this round should draft. Ask only once in a round, as this also pays the allowance."""
        self.ledger.credit = min(self.ledger.credit + ALLOWANCE, MAX_CREDIT)
        if self.timings:
            self._follow_timings(self.timings)
            if self.timings.anchor_is_due and self._last_pass:
                return False
        costs = self.costs
        rows_are_too_dear = costs.full_pass(2 * sequences) >= MAX_DOUBLING_COST * costs.full_pass(sequences)
        # If making a draft costs nothing, cutting it saves all that a pause would.
        drafts_are_free = not (self.timings or self.drafting.denoise)
        return (self.ledger.credit >= 0 or drafts_are_free) and (self._is_probing or not rows_are_too_dear)

    def _follow_timings(self, timings: Timings) -> None:
        """Take up the latest costs, and decide whether this round is a probe."""
        costs = timings.current_costs()
        if costs is not self.costs:
            self.costs = costs
            self._cheapest_row_costs = {}
        self.ledger.probe_budget = min(self.ledger.probe_budget + PROBE_SHARE, FIRST_PROBE_BUDGET)
        self._is_probing = self.ledger.probe_budget >= LEAST_PROBE_COST

    def floor(self, sequences: int, rows: int | None = None) -> float:
        """Return the reach probability below which no tokens could pay for their rows, in a pass that has `rows`."""
        rows = rows or sequences
        if rows not in self._cheapest_row_costs:
            self._cheapest_row_costs[rows] = self._cheapest_row_cost(rows)
        floor = self._cheapest_row_costs[rows] * self._price(sequences)
        return max(MIN_REACH_PROBABILITY, floor * PROBE_FLOOR_SHARE if self._is_probing else floor)

    def best_cut(self, sequences: int, reach_probabilities: list[float]) -> tuple[float, float]:
        """Find how many of the likeliest drafted tokens to verify.

        Returns their gain less the price of the pass, and the lowest reach probability among them.
        """
        price = self._price(sequences)
        pass_cost = self.costs.full_pass
        best_profit = -price * pass_cost(sequences)
        min_probability = math.inf
        gain = 0.0
        for rows, reach_probability in enumerate(sorted(reach_probabilities, reverse=True), sequences + 1):
            gain += reach_probability
            profit = gain - price * pass_cost(rows)
            if profit > best_profit:
                best_profit = profit
                min_probability = reach_probability
        return best_profit, min_probability

    def choose_cut(self, sequences: int, reach_probabilities: list[float]) -> float:
        """Return the lowest reach probability to verify.

        While the estimate is untested, a pass has at most about twice the rows of any before it.
        """
        ranked = sorted(reach_probabilities, reverse=True)
        if not self.timings:
            return self.best_cut(sequences, ranked)[1]
        most_rows = 2 * max(self.timings.most_compared_rows, sequences) + 1
        ranked = ranked[: most_rows - sequences]
        if self._is_probing:
            return self._probe(self.timings, sequences, ranked)
        return self.best_cut(sequences, ranked)[1]

    def _probe(self, timings: Timings, sequences: int, ranked: list[float]) -> float:
        """Cut at the size that was timed longest ago, from about half to twice the best one, and pay for the loss."""
        best_profit, min_probability = self.best_cut(sequences, ranked)
        best_count = sum(1 for probability in ranked if probability >= min_probability)
        most = min(len(ranked), sequences + 2 * best_count + 1)
        count = max(
            range(best_count // 2, most + 1), key=lambda count: (timings.passes_since(sequences + count), count)
        )
        price = self._price(sequences)
        profit = sum(ranked[:count]) - price * self.costs.full_pass(sequences + count)
        rounds_lost = (best_profit - profit) / (price * self.costs.full_pass(sequences)) if price else 0.0
        self.ledger.probe_budget -= max(rounds_lost, LEAST_PROBE_COST)
        self.ledger.credit += rounds_lost  # `record` will charge it, but it is not the drafter's fault
        return ranked[count - 1] if count else math.inf

    def step_price(self, sequences: int) -> float:
        """Return the gain that one more step of a drafter's head must bring."""
        timed_share = self.timings.step_share() if self.timings else None
        if timed_share is not None:
            return self._price(sequences) * timed_share * self.costs.full_pass(sequences)
        return self._price(sequences) * self.drafting.head * self.costs.products(sequences)

    def note_pass(self, timed: TimedPass | None) -> None:
        """Learn from a pass that verified drafts or decoded plainly. None stands for one that did other work too."""
        if timed and timed.seconds <= 0:  # the clock is too coarse for it
            timed = None
        if self.timings and timed:
            self.timings.add_pass(timed, self._last_pass)
        self._last_pass = timed

    @contextmanager
    def working(self) -> Iterator[None]:
        """Time work that is done for drafts outside the backbone's pass."""
        started = timing.clock()
        yield
        self._drafting_seconds += timing.clock() - started

    @contextmanager
    def stepping(self, drafts: Sequence[Draft]) -> Iterator[None]:
        """Time the steps that a drafter's head takes for these drafts."""
        started = timing.clock()
        yield
        steps = max(draft.steps for draft in drafts)
        if self.timings and steps:
            self.timings.add_step((timing.clock() - started) / steps, len(drafts))

    def record(self, sequences: int, steps: int, reach_probabilities: list[float], accepted: int) -> None:
        """Learn from a round that took `steps` of a head to draft these tokens, of which `accepted` held."""
        ledger = self.ledger
        cost = self.costs.full_pass(sequences + len(reach_probabilities)) + self._take_drafting_cost(sequences, steps)
        rounds_spent = cost / self.costs.full_pass(sequences)
        speedup = (1 + accepted / sequences) / rounds_spent
        ledger.speedup += SPEEDUP_SMOOTHING * (speedup - ledger.speedup)

        expected = sum(reach_probabilities)
        ledger.accepted = ACCEPTANCE_DECAY * ledger.accepted + accepted + PRIOR_TOKENS_PER_ROUND
        ledger.expected = ACCEPTANCE_DECAY * ledger.expected + expected + PRIOR_TOKENS_PER_ROUND

        # A draft is credited with what such drafts bring on average, so that a little bad luck does not stop a good
        # drafter. The difference is repaid over the next rounds, so that confidence does not save a wrong one.
        credited = expected * ledger.accepted / ledger.expected
        ledger.owed_tokens += credited - accepted
        repaid = REPAID_SHARE * ledger.owed_tokens
        ledger.owed_tokens -= repaid
        rounds_gained = 1 + (credited - repaid) / sequences
        ledger.credit = max(ledger.credit + rounds_gained - rounds_spent, -MAX_DEBT)

    def _price(self, sequences: int) -> float:
        """Return the sum of reach probabilities that one unit of cost must buy, to keep up with the recent rounds."""
        tokens_per_cost = max(self.ledger.speedup, 1.0) * sequences / self.costs.full_pass(sequences)
        return tokens_per_cost * self.ledger.expected / self.ledger.accepted

    def _cheapest_row_cost(self, rows: int) -> float:
        """Return the lowest mean cost of any number of further rows.

        The cost curve is straight between its points, so only those need trying.
        """
        pass_cost = self.costs.full_pass
        larger_sizes = [size for size, _ in self.costs.curve if size > rows] or [rows + 1]
        return min((pass_cost(size) - pass_cost(rows)) / (size - rows) for size in larger_sizes)

    def _take_drafting_cost(self, sequences: int, steps: int) -> float:
        """Return what the last drafts cost: by the clock if passes are timed too, and otherwise by the estimates."""
        seconds = self._drafting_seconds
        self._drafting_seconds = 0.0
        timed_cost = self.timings.drafting_cost(seconds) if self.timings else None
        if timed_cost is not None:
            return timed_cost
        denoising = self.drafting.denoise * self.costs.products(self.drafting.rows * sequences)
        return denoising + steps * self.drafting.head * self.costs.products(sequences)
