"""Drafts that need no training: copies from the text so far, and what the backbone ranked first after like text."""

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
"""The default `block_size`."""


class ContextDrafter(Drafter):
    """Alone, or around a `trained` drafter, whose guesses then share a tree with its own."""

    kind = CONTEXT
    costs = DraftCosts(denoise=0, rows=1)
    denoises = False
    ranks = TOP_TOKENS

    def __init__(self, backend: Backend, trained: Drafter | None = None) -> None:
        self.trained, self.memory = trained, SharedMemory()
        # Elsewhere a pass's shape can flip a near-tie, so a call would no longer repeat after another.
        self._remembers = backend.invariant
        if trained:
            self.kind, self.costs, self.weights = trained.kind, trained.costs, trained.weights
            self.denoises, self.observes = trained.denoises, trained.observes
            self.ranks = TOP_TOKENS if backend.reads_are_free else 0  # its draft is a round's second read

    def observe(self, output: ForwardOutput) -> None:
        if self.trained:
            self.trained.observe(output)

    def can_draft(self, draft: Draft) -> bool:
        return not self.trained or self.trained.can_draft(draft)

    def history(self, sampled: bool, private: bool, scope: Hashable = None) -> History:
        return History(self.memory.of(scope) if self._remembers and not private else Memory(), sampled)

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
            if draft.spare and not draft.guide:  # a guide's mask is too dear to make for every branch
                draft.history.trained_guesses = draft.take_confidences()
                trees.append(draft)
            elif not self.trained:
                _grow_line(draft, draft.history)
        _grow_trees(trees, pacer, len(drafts))


def _grow_line(draft: Draft, history: History) -> None:
    while draft.growing:
        ranked = sorted(history.guess(as_text(draft.line)).items(), key=lambda item: -item[1])
        if ranked and draft.guide and (forbidden := draft.guide.forbidden()) is not None:
            ranked = [item for item in ranked if not forbidden[item[0]]]
        if not ranked:
            return
        draft.extend(list(zip(*ranked, strict=True)))


def _grow_trees(drafts: Sequence[Draft], pacer: Pacer, sequences: int) -> None:
    """Rebuild the drafts best first, all from one frontier, until no further token could pay for its row."""
    frontier: list[tuple[float, int, int, str]] = []  # minus the chance, the draft, the parent, and the branch

    def expand(index: int, node: int, branch: str, chance: float) -> None:
        draft = drafts[index]
        assert draft.history
        offers = draft.history.guess(branch)
        banned = draft.banned([*map(ord, branch)]) if draft.banned and offers else ()
        for token, confidence in offers.items():
            if chance * confidence > draft.floor and token not in draft.eos and token not in banned:
                heappush(frontier, (-chance * confidence, index, node, branch + chr(token)))

    for index in range(len(drafts)):
        expand(index, ROOT, "", 1.0)
    rows = sequences
    while frontier and -frontier[0][0] > pacer.floor(sequences, rows):
        doubt, index, parent, branch = heappop(frontier)
        draft = drafts[index]
        if len(draft.nodes) < draft.size:
            draft.nodes.append(Node(ord(branch[-1]), parent, -doubt))
            rows += 1
            if len(branch) < draft.limit:
                expand(index, len(draft.nodes) - 1, branch, -doubt)
