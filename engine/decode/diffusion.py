"""The approximate methods: denoise a block over several passes, and commit its most confident slots in each."""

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

    def _block(self, sequence: Sequence) -> Block:
        block = self.states.get(sequence)
        if block is None or not block.canvas:
            block = self.states[sequence] = Block(sequence, block.draws if block else 0)
        return block

    def _picks(self, logits: dict[Block, Tensor], slots: dict[Block, list[int]]) -> dict[Block, list[Pick]]:
        tables = {}
        for block, own in slots.items():
            with block.sequence.isolated():
                tables[block] = block.picks(logits[block], own)
        return dict(zip(tables, read_picks(list(tables.values())), strict=True))

    def _fill(self, blocks: list[Block], logits: Tensor) -> None:
        """logits: [open slots of all the blocks, vocabulary]."""
        self.counts.denoising_steps += 1
        own = dict(zip(blocks, logits.split([block.canvas.count(MASK) for block in blocks]), strict=True))
        picks = self._picks(own, {block: block.open_slots() for block in blocks if not block.sequence.guide})
        for block in blocks:
            with block.sequence.isolated():
                if block.sequence.guide:
                    block.commit_run(own[block])
                elif block in picks:
                    block.commit_best(own[block], picks[block])

    def _end_pass(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            with sequence.isolated():
                self.states[sequence].end_pass()

    def preview(self, sequence: Sequence) -> Preview:
        block, padding = self.states[sequence], sequence.options.padding
        slots = enumerate(block.canvas, start=len(sequence.tokens))
        tokens = [block.guesses.get(at, padding) if token == MASK else token for at, token in slots]
        return Preview(tokens, [token != MASK for token in block.canvas])


class MergedDiffusion(_Diffusion):
    """The backbone itself denoises, and the whole block stays on its canvas until it is full."""

    def plan(self, sequence: Sequence) -> Plan:
        block = self._block(sequence)
        return Plan(sequence.context(block.base), block.shown())

    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        blocks, first = [self.states[sequence] for sequence in hidden], 0 if self.engine.shift else 1
        states = [hidden[block.sequence][first:][upload(block.wanted(), self.backend.device)] for block in blocks]
        self._fill(blocks, self.backend.logits(torch.cat(states)))
        self._end_pass(list(hidden))
        return {}


class AdapterDiffusion(_Diffusion):
    """What is settled rejoins the context at once. The backbone then picks the next slot, and the adapter the rest."""

    def plan(self, sequence: Sequence) -> Plan:
        self._block(sequence).base = len(sequence.tokens)
        return Plan(sequence.context())

    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        """The slot next to the context has the backbone's exact distribution, which makes it the surest."""
        if leading := [block for block in map(self.states.__getitem__, hidden) if block.canvas[0] == MASK]:
            logits = self.backend.logits(torch.cat([hidden[block.sequence] for block in leading])).split(1)
            picks = self._picks(dict(zip(leading, logits, strict=True)), {block: [0] for block in leading})
            for block, (pick,) in picks.items():
                with block.sequence.isolated():
                    block.commit(0, pick._replace(confidence=math.inf))
        return {}

    def draft_next(self, sequences: list[Sequence]) -> None:
        denoiser = self.engine.denoiser
        assert denoiser
        if blocks := [block for block in map(self.states.__getitem__, sequences) if _wants_more(block)]:
            canvases, wanted = [block.shown() for block in blocks], [block.wanted() for block in blocks]
            cues: list[Cue] = []
            for block, canvas, own in zip(blocks, canvases, wanted, strict=True):
                sequence = block.sequence
                text = sequence.ids + sequence.context(block.base)[len(sequence.ids) :]
                cues += map(canvas_cues(as_text(text), canvas).__getitem__, own)
            caches = [block.sequence.cache for block in blocks if block.sequence.cache]
            states, known = denoiser.denoise(caches, canvases, wanted), upload(cues, self.backend.device)
            self._fill(blocks, denoiser.network.spread(denoiser.network.logits(states, known), known))
        self._end_pass(sequences)


def _wants_more(block: Block) -> bool:
    sequence, quota = block.sequence, block.quota()
    if sequence.finish or MASK not in block.canvas or (quota is not None and quota <= 0):
        return False
    return sequence.guide is not None or block.shown()[0] not in sequence.options.eos_token_id
