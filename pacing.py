"""How long a draft should be, from a cost model and the acceptance so far. With no clock in it, a call repeats."""

from dataclasses import dataclass

from .session import Engine

LONGEST_PAUSE = 32


@dataclass(frozen=True)
class Costs:
    """In units of one full pass over a single token."""

    row: float  # one more token in a full pass
    denoise: float  # a denoising pass
    head: float  # turning one slot of every row into a token

    @classmethod
    def of(cls, engine: Engine) -> "Costs":
        backbone = engine.path.backbone
        # A CPU's arithmetic stops hiding behind its memory reads after a few rows. The other figure is a guess.
        row = 0.07 if backbone.device.type == "cpu" else 0.01
        if backbone.sparse:  # each token wakes experts of its own
            row += 0.45 * len(backbone.sparse) / len(backbone.layers)
        if not engine.path.reuses_prefix or backbone.dispatched:
            row = 0.01
        if engine.denoiser is None:
            return cls(row, denoise=1.0, head=0.0)
        return cls(row, denoise=0.07, head=0.045)

    def full_pass(self, tokens: int) -> float:
        return 1 + self.row * (tokens - 1)


class Pacer:
    def __init__(self, costs: Costs) -> None:
        self.costs = costs
        self.speedup = 1.4  # over plain decoding, as a running mean
        self.accepted = self.expected = 4.0  # drafted tokens, with a prior that the denoiser is calibrated
        self.pause, self.next_pause = 0, 2

    def floor(self, rows: int) -> float:
        """The denoiser's confidence at which one more drafted token just pays for its place in the pass."""
        rate = max(self.speedup, 1.0) * rows / self.costs.full_pass(rows)
        return rate * self.costs.row * self.expected / self.accepted

    def should_draft(self, rows: int) -> bool:
        if self.pause:
            self.pause -= 1
            return False
        return rows * self.costs.row / self.costs.full_pass(rows) < 0.9

    def record(self, rows: int, steps: int, drafted: int, expected: float, accepted: int) -> None:
        """A round made `steps` head steps to draft `drafted` tokens, of which `accepted` held."""
        costs = self.costs
        spent = costs.full_pass(rows + drafted) + costs.denoise + steps * costs.head
        speedup = (rows + accepted) / rows * costs.full_pass(rows) / spent
        self.speedup += 0.1 * (speedup - self.speedup)
        self.accepted = 0.95 * self.accepted + accepted + 0.2
        self.expected = 0.95 * self.expected + expected + 0.2
        if self.speedup < 1 and speedup < 1:  # drafts are losing: try again later, and ever more rarely
            self.pause, self.next_pause = self.next_pause, min(2 * self.next_pause, LONGEST_PAUSE)
        elif self.speedup >= 1:
            self.next_pause = 2
