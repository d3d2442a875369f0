"""Growing a draft with an adapter's head, likeliest node first. `csrc/trees.c` does the same without a guide."""

from typing import NamedTuple

from ..model.batch import ROOT
from ..model.cues import Cue, as_text, copy_cues
from .draft import ALTERNATIVES, Candidates, Draft, expected_confidence

NODES_PER_STEP = 3
"""A step of the head finds the children of so many of a draft's nodes."""
GAIN_DEPTH = 3
"""A step's gain is estimated so many tokens deep."""


class _OpenNode(NamedTuple):
    """A node whose children are still to be found."""

    node: int
    reach_probability: float
    child_confidence: float  # that its best child is expected to have

    @property
    def child_probability(self) -> float:
        return self.reach_probability * self.child_confidence


class HeadRow(NamedTuple):
    """A row of the head's step, which predicts the token after `branch`."""

    branch: str
    cue: Cue


class Growth:
    """One draft while it grows. A step is `plan_rows`, the head's run, and `add_children` for each row in turn."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._text = as_text(draft.context)
        self._open = {"": _OpenNode(ROOT, 1.0, 1.0)}  # by branch
        self._capacity = (1 + ALTERNATIVES) * draft.limit

    def plan_rows(self) -> list[HeadRow]:
        """Choose the next step's rows.

        The head's weights cost more to read than to use, so a step takes several nodes. It also looks ahead along the
        first node's copy, and the longer that one's match is, the further it looks.
        """
        rows: list[HeadRow] = []
        for branch in self._promising_branches()[:NODES_PER_STEP]:
            lookahead = 1 if rows else self.draft.limit - len(branch)
            for cue in copy_cues(self._text + branch, lookahead):
                rows.append(HeadRow(branch, cue))
                branch += chr(max(cue.copy, 0))
        return rows

    def is_open(self, branch: str) -> bool:
        """Whether a planned row is of use. One that looked ahead is only if its copy has become a node."""
        return branch in self._open

    def add_children(self, branch: str, candidates: Candidates) -> None:
        draft = self.draft
        parent = self._open.pop(branch)
        most_children = min(1 + ALTERNATIVES if draft.spare else 1, self._capacity - len(draft.nodes))
        for token, confidence in list(zip(*candidates, strict=True))[: max(most_children, 0)]:
            reach_probability = parent.reach_probability * confidence
            child = draft.add(parent.node, branch, int(token), reach_probability)
            if child and len(child) < draft.limit:
                self._open[child] = _OpenNode(len(draft.nodes) - 1, reach_probability, expected_confidence(confidence))

    def expected_gain(self) -> float:
        """The reach probability that one more step may gain, beyond what only pays for the new nodes' rows."""
        branches = self._promising_branches()
        if not branches:
            return 0.0
        _, reach_probability, confidence = self._open[branches[0]]
        reach_probabilities = [reach_probability * confidence**ahead for ahead in range(1, GAIN_DEPTH + 1)]
        return sum(max(probability - self.draft.floor, 0) for probability in reach_probabilities)

    def _promising_branches(self) -> list[str]:
        """The open nodes whose best child is expected to pay for its row, the most promising first."""
        if len(self.draft.nodes) >= self._capacity:
            return []
        branches = [branch for branch, node in self._open.items() if node.child_probability > self.draft.floor]
        return sorted(branches, key=lambda branch: -self._open[branch].child_probability)
