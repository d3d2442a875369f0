"""How much to draft, from the costs of passes and drafts, and the acceptance so far."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

from ..backends.base import PassCosts
from .draft import Draft

LEAST_CHANCE = 0.03

# Drafting stops while it is in debt. These are in rounds of plain decoding.
ALLOWANCE = 0.005
"""What drafts may lose in a round, on average, for the sake of noticing when they would win again."""
FIRST_CREDIT, MOST_CREDIT, MOST_DEBT = 0.8, 4.0, 0.5
SETTLED = 0.1
"""The part of the tokens that were credited, and never came, that a round takes back."""


@dataclass(frozen=True)
class DraftCosts:
    """In units of one pass of the backbone over a single token."""

    denoise: float = 1.0  # the drafter's pass
    rows: int = 3  # that a sequence has in it
    head: float = 0.0  # a step after it


def chances_of(drafts: Sequence[Draft]) -> list[float]:
    return [node.chance for draft in drafts for node in draft.nodes]


class Pacer:
    """A chance is the drafter's confidence that a drafted token will be reached, and hold."""

    def __init__(self, costs: PassCosts, drafting: DraftCosts) -> None:
        self.costs, self.drafting = costs, drafting
        self.speedup = 1.4  # over plain decoding, as a running mean
        self.accepted = self.expected = 4.0  # drafted tokens, with a prior that the drafter is calibrated
        self.credit = FIRST_CREDIT
        self._shortfall = 0.0  # tokens credited, less those accepted
        self._worked = 0.0  # seconds on drafts, since the last record
        self._row_costs: dict[int, float] = {}

    def _price(self, sequences: int) -> float:
        """The sum of chances that one unit of cost must buy, to keep up with the rounds so far."""
        rate = max(self.speedup, 1.0) * sequences / self.costs.full_pass(sequences)
        return rate * self.expected / self.accepted

    def floor(self, sequences: int, rows: int | None = None) -> float:
        """The chance under which no number of tokens could pay for their rows, in a pass that has `rows` already."""
        rows = rows or sequences
        if rows not in self._row_costs:  # the curve is straight between its points, so the least mean is at one
            ends, cost = [end for end, _ in self.costs.curve if end > rows] or [rows + 1], self.costs.full_pass
            self._row_costs[rows] = min((cost(end) - cost(rows)) / (end - rows) for end in ends)
        return max(LEAST_CHANCE, self._row_costs[rows] * self._price(sequences))

    def best_cut(self, sequences: int, chances: list[float]) -> tuple[float, float]:
        """What checking the likeliest tokens gains at best, less its price, and the least chance among them."""
        price, ranked = self._price(sequences), sorted(chances, reverse=True)
        gains = enumerate(zip(accumulate(ranked, initial=0.0), [math.inf, *ranked], strict=True))
        return max((gain - price * self.costs.full_pass(sequences + n), least) for n, (gain, least) in gains)

    def step_price(self, sequences: int) -> float:
        """The sum of chances that one more step of a head must buy."""
        return self._price(sequences) * self.drafting.head * self.costs.products(sequences)

    def should_step(self, drafts: Sequence[Draft]) -> bool:
        """Whether that step pays, by what the growing drafts hope to add beyond the price of their rows."""
        hopes = (hope - draft.floor for draft in drafts if draft.growing for hope in draft.hopes)
        return sum(max(hope, 0) for hope in hopes) > self.step_price(len(drafts))

    def should_draft(self, sequences: int) -> bool:
        """Ask once in a round."""
        self.credit, costs = min(self.credit + ALLOWANCE, MOST_CREDIT), self.costs
        dear = costs.full_pass(2 * sequences) >= 1.9 * costs.full_pass(sequences)  # even sure drafts gain nothing
        free = not (costs.seconds or self.drafting.denoise)  # the cut then saves all that a pause would
        return (self.credit >= 0 or free) and not dear

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around all that is done for drafts outside the backbone's pass. Waiting for a core does not count."""
        started = time.thread_time()
        yield
        self._worked += time.thread_time() - started

    def _drafting(self, sequences: int, steps: int) -> float:
        """What the last drafts cost: by the clock where passes were timed too, and elsewhere by the estimates."""
        costs, own, worked, self._worked = self.costs, self.drafting, self._worked, 0.0
        if costs.seconds:
            return worked / costs.seconds
        return own.denoise * costs.products(own.rows * sequences) + steps * own.head * costs.products(sequences)

    def record(self, sequences: int, steps: int, chances: list[float], accepted: int) -> None:
        """A round made `steps` head steps to draft tokens with these chances, of which `accepted` held."""
        spent = self.costs.full_pass(sequences + len(chances)) + self._drafting(sequences, steps)
        rounds = spent / self.costs.full_pass(sequences)
        self.speedup += 0.1 * ((1 + accepted / sequences) / rounds - self.speedup)
        self.accepted = 0.95 * self.accepted + accepted + 0.2
        self.expected = 0.95 * self.expected + sum(chances) + 0.2
        # Drafts are credited with what such drafts bring on average, so that a little bad luck does not stop good ones.
        usual = sum(chances) * self.accepted / self.expected
        self._shortfall += usual - accepted
        self._shortfall -= (settled := SETTLED * self._shortfall)
        self.credit = max(self.credit + 1 + (usual - settled) / sequences - rounds, -MOST_DEBT)
