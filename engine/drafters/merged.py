"""Drafts from a merged checkpoint, whose backbone was itself trained to fill a canvas."""

from collections.abc import Sequence

import torch

from ..backends.base import Backend
from ..model.batch import MASK, Segment
from .base import Drafter
from .draft import Draft, rank, sampling_inputs
from .pacing import DraftCosts, Pacer


class MergedDrafter(Drafter):
    """With `shift`, slot i is read from row i - 1."""

    kind = "merged"
    costs = DraftCosts()
    full_depth = True

    def __init__(self, backend: Backend, shift: bool) -> None:
        self.backend, self.shift = backend, int(shift)

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        backend, unread, ranked = self.backend, [len(draft.unread) for draft in drafts], []
        segments = [Segment(draft.cache, draft.unread + [MASK] * draft.limit, canvas=draft.limit) for draft in drafts]
        output = backend.forward(backend.batch(segments))
        states = [output.hidden(i, unread[i] - self.shift)[: draft.limit] for i, draft in enumerate(drafts)]
        output.commit([list(range(count)) for count in unread])
        limits = [draft.limit for draft in drafts]
        for draft, logits in zip(drafts, backend.logits(torch.cat(states)).split(limits), strict=True):
            if noisy := sampling_inputs([draft], draft.limit, backend.device):
                logits = logits * noisy[0] + noisy[1][0]
            ranked.append(rank(logits))
        blocks = iter(torch.cat(ranked).tolist())
        for draft in drafts:
            draft.follow([next(blocks) for _ in range(draft.limit)])
