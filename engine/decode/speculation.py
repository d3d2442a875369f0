"""The exact methods: check a tree of guesses causally, and keep the agreeing path and one more token.

Autoregression is the check of an empty tree.
"""

from contextlib import nullcontext
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..drafters.base import Drafter
from ..drafters.draft import ALTERNATIVES, Draft, Node
from ..drafters.history import History
from ..drafters.pacing import Pacer, chances_of
from ..model.batch import MASK, ROOT
from .method import Counters, DecodingMethod, Engine, Plan, Preview
from .sampling import Pick, read_picks
from .sequence import Sequence


class Speculation(DecodingMethod[Draft]):
    """A round checks the last round's drafts, then makes the next ones."""

    def __init__(self, engine: Engine, counts: Counters) -> None:
        super().__init__(engine, counts)
        self.pacer = Pacer(self.backend.costs, engine.drafter.costs) if engine.drafter else None
        self._histories: WeakKeyDictionary[Sequence, History | None] = WeakKeyDictionary()

    def _nodes(self, sequence: Sequence) -> list[Node]:
        if sequence in self.states:
            return self.states[sequence].nodes
        forced_tokens = sequence.forced_tokens[
            : min(sequence.room - 1, self.backend.chunk)
        ]  # a draft that is sure to hold
        return [Node(token, at, 1.0) for at, token in enumerate(forced_tokens, ROOT)]

    def plan(self, sequence: Sequence) -> Plan:
        nodes = self._nodes(sequence)
        return Plan(sequence.context(), [node.token for node in nodes], [node.parent for node in nodes])

    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        drafter, paths = self.engine.drafter, {}
        ranks = drafter.ranks if drafter and not self.states.keys().isdisjoint(hidden) else 0
        rows, best = self._pick(hidden, ranks)
        for sequence in hidden:
            before = len(sequence.tokens)
            with sequence.isolated():
                paths[sequence] = self._verify(sequence, rows[sequence])
            if self.pacer and ranks and sequence in self.states:
                with self.pacer.working():
                    self.states[sequence].learn(sequence.tokens[before:], best[sequence])
        accepted = sum(len(path) for sequence, path in paths.items() if sequence in self.states)
        drafts = [self.states.pop(sequence) for sequence in hidden if sequence in self.states]
        chances = chances_of(drafts)
        self.counts.drafted += len(chances)
        self.counts.accepted += accepted
        if self.pacer and drafts:
            self.pacer.record(len(hidden), max(draft.steps for draft in drafts), chances, accepted)
        return paths

    def _pick(
        self, hidden: dict[Sequence, Tensor], ranks: int
    ) -> tuple[dict[Sequence, Tensor | list[Pick]], dict[Sequence, list[Any]]]:
        """For each sequence, the picks after all of its rows, or else the logits to pick from one by one.

        If `ranks` are wanted, also so many of each row's best tokens.
        """
        sizes = [own.shape[0] for own in hidden.values()]
        logits = self.backend.logits(
            torch.cat(list(hidden.values())) if len(hidden) > 1 else next(iter(hidden.values()))
        )
        greedy, count, best = all(sequence.takes_the_best for sequence in hidden), max(ranks, 1), {}
        if greedy or ranks:
            with self.pacer.working() if self.pacer and not greedy else nullcontext():
                found = iter(self.backend.best(logits, count))
            best = {sequence: list(islice(found, size)) for sequence, size in zip(hidden, sizes, strict=True)}
        if greedy:
            return {one: [Pick(row[1], row[0], *[row[1 + count]] * 3) for row in best[one]] for one in hidden}, best
        own = dict(zip(hidden, logits.split_with_sizes(sizes), strict=True))
        tables = {one: self._pick_all(one, own[one]) for one in filter(self._picks_ahead, hidden)}
        return {**own, **dict(zip(tables, read_picks(list(tables.values())), strict=True))}, best

    def _picks_ahead(self, sequence: Sequence) -> bool:
        """Whether to pick after every node at once. That wastes work on rejected nodes, and saves reads."""
        if sequence.options.records:
            return False
        if self.backend.reads_are_free:
            return not (sequence.depends_on_text or sequence.sampler.temperature)
        return not sequence.needs_host

    def _pick_all(self, sequence: Sequence, logits: Tensor) -> Tensor:
        branches: list[list[int]] = [[]]  # the drafted tokens up to each row
        for node in self._nodes(sequence):
            branches.append([*branches[node.parent + 1], node.token])
        if sequence.depends_on_text:
            rows = zip(logits.split(1), branches, strict=True)
            scores = torch.cat([sequence.process_logits(row, sequence.tokens + own, [MASK], [0]) for row, own in rows])
        else:
            scores = sequence.process_logits(logits, sequence.tokens, [], [])
        return sequence.picks(logits, scores, [len(sequence.tokens) + len(own) for own in branches])

    def _verify(self, sequence: Sequence, rows: Tensor | list[Pick]) -> list[int]:
        """Settle the backbone's picks for as long as the draft foresaw them. Returns the nodes that did.

        rows: the picks, or the logits [1 + nodes, vocabulary], for the token after the context and after each node.
        """
        children = {(node.parent, node.token): i for i, node in reversed(list(enumerate(self._nodes(sequence))))}
        path: list[int] = []
        at = ROOT
        while sequence.live:
            row = rows[at + 1]
            added = sequence.accept(sequence.take(row)) if isinstance(row, Pick) else sequence.advance(row[None])
            for token in added:
                if (at, token) not in children:
                    return path
                path.append(at := children[at, token])
        return path

    def draft_next(self, sequences: list[Sequence]) -> None:
        drafter, pacer = self.engine.drafter, self.pacer
        wanting = [one for one in sequences if one.live and one.options.method == "speculative" and one.room > 1]
        wanting = [one for one in wanting if not one.forced_tokens]
        if not (drafter and pacer and wanting):
            return
        pays = pacer.should_draft(len(wanting))
        if drafting := [one for one in wanting if pays or not one.options.pacing]:
            with pacer.working():
                self.states |= self._draft(drafting, drafter, pacer, len(wanting))

    def _draft(self, sequences: list[Sequence], drafter: Drafter, pacer: Pacer, sharing: int) -> dict[Sequence, Draft]:
        """`sharing` sequences will be in the pass that checks these."""
        floor = pacer.floor(sharing)
        drafts = {one: self._open(one, drafter, floor) for one in sequences}
        drafts = {sequence: draft for sequence, draft in drafts.items() if drafter.can_draft(draft)}
        if not drafts:
            return {}
        drafter.grow(list(drafts.values()), pacer)
        self.counts.denoising_steps += drafter.denoises
        self.counts.forward_passes += drafter.full_depth
        if paced := [draft for draft in drafts.values() if draft.paced]:
            _, least = pacer.best_cut(sharing, chances_of(paced))
            for draft in paced:
                draft.cut(least)
        return drafts

    def _open(self, sequence: Sequence, drafter: Drafter, floor: float) -> Draft:
        o, sampler, tokens = sequence.options, sequence.sampler, list(sequence.tokens)
        assert sequence.cache
        draft = Draft(sequence.cache, sequence.ids + tokens, min(o.block_size, sequence.room - 1), paced=o.pacing)
        draft.guide, draft.eos = sequence.guide.for_draft() if sequence.guide else None, o.eos_token_id
        if sequence not in self._histories:  # drafts that are shown must not quote other requests
            self._histories[sequence] = drafter.history(bool(sampler.temperature), hasattr(o.streamer, "put_draft"))
        draft.history = self._histories[sequence]
        if o.pacing:
            draft.floor, draft.spare = floor, ALTERNATIVES * self.backend.reads_trees
        if sampler.temperature:
            size, device = self.backend.backbone.config.vocab_size, self.backend.device
            draft.temperature = sampler.temperature
            draft.noise = lambda depth: sampler.noise(len(tokens) + depth, size, device)
        if o.no_repeat_ngram_size or o.max_repeat:
            draft.banned = lambda drafted: sequence.repeats(tokens + drafted, [MASK], 0)
        return draft

    def preview(self, sequence: Sequence) -> Preview:
        guesses = self.states[sequence].tokens if sequence in self.states else []
        return Preview(guesses, [False] * len(guesses))
