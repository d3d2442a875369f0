"""The approximate methods: denoise a block over several passes, and commit its most confident positions in each."""

import math

import torch
from torch import Tensor

from ..model.batch import MASK, upload
from ..model.cues import Cue, as_text, canvas_cues
from .block import Block
from .method import DecodingMethod, Plan, Preview
from .sampling import Pick, read_picks
from .sequence import Sequence


class _Diffusion(DecodingMethod[Block]):
    """A round is one pass over every sequence's block."""

    def _current_block(self, sequence: Sequence) -> Block:
        """The block that the sequence is in, which is a new one once the last is full."""
        block = self.states.get(sequence)
        if block is None or not block.canvas:
            block = self.states[sequence] = Block(sequence, block.draws if block else 0)
        return block

    def _read_picks(self, logits: dict[Block, Tensor], positions: dict[Block, list[int]]) -> dict[Block, list[Pick]]:
        """The picks for each block's `positions`. A block whose sequence fails is left out."""
        tables = {}
        for block in positions:
            with block.sequence.isolated():
                tables[block] = block.picks(logits[block], positions[block])
        return dict(zip(tables, read_picks(list(tables.values())), strict=True))

    def _fill(self, blocks: list[Block], all_logits: Tensor) -> None:
        """Commit what this pass may, from the logits [open positions of all the blocks, vocabulary]."""
        self.counts.denoising_steps += 1
        open_counts = [block.canvas.count(MASK) for block in blocks]
        logits = dict(zip(blocks, all_logits.split(open_counts), strict=True))
        unguided = {block: block.open_positions() for block in blocks if not block.sequence.guide}
        picks = self._read_picks(logits, unguided)
        for block in blocks:
            with block.sequence.isolated():
                if block.sequence.guide:
                    block.commit_run(logits[block])
                elif block in picks:
                    block.commit_surest(logits[block], picks[block])

    def _end_pass(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            with sequence.isolated():
                self.states[sequence].end_pass()

    def preview(self, sequence: Sequence) -> Preview:
        block = self.states[sequence]
        tokens = [
            block.guesses.get(index, sequence.options.padding) if token == MASK else token
            for index, token in enumerate(block.canvas, start=len(sequence.tokens))
        ]
        return Preview(tokens, [token != MASK for token in block.canvas])


class MergedDiffusion(_Diffusion):
    """The backbone itself denoises, and the whole block stays on its canvas until it is full."""

    def plan(self, sequence: Sequence) -> Plan:
        block = self._current_block(sequence)
        return Plan(sequence.context(block.context_end), block.shown())

    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        # The states begin with the context's last token, from which a shifted model predicts the first position.
        first_row = 0 if self.engine.shift else 1
        blocks = [self.states[sequence] for sequence in hidden]
        states = [
            hidden[block.sequence][first_row:][upload(block.open_rows(), self.backend.device)] for block in blocks
        ]
        self._fill(blocks, self.backend.logits(torch.cat(states)))
        self._end_pass(list(hidden))
        return {}


class AdapterDiffusion(_Diffusion):
    """Settled tokens rejoin the context at once. The backbone picks the next position, and the adapter the rest."""

    def plan(self, sequence: Sequence) -> Plan:
        self._current_block(sequence).context_end = len(sequence.tokens)
        return Plan(sequence.context())

    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        """The position next to the context has the backbone's exact distribution, which makes it the surest."""
        blocks = [self.states[sequence] for sequence in hidden if self.states[sequence].canvas[0] == MASK]
        if not blocks:
            return {}
        rows = self.backend.logits(torch.cat([hidden[block.sequence] for block in blocks])).split(1)
        picks = self._read_picks(dict(zip(blocks, rows, strict=True)), {block: [0] for block in blocks})
        for block, (pick,) in picks.items():
            with block.sequence.isolated():
                block.commit(0, pick._replace(confidence=math.inf))
        return {}

    def draft_next(self, sequences: list[Sequence]) -> None:
        blocks = [self.states[sequence] for sequence in sequences if _wants_more(self.states[sequence])]
        if blocks:
            self._fill(blocks, self._denoise(blocks))
        self._end_pass(sequences)

    def _denoise(self, blocks: list[Block]) -> Tensor:
        """The adapter's logits [open positions of all the blocks, vocabulary]."""
        denoiser = self.engine.denoiser
        assert denoiser
        canvases = [block.shown() for block in blocks]
        open_rows = [block.open_rows() for block in blocks]
        cues: list[Cue] = []
        for block, canvas, rows in zip(blocks, canvases, open_rows, strict=True):
            sequence = block.sequence
            context_ids = sequence.ids + sequence.context(block.context_end)[len(sequence.ids) :]
            all_cues = canvas_cues(as_text(context_ids), canvas)
            cues += [all_cues[row] for row in rows]
        caches = [block.sequence.cache for block in blocks if block.sequence.cache]
        states = denoiser.denoise(caches, canvases, open_rows)
        cue_table = upload(cues, self.backend.device)
        return denoiser.network.spread(denoiser.network.logits(states, cue_table), cue_table)


def _wants_more(block: Block) -> bool:
    """Whether the adapter should fill more of the block in this round, after the backbone's pick."""
    sequence = block.sequence
    quota = block.quota()
    if sequence.finish or MASK not in block.canvas or (quota is not None and quota <= 0):
        return False
    return sequence.guide is not None or block.shown()[0] not in sequence.options.eos_token_id
