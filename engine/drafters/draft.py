"""A draft: a tree of guesses at what follows a sequence.

A guess's *confidence* is the probability that it holds if all its ancestors do. Its *reach probability* is the product
of the confidences from the root down to it, and so the probability that verifying the draft accepts it. A *branch* is
the tokens on that way, as a string with one character for each.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.batch import ROOT
from ..model.cache import SequenceCache
from ..model.cues import as_text
from ..model.noise import draw_at
from ..structure.base import Guide
from .history import History
from .judging import MAX_LEVEL, SHORTLIST, Noise
from .memory import Probabilities

ALTERNATIVES = 6
"""A tree may have this many more nodes than its greatest depth. Where rows are cheap, dozens would pay."""
MAX_NODES = 15
"""Only a longer line may have more nodes. With the root they fill 16 rows, and a CUDA graph of more is padded to 64."""

BASE_CONFIDENCE = 0.45
CARRIED_CONFIDENCE = 0.45
"""A guess's confidence is typically BASE_CONFIDENCE, plus this share of the confidence of the guess before it."""

Candidates = Sequence[Sequence[float]]
"""Two rows for one canvas position: the likeliest tokens, best first, and their confidences. Tokens may be floats."""


class Node(NamedTuple):
    token: int
    parent: int  # an earlier node's index, or ROOT
    reach_probability: float


def expected_confidence(confidence: float) -> float:
    """Return the confidence to expect of the best child of a guess that has this one."""
    return BASE_CONFIDENCE + CARRIED_CONFIDENCE * confidence


@dataclass(eq=False)
class Draft:
    """The decoder opens an empty draft, a drafter fills its `nodes`, and the pacer cuts those that would not pay."""

    cache: SequenceCache
    context: list[int]  # the settled tokens, of which the cache may lack the last
    limit: int  # the greatest depth
    floor: float = 0.0  # a node's reach probability must be above this
    spare: int = 0  # how many nodes it may have beyond `limit`; with none, it is a single line
    paced: bool = True  # whether the pacer may stop it early and cut it
    history: History | None = None

    # What verifying will go by, so that the drafter can too:
    temperature: float = 0.0  # 0 is greedy, and then there is no noise
    key: int = 0  # of the sequence's noise
    position: int = 0  # of the first drafted token, in the answer
    randomness: float = 1.0  # the share of the temperature's effect that the cut-offs leave
    guide: Guide | None = None  # as it stands before the first drafted token
    banned: Callable[[list[int]], Collection[int]] | None = None  # the tokens that can't follow these drafted ones
    eos: Collection[int] = ()

    nodes: list[Node] = field(default_factory=list)
    steps: int = 0  # how often a drafter's head ran for it

    # For drafters that extend one line, position by position:
    line: str = ""  # the line's branch
    tip: int = ROOT  # the line's last node
    growing: bool = True
    line_probability: float = 1.0  # the tip's reach probability

    # What the guide has said, by branch. It is slow to ask, and a tree may be grown twice.
    _guides: dict[str, Guide] = field(default_factory=dict)
    _masks: dict[str, Tensor | None] = field(default_factory=dict)
    _guided_branches: dict[str, str | None] = field(default_factory=dict)

    @property
    def unread(self) -> list[int]:
        """The settled tokens that the backbone has yet to read."""
        return self.context[len(self.cache.tokens) :]

    @property
    def size(self) -> int:
        """The most nodes that it keeps."""
        return max(self.limit, min(self.limit + self.spare, MAX_NODES))

    @property
    def tokens(self) -> list[int]:
        """The best line, which starts at the root and always takes the likeliest child."""
        best_child: dict[int, int] = {}
        for index, node in enumerate(self.nodes):
            rival = best_child.get(node.parent)
            if rival is None or node.reach_probability > self.nodes[rival].reach_probability:
                best_child[node.parent] = index
        tokens = []
        index = ROOT
        while index in best_child:
            index = best_child[index]
            tokens.append(self.nodes[index].token)
        return tokens

    @property
    def noise(self) -> Noise | None:
        """The noise that verifying will go by, or None if it is greedy."""
        if not self.temperature:
            return None
        return Noise(self.key, self.position, min(self.temperature * self.randomness, MAX_LEVEL))

    def draw(self, depth: int) -> int:
        """Return the draw whose noise decides the token after `depth` drafted ones."""
        return draw_at(self.key, self.position + depth)

    def branches(self) -> list[str]:
        """Return the root's empty branch, and then each node's."""
        branches = [""]
        for token, parent, _ in self.nodes:
            branches.append(branches[parent + 1] + chr(token))
        return branches

    def learn(self, settled: list[int], best: Sequence[Sequence[float]]) -> None:
        """Tell the history what verifying found. `best` is `Backend.best` for the root's row, and for each node's."""
        if self.history and settled and all(math.isfinite(row[0]) for row in best):
            self.history.learn(dict(zip(self.branches(), best, strict=True)), settled, self.noise)

    def take_confidences(self) -> dict[str, Probabilities]:
        """Empty the tree. Returns the confidences of the children of each branch that had any."""
        confidences: dict[str, Probabilities] = {}
        for branch, (token, parent, reach_probability) in zip(self.branches()[1:], self.nodes, strict=True):
            siblings = confidences.setdefault(branch[:-1], {})
            siblings.setdefault(token, reach_probability / _reach_probability(self.nodes, parent))
        self.nodes = []
        return confidences

    def cut(self, min_probability: float) -> None:
        """Keep the likeliest nodes, down to `min_probability`. None is likelier than its parent, so a tree is left."""
        ranked = sorted(enumerate(self.nodes), key=_unlikeliness)
        new_index = {ROOT: ROOT}
        self.nodes = []
        for old_index, (token, parent, reach_probability) in ranked[: self.size]:
            if reach_probability >= min_probability:
                new_index[old_index] = len(self.nodes)
                self.nodes.append(Node(token, new_index[parent], reach_probability))

    def forbidden(self, branch: str) -> Tensor | None:
        """Return the guide's mask for the token after the root's branch, or after one that `add` has returned."""
        if not self.guide:
            return None
        if branch not in self._masks:
            self._masks[branch] = self._guides.get(branch, self.guide).forbidden()
        return self._masks[branch]

    def add(self, parent: int, branch: str, token: int, reach_probability: float) -> str | None:
        """Add a guess after the node `parent`, whose branch is `branch`, and then any tokens that the guess forces.

        Returns the branch of the last new node. It is None, and nothing is added, if the guess is too unlikely or can't
        be picked. So it is if the guess ends the text, since verifying gives the token after the draft for free.
        """
        if not reach_probability > self.floor:
            return None
        if self.banned and token in self.banned(list(map(ord, branch))):
            return None
        if self.guide:
            extended = self._guided_branch(branch, token, self.guide)
        else:
            extended = None if token in self.eos else branch + chr(token)
        for character in (extended or branch)[len(branch) :]:
            self.nodes.append(Node(ord(character), parent, reach_probability))
            parent = len(self.nodes) - 1
        return extended

    def _guided_branch(self, branch: str, token: int, root_guide: Guide) -> str | None:
        """Return what the guide makes of a branch if `token` is picked after it."""
        picked_branch = branch + chr(token)
        if picked_branch in self._guided_branches:
            return self._guided_branches[picked_branch]
        extended = None
        forbidden = self.forbidden(branch)
        if forbidden is None or not forbidden[token]:
            guide = self._guides.get(branch, root_guide).copy()
            picked, forced = guide.advance(token, None)
            if not guide.done and (picked or forced):
                extended = (branch + as_text(picked + forced))[: self.limit]
                self._guides[extended] = guide
        self._guided_branches[picked_branch] = extended
        return extended

    def judge(self, shortlist: Candidates, depth: int) -> Candidates:
        """Rank a denoiser's likeliest tokens anew, by the noise that they will get after `depth` drafted ones."""
        noise = self.noise
        if not noise:
            return [row[: 1 + ALTERNATIVES] for row in shortlist]
        listed = {int(token): probability for token, probability in zip(*shortlist, strict=True) if probability > 0}
        return as_candidates(noise.judge_shortlist(listed, depth))

    def extend(self, candidates: Candidates) -> None:
        """Add the best candidate to the line, and likely runners-up as leaves. Without the best, the line ends."""
        parent = self.tip
        branch = self.line
        parent_probability = self.line_probability
        self.growing = False
        for place, (token, confidence) in enumerate(zip(*candidates, strict=True)):
            extended = self.add(parent, branch, int(token), parent_probability * confidence)
            if extended and place == 0:
                self.line = extended
                self.tip = len(self.nodes) - 1
                self.line_probability = parent_probability * confidence
                next_probability = self.line_probability * expected_confidence(confidence)
                self.growing = len(extended) < self.limit and next_probability > self.floor
            if not self.spare:
                return

    def follow(self, block: Sequence[Candidates]) -> None:
        """Extend the line by a block that was drafted all at once, for as long as the guide allows its tokens."""
        while self.growing and len(self.line) < len(block):
            self.extend(block[len(self.line)])

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Take a tree that was grown elsewhere, without the guesses that `add` refuses and their descendants.

        Under a guide only the likeliest are tried, and one that the guide forces anyway is certain.
        """
        if not (self.guide or self.banned or any(node.token in self.eos for node in nodes)):
            self.nodes = list(nodes)
            return
        branches = {ROOT: ""}  # of the adopted guesses, by their old indices
        new_index = {"": ROOT}  # by branch
        tips = {""}  # the branches after which the next token is not forced
        for old_index, (token, parent, reach_probability) in sorted(enumerate(nodes), key=_unlikeliness):
            if parent not in branches or (self.guide and len(self.nodes) >= self.size):
                continue
            branch = branches[parent]
            if branch in tips:
                first_new = len(self.nodes)
                confidence = reach_probability / _reach_probability(nodes, parent)
                node = new_index[branch]
                extended = self.add(node, branch, token, _reach_probability(self.nodes, node) * confidence) or branch
                tips.add(extended)
                for index, length in enumerate(range(len(branch) + 1, len(extended) + 1), first_new):
                    new_index[extended[:length]] = index
            if branch + chr(token) in new_index:
                branches[old_index] = branch + chr(token)


def _reach_probability(nodes: Sequence[Node], index: int) -> float:
    return 1.0 if index == ROOT else nodes[index].reach_probability


def _unlikeliness(numbered_node: tuple[int, Node]) -> float:
    """A key that sorts the likeliest node first. The sort is stable, so a parent stays before its children."""
    return -numbered_node[1].reach_probability


def as_candidates(confidences: Probabilities) -> Candidates:
    tokens = sorted(confidences, key=confidences.__getitem__, reverse=True)[: 1 + ALTERNATIVES]
    return [tokens, [confidences[token] for token in tokens]]


def rank(logits: Tensor, ids: Tensor | None = None) -> Tensor:
    """Turn logits [..., classes] into shortlists, [..., 2, k] in fp32. `ids` has the tokens of the first classes."""
    probabilities = logits.softmax(dim=-1)
    if ids is not None:
        probabilities = probabilities[..., : ids.shape[-1]]
    top = probabilities.topk(min(SHORTLIST, probabilities.shape[-1]))
    tokens = top.indices if ids is None else ids.gather(-1, top.indices)
    return torch.stack([tokens.float(), top.values], dim=-2)
