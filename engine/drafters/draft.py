"""A guess at what follows a sequence: a tree of tokens, each with its chance of being reached and holding."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.batch import ROOT, upload
from ..model.cache import SequenceCache
from ..structure.guides import Guide
from .history import History
from .memory import Probabilities

ALTERNATIVES = 6
"""The nodes that a tree may have beyond its greatest depth. Where rows are cheap, dozens would pay."""
MOST_NODES = 15
"""Unless a line may be longer. With the root they fill 16 rows, and a recorded pass of more is padded to 64."""

FRESH, CARRIED = 0.45, 0.45
"""A slot's confidence is typically FRESH plus CARRIED times the confidence of the slot before."""

Candidates = Sequence[Sequence[float]]
"""For one slot: the likeliest tokens, best first, and their confidences. Tokens may come as floats."""


class Node(NamedTuple):
    token: int
    parent: int  # an earlier node's index, or ROOT
    chance: float


@dataclass(eq=False)
class Draft:
    """A tree, at most `limit` deep, of tokens whose chances are above `floor`. No node is likelier than its parent."""

    cache: SequenceCache
    context: list[int]  # the settled tokens, of which the slot may lack the last
    limit: int
    floor: float = 0.0
    spare: int = 0  # nodes that it may have beyond `limit`; with none, it is a line
    paced: bool = True  # the pacer may stop it, and cut it
    history: History | None = None
    # What the check will go by, so that the draft can too:
    temperature: float = 0.0
    noise: Callable[[int], Tensor] | None = None  # depth -> [vocabulary]
    guide: Guide | None = None  # a copy, to advance
    banned: Callable[[list[int]], Collection[int]] | None = None  # after these drafted tokens
    eos: Collection[int] = ()

    nodes: list[Node] = field(default_factory=list)
    # For drafters that go slot by slot, along one line:
    line: list[int] = field(default_factory=list)
    tip: int = ROOT  # the line's last node
    growing: bool = True
    chance: float = 1.0  # that the whole line holds
    promise: float = 1.0  # the confidence to expect of the next slot
    steps: int = 0  # of a head that ran slot by slot

    @property
    def unread(self) -> list[int]:
        return self.context[len(self.cache.tokens) :]

    @property
    def size(self) -> int:
        """The most nodes that it keeps."""
        return max(self.limit, min(self.limit + self.spare, MOST_NODES))

    @property
    def tokens(self) -> list[int]:
        """The best line: from the root, always the likeliest child."""
        likeliest: dict[int, int] = {}
        for at, (_, parent, chance) in enumerate(self.nodes):
            if parent not in likeliest or chance > self.nodes[likeliest[parent]].chance:
                likeliest[parent] = at
        tokens, at = [], ROOT
        while at in likeliest:
            tokens.append(self.nodes[at := likeliest[at]].token)
        return tokens

    @property
    def hopes(self) -> list[float]:
        """The chances that one more step of a head may add, or open the way to."""
        return [self.chance * self.promise**ahead for ahead in (1, 2, 3)]

    def branches(self) -> list[str]:
        """For the root and then each node, the tokens from the root up to it, one character each."""
        branches = [""]
        for token, parent, _ in self.nodes:
            branches.append(branches[parent + 1] + chr(token))
        return branches

    def learn(self, settled: list[int], best: Sequence[Sequence[float]]) -> None:
        """Tell the history what the check found. `best` is `Backend.best` for the root's row, and for each node's."""
        if self.history and settled and all(math.isfinite(row[0]) for row in best):
            self.history.learn(dict(zip(self.branches(), best, strict=True)), settled)

    def take_confidences(self) -> dict[str, Probabilities]:
        """Empty the tree. Returns, for each branch that had children, their chances once it has held."""
        confidences: dict[str, Probabilities] = {}
        for branch, (token, parent, chance) in zip(self.branches()[1:], self.nodes, strict=True):
            before = 1.0 if parent == ROOT else self.nodes[parent].chance
            confidences.setdefault(branch[:-1], {}).setdefault(token, chance / before)
        self.nodes = []
        return confidences

    def cut(self, least: float) -> None:
        """Keep the likeliest nodes, down to the chance `least`. Parents rank first, so that is still a tree."""
        ranked = sorted(enumerate(self.nodes), key=lambda item: -item[1].chance)[: self.size]
        self.nodes, places = [], {ROOT: ROOT}
        for at, (token, parent, chance) in ranked:
            if chance >= least:
                places[at] = len(self.nodes)
                self.nodes.append(Node(token, places[parent], chance))

    def extend(self, candidates: Candidates) -> list[int]:
        """Add to the line the next slot's best token if it is likely enough, and what it forces. Returns those.

        Likely runners-up become leaves.
        """
        (token, *others), (confidence, *doubts) = map(int, candidates[0]), candidates[1]
        before, parent, added = self.chance, self.tip, []
        self.chance, self.promise = before * confidence, FRESH + CARRIED * confidence
        if self.chance > self.floor and not (self.banned and token in self.banned(self.line)):
            picked, forced = self.guide.advance(token, None) if self.guide else ([token], [])
            # The check gives the token after the draft for free, so an ending needs no place in it.
            if not (self.guide.done if self.guide else token in self.eos):
                added = (picked + forced)[: self.limit - len(self.line)]
        for token in added:
            self.nodes.append(Node(token, self.tip, self.chance))
            self.tip = len(self.nodes) - 1
        for other, doubt in zip(others, doubts, strict=True) if added and self.spare else ():
            if before * doubt > self.floor and other not in self.eos:
                self.nodes.append(Node(other, parent, before * doubt))
        self.line += added
        self.growing = bool(added) and len(self.line) < self.limit and self.chance * self.promise > self.floor
        return added

    def follow(self, block: Sequence[Candidates]) -> None:
        """Extend by slots that were drafted all at once, and so without the guide, for as long as it agrees."""
        while self.growing and len(self.line) < len(block):
            candidates = block[len(self.line)]
            forbidden = self.guide.forbidden() if self.guide else None
            if forbidden is not None and forbidden[int(candidates[0][0])]:
                return
            self.extend(candidates)

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Take a tree that was grown elsewhere, less its endings and banned tokens, and all that follows those."""
        if not self.banned and not any(node.token in self.eos for node in nodes):
            self.nodes = list(nodes)
            return
        kept: dict[int, tuple[int, list[int]]] = {ROOT: (ROOT, [])}  # each node's new place, and its branch
        for at, (token, parent, chance) in enumerate(nodes):
            if parent in kept and token not in self.eos:
                place, branch = kept[parent]
                if not (self.banned and token in self.banned(branch)):
                    kept[at] = len(self.nodes), [*branch, token]
                    self.nodes.append(Node(token, place, chance))

    def perturb(self, logits: Tensor, ids: Tensor, sharpness: float) -> Tensor:
        """Give the next slot's logits [classes] the check's noise and bans, in place. `ids` are the first classes'."""
        named = logits[: len(ids)]
        if self.noise:
            logits *= self.scale(sharpness)
            named += self.noise(len(self.line))[ids]
        if self.guide and (forbidden := self.guide.forbidden()) is not None:
            named.masked_fill_(forbidden.to(logits.device)[ids], -math.inf)
        return logits

    def scale(self, sharpness: float) -> float:
        """What brings logits that were trained at the temperature `sharpness` to the check's."""
        return sharpness / max(self.temperature, 1e-3) if self.noise else 1.0


def rank(logits: Tensor, ids: Tensor | None = None) -> Tensor:
    """[..., classes] -> [..., 2, k] in fp32, which reads back as `Candidates`. `ids` are the first classes' tokens."""
    named = logits.softmax(dim=-1)[..., : None if ids is None else ids.shape[-1]]
    top = named.topk(min(1 + ALTERNATIVES, named.shape[-1]))
    return torch.stack([(top.indices if ids is None else ids.gather(-1, top.indices)).float(), top.values], dim=-2)


def sampling_inputs(
    drafts: Sequence[Draft], slots: int, device: torch.device, sharpness: float = 1.0
) -> tuple[Tensor, ...]:
    """Nothing if all are greedy. Else factors [drafts, 1] and noise [drafts, slots, vocabulary] for their logits."""
    noises = [torch.stack([draft.noise(at) for at in range(slots)]) if draft.noise else None for draft in drafts]
    like = next((noise for noise in noises if noise is not None), None)
    if like is None:
        return ()
    factors = upload([[draft.scale(sharpness)] for draft in drafts], device, "float32")
    return factors, torch.stack([torch.zeros_like(like) if noise is None else noise for noise in noises])
