"""Drafts that need no training: copies from the text so far, and what the backbone ranked first after similar text."""

from collections.abc import Hashable, Sequence
from heapq import heappop, heappush

from ..backends.base import Backend
from ..model.batch import ROOT, ForwardOutput
from ..model.cache import SequenceCache
from .base import Drafter
from .draft import Draft, as_candidates
from .history import TOP_TOKENS, History
from .memory import Memory, SharedMemory
from .pacing import DraftCosts, Pacer

CONTEXT = "context"
DRAFT_LENGTH = 12
"""The context drafter's default `block_size`."""


class ContextDrafter(Drafter):
    """Drafts alone, or around a `trained` drafter, whose guesses then share a tree with its own."""

    kind = CONTEXT
    costs = DraftCosts(denoise=0, rows=1)
    denoises = False
    top_tokens = TOP_TOKENS

    def __init__(self, backend: Backend, trained: Drafter | None = None) -> None:
        self.trained = trained
        self.memory = SharedMemory()
        # On other backends a pass's shape can flip a near-tie, so with a lasting memory a call would not repeat.
        self._memory_lasts = backend.invariant
        if trained:
            self.kind = trained.kind
            self.costs = trained.costs
            self.weights = trained.weights
            self.denoises = trained.denoises
            self.observes = trained.observes
            # A round may read an accelerator twice, and the trained drafter takes the second read.
            self.top_tokens = TOP_TOKENS if backend.reads_are_free else 0

    def observe(self, output: ForwardOutput) -> None:
        if self.trained:
            self.trained.observe(output)

    def finish_observing(self, caches: Sequence[SequenceCache]) -> None:
        if self.trained:
            self.trained.finish_observing(caches)

    def can_draft(self, draft: Draft) -> bool:
        return not self.trained or self.trained.can_draft(draft)

    def history(self, sampled: bool, private: bool, scope: Hashable = None) -> History:
        if private or not self._memory_lasts:
            return History(Memory(), sampled)
        return History(self.memory.of(scope), sampled)

    def forget(self) -> None:
        self.memory = SharedMemory()

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        if self.trained:
            self.trained.grow(drafts, pacer)
        trees = []
        for draft in drafts:
            if not draft.history:
                continue
            draft.history.catch_up(draft.context)
            if draft.spare:
                draft.history.trained_guesses = draft.take_confidences()
                trees.append(draft)
            elif not self.trained:
                _grow_line(draft, draft.history)
        _grow_trees(trees, pacer, len(drafts))


def _grow_line(draft: Draft, history: History) -> None:
    while draft.growing:
        confidences = history.guess(draft.line, draft.noise)
        forbidden = draft.forbidden(draft.line) if confidences else None
        if forbidden is not None:
            confidences = {token: confidence for token, confidence in confidences.items() if not forbidden[token]}
        draft.extend(as_candidates(confidences))


def _grow_trees(drafts: Sequence[Draft], pacer: Pacer, sequences: int) -> None:
    """Grow the empty drafts best first, all from one frontier, until no further token could pay for its row."""
    # A heap of (negated reach probability, the draft's index, the parent node, its branch, the token).
    frontier: list[tuple[float, int, int, str, int]] = []

    def offer_children(draft_index: int, node: int, branch: str, node_probability: float) -> None:
        draft = drafts[draft_index]
        assert draft.history
        for token, confidence in draft.history.guess(branch, draft.noise).items():
            reach_probability = node_probability * confidence
            if reach_probability > draft.floor:
                heappush(frontier, (-reach_probability, draft_index, node, branch, token))

    for draft_index in range(len(drafts)):
        offer_children(draft_index, ROOT, "", 1.0)
    rows = sequences
    while frontier:
        negated_probability, draft_index, parent, branch, token = heappop(frontier)
        reach_probability = -negated_probability
        if reach_probability <= pacer.floor(sequences, rows):
            return
        draft = drafts[draft_index]
        extended = draft.add(parent, branch, token, reach_probability) if len(draft.nodes) < draft.size else None
        if extended:
            rows += len(extended) - len(branch)
            if len(extended) < draft.limit:
                offer_children(draft_index, len(draft.nodes) - 1, extended, reach_probability)
