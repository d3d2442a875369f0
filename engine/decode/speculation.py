"""The exact methods: verify a tree of drafted tokens causally, and keep the path that agrees, and one more token.

Autoregression is the verification of an empty tree. Row 0 of a sequence's logits follows its context, and row i + 1
follows node i of its tree.
"""

from collections.abc import Sequence as Values
from contextlib import nullcontext
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends.base import Backend
from ..drafters import timing
from ..drafters.base import Drafter
from ..drafters.draft import ALTERNATIVES, Draft, Node
from ..drafters.history import History
from ..drafters.pacing import Ledger, Pacer, reach_probabilities_of
from ..drafters.timing import TimedPass, Timings
from ..model.batch import MASK, ROOT
from .method import Counters, DecodingMethod, Engine, Plan, Preview
from .sampling import Pick, read_picks
from .sequence import Sequence

Ranking = Values[float]
"""One row of `Backend.best`: the sum of the logits, the best tokens, and then their logits."""


class Speculation(DecodingMethod[Draft]):
    """A round verifies the last round's drafts, and then makes the next ones."""

    def __init__(self, engine: Engine, counts: Counters) -> None:
        super().__init__(engine, counts)
        self.pacer = _make_pacer(self.backend, engine.drafter) if engine.drafter else None
        self._timed_layers: TimedPass | None = None  # the present pass, up to its head
        self._histories: WeakKeyDictionary[Sequence, History | None] = WeakKeyDictionary()

    def plan(self, sequence: Sequence) -> Plan:
        nodes = self._nodes(sequence)
        return Plan(sequence.context(), [node.token for node in nodes], [node.parent for node in nodes])

    def _nodes(self, sequence: Sequence) -> list[Node]:
        """The tree to verify. Forced tokens that wait for their logits are a draft that is sure to hold."""
        if sequence in self.states:
            return self.states[sequence].nodes
        if not sequence.forced_tokens:
            return []
        longest = _deepest_draft(sequence) if _is_under_budget(sequence) else self.backend.chunk
        tokens = sequence.forced_tokens[: min(sequence.room - 1, longest)]
        return [Node(token, parent, 1.0) for parent, token in enumerate(tokens, ROOT)]

    def preempt(self, sequence: Sequence) -> None:
        self.states.pop(sequence, None)

    def preview(self, sequence: Sequence) -> Preview:
        guesses = self.states[sequence].tokens if sequence in self.states else []
        return Preview(guesses, [False] * len(guesses))

    # Verifying

    def note_layers(self, timed: TimedPass | None) -> None:
        """Be told how long the layers took in the pass that is about to be verified, or None if it did other work."""
        self._timed_layers = timed

    def _logits(self, states: Tensor) -> Tensor:
        """Run the head, which completes the pass, and tell the pacer how long that took in all."""
        started = timing.clock()
        logits = self.backend.logits(states)
        if self.pacer:
            layers = self._timed_layers
            self.pacer.note_pass(layers and layers._replace(seconds=layers.seconds + timing.clock() - started))
        return logits

    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        drafted = [sequence for sequence in hidden if sequence in self.states]
        top_tokens = self.engine.drafter.top_tokens if self.engine.drafter and drafted else 0
        rows, rankings = self._pick(hidden, top_tokens)
        paths = {}
        for sequence in hidden:
            length = len(sequence.tokens)
            with sequence.isolated():
                paths[sequence] = self._follow_tree(sequence, rows[sequence])
            if self.pacer and top_tokens and sequence in self.states:
                with self.pacer.working():
                    self.states[sequence].learn(sequence.tokens[length:], rankings[sequence])
        if drafted:
            self._close_drafts(drafted, paths, len(hidden))
        return paths

    def _close_drafts(self, sequences: list[Sequence], paths: dict[Sequence, list[int]], sharing: int) -> None:
        """Count how the drafts did, and tell the pacer. `sharing` sequences were in the pass."""
        drafts = [self.states.pop(sequence) for sequence in sequences]
        accepted = sum(len(paths.get(sequence, ())) for sequence in sequences)
        probabilities = reach_probabilities_of(drafts)
        self.counts.drafted += len(probabilities)
        self.counts.accepted += accepted
        if self.pacer:
            self.pacer.record(sharing, max(draft.steps for draft in drafts), probabilities, accepted)

    def _pick(
        self, hidden: dict[Sequence, Tensor], top_tokens: int
    ) -> tuple[dict[Sequence, Tensor | list[Pick]], dict[Sequence, list[Ranking]]]:
        """For each sequence, the picks after all of its rows, or else the logits to pick from one by one.

        If the drafter wants to learn `top_tokens` tokens from each row, the rows' rankings are returned too.
        """
        states = list(hidden.values())
        sizes = [sequence_states.shape[0] for sequence_states in states]
        logits = self._logits(torch.cat(states) if len(states) > 1 else states[0])
        if all(sequence.takes_the_best for sequence in hidden):
            count = max(top_tokens, 1)
            rankings = self._rank(logits, list(hidden), sizes, count)
            return {sequence: _best_picks(rankings[sequence], count) for sequence in hidden}, rankings
        rankings = {}
        if top_tokens:  # only the drafter needs them, so the time is charged to drafting
            with self.pacer.working() if self.pacer else nullcontext():
                rankings = self._rank(logits, list(hidden), sizes, top_tokens)
        split_logits = dict(zip(hidden, logits.split_with_sizes(sizes), strict=True))
        ahead = [sequence for sequence in hidden if self._picks_ahead(sequence)]
        picks = read_picks([self._pick_all(sequence, split_logits[sequence]) for sequence in ahead])
        return {**split_logits, **dict(zip(ahead, picks, strict=True))}, rankings

    def _rank(
        self, logits: Tensor, sequences: list[Sequence], sizes: list[int], count: int
    ) -> dict[Sequence, list[Ranking]]:
        rankings = iter(self.backend.best(logits, count))
        return {sequence: list(islice(rankings, size)) for sequence, size in zip(sequences, sizes, strict=True)}

    def _picks_ahead(self, sequence: Sequence) -> bool:
        """Whether to pick after every node at once. That wastes work on rejected nodes, but saves the host reads."""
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
            rows = [
                sequence.process_logits(row, sequence.tokens + branch, [MASK], [0])
                for row, branch in zip(logits.split(1), branches, strict=True)
            ]
            scores = torch.cat(rows)
        else:
            scores = sequence.process_logits(logits, sequence.tokens, [], [])
        return sequence.picks(logits, scores, [len(sequence.tokens) + len(branch) for branch in branches])

    def _follow_tree(self, sequence: Sequence, rows: Tensor | list[Pick]) -> list[int]:
        """Settle the backbone's picks for as long as the draft foresaw them. Returns the nodes that did.

        `rows` has the picks, or the logits [1 + nodes, vocabulary].
        """
        children: dict[tuple[int, int], int] = {}
        for index, node in enumerate(self._nodes(sequence)):
            children.setdefault((node.parent, node.token), index)
        path: list[int] = []
        current = ROOT
        while sequence.live:
            row = rows[current + 1]
            added = sequence.accept(sequence.take(row)) if isinstance(row, Pick) else sequence.advance(row[None])
            for token in added:
                if (current, token) not in children:
                    return path
                current = children[current, token]
                path.append(current)
        return path

    # Drafting

    def draft_next(self, sequences: list[Sequence]) -> None:
        drafter = self.engine.drafter
        pacer = self.pacer
        candidates = [sequence for sequence in sequences if _wants_draft(sequence)]
        if not (drafter and pacer and candidates):
            return
        pays = pacer.should_draft(len(candidates))
        drafting = [sequence for sequence in candidates if pays or not sequence.options.pacing]
        if drafting:
            with pacer.working():
                self.states |= self._draft(drafting, drafter, pacer, len(candidates))

    def _draft(self, sequences: list[Sequence], drafter: Drafter, pacer: Pacer, sharing: int) -> dict[Sequence, Draft]:
        """`sharing` sequences will be in the pass that verifies these drafts."""
        floor = pacer.floor(sharing)
        drafts = {sequence: self._empty_draft(sequence, drafter, floor) for sequence in sequences}
        drafts = {sequence: draft for sequence, draft in drafts.items() if drafter.can_draft(draft)}
        if not drafts:
            return {}
        drafter.grow(list(drafts.values()), pacer)
        if drafter.denoises:
            self.counts.denoising_steps += 1
        if drafter.full_depth:
            self.counts.forward_passes += 1
        paced = [draft for draft in drafts.values() if draft.paced]
        if paced:
            least_probability = pacer.choose_cut(sharing, reach_probabilities_of(paced))
            for draft in paced:
                draft.cut(least_probability)
        return drafts

    def _empty_draft(self, sequence: Sequence, drafter: Drafter, floor: float) -> Draft:
        """A draft that knows all that its verification will go by, so that the drafter can go by it too."""
        options = sequence.options
        sampler = sequence.sampler
        answer = list(sequence.tokens)
        assert sequence.cache
        draft = Draft(sequence.cache, sequence.ids + answer, _deepest_draft(sequence), paced=options.pacing)
        draft.guide = sequence.guide.for_draft() if sequence.guide else None
        draft.eos = options.eos_token_id
        if sequence not in self._histories:
            is_shown = hasattr(options.streamer, "put_draft")  # such drafts must not quote other requests
            self._histories[sequence] = drafter.history(bool(sampler.temperature), is_shown, sequence.scope)
        draft.history = self._histories[sequence]
        if options.pacing:
            draft.floor = floor
            draft.spare = ALTERNATIVES if self.backend.reads_trees else 0
        draft.temperature = sampler.temperature
        draft.randomness = options.sampling.randomness
        draft.key = sampler.key
        draft.position = len(answer)
        if options.sampling.bans:
            draft.banned = lambda drafted: sequence.banned_repeats(answer + drafted, [MASK], 0)
        return draft


def _make_pacer(backend: Backend, drafter: Drafter) -> Pacer:
    """The clock steers drafts only where they can't change the text, and where a pass outweighs the code around it."""
    if backend.invariant and backend.backbone.large and not drafter.timings:
        drafter.timings = Timings(backend.costs)
        drafter.ledger = Ledger()
    return Pacer(backend.costs, drafter.costs, drafter.timings, drafter.ledger)


def _best_picks(rankings: list[Ranking], count: int) -> list[Pick]:
    """Greedy picks from rankings of `count` tokens. Nobody reads their log-probability or confidence."""
    return [Pick(ranking[1], ranking[0], ranking[1 + count], 0.0, 0.0) for ranking in rankings]


def _is_under_budget(sequence: Sequence) -> bool:
    return sequence.cache is not None and sequence.cache.pool.max_capacity is not None


def _deepest_draft(sequence: Sequence) -> int:
    """The verification adds a token of its own, for which the answer must have room too."""
    options = sequence.options
    block_size = options.budgeted_block_size if _is_under_budget(sequence) else options.block_size
    return min(block_size, sequence.room - 1)


def _wants_draft(sequence: Sequence) -> bool:
    if sequence.options.method != "speculative" or sequence.forced_tokens or sequence.room <= 1 or not sequence.live:
        return False
    if sequence.cache and _is_under_budget(sequence):  # a guide may have forced more tokens than the round reserved for
        return sequence.slots_to_draft(len(sequence.prompt) + len(sequence.tokens)) <= len(sequence.cache.kv_slots)
    return True
