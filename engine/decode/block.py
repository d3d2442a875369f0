"""A block of the approximate methods: which of its slots are filled, and how many the next pass owes."""

from collections.abc import Iterable

from torch import Tensor

from ..model.batch import MASK
from .sampling import Pick, read_picks
from .sequence import Sequence


class Block:
    """Its settled left edge has moved to the sequence's tokens, and the rest is `canvas`."""

    def __init__(self, sequence: Sequence, draws: int = 0) -> None:
        o, guide = sequence.options, sequence.guide
        self.sequence, self.start, self.section = sequence, len(sequence.tokens), guide.section if guide else 0
        self.base = self.start  # the tokens before this one are in the context, and the rest on the model's canvas
        self.size = min(o.block_size, sequence.room, guide.slot_room() if guide else sequence.room)
        self.canvas = [MASK] * self.size
        self.passes, self.step = min(o.steps, self.size), 0  # on the schedule of `steps`
        self.to_reopen = int(o.remask_low_conf * self.size) if o.method == "threshold" or self.passes > 1 else 0
        self.owes_one = True  # this pass has committed nothing yet
        self.draws = draws  # each pick has noise of its own: a slot that is tried again must not keep its luck
        self.confidences: dict[int, float] = {}  # position in the output -> when committed
        self.guesses: dict[int, int] = {}  # position in the output -> the last pass's pick

    def open_slots(self) -> list[int]:
        return [slot for slot, token in enumerate(self.canvas) if token == MASK]

    def shown(self) -> list[int]:
        """The canvas as the model sees it."""
        guide = self.sequence.guide
        return self.sequence.tokens[self.base :] + self.canvas + (guide.text_after(len(self.canvas)) if guide else [])

    def wanted(self) -> list[int]:
        """The open slots, as they count in `shown`."""
        return [len(self.sequence.tokens) - self.base + slot for slot in self.open_slots()]

    def quota(self) -> int | None:
        """How many more slots this pass must commit; None where confidence decides."""
        if self.sequence.options.method == "threshold" and self.step < self.passes + self.size:
            return None
        return self.canvas.count(MASK) - self.size * max(self.passes - self.step - 1, 0) // self.passes

    def picks(self, logits: Tensor, slots: list[int]) -> Tensor:
        """A table of picks for open slots, from their logits [len(slots), vocabulary]."""
        sequence, first = self.sequence, self.draws + 1
        self.draws += len(slots)
        scores = sequence.process_logits(logits, sequence.tokens, self.canvas, slots, self.base)
        return sequence.picks(logits, scores, list(range(first, self.draws + 1)))

    def _pick(self, logits: Tensor, slot: int) -> Pick:
        return read_picks([self.picks(logits[None], [slot])])[0][0]

    def commit(self, slot: int, pick: Pick) -> None:
        sequence, token, self.owes_one = self.sequence, self.sequence.take(pick), False
        if not sequence.guide:
            self.canvas[slot] = token
            self.confidences[len(sequence.tokens) + slot] = pick.confidence
            return
        sequence.accept(token)  # a guide works from left to right, so `slot` is 0, and it settles at once
        ended = not sequence.live or sequence.guide.section != self.section
        self.canvas = [] if ended else [MASK] * (self.start + self.size - len(sequence.tokens))

    def _guess(self, slots: Iterable[int], tokens: Iterable[int]) -> None:
        self.guesses = {len(self.sequence.tokens) + slot: token for slot, token in zip(slots, tokens, strict=True)}

    def commit_best(self, logits: Tensor, picks: list[Pick]) -> None:
        """Commit the surest of the open slots, whose logits and picks these are."""
        sequence, slots, quota = self.sequence, self.open_slots(), self.quota()
        self._guess(slots, (pick.token for pick in picks))
        if quota is None:
            quota = max(sum(pick.confidence >= sequence.options.threshold for pick in picks), self.owes_one)
        for i in sorted(range(len(slots)), key=lambda i: -picks[i].confidence)[:quota]:  # stable, so ties go left
            clashes = picks[i].token in sequence.banned_repeats(
                sequence.tokens, self.canvas, slots[i]
            )  # with this very pass
            self.commit(slots[i], self._pick(logits[i], slots[i]) if clashes else picks[i])

    def commit_run(self, logits: Tensor) -> None:
        """Under a guide a token is only known to be valid after those before it, so a pass commits a run."""
        sequence, first = self.sequence, len(self.sequence.tokens)
        self._guess(range(len(logits)), logits.argmax(dim=1).tolist())
        while self.canvas:
            pick, quota = self._pick(logits[len(sequence.tokens) - first], 0), self.quota()
            if not self.owes_one and (pick.confidence < sequence.options.threshold if quota is None else quota <= 0):
                return
            self.commit(0, pick)

    def _reopen(self) -> None:
        weakest = sorted(self.confidences, key=lambda at: (self.confidences[at], at))[: self.to_reopen]
        for at in weakest:
            self.guesses[at] = self.canvas[at - len(self.sequence.tokens)]
            self.canvas[at - len(self.sequence.tokens)] = MASK
        self.to_reopen = 0
        self.step = self.passes + self.size  # beyond any schedule: the next pass is the last

    def end_pass(self) -> None:
        self.step, self.owes_one, sequence = self.step + 1, True, self.sequence
        filled = self.canvas[: self.canvas.index(MASK)] if MASK in self.canvas else self.canvas
        if self.to_reopen and not set(filled) & set(sequence.options.eos_token_id):
            if MASK in self.canvas and (sequence.options.method == "threshold" or self.step < self.passes - 1):
                return  # any slot may yet be reopened, so nothing is settled
            self._reopen()
        while self.canvas and self.canvas[0] != MASK and not sequence.finish:
            sequence.accept(self.canvas.pop(0))
