"""What the backbone remembers of the tokens that it has read.

Attention layers remember a key and a value for each token, in a KV slot of a pool that sequences share. Convolutions
remember only their last few inputs, which are called the tail. A conv checkpoint is a copy of the tail at an earlier
length, from which another sequence can go on.
"""

import math
import threading
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from .memory import HUGE_PAGE, allocate

INTERVAL = 64
"""A conv checkpoint is kept at each multiple of this many tokens, and reuse within a scope may end there."""

SLOTS_AHEAD = 1024
"""The most KV slots that a sequence reserves ahead of its need, so that its slots lie in long runs."""

SLOTS_AHEAD_UNDER_LIMIT = 128
"""Takes the place of `SLOTS_AHEAD` in a pool with a `max_capacity`, where other sequences may need those slots."""

PADDING_SLOT = 0
"""Rows of padding write to this KV slot, so no sequence gets it."""


class Provenance(NamedTuple):
    """What a cache's content depends on, beside its tokens. Only caches that agree on it can share a prefix."""

    horizon: int = 0  # see `Rotary.horizon`
    observed: bool = False  # whether a drafter keeps keys of its own for every token


@dataclass(eq=False)
class SequenceCache:
    """One sequence's part of a pool. Token number i lies in `kv_slots[i]`, and the slots beyond are scratch space.

    A KV slot is free as soon as no living cache names it.

    A cache with a `scope` shares only with caches of that scope, and hides how far another prompt matched it: what it
    shares ends at a multiple of `INTERVAL`, at one of its `message_ends`, or with its whole answer.
    """

    pool: "KVPool"
    tail: Tensor  # [convolutions, kernel - 1, hidden]
    provenance: Provenance
    expected: int  # the KV slots that it will probably need in all
    checkpoint_lengths: Collection[int]  # where to keep conv checkpoints, beside the multiples of INTERVAL
    embeddings: Mapping[int, Tensor]
    scope: Hashable = None
    message_ends: frozenset[int] = frozenset()
    # Once an answer has ended: each way in which a later prompt may go on from `tokens` to that message's terminator.
    answer_endings: list[list[int]] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    kv_slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    conv_checkpoints: dict[int, Tensor] = field(default_factory=dict)  # by length
    last: Tensor = field(default_factory=lambda: torch.empty(0))  # the last token's states [feature layers + 1, hidden]
    version: int = 0  # goes up with each pass and each commit, either of which may reuse the scratch slots
    trail: list[Tensor] = field(default_factory=list)  # if the pool is `tracing`, every token's states, in runs

    def reusable(self, content: list[int]) -> int:
        """How many of the first tokens of `content` a new cache could take from this one."""
        matched = _common_length(self.tokens, content)
        matches_all = matched == len(self.tokens)
        # The new cache needs its last token's states. It gets them by reading that token, if it can't borrow them.
        shareable = min(matched, len(content) - 1)
        if self.scope is not None:
            if matches_all and shareable == matched and self._answer_ends_in(content):
                return matched
            return self.boundary_before(shareable)
        if matches_all and (shareable == matched or self.last.numel()):
            return matched
        if self.tail.numel():
            return max((length for length in self.conv_checkpoints if length <= shareable), default=0)
        return shareable

    def boundary_before(self, limit: int) -> int:
        """The greatest length up to `limit` at which reuse within a scope may end, once that much has been read."""
        ends = [end for end in self.message_ends if end <= limit]
        if self.tail.numel():
            ends = [end for end in ends if end in self.conv_checkpoints or self._will_checkpoint(end)]
        return max([limit - limit % INTERVAL, *ends])

    def _will_checkpoint(self, length: int) -> bool:
        return length > len(self.tokens) and length in self.checkpoint_lengths

    def _answer_ends_in(self, content: list[int]) -> bool:
        start = len(self.tokens)
        return any(content[start : start + len(ending)] == ending for ending in self.answer_endings)

    def supersedes(self, other: "SequenceCache") -> bool:
        """Whether this cache makes `other` needless.

        Within a scope, a prompt that merely continues another must not push it out: its owner could notice the loss.
        """
        if (self.provenance, self.scope) != (other.provenance, other.scope):
            return False
        if self.tokens[: len(other.tokens)] != other.tokens or not other.message_ends <= self.message_ends:
            return False
        if not other.answer_endings or other._answer_ends_in(self.tokens):
            return True
        return len(self.tokens) == len(other.tokens) and self.answer_endings == other.answer_endings

    def start_from(self, donor: "SequenceCache", length: int) -> None:
        """Share the first `length` tokens of `donor`, where `length` is what `donor.reusable` has offered."""
        self.tokens = donor.tokens[:length]
        self.kv_slots = donor.kv_slots[:length].copy()
        for position, tail in donor.conv_checkpoints.items():
            if position <= length and (self.scope is None or self.wants_checkpoint(position)):
                self.conv_checkpoints[position] = tail
        if length == len(donor.tokens):
            self.tail = donor.tail
            self.last = donor.last
            if self.pool.tracing:
                self.trail = [donor.last[None]]
        elif self.tail.numel():
            self.tail = donor.conv_checkpoints[length]

    def wants_checkpoint(self, length: int) -> bool:
        return length % INTERVAL == 0 or length in self.checkpoint_lengths

    def lend(self, end: int) -> int:
        """Give a pass the scratch slots up to `end`. It has them for as long as `version` is the one returned."""
        if len(self.kv_slots) < end:
            self.pool.reserve(self, end)
        self.version += 1
        return self.version

    def detach(self) -> None:
        """Copy `tail` and `last`. As views, they keep all the tensors of the last pass alive."""
        self.tail = self.tail.clone()
        self.last = self.last.clone()

    def trim(self) -> None:
        """Give back the scratch slots, and let go of the last pass's tensors."""
        self.kv_slots = self.kv_slots[: len(self.tokens)]
        self.detach()

    def release(self) -> None:
        """Forget everything at once, whoever may still refer to this cache."""
        self.tokens = []
        self.kv_slots = self.kv_slots[:0]
        self.conv_checkpoints = {}
        self.embeddings = {}
        self.tail = self.pool.blank
        self.last = torch.empty(0)
        self.version += 1


class KVPool:
    """The KV slots that sequences share. Whoever opens caches, runs a pass or commits must hold `lock`.

    `blank` is the convolutions' tail before any token. The pool starts with `capacity` slots, and grows on demand.
    """

    def __init__(self, blank: Tensor, capacity: int = 1) -> None:
        self.blank = blank
        self.kernel = blank.shape[1] + 1
        self.capacity = capacity
        self.min_capacity = capacity
        self.max_capacity: int | None = None
        self.stores: dict[Hashable, Tensor] = {}  # for each layer, [key heads + value heads, capacity, head_dim]
        self.generation = 0  # goes up whenever the stores move, or are about to
        self.tracing = False  # whether caches keep the states of all the tokens that they read
        self.lock = threading.RLock()
        self._caches: WeakSet[SequenceCache] = WeakSet()

    @property
    def nbytes(self) -> int:
        """The size of the stores. Any thread may ask."""
        return sum(store.nbytes for store in list(self.stores.values()))

    def bytes_per_token(self) -> int:
        """The size of one KV slot, in the stores that passes have made so far."""
        return sum(store[:, 0].nbytes for store in self.stores.values())

    def open(
        self,
        content: list[int],
        known: Iterable[SequenceCache] = (),
        *,
        provenance: Provenance = Provenance(),  # noqa: B008
        expected: int = 0,
        checkpoint_lengths: Collection[int] = (),
        embeddings: Mapping[int, Tensor] | None = None,
        scope: Hashable = None,
        message_ends: Collection[int] = (),
    ) -> SequenceCache:
        """A cache that will read `content`. It starts with as much of that as any of the `known` caches can share."""
        cache = SequenceCache(
            self, self.blank, provenance, expected, checkpoint_lengths, embeddings or {}, scope, frozenset(message_ends)
        )
        self._caches.add(cache)
        offers = {
            donor: donor.reusable(content)
            for donor in known
            if donor.pool is self and donor.provenance == provenance and donor.scope == scope
        }
        if any(offers.values()):
            donor = max(offers, key=offers.__getitem__)
            cache.start_from(donor, offers[donor])
        return cache

    def count_used(self, caches: Iterable[SequenceCache] | None = None) -> int:
        """How many slots these caches name, or all living ones. The padding slot counts, and shared slots once."""
        return int(np.count_nonzero(self._used(caches)))

    def _used(self, caches: Iterable[SequenceCache] | None = None) -> np.ndarray:
        named = [cache.kv_slots for cache in (self._caches if caches is None else caches)]
        used = np.zeros(self.capacity, bool)
        used[np.concatenate([[PADDING_SLOT], *named])] = True
        return used

    def reserve(self, cache: SequenceCache, end: int) -> None:
        """Give `cache` KV slots up to `end`, and some ahead. If possible they are in a row, and near its others."""
        free = np.flatnonzero(~self._used())
        count = self._count_to_reserve(cache, end, len(free))
        if count > len(free):
            old_capacity = self.capacity
            # Growing copies what is stored, so the pool takes big steps once anything is.
            self.capacity += max(count, old_capacity // 2) if self.stores else count - len(free)
            self.capacity = min(self.capacity, self.max_capacity or self.capacity)
            self.generation += 1
            free = np.append(free, np.arange(old_capacity, self.capacity))
        cache.kv_slots = np.append(cache.kv_slots, _nearest_run(free, count, cache.kv_slots.max(initial=0)))

    def _count_to_reserve(self, cache: SequenceCache, end: int, free: int) -> int:
        ahead = SLOTS_AHEAD if self.max_capacity is None else SLOTS_AHEAD_UNDER_LIMIT
        wanted = min(cache.expected, end + ahead) if cache.expected >= end else end + INTERVAL
        if self.max_capacity is not None:
            wanted = min(wanted, len(cache.kv_slots) + free + self.max_capacity - self.capacity)
            if wanted < end:
                raise MemoryError(f"The memory budget's {self.max_capacity} KV slots are all in use. Raise it.")
        return wanted - len(cache.kv_slots)

    @torch.inference_mode()  # passes make the stores in that mode
    def shrink(self, spare: int = 0) -> None:
        """Give back the memory of all free slots but `spare`. No pass may be waiting for its commit."""
        used = self._used()
        capacity = max(int(np.count_nonzero(used)) + spare, self.min_capacity)
        if capacity >= self.capacity:
            return
        sources = capacity + np.flatnonzero(used[capacity:])
        targets = np.flatnonzero(~used[:capacity])[: len(sources)]
        # Until the caches are renumbered only free slots are written, so a failure loses nothing.
        for layer in self.stores:
            _copy_slots(self.stores[layer], sources, targets)
        new_numbers = np.arange(self.capacity)
        new_numbers[sources] = targets
        for cache in self._caches:
            cache.kv_slots = new_numbers[cache.kv_slots]
        self.capacity = capacity
        self.generation += 1
        for layer in self.stores:  # one at a time, so that only one layer is ever held twice
            self.stores[layer] = _resized(self.stores[layer], capacity)

    def store(self, layer: Hashable, heads: int, like: Tensor) -> Tensor:
        """Where a layer keeps, in each slot, `heads` keys and values that are like the rows of `like`."""
        store = self.stores.get(layer)
        if store is None:
            store = self.stores[layer] = _zeros(like, heads, self.capacity, like.shape[-1])
        elif store.shape[1] != self.capacity:
            store = self.stores[layer] = _resized(store, self.capacity)
        return store

    def write(self, layer: Hashable, kv_slots: Tensor, entries: Tensor) -> Tensor:
        """Put entries [rows, key heads + value heads, head_dim] into their slots. Returns the layer's store."""
        store = self.store(layer, entries.shape[1], entries)
        if not store.device == entries.device == kv_slots.device:  # the backbone is split over devices
            kv_slots = kv_slots.to(store.device)
            entries = entries.to(store.device)
        return store.index_copy_(1, kv_slots, entries.transpose(0, 1))


def _common_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix. Comparing slices first is many times as fast as a loop over all tokens."""
    limit = min(len(first), len(second))
    length = 0
    while length + INTERVAL <= limit and first[length : length + INTERVAL] == second[length : length + INTERVAL]:
        length += INTERVAL
    while length < limit and first[length] == second[length]:
        length += 1
    return length


def _nearest_run(free: np.ndarray, count: int, near: int) -> np.ndarray:
    """`count` of the rising slots `free`: the consecutive ones that start nearest to `near`, or else the lowest."""
    starts = np.flatnonzero(free[count - 1 :] - free[: len(free) - count + 1] == count - 1)
    first = starts[np.abs(free[starts] - near).argmin()] if len(starts) else 0
    return free[first : first + count]


def _copy_slots(store: Tensor, sources: np.ndarray, targets: np.ndarray) -> None:
    stored = sources < store.shape[1]  # a store grows only when a pass uses it
    entries = store.index_select(1, torch.from_numpy(sources[stored]).to(store.device))
    store.index_copy_(1, torch.from_numpy(targets[stored]).to(store.device), entries)


def _resized(store: Tensor, capacity: int) -> Tensor:
    heads, old_capacity, head_dim = store.shape
    kept = min(old_capacity, capacity)
    resized = _zeros(store, heads, capacity, head_dim)
    resized[:, :kept] = store[:, :kept]
    return resized


def _zeros(like: Tensor, *shape: int) -> Tensor:
    """A large store on a CPU gets huge pages: faulting small ones in would be a good part of reading a prompt."""
    size = math.prod(shape) * like.itemsize
    if like.is_cpu and size >= HUGE_PAGE:
        return allocate(size).view(like.dtype).view(shape)
    return like.new_zeros(shape)
