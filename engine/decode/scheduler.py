"""The one loop. Requests with different options share its passes, and join and leave between rounds."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from ..model.batch import Segment
from ..model.cache import INTERVAL, KVPool, SequenceCache
from .diffusion import AdapterDiffusion, MergedDiffusion
from .method import Counters, DecodingMethod, Engine, Plan, Preview
from .prefixes import PrefixCache
from .sequence import Sequence
from .speculation import Speculation

MAX_RUNNING = 64

BEFORE_PROMPT_END = (0, 1, 9)
"""Where convolutions can also go on from. A window slides to a prompt's end, and a chat template may rewrite it."""

SCRATCH = 32
"""Cells to expect beyond a sequence's last token, for drafts."""


class Progress(NamedTuple):
    """What a round settled for one sequence. Whether that was the last is in `sequence.finish`."""

    sequence: Sequence
    tokens: list[int]
    preview: Preview


@dataclass(eq=False)
class _Entry:
    sequence: Sequence
    rule: DecodingMethod[Any] | None  # None if its context is only to be read
    keeps_cache: bool
    reported: int  # tokens
    in_prompt: bool = True


class _Reading(NamedTuple):
    """An entry's part in a pass."""

    entry: _Entry
    segment: Segment
    unread: int  # the segment starts with so many tokens of the context
    complete: bool  # they are the last, so the round can be played


class Scheduler:
    """Runs up to `max_running` sequences at once, and queues the rest. One thread drives it.

    With `prefixes`, what a sequence has read outlives it, and one that can share a prompt waits until that is read.
    """

    def __init__(
        self,
        engine: Engine,
        pool: KVPool | None = None,
        max_running: int = MAX_RUNNING,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.engine, self.backend, self.max_running = engine, engine.backend, max_running
        self.prefixes = prefixes if self.backend.reuses_prefix else None
        self.pool, self.counts = pool or self.backend.kv_pool(), Counters()
        self._exact = Speculation(engine, self.counts)
        self._approximate = (AdapterDiffusion if engine.denoiser else MergedDiffusion)(engine, self.counts)
        self._waiting: deque[_Entry] = deque()
        self._running: list[_Entry] = []

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> list[Sequence]:
        return [entry.sequence for entry in self._waiting]

    def add(self, sequence: Sequence, *, keep_cache: bool = False, read_only: bool = False) -> None:
        """With `keep_cache`, the sequence still has its slot when it leaves, for others to start from.

        With `read_only`, it leaves as soon as its context is read.
        """
        rule = None if read_only else self._exact if sequence.options.exact else self._approximate
        self._waiting.append(_Entry(sequence, rule, keep_cache, reported=0))

    def abort(self, sequence: Sequence) -> None:
        """End a sequence now, and free its place."""
        sequence.finish = sequence.finish or "aborted"
        self._waiting = deque(entry for entry in self._waiting if entry.sequence is not sequence)
        with self.pool.lock, self.backend.running():
            for entry in [entry for entry in self._running if entry.sequence is sequence]:
                self._retire(entry)

    def step(self) -> list[Progress]:
        """One pass: a round of every running sequence, and a chunk of the prompts that are still unread."""
        with self.pool.lock, self.backend.running():
            self._admit()
            played = self._run_pass([entry for entry in self._running if entry.sequence.live])
            for entry in (*self._running, *self._waiting):
                if entry.sequence.live and entry.sequence.overdue:
                    entry.sequence.finish = "time"
            progress = [self._report(entry) for entry in self._running if entry in played or not entry.sequence.live]
            for entry in list(self._running):
                if not entry.sequence.live or not (entry.rule or entry.in_prompt):
                    self._retire(entry)
        return progress

    def _admit(self) -> None:
        deferred = []
        while self._waiting and len(self._running) < self.max_running:
            entry = self._waiting.popleft()
            sequence = entry.sequence
            if self.prefixes and any(_will_read(other, sequence.prompt) for other in self._running):
                deferred.append(entry)
                continue
            caches = (other.sequence.cache for other in (entry, *self._running))
            known = [*filter(None, caches), *(self.prefixes.caches if self.prefixes else ())]
            cache = sequence.cache = self._open(sequence, sequence.context(), known)
            sequence.reused = len(cache.tokens)
            self._running.append(entry)
            if sequence.live:
                self.counts.prefill_tokens += len(sequence.context()) - len(cache.tokens)
                cache.lend(len(sequence.context()))  # now, so that the cache grows once for all that join together
        self._waiting.extendleft(reversed(deferred))

    def _open(self, sequence: Sequence, context: list[int], known: list[SequenceCache]) -> SequenceCache:
        o, drafter, length = sequence.options, self.engine.drafter, len(sequence.prompt)
        observed = bool(drafter and drafter.observes and o.method == "speculative")
        generated = o.max_new_tokens if o.prefix_window is None else o.prefix_window + o.block_size
        return self.pool.open(
            context,
            known,
            provenance=self.backend.provenance(length, observed),
            expected=length + min(generated, o.max_new_tokens) + SCRATCH,
            checkpoint_lengths={length - back for back in BEFORE_PROMPT_END} | _image_ends(sequence),
            embeddings=sequence.embeddings,
        )

    def _plan(self, entries: list[_Entry]) -> list[_Reading]:
        """Prompts take turns at one chunk a pass, so that the running sequences never wait for longer than that."""
        readings, budget = [], self.backend.chunk
        for entry in entries:
            sequence, cache = entry.sequence, entry.sequence.cache
            plan = entry.rule.plan(sequence) if entry.rule else Plan(sequence.context())
            assert cache
            if plan.context[: len(cache.tokens)] != cache.tokens:  # its window has moved on
                cache = sequence.cache = self._open(sequence, plan.context, [cache])
            unread = plan.context[len(cache.tokens) :]
            taken = unread[: budget if entry.in_prompt else self.backend.chunk]
            budget -= len(taken) * entry.in_prompt
            complete = len(taken) == len(unread)
            if entry.in_prompt and complete:
                # A canvas waits for the next pass, which then has the shape of all that follow.
                entry.in_prompt, complete = False, not (plan.canvas and taken)
            if not complete:
                segment = Segment(cache, taken)
            elif plan.parents:
                segment = Segment.tree(cache, taken, plan.tokens, plan.parents)
            else:
                segment = Segment(cache, taken + plan.tokens, canvas=plan.canvas)
            if taken and not (self.pool.tracing or cache.provenance.observed):
                segment.silent = len(taken) - 1
            readings.append(_Reading(entry, segment, len(taken), complete))
        return readings

    def _run_pass(self, entries: list[_Entry]) -> set[_Entry]:
        """Run the pass, let the rules settle it, and commit what they keep. Returns those that had a round."""
        readings, drafter, output = self._plan(entries), self.engine.drafter, None
        reading = [one for one in readings if one.segment.tokens]
        if reading:
            output = self.backend.forward(self.backend.batch([one.segment for one in reading]))
            self.counts.forward_passes += any(not one.entry.in_prompt for one in reading)  # a prefill counts once
        rounds: dict[DecodingMethod[Any], dict[Sequence, Tensor]] = {}
        index = {one.entry: i for i, one in enumerate(reading)}
        for entry, segment, unread, complete in readings:
            if complete and entry.rule:
                states = (
                    output.hidden(index[entry], unread - 1) if output and segment.tokens else segment.cache.last[-1:]
                )
                rounds.setdefault(entry.rule, {})[entry.sequence] = states
        if output and drafter and any(one.segment.cache.provenance.observed for one in reading):
            drafter.observe(output)
        kept = {sequence: path for rule, hidden in rounds.items() for sequence, path in rule.verify(hidden).items()}
        if output:
            paths = [
                [*range(unread), *(unread + node for node in kept.get(entry.sequence, ()))]
                for entry, _, unread, _ in reading
            ]
            self.pool.commit(output, paths)
        for rule, hidden in rounds.items():
            rule.draft_next(list(hidden))
        return {one.entry for one in readings if one.complete and one.entry.rule}

    def _report(self, entry: _Entry) -> Progress:
        sequence = entry.sequence
        tokens, entry.reported = sequence.tokens[entry.reported :], len(sequence.tokens)
        return Progress(
            sequence, tokens, entry.rule.preview(sequence) if entry.rule and sequence.live else Preview([], [])
        )

    def _retire(self, entry: _Entry) -> None:
        sequence = entry.sequence
        self._running.remove(entry)
        sequence.sampler.forget()
        if entry.rule:
            entry.rule.states.pop(sequence, None)
        if entry.keeps_cache and sequence.cache:
            sequence.cache.trim()
            return
        if self.prefixes and sequence.cache and sequence.cache.tokens:
            self.prefixes.keep(sequence.cache)
        sequence.cache = None


def _image_ends(sequence: Sequence) -> set[int]:
    """Where another question about the same image begins."""
    pairs = pairwise(sequence.prompt if sequence.embeddings else ())
    return {at for at, (before, token) in enumerate(pairs, 1) if before < 0 <= token}


def _will_read(entry: _Entry, prompt: list[int]) -> bool:
    """Whether the entry is about to read a stretch of `prompt` that is worth waiting for."""
    own, cache = entry.sequence.prompt, entry.sequence.cache
    if not (entry.in_prompt and cache) or len(own) - len(cache.tokens) <= 1:
        return False
    ahead = own[: len(cache.tokens) + INTERVAL]
    return prompt[: len(ahead)] == ahead
