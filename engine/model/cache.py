"""What the backbone remembers of the tokens that it has read: keys and values in cells, and convolution tails."""

import math
import threading
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from .batch import ForwardOutput, upload
from .memory import HUGE_PAGE, allocate

INTERVAL = 64
"""A convolution can only go on from a length whose tail was kept. One is kept every so many tokens."""

STRIDE = 1024
"""The most cells that a slot reserves ahead of its need."""


class Provenance(NamedTuple):
    """What a slot's content depends on, beside its tokens. Only slots that agree on it can share."""

    horizon: int = 0  # see `Rotary.horizon`
    observed: bool = False  # a drafter keeps keys of its own for every token


@dataclass(eq=False)
class SequenceCache:
    """One sequence's part of a cache. Token number i lies in `cells[i]`, and the cells beyond are scratch.

    A cell is free as soon as no living slot names it, so there is nothing to release.
    """

    pool: "KVPool"
    tail: Tensor  # [convolutions, kernel - 1, hidden], the last inputs
    provenance: Provenance
    expected: int  # cells that it will probably need in all
    checkpoint_lengths: Collection[int]  # more lengths at which to keep the tail
    embeddings: Mapping[int, Tensor]
    tokens: list[int] = field(default_factory=list)
    kv_slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    conv_checkpoints: dict[int, Tensor] = field(default_factory=dict)  # length -> the tail there
    last: Tensor = field(default_factory=lambda: torch.empty(0))  # [taps + 1, hidden], the last token's states
    turn: int = 0
    trail: list[Tensor] = field(default_factory=list)  # if the cache is `tracing`: every `last` so far, in runs

    def reusable(self, content: list[int]) -> int:
        """How many of `content`'s first tokens another slot could take from this one."""
        # A slot that has only borrowed a part of another lacks its last token's states.
        if content[: len(self.tokens)] == self.tokens and (self.last.numel() or len(content) > len(self.tokens)):
            return len(self.tokens)
        pairs = enumerate(zip(self.tokens, content[:-1], strict=False))  # reading a token restores `last`
        length = next((i for i, (own, other) in pairs if own != other), len(content) - 1)
        return max((at for at in self.conv_checkpoints if at <= length), default=0) if self.tail.numel() else length

    def lend(self, end: int) -> int:
        """Give a pass the scratch cells up to `end`. Returns its turn, which lasts until the next pass or commit."""
        if len(self.kv_slots) < end:
            self.pool.reserve(self, end)
        self.turn += 1
        return self.turn

    def trim(self) -> None:
        """Let go of the scratch cells, and of the last pass's tensors."""
        self.kv_slots, self.tail, self.last = self.kv_slots[: len(self.tokens)], self.tail.clone(), self.last.clone()


class KVPool:
    """Cells that sequences share. Whoever opens slots, runs a pass or commits must hold `lock`.

    `blank` is the tail before any token. `capacity` cells are allocated from the start. While it is `tracing`, slots
    keep the states of all that they read.
    """

    def __init__(self, blank: Tensor, capacity: int = 1) -> None:
        self.blank, self.kernel, self.capacity = blank, blank.shape[1] + 1, capacity
        self.stores: dict[Hashable, Tensor] = {}  # layer -> [key heads + value heads, cells, head_dim]
        self.generation = 0  # goes up whenever the stores move
        self.lock, self.tracing = threading.RLock(), False
        self._caches: WeakSet[SequenceCache] = WeakSet()

    def open(
        self,
        content: list[int],
        known: Iterable[SequenceCache] = (),
        *,
        provenance: Provenance = Provenance(),  # noqa: B008
        expected: int = 0,
        checkpoint_lengths: Collection[int] = (),
        embeddings: Mapping[int, Tensor] | None = None,
    ) -> SequenceCache:
        """A slot that will read `content`. It starts with as much of that as any `known` slot can share."""
        cache = SequenceCache(self, self.blank, provenance, expected, checkpoint_lengths, embeddings or {})
        self._caches.add(cache)
        offers = {one: one.reusable(content) for one in known if one.pool is self and one.provenance == provenance}
        if length := max(offers.values(), default=0):
            donor = max(offers, key=offers.__getitem__)
            cache.tokens, cache.kv_slots = content[:length], donor.kv_slots[:length].copy()
            cache.conv_checkpoints = {at: tail for at, tail in donor.conv_checkpoints.items() if at <= length}
            if length == len(donor.tokens):
                cache.tail, cache.last = donor.tail, donor.last
                cache.trail = [donor.last[None]] if self.tracing else []
            elif self.blank.numel():
                cache.tail = donor.conv_checkpoints[length]
        return cache

    def reserve(self, cache: SequenceCache, end: int) -> None:
        """Give `slot` cells up to `end`, and some ahead. They are in a row, near its others, if they can be."""
        count = max(min(cache.expected, end + STRIDE) if cache.expected >= end else end + INTERVAL, end) - len(
            cache.kv_slots
        )
        used = np.zeros(self.capacity, bool)
        used[np.concatenate([[0], *(one.kv_slots for one in self._caches)])] = True
        if (lacking := count - int(np.count_nonzero(~used))) > 0:
            # Growing copies what is stored, so it takes big steps once anything is.
            growth = max(count, self.capacity // 2) if self.stores else lacking
            used, self.capacity = np.append(used, np.zeros(growth, bool)), self.capacity + growth
            self.generation += 1
        free = np.flatnonzero(~used)
        runs = np.flatnonzero(free[count - 1 :] - free[: len(free) - count + 1] == count - 1)
        first = runs[np.abs(free[runs] - cache.kv_slots.max(initial=0)).argmin()] if len(runs) else 0
        cache.kv_slots = np.append(cache.kv_slots, free[first : first + count])

    def store(self, layer: Hashable, heads: int, like: Tensor) -> Tensor:
        """Where a layer keeps, for each cell, `heads` keys and values that are like the rows of `like`."""
        held = self.stores.get(layer)
        if held is None or held.shape[1] < self.capacity:
            grown = _zeros(like, heads, self.capacity, like.shape[-1])
            if held is not None:
                grown[:, : held.shape[1]] = held
            held = self.stores[layer] = grown
        return held

    def write(self, layer: Hashable, kv_slots: Tensor, entries: Tensor) -> Tensor:
        """Put entries [rows, key heads + value heads, head_dim] into their cells. Returns the layer's store."""
        held = self.store(layer, entries.shape[1], entries)
        if not held.device == entries.device == kv_slots.device:  # the backbone is split over devices
            kv_slots, entries = kv_slots.to(held.device), entries.to(held.device)
        return held.index_copy_(1, kv_slots, entries.transpose(0, 1))

    def commit(self, output: ForwardOutput, paths: Sequence[Sequence[int]]) -> None:
        """Append to each segment's slot the tokens on its path, which starts at a root. The rest leave no trace."""
        batch, size = output.batch, self.kernel - 1
        for i, (segment, path) in enumerate(zip(batch.segments, paths, strict=True)):
            cache, start = segment.cache, batch.starts[i]
            if cache.turn != batch.turns[i]:
                raise RuntimeError("A later pass or commit has used this output's scratch cells. Read it again.")
            if not path:
                continue
            cache.turn += 1
            cache.tokens += [segment.tokens[at] for at in path]
            cache.last = output.states[batch.offsets[i] + path[-1]]
            if self.tracing:
                cache.trail.append(output.states[upload([batch.offsets[i] + at for at in path], cache.last.device)])
            if path[-1] >= len(path):  # off the first chain: its cells take the places, and no key is moved
                scratch = cache.kv_slots[start : batch.ends[i]]
                scratch[:] = np.append(scratch[path], np.delete(scratch, path))
            if self.blank.numel():
                first = len(batch.segments) * size + batch.offsets[i]
                inputs = [*range(i * size, (i + 1) * size), *(first + at for at in path)]
                cache.tail = _columns(output.conv_inputs, inputs[-size:])
                for count in range(1, len(path) + 1):
                    if (start + count) % INTERVAL == 0 or start + count in cache.checkpoint_lengths:
                        cache.conv_checkpoints[start + count] = _columns(
                            output.conv_inputs, inputs[count : count + size]
                        ).clone()

    def bytes_per_token(self) -> int:
        return sum(held[:, 0].nbytes for held in self.stores.values())


def _zeros(like: Tensor, *shape: int) -> Tensor:
    """On a CPU, faulting a large store in by small pages would be a good part of reading a prompt."""
    size = math.prod(shape) * like.itemsize
    return allocate(size).view(like.dtype).view(shape) if like.is_cpu and size >= HUGE_PAGE else like.new_zeros(shape)


def _columns(inputs: Tensor, rising: list[int]) -> Tensor:
    if rising[-1] - rising[0] < len(rising):  # a view costs an accelerator nothing
        return inputs.narrow(1, rising[0], len(rising))
    return inputs.index_select(1, upload(rising, inputs.device))
