"""One call of generate() or rollouts(): a scheduler of its own, driven until the call's sequences have ended."""

import os
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ..drafters.draft import Draft
from ..drafters.pacing import Pacer
from ..model.cache import SequenceCache
from ..structure.guides import Guide
from .method import Engine
from .monitor import Monitor
from .options import Options
from .sampling import Sampler
from .scheduler import MAX_RUNNING, Scheduler
from .sequence import Sequence


@dataclass(frozen=True)
class Prompts:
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
        return KeptPrefixes, (self.lengths, [])  # no other process has the engine, so none could use the slots


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if "SC_AVPHYS_PAGES" in getattr(os, "sysconf_names", ()):  # free pages leave out the file cache, so set a floor
        return max(os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 2 << 30)
    return 4 << 30


class Call:
    def __init__(self, engine: Engine, options: Options) -> None:
        self.engine, self.options, self.started = engine, options, time.perf_counter()
        # Without a seed, one draw from the global generator lets torch.manual_seed repeat the call.
        drawn = options.seed is None and any(options.temperature)
        self.seed = int(torch.randint(2**62, (), device="cpu")) if drawn else options.seed or 0
        past: KeptPrefixes | None = options.past_key_values
        # A prefix from other weights or another backend is of no use, and reading the prompt again is always right.
        self.known = past.caches if past and past.stamp is engine.stamp else []
        # All of a batch runs at once, since streamers and stopping criteria see it a column at a time.
        most = max(len(options.temperature), MAX_RUNNING)
        self.scheduler = Scheduler(engine, self.known[0].pool if self.known else None, most)

    def _sampler(self, temperature: float, stream: int) -> Sampler:
        o = self.options
        return Sampler(temperature, o.top_k, o.top_p, self.seed, stream, o.warpers)

    def open(self, prompts: Prompts, guide: Guide | None, temperatures: tuple[float, ...]) -> list[Sequence]:
        return [
            Sequence(
                prompt,
                self.options.for_prompt(i),
                self._sampler(temperatures[i], i),
                guide.copy() if guide else None,
                prompts.shown[i],
                prompts.embeddings,
                self.started,
                max(self.known, key=lambda cache: cache.reusable(prompt), default=None),
            )
            for i, prompt in enumerate(prompts.tokens)
        ]

    def monitor(self, sequences: list[Sequence], streams: bool) -> Monitor:
        return Monitor(sequences, self.options, self.engine.backend.device, streams)

    def run(self, sequences: list[Sequence], streams: bool = False, **how: bool) -> None:
        """`how` is for `Scheduler.add`."""
        monitor = self.monitor(sequences, streams)
        for sequence in sequences:
            self.scheduler.add(sequence, **how)
        while self.scheduler.busy:
            progress = self.scheduler.step()
            for one in progress:
                if one.sequence.error:
                    raise one.sequence.error
            if progress:
                monitor.update(progress[0].preview)

    def branch(self, trunks: list[Sequence], copies: int) -> list[Sequence]:
        """Read the trunks once, then continue `copies` of each, as many at a time as fit. Returns them by trunk."""
        self.run(trunks, keep_cache=True, read_only=True)
        o, backend = self.options, self.engine.backend
        branches = [
            trunks[i // copies].fork(self._sampler(o.temperature[i // copies], i)) for i in range(len(trunks) * copies)
        ]
        tokens = max(len(trunk.prompt) for trunk in trunks) + o.max_new_tokens
        each = self.scheduler.pool.bytes_per_token() * tokens + 16 * o.block_size * backend.backbone.config.vocab_size
        size = max(1, min(MAX_RUNNING, free_memory(backend.device) // 2 // each))
        for at in range(0, len(branches), size):
            self.run(branches[at : at + size])
        return branches

    def draft(self, context: list[int]) -> list[int]:
        """The drafter's whole block after `context`, whose last token a round would not have read yet."""
        read, backend, drafter = Sequence(context[:-1], self.options), self.engine.backend, self.engine.drafter
        self.run([read], keep_cache=True, read_only=True)
        assert read.cache
        draft = Draft(read.cache, context, self.options.block_size, paced=False)
        if drafter and drafter.can_draft(draft):
            draft.history = drafter.history(sampled=False, private=True)
            with read.cache.pool.lock, backend.running():
                drafter.grow([draft], Pacer(backend.costs, drafter.costs))
        return draft.tokens

    def kept(self, sequences: list[Sequence]) -> KeptPrefixes | None:
        caches = [sequence.cache for sequence in sequences if sequence.cache]
        lengths = [len(cache.tokens) for cache in caches]
        return KeptPrefixes(lengths, caches, self.engine.stamp) if self.engine.backend.reuses_prefix else None

    def stats(self, tokens: int, sequences: list[Sequence]) -> dict[str, Any]:
        backend, drafter = self.engine.backend, self.engine.drafter
        return {
            "tokens": tokens,
            **asdict(self.scheduler.counts),
            "seconds": time.perf_counter() - self.started,
            "prefix_reuse": backend.reuses_prefix,
            "path": backend.name,
            "drafter": drafter.kind if drafter and self.options.method == "speculative" else None,
            "steered": sum(sequence.steered for sequence in sequences),
        }
