"""The exact methods: check a draft causally, and keep the agreeing run and one more token.

Autoregression is the check of an empty draft.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .denoiser import TARGET_TEMPERATURE, as_text, next_cue
from .pacing import Costs, Pacer
from .prefix import MASK
from .rows import Row
from .sampling import argmax
from .session import Session
from .structure import Guide

NEXT_CHANCE = 0.7
"""A hopeful guess at the next slot's confidence. A draft that even this can't extend ends without asking the head."""


@dataclass
class Draft:
    """A row's guess at what follows its settled tokens, built from left to right."""

    row: Row
    states: Tensor  # [slots, hidden]
    text: str  # the row and the draft so far, for `next_cue`
    guide: Guide | None
    vocab_size: int
    tokens: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of it holds
    expected: float = 0.0  # tokens

    def extend(self, logits: Tensor, ids: Tensor | None, floor: float) -> bool:
        """Add the best token if it is likely enough, and say whether to go on.

        logits: [classes]. `ids` names their tokens, but for the last class; None means the backbone's vocabulary.
        """
        row, sampler = self.row, self.row.sampler
        named = logits if ids is None else logits[:-1]  # a view
        select = slice(None) if ids is None else ids
        if sampler.temperature:
            logits *= (1.0 if ids is None else TARGET_TEMPERATURE) / max(sampler.temperature, 1e-3)
            named += sampler.noise(len(row.tokens) + len(self.tokens), self.vocab_size, logits.device)[select]
        if self.guide and (forbidden := self.guide.forbidden()) is not None:
            named.masked_fill_(forbidden.to(logits.device)[select], -math.inf)
        best = argmax(named)
        token = best if ids is None else int(ids[best])
        self.chance *= float(logits.softmax(dim=-1)[best])
        if not self.chance >= floor or token in row.repeats([*self.tokens, MASK], len(self.tokens)):
            return False
        picked, forced = self.guide.advance(token, None) if self.guide else ([token], [])
        ended = self.guide.done if self.guide else token in row.options.eos_token_id
        # The check gives the token after the draft for free, so an ending needs no place in it.
        added = [] if ended else (picked + forced)[: len(self.states) - len(self.tokens)]
        self.tokens += added
        self.text += as_text(added)
        self.expected += self.chance * len(added)
        return bool(added) and len(self.tokens) < len(self.states) and self.chance * NEXT_CHANCE >= floor


class Speculation:
    """A round checks the last round's drafts, then makes the next ones."""

    def __init__(self, session: Session, drafting: bool) -> None:
        self.session = session
        self.pacer = Pacer(Costs.of(session.engine)) if drafting else None
        self.drafts: dict[Row, Draft] = {}
        self.steps = 0

    def check(self, rows: list[Row]) -> None:
        session = self.session
        drafts = {row: self.drafts[row].tokens if row in self.drafts else [] for row in rows}
        states = session.read({row: row.context() for row in rows}, drafts)
        kept = {
            row: _verify(row, drafts[row], logits) for row, logits in zip(rows, session.logits(states), strict=True)
        }
        session.keep(kept)
        if self.pacer and self.drafts:
            expected = sum(self.drafts[row].expected for row in rows if row in self.drafts)
            self.pacer.record(len(rows), self.steps, sum(map(len, drafts.values())), expected, sum(kept.values()))

    def round(self, rows: list[Row]) -> None:
        self.check(rows)
        live = [row for row in rows if not row.finish]
        self.drafts = {}
        if live and self.pacer and self.pacer.should_draft(len(live)):
            self.draft(live, self.pacer.floor(len(live)))
        for row in rows:
            row.guesses = self.drafts[row].tokens if row in self.drafts else []
            row.canvas = [MASK] * len(row.guesses)

    def draft(self, rows: list[Row], floor: float) -> None:
        session, denoiser = self.session, self.session.engine.denoiser
        contexts = {row: row.context() for row in rows}
        sizes = {row: min(row.options.block_size, row.room - 1) for row in rows}
        # An adapter's canvas starts with the settled tokens that the backbone has yet to read.
        leads = {row: contexts[row][len(session.held(row)) :] if denoiser else [] for row in rows}
        canvases = {
            row: leads[row] + [MASK] * sizes[row] for row in rows if sizes[row] and (leads[row] or not denoiser)
        }
        if not canvases:
            return
        denoised = session.denoise({row: contexts[row] for row in canvases}, canvases)
        for row, states in zip(canvases, denoised, strict=True):
            guide = row.guide.copy() if row.guide else None
            vocab_size = session.backbone.config.vocab_size
            self.drafts[row] = Draft(row, states[len(leads[row]) :], as_text(contexts[row]), guide, vocab_size)
        growing, self.steps = list(self.drafts.values()), 0
        while growing:
            self.steps += 1
            states = torch.stack([draft.states[len(draft.tokens)] for draft in growing])
            if denoiser:
                cues = torch.tensor([next_cue(draft.text) for draft in growing], device=states.device)
                logits, ids = denoiser.logits(states, cues), list(denoiser.tokens(cues))
            else:
                logits, ids = session.logits([states])[0], [None] * len(growing)
            growing = [draft for i, draft in enumerate(growing) if draft.extend(logits[i], ids[i], floor)]


def _verify(row: Row, draft: list[int], logits: Tensor) -> int:
    """Settle the backbone's picks for as long as the draft foresaw them. Returns how much of the draft held.

    logits: [1 + len(draft), vocabulary]; entry i is for the token after the first i drafted ones.
    """
    held = 0
    while True:
        added = row.accept(row.pick(logits[held]))
        if added != draft[held : held + len(added)]:
            return held
        held += len(added)
        if row.finish or (row.guide and row.guide.paused):
            return held
