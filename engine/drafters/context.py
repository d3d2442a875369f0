"""Drafts that need no training: copies from the text so far, and what the backbone ranked first after similar text."""

from collections.abc import Hashable, Sequence
from heapq import heappop, heappush

from ..backends.base import Backend
from ..model.batch import ROOT, ForwardOutput
from ..model.cues import as_text
from .base import Drafter
from .draft import Draft, Node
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
            if draft.spare and not draft.guide:  # a guide's mask costs too much to make for every branch
                draft.history.trained_guesses = draft.take_confidences()
                trees.append(draft)
            elif not self.trained:
                _grow_line(draft, draft.history)
        _grow_trees(trees, pacer, len(drafts))


def _grow_line(draft: Draft, history: History) -> None:
    while draft.growing:
        confidences = history.guess(as_text(draft.line))
        tokens = sorted(confidences, key=confidences.__getitem__, reverse=True)
        forbidden = draft.guide.forbidden() if tokens and draft.guide else None
        if forbidden is not None:
            tokens = [token for token in tokens if not forbidden[token]]
        if not tokens:
            return
        draft.extend([tokens, [confidences[token] for token in tokens]])


def _grow_trees(drafts: Sequence[Draft], pacer: Pacer, sequences: int) -> None:
    """Grow the empty drafts best first, all from one frontier, until no further token could pay for its row."""
    # A heap of (negated reach probability, the draft's index, the parent node, the branch), so the likeliest is first.
    frontier: list[tuple[float, int, int, str]] = []

    def offer_children(draft_index: int, node: int, branch: str, node_probability: float) -> None:
        draft = drafts[draft_index]
        assert draft.history
        confidences = draft.history.guess(branch)
        banned = draft.banned(list(map(ord, branch))) if draft.banned and confidences else ()
        for token, confidence in confidences.items():
            reach_probability = node_probability * confidence
            if reach_probability > draft.floor and token not in draft.eos and token not in banned:
                heappush(frontier, (-reach_probability, draft_index, node, branch + chr(token)))

    for draft_index in range(len(drafts)):
        offer_children(draft_index, ROOT, "", 1.0)
    rows = sequences
    while frontier:
        negated_probability, draft_index, parent, branch = heappop(frontier)
        reach_probability = -negated_probability
        if reach_probability <= pacer.floor(sequences, rows):
            return
        draft = drafts[draft_index]
        if len(draft.nodes) < draft.size:
            draft.nodes.append(Node(ord(branch[-1]), parent, reach_probability))
            rows += 1
            if len(branch) < draft.limit:
                offer_children(draft_index, len(draft.nodes) - 1, branch, reach_probability)
