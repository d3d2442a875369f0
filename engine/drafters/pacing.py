"""How much to draft. The aim is the most tokens per second, and not the most per pass.

Every drafted token adds a row to the pass that verifies it, and making the draft takes time too. The terms are these:

- A *cost* is a time, in units of one pass of the backbone over a single token.
- A *gain* is a number of tokens. A drafted token's expected gain is its reach probability.
- The *price* turns a cost into a gain: it is the tokens that the recent rounds would have made in that time. So a
  drafted token is worth verifying if its reach probability is above the price of its row.
- The *credit* is the time that drafting has saved so far, counted in rounds of plain decoding. While it is negative,
  drafting pauses.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..backends.base import PassCosts
from .draft import Draft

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


def reach_probabilities_of(drafts: Sequence[Draft]) -> list[float]:
    """Return the reach probabilities of all the drafts' nodes."""
    return [node.reach_probability for draft in drafts for node in draft.nodes]


class Pacer:
    """Decides whether to draft, and how much of a draft to verify. `sequences` is always how many share a pass."""

    def __init__(self, costs: PassCosts, drafting: DraftCosts) -> None:
        self.costs = costs
        self.drafting = drafting
        self.credit = FIRST_CREDIT
        self.speedup = FIRST_SPEEDUP  # over plain decoding
        # Decaying sums of drafted tokens. Their ratio corrects a drafter that is too sure, or not sure enough.
        self.accepted = PRIOR_TOKENS
        self.expected = PRIOR_TOKENS
        self._owed_tokens = 0.0  # credited to drafts, but not accepted
        self._drafting_seconds = 0.0  # since the last `record`
        self._cheapest_row_costs: dict[int, float] = {}

    def should_draft(self, sequences: int) -> bool:
        """Whether this round should draft. Ask only once in a round, as this also pays the allowance."""
        costs = self.costs
        self.credit = min(self.credit + ALLOWANCE, MAX_CREDIT)
        rows_are_too_dear = costs.full_pass(2 * sequences) >= MAX_DOUBLING_COST * costs.full_pass(sequences)
        # If making a draft costs nothing, cutting it saves all that a pause would.
        drafts_are_free = not (costs.seconds or self.drafting.denoise)
        return (self.credit >= 0 or drafts_are_free) and not rows_are_too_dear

    def floor(self, sequences: int, rows: int | None = None) -> float:
        """Return the reach probability below which no tokens could pay for their rows, in a pass that has `rows`."""
        rows = rows or sequences
        if rows not in self._cheapest_row_costs:
            self._cheapest_row_costs[rows] = self._cheapest_row_cost(rows)
        return max(MIN_REACH_PROBABILITY, self._cheapest_row_costs[rows] * self._price(sequences))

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

    def step_price(self, sequences: int) -> float:
        """Return the gain that one more step of a drafter's head must bring."""
        return self._price(sequences) * self.drafting.head * self.costs.products(sequences)

    def should_step(self, drafts: Sequence[Draft]) -> bool:
        """Whether one more step of the head pays, by what the drafts may gain beyond the price of their rows."""
        gain = 0.0
        for draft in drafts:
            if draft.growing:
                for reach_probability in draft.expected_reach_probabilities:
                    gain += max(reach_probability - draft.floor, 0)
        return gain > self.step_price(len(drafts))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Time work that is done for drafts outside the backbone's pass. Waiting for a core does not count."""
        started = time.thread_time()
        yield
        self._drafting_seconds += time.thread_time() - started

    def record(self, sequences: int, steps: int, reach_probabilities: list[float], accepted: int) -> None:
        """Learn from a round that took `steps` of a head to draft these tokens, of which `accepted` held."""
        cost = self.costs.full_pass(sequences + len(reach_probabilities)) + self._take_drafting_cost(sequences, steps)
        rounds_spent = cost / self.costs.full_pass(sequences)
        speedup = (1 + accepted / sequences) / rounds_spent
        self.speedup += SPEEDUP_SMOOTHING * (speedup - self.speedup)

        expected = sum(reach_probabilities)
        self.accepted = ACCEPTANCE_DECAY * self.accepted + accepted + PRIOR_TOKENS_PER_ROUND
        self.expected = ACCEPTANCE_DECAY * self.expected + expected + PRIOR_TOKENS_PER_ROUND

        # A draft is credited with what such drafts bring on average, so that a little bad luck does not stop a good
        # drafter. The difference is repaid over the next rounds, so that confidence does not save a wrong one.
        credited = expected * self.accepted / self.expected
        self._owed_tokens += credited - accepted
        repaid = REPAID_SHARE * self._owed_tokens
        self._owed_tokens -= repaid
        rounds_gained = 1 + (credited - repaid) / sequences
        self.credit = max(self.credit + rounds_gained - rounds_spent, -MAX_DEBT)

    def _price(self, sequences: int) -> float:
        """Return the sum of reach probabilities that one unit of cost must buy, to keep up with the recent rounds."""
        tokens_per_cost = max(self.speedup, 1.0) * sequences / self.costs.full_pass(sequences)
        return tokens_per_cost * self.expected / self.accepted

    def _cheapest_row_cost(self, rows: int) -> float:
        """Return the lowest mean cost of any number of further rows.

        The cost curve is straight between its points, so only those need trying.
        """
        pass_cost = self.costs.full_pass
        larger_sizes = [size for size, _ in self.costs.curve if size > rows] or [rows + 1]
        return min((pass_cost(size) - pass_cost(rows)) / (size - rows) for size in larger_sizes)

    def _take_drafting_cost(self, sequences: int, steps: int) -> float:
        """Return what the last drafts cost: by the clock if passes were timed too, and otherwise by the estimates."""
        seconds = self._drafting_seconds
        self._drafting_seconds = 0.0
        if self.costs.seconds:
            return seconds / self.costs.seconds
        denoising = self.drafting.denoise * self.costs.products(self.drafting.rows * sequences)
        return denoising + steps * self.drafting.head * self.costs.products(sequences)
