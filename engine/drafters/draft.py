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

from ..model.batch import ROOT, upload
from ..model.cache import SequenceCache
from ..model.noise import draw_at, gumbel_tensor
from ..structure.base import Guide
from .history import History
from .memory import Probabilities

ALTERNATIVES = 6
"""A tree may have this many more nodes than its greatest depth. Where rows are cheap, dozens would pay."""
MAX_NODES = 15
"""Only a longer line may have more nodes. With the root they fill 16 rows, and a CUDA graph of more is padded to 64."""

BASE_CONFIDENCE = 0.45
CARRIED_CONFIDENCE = 0.45
"""A guess's confidence is typically BASE_CONFIDENCE, plus this share of the confidence of the guess before it."""
MIN_TEMPERATURE = 1e-3
NO_DRAW = 0
"""In a tensor of draws, this stands for a greedy draft."""

Candidates = Sequence[Sequence[float]]
"""Two rows for one canvas position: the likeliest tokens, best first, and their confidences. Tokens may be floats."""


class Node(NamedTuple):
    token: int
    parent: int  # an earlier node's index, or ROOT
    reach_probability: float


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
    vocab_size: int = 0
    guide: Guide | None = None  # a copy, which the draft may advance
    banned: Callable[[list[int]], Collection[int]] | None = None  # the tokens that can't follow these drafted ones
    eos: Collection[int] = ()

    nodes: list[Node] = field(default_factory=list)
    steps: int = 0  # how often a drafter's head ran for it

    # For drafters that extend one line, position by position:
    line: list[int] = field(default_factory=list)
    tip: int = ROOT  # the line's last node
    growing: bool = True
    line_probability: float = 1.0  # the tip's reach probability
    expected_confidence: float = 1.0  # of the next guess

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
    def expected_reach_probabilities(self) -> list[float]:
        """An estimate for the line's next three guesses, which one more step of a head would add or lead to."""
        return [self.line_probability * self.expected_confidence**ahead for ahead in (1, 2, 3)]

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
            self.history.learn(dict(zip(self.branches(), best, strict=True)), settled)

    def take_confidences(self) -> dict[str, Probabilities]:
        """Empty the tree. Returns the confidences of the children of each branch that had any."""
        confidences: dict[str, Probabilities] = {}
        for branch, (token, parent, reach_probability) in zip(self.branches()[1:], self.nodes, strict=True):
            parent_probability = 1.0 if parent == ROOT else self.nodes[parent].reach_probability
            siblings = confidences.setdefault(branch[:-1], {})
            siblings.setdefault(token, reach_probability / parent_probability)
        self.nodes = []
        return confidences

    def cut(self, min_probability: float) -> None:
        """Keep the likeliest nodes, down to `min_probability`. None is likelier than its parent, so a tree is left."""
        ranked = sorted(enumerate(self.nodes), key=lambda item: -item[1].reach_probability)
        new_index = {ROOT: ROOT}
        self.nodes = []
        for old_index, (token, parent, reach_probability) in ranked[: self.size]:
            if reach_probability >= min_probability:
                new_index[old_index] = len(self.nodes)
                self.nodes.append(Node(token, new_index[parent], reach_probability))

    def extend(self, candidates: Candidates) -> list[int]:
        """Add the best candidate to the line, with any tokens that it forces, and likely runners-up as leaves.

        Returns the tokens that the line gained. If there are none, the line stops growing.
        """
        best_token, *runners_up = map(int, candidates[0])
        best_confidence, *runner_up_confidences = candidates[1]
        parent = self.tip
        parent_probability = self.line_probability
        self.line_probability = parent_probability * best_confidence
        self.expected_confidence = BASE_CONFIDENCE + CARRIED_CONFIDENCE * best_confidence

        added = self._admit(best_token) if self.line_probability > self.floor else []
        for token in added:
            self.nodes.append(Node(token, self.tip, self.line_probability))
            self.tip = len(self.nodes) - 1
        if added and self.spare:
            for token, confidence in zip(runners_up, runner_up_confidences, strict=True):
                reach_probability = parent_probability * confidence
                if reach_probability > self.floor and token not in self.eos:
                    self.nodes.append(Node(token, parent, reach_probability))
        self.line += added

        has_room = len(self.line) < self.limit
        self.growing = bool(added) and has_room and self.line_probability * self.expected_confidence > self.floor
        return added

    def _admit(self, token: int) -> list[int]:
        """Return what the line gains by `token`, and advance the guide.

        A token that ends the text gains nothing, since verifying gives the token after the draft for free.
        """
        if self.banned and token in self.banned(self.line):
            return []
        if self.guide:
            picked, forced = self.guide.advance(token, None)
            tokens = [] if self.guide.done else picked + forced
        else:
            tokens = [] if token in self.eos else [token]
        return tokens[: self.limit - len(self.line)]

    def follow(self, block: Sequence[Candidates]) -> None:
        """Extend the line by a block that was drafted all at once, for as long as the guide allows its tokens."""
        while self.growing and len(self.line) < len(block):
            candidates = block[len(self.line)]
            forbidden = self.guide.forbidden() if self.guide else None
            if forbidden is not None and forbidden[int(candidates[0][0])]:
                return
            self.extend(candidates)

    def adopt(self, nodes: Sequence[Node]) -> None:
        """Take a tree that was grown elsewhere, without its EOS and banned tokens and their descendants."""
        if not self.banned and not any(node.token in self.eos for node in nodes):
            self.nodes = list(nodes)
            return
        new_index = {ROOT: ROOT}
        lines: dict[int, list[int]] = {ROOT: []}  # the tokens up to each kept node
        for old_index, (token, parent, reach_probability) in enumerate(nodes):
            if parent not in new_index or token in self.eos:
                continue
            if self.banned and token in self.banned(lines[parent]):
                continue
            new_index[old_index] = len(self.nodes)
            lines[old_index] = [*lines[parent], token]
            self.nodes.append(Node(token, new_index[parent], reach_probability))

    def perturb(self, logits: Tensor, ids: Tensor, trained_temperature: float) -> Tensor:
        """Give the next position's logits [classes] the noise and the mask that verifying will use, in place.

        `ids` has the tokens of the first classes. Any further class stands for no single token.
        """
        token_logits = logits[: len(ids)]
        if self.temperature:
            logits *= self.logit_scale(trained_temperature)
            token_logits += gumbel_tensor(upload([self.draw(len(self.line))], ids.device), ids)
        forbidden = self.guide.forbidden() if self.guide else None
        if forbidden is not None:
            token_logits.masked_fill_(forbidden.to(logits.device)[ids], -math.inf)
        return logits

    def logit_scale(self, trained_temperature: float) -> float:
        """Return the factor that brings a drafter's logits to the sequence's temperature."""
        return trained_temperature / max(self.temperature, MIN_TEMPERATURE) if self.temperature else 1.0


def rank(logits: Tensor, ids: Tensor | None = None) -> Tensor:
    """Turn logits [..., classes] into `Candidates`, [..., 2, k] in fp32. `ids` has the tokens of the first classes."""
    probabilities = logits.softmax(dim=-1)
    if ids is not None:
        probabilities = probabilities[..., : ids.shape[-1]]
    top = probabilities.topk(min(1 + ALTERNATIVES, probabilities.shape[-1]))
    tokens = top.indices if ids is None else ids.gather(-1, top.indices)
    return torch.stack([tokens.float(), top.values], dim=-2)


def sampling_draws(
    drafts: Sequence[Draft], positions: int, device: torch.device, trained_temperature: float = 1.0
) -> tuple[Tensor, ...]:
    """Return the scales [drafts, 1] for the drafts' logits, and their draws [drafts, positions] for `noise_for`.

    If all drafts are greedy, the tuple is empty.
    """
    if not any(draft.temperature for draft in drafts):
        return ()
    scales = upload([[draft.logit_scale(trained_temperature)] for draft in drafts], device, "float32")
    draws = [[draft.draw(depth) if draft.temperature else NO_DRAW for depth in range(positions)] for draft in drafts]
    return scales, upload(draws, device)


def noise_for(draws: Tensor, tokens: Tensor) -> Tensor:
    """Return the noise [..., n] of `tokens` [..., n] under `draws` [...]. A greedy draft's is zero."""
    draws = draws[..., None]
    return gumbel_tensor(draws, tokens).masked_fill_(draws == NO_DRAW, 0)


def sampling_inputs(drafts: Sequence[Draft], positions: int, device: torch.device) -> tuple[Tensor, ...]:
    """Do as `sampling_draws`, but give the noise [drafts, positions, vocabulary] in place of the draws."""
    sampling = sampling_draws(drafts, positions, device)
    if not sampling:
        return ()
    scales, draws = sampling
    return scales, noise_for(draws, torch.arange(drafts[0].vocab_size, device=device))
