"""Drafts from a merged checkpoint, whose backbone was itself trained to fill a canvas."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from ..backends.base import Backend
from ..model.batch import MASK, Segment
from .base import Drafter
from .draft import Draft, rank
from .pacing import DraftCosts, Pacer


class MergedDrafter(Drafter):
    """With `shift`, the token at a canvas position is predicted by the row before it."""

    kind = "merged"
    costs = DraftCosts()
    full_depth = True

    def __init__(self, backend: Backend, shift: bool) -> None:
        self.backend = backend
        self.shift = int(shift)

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        shortlists = iter(rank(self.backend.logits(self._denoise(drafts))).tolist())  # one read for all drafts
        for draft in drafts:
            block = enumerate(islice(shortlists, draft.limit))
            draft.follow([draft.judge(shortlist, depth) for depth, shortlist in block])

    def _denoise(self, drafts: Sequence[Draft]) -> Tensor:
        """Read and commit each draft's unread tokens, and return the states of a canvas of masks after them."""
        unread_counts = [len(draft.unread) for draft in drafts]
        segments = [Segment(draft.cache, draft.unread + [MASK] * draft.limit, canvas=draft.limit) for draft in drafts]
        output = self.backend.forward(self.backend.batch(segments))
        states = []
        for index, draft in enumerate(drafts):
            states.append(output.hidden(index, unread_counts[index] - self.shift)[: draft.limit])
        output.commit([list(range(count)) for count in unread_counts])
        return torch.cat(states)
