"""One call of generate() or rollouts(): a scheduler of its own, driven until the call's sequences have ended."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ..drafters.draft import Draft
from ..drafters.pacing import Pacer
from ..model.cache import SequenceCache
from ..model.free_memory import available_memory
from ..structure.base import Guide
from .method import Engine
from .monitor import Monitor
from .options import Options
from .sampling import Sampler
from .scheduler import MAX_RUNNING, Scheduler
from .sequence import Sequence

BYTES_PER_LOGIT = 16
"""A pick holds about four fp32 copies of its logits: themselves, the scores, the noise, and their sum."""


@dataclass(frozen=True)
class Prompts:
    """A call's prompts, one for each row."""

    tokens: list[list[int]]  # without padding
    shown: list[list[int]]  # as the caller gave them
    device: torch.device
    embeddings: dict[int, Tensor]


@dataclass(frozen=True, eq=False)
class KeptPrefixes:
    """`past_key_values`: what a call's sequences had read. Later calls share it, and never change it."""

    lengths: list[int]
    caches: list[SequenceCache]
    stamp: object = None  # of the engine that read them

    def get_seq_length(self) -> int:
        """The longest row's length, under the name that transformers' caches use."""
        return max(self.lengths)

    def __deepcopy__(self, memo: dict[int, Any]) -> "KeptPrefixes":
        return self

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return KeptPrefixes, (self.lengths, [])  # no other process has the engine, so none could use the caches


class Call:
    """Makes a call's sequences, and runs them."""

    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine = engine
        self.options = options
        self.started = time.perf_counter()
        self.seed = _choose_seed(options)
        past: KeptPrefixes | None = options.past_key_values
        # A prefix from other weights or another backend is of no use, and reading the prompt again is always right.
        self.past_caches = past.caches if past and past.stamp is engine.stamp else []
        pool = self.past_caches[0].pool if self.past_caches else None
        # All of a batch runs at once, since streamers and stopping criteria see it a column at a time.
        self.scheduler = Scheduler(engine, pool, max(len(options.temperature), MAX_RUNNING))

    def _sampler(self, temperature: float, prompt_index: int, copy_index: int = 0, copies: int = 1) -> Sampler:
        """With a seed for each prompt, a prompt draws as if it were alone. Otherwise the rows are numbered through."""
        if isinstance(self.seed, tuple):
            seed = self.seed[prompt_index]
            stream = copy_index
        else:
            seed = self.seed
            stream = prompt_index * copies + copy_index
        return Sampler(temperature, self.options.sampling, seed, stream)

    def open(self, prompts: Prompts, guide: Guide | None, temperatures: tuple[float, ...]) -> list[Sequence]:
        """A sequence for each prompt."""
        return [
            Sequence(
                prompt,
                self.options.for_prompt(index),
                self._sampler(temperatures[index], index),
                guide=guide.copy() if guide else None,
                shown_prompt=prompts.shown[index],
                embeddings=prompts.embeddings,
                started=self.started,
                cache=max(self.past_caches, key=lambda cache: cache.reusable(prompt), default=None),
            )
            for index, prompt in enumerate(prompts.tokens)
        ]

    def monitor(self, sequences: list[Sequence], streams: bool) -> Monitor:
        return Monitor(sequences, self.options, self.engine.backend.device, streams)

    def run(
        self, sequences: list[Sequence], streams: bool = False, keep_cache: bool = False, read_only: bool = False
    ) -> None:
        """Step until the sequences have ended. `Scheduler.add` explains `keep_cache` and `read_only`."""
        monitor = self.monitor(sequences, streams)
        for sequence in sequences:
            self.scheduler.add(sequence, keep_cache=keep_cache, read_only=read_only)
        try:
            while self.scheduler.busy:
                progress = self.scheduler.step()
                for report in progress:
                    if report.sequence.error:
                        raise report.sequence.error
                monitor.show_reading()
                if progress:
                    monitor.update(progress[0].preview)
        finally:
            for sequence in sequences:  # an error's traceback refers to them, and the cycle would keep the pool alive
                sequence.error = None

    def branch(self, trunks: list[Sequence], copies: int) -> list[Sequence]:
        """Read the trunks once, then continue `copies` of each, as many at a time as fit. Returns them by trunk."""
        self.run(trunks, keep_cache=True, read_only=True)
        branches = []
        for index, (trunk, temperature) in enumerate(zip(trunks, self.options.temperature, strict=True)):
            branches += [trunk.fork(self._sampler(temperature, index, copy, copies)) for copy in range(copies)]
        at_once = self._count_that_fit(max(len(trunk.prompt) for trunk in trunks))
        for start in range(0, len(branches), at_once):
            self.run(branches[start : start + at_once])
        return branches

    def _count_that_fit(self, prompt_length: int) -> int:
        """How many sequences with such a prompt fit in half of the available memory."""
        backend = self.engine.backend
        cache_bytes = self.scheduler.pool.bytes_per_token() * (prompt_length + self.options.max_new_tokens)
        logit_bytes = BYTES_PER_LOGIT * self.options.block_size * backend.backbone.config.vocab_size
        count = available_memory(backend.device) // 2 // (cache_bytes + logit_bytes)
        return max(1, min(MAX_RUNNING, count))

    def draft(self, context: list[int]) -> list[int]:
        """The drafter's whole block after `context`, whose last token a round would not have read yet."""
        backend = self.engine.backend
        drafter = self.engine.drafter
        sequence = Sequence(context[:-1], self.options)
        self.run([sequence], keep_cache=True, read_only=True)
        assert sequence.cache
        draft = Draft(sequence.cache, context, self.options.block_size, paced=False)
        if drafter and drafter.can_draft(draft):
            draft.history = drafter.history(sampled=False, private=True)
            with sequence.cache.pool.lock, backend.running():
                drafter.grow([draft], Pacer(backend.costs, drafter.costs))
        return draft.tokens

    def kept(self, sequences: list[Sequence]) -> KeptPrefixes | None:
        """The `past_key_values` of sequences that were run with `keep_cache`."""
        if not self.engine.backend.reuses_prefix:
            return None
        caches = [sequence.cache for sequence in sequences if sequence.cache]
        return KeptPrefixes([len(cache.tokens) for cache in caches], caches, self.engine.stamp)

    def stats(self, tokens: int, sequences: list[Sequence]) -> dict[str, Any]:
        backend = self.engine.backend
        drafter = self.engine.drafter
        return {
            "tokens": tokens,
            **asdict(self.scheduler.counts),
            "seconds": time.perf_counter() - self.started,
            "prefix_reuse": backend.reuses_prefix,
            "path": backend.name,
            "drafter": drafter.kind if drafter and self.options.method == "speculative" else None,
            "steered": sum(sequence.steered for sequence in sequences),
        }


def _choose_seed(options: Options) -> int | tuple[int, ...]:
    """Without a seed, one draw from the global generator lets torch.manual_seed repeat a sampled call."""
    if options.seed is not None:
        return options.seed
    return int(torch.randint(2**62, (), device="cpu")) if any(options.temperature) else 0
