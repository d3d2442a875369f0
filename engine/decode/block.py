"""A block of the approximate methods: which of its positions are filled, and how many the next pass must fill."""

from collections.abc import Iterable

from torch import Tensor

from ..model.batch import MASK
from .sampling import Pick, read_picks
from .sequence import Sequence


class Block:
    """The next tokens of a sequence, which several passes fill in any order.

    Filling a position is called committing it. The committed run at the left edge is settled: it moves to the
    sequence's tokens, and the rest is `canvas`. A position counts within the canvas, and an index within the answer.
    """

    def __init__(self, sequence: Sequence, draws: int = 0) -> None:
        options = sequence.options
        guide = sequence.guide
        self.sequence = sequence
        self.start = len(sequence.tokens)
        self.context_end = self.start  # the answer's tokens before this are read causally, and the rest as canvas
        self.section = guide.section if guide else 0
        self.size = min(options.block_size, sequence.room)
        if guide:
            self.size = min(self.size, guide.slot_room())
        self.canvas = [MASK] * self.size
        self.scheduled_passes = min(options.steps, self.size)
        self.passes_done = 0
        can_reopen = options.method == "threshold" or self.scheduled_passes > 1
        self.to_reopen = int(options.remask_low_conf * self.size) if can_reopen else 0
        self.is_last_pass = False  # after a reopening, one pass fills all that is open
        self.pass_has_committed = False
        self.draws = draws  # each pick has noise of its own, so that a position that is tried again has new luck
        self.confidences: dict[int, float] = {}  # by index, as they were at the commit
        self.guesses: dict[int, int] = {}  # by index, the last pass's picks

    def open_positions(self) -> list[int]:
        return [position for position, token in enumerate(self.canvas) if token == MASK]

    def shown(self) -> list[int]:
        """The canvas as the model sees it, between the settled tokens that it still holds and any fixed text."""
        guide = self.sequence.guide
        fixed_text = guide.text_after(len(self.canvas)) if guide else []
        return self.sequence.tokens[self.context_end :] + self.canvas + fixed_text

    def open_rows(self) -> list[int]:
        """The open positions, counted within `shown`."""
        settled = len(self.sequence.tokens) - self.context_end
        return [settled + position for position in self.open_positions()]

    def quota(self) -> int | None:
        """How many more positions this pass must commit, or None where confidence decides."""
        open_count = self.canvas.count(MASK)
        if self.is_last_pass:
            return open_count
        if self.sequence.options.method == "threshold":
            return None
        passes_after_this = max(self.scheduled_passes - self.passes_done - 1, 0)
        return open_count - self.size * passes_after_this // self.scheduled_passes

    def picks(self, logits: Tensor, positions: list[int]) -> Tensor:
        """A table of picks for open positions, from their logits [len(positions), vocabulary]."""
        sequence = self.sequence
        draws = [self.draws + 1 + offset for offset in range(len(positions))]
        self.draws += len(positions)
        scores = sequence.process_logits(logits, sequence.tokens, self.canvas, positions, self.context_end)
        return sequence.picks(logits, scores, draws)

    def _pick(self, logits: Tensor, position: int) -> Pick:
        ((pick,),) = read_picks([self.picks(logits[None], [position])])
        return pick

    def commit(self, position: int, pick: Pick) -> None:
        sequence = self.sequence
        token = sequence.take(pick)
        self.pass_has_committed = True
        if not sequence.guide:
            self.canvas[position] = token
            self.confidences[len(sequence.tokens) + position] = pick.confidence
            return
        # A guide works from left to right, so the position is 0, and its token is settled at once.
        sequence.accept(token)
        has_ended = not sequence.live or sequence.guide.section != self.section
        self.canvas = [] if has_ended else [MASK] * (self.start + self.size - len(sequence.tokens))

    def commit_surest(self, logits: Tensor, picks: list[Pick]) -> None:
        """Commit the surest of the open positions, whose logits and picks these are."""
        sequence = self.sequence
        positions = self.open_positions()
        self._note_guesses(positions, (pick.token for pick in picks))
        count = self.quota()
        if count is None:
            count = sum(pick.confidence >= sequence.options.threshold for pick in picks)
            if not self.pass_has_committed:
                count = max(count, 1)
        surest_first = sorted(range(len(picks)), key=lambda row: -picks[row].confidence)  # ties go to the left
        for row in surest_first[:count]:
            pick = picks[row]
            # What this very pass has committed may have made the pick a repeat.
            if pick.token in sequence.banned_repeats(sequence.tokens, self.canvas, positions[row]):
                pick = self._pick(logits[row], positions[row])
            self.commit(positions[row], pick)

    def commit_run(self, logits: Tensor) -> None:
        """Commit from the left edge on. Under a guide, a token is only known to be valid after those before it."""
        sequence = self.sequence
        first_index = len(sequence.tokens)
        self._note_guesses(range(len(logits)), logits.argmax(dim=1).tolist())
        while self.canvas:
            pick = self._pick(logits[len(sequence.tokens) - first_index], 0)
            quota = self.quota()
            has_enough = pick.confidence < sequence.options.threshold if quota is None else quota <= 0
            if has_enough and self.pass_has_committed:
                return
            self.commit(0, pick)

    def _note_guesses(self, positions: Iterable[int], tokens: Iterable[int]) -> None:
        settled = len(self.sequence.tokens)
        self.guesses = {settled + position: token for position, token in zip(positions, tokens, strict=True)}

    def end_pass(self) -> None:
        """Settle the committed run at the left edge, unless some of it may yet be reopened."""
        sequence = self.sequence
        self.passes_done += 1
        self.pass_has_committed = False
        if self.to_reopen and not self._has_reached_eos():
            if not self._is_time_to_reopen():
                return
            self._reopen_weakest()
        while self.canvas and self.canvas[0] != MASK and not sequence.finish:
            sequence.accept(self.canvas.pop(0))

    def _has_reached_eos(self) -> bool:
        left_run = self.canvas[: self.canvas.index(MASK)] if MASK in self.canvas else self.canvas
        return not set(left_run).isdisjoint(self.sequence.options.eos_token_id)

    def _is_time_to_reopen(self) -> bool:
        """That is once the canvas is full, or before the last pass of a schedule."""
        if MASK not in self.canvas:
            return True
        return self.sequence.options.method == "steps" and self.passes_done >= self.scheduled_passes - 1

    def _reopen_weakest(self) -> None:
        weakest_first = sorted(self.confidences, key=lambda index: (self.confidences[index], index))
        for index in weakest_first[: self.to_reopen]:
            position = index - len(self.sequence.tokens)
            self.guesses[index] = self.canvas[position]
            self.canvas[position] = MASK
        self.to_reopen = 0
        self.is_last_pass = True
