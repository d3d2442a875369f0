"""A bound on the memory that grows with requests.

The budget has two parts. Most of it pays for the pool's KV slots. The rest pays for each sequence's own state: the conv
checkpoints at its messages' ends, and the logits that a round records for it.
"""

import math
from collections.abc import Collection

from ..model.cache import INTERVAL, SLOTS_AHEAD_UNDER_LIMIT, KVPool, SequenceCache
from ..model.memory import trim_heap
from .footprint import Footprint
from .options import LONGEST_DRAFT, Options
from .prefixes import MAX_EXTRA_CHECKPOINTS, PrefixCache
from .sequence import SCRATCH_SLOTS, Sequence

STATE_SHARE = 1 / 8
"""The part of the budget that is set aside for the sequences' own state."""

IDLE_SPARE_SHARE = 1 / 4
"""An idle pool keeps this share of its used slots free as well, so that a follow-up turn seldom has to grow it."""


class MemoryBudget:
    """Keeps a pool, its kept prefixes and the running sequences within `total` bytes."""

    def __init__(self, total: int, footprint: Footprint, pool: KVPool, prefixes: PrefixCache | None) -> None:
        self.total = total
        self.footprint = footprint
        self.pool = pool
        self.prefixes = prefixes
        # A small budget sets aside up to half, so that it can still hold the state of one request that records logits.
        one_request = self._state_bytes(MAX_EXTRA_CHECKPOINTS) + (LONGEST_DRAFT + 1) * footprint.logits
        self.state_bytes = max(int(total * STATE_SHARE), min(one_request, total // 2))
        # A slot also pays for its part of the regular conv checkpoints, and for the one layer that is held twice while
        # the pool grows or shrinks.
        slot_bytes = footprint.kv_slot + footprint.largest_layer + math.ceil(footprint.conv_checkpoint / INTERVAL)
        self.kv_slots = max(1, (total - self.state_bytes) // slot_bytes)
        pool.max_capacity = self.kv_slots
        pool.min_capacity = min(pool.min_capacity, self.kv_slots)
        pool.shrink()

    def most_tokens(self, options: Options) -> int:
        """The most tokens that a request's prompt and answer can have together. Any thread may ask."""
        if self._state_bytes(MAX_EXTRA_CHECKPOINTS) + self._round_bytes(options) > self.state_bytes:
            return 0
        return max(0, self.kv_slots - 1 - SCRATCH_SLOTS)  # one slot is the padding's

    def has_room(self, sequence: Sequence, cache: SequenceCache, running: Collection[Sequence]) -> bool:
        """Whether a sequence could start with `cache` beside these, if all kept prefixes gave way.

        The running ones keep some room to grow, or the newcomer would soon be preempted.
        """
        if not running:
            return True
        caches = [other.cache for other in running if other.cache]
        growth = sum(min(SLOTS_AHEAD_UNDER_LIMIT, max(0, other.expected - len(other.kv_slots))) for other in caches)
        lacking = sequence.slots_to_draft(len(sequence.context())) - len(cache.kv_slots)
        if self.pool.count_used([cache, *caches]) + growth + lacking > self.kv_slots:
            return False
        return self._all_state_bytes([sequence, *running], [cache, *caches]) <= self.state_bytes

    def make_room_for_state(self, running: Collection[Sequence]) -> None:
        """Evict kept prefixes until their state fits beside that of the running sequences."""
        caches = [sequence.cache for sequence in running if sequence.cache]
        while self.prefixes and self.prefixes.caches:
            if self._all_state_bytes(running, caches + self.prefixes.caches) <= self.state_bytes:
                return
            self.prefixes.evict_oldest()

    def make_room_for_slots(self, count: int) -> bool:
        """Evict kept prefixes until the pool can give `count` more slots. Returns whether it can."""
        while self.pool.count_used() + count > self.kv_slots:
            if not (self.prefixes and self.prefixes.caches):
                return False
            self.prefixes.evict_oldest()
        return True

    def release_idle_memory(self) -> None:
        """Shrink the pool to what is in use and a little more, if that frees enough to be worth the copy."""
        used = self.pool.count_used()
        spare = int(used * IDLE_SPARE_SHARE)
        if self.pool.capacity > used + 2 * spare:
            self.pool.shrink(spare)
        trim_heap()

    def _all_state_bytes(self, sequences: Collection[Sequence], caches: Collection[SequenceCache]) -> int:
        total = 0
        for cache in caches:
            lengths = {*cache.checkpoint_lengths, *cache.conv_checkpoints}
            total += self._state_bytes(sum(1 for length in lengths if length % INTERVAL))
        for sequence in sequences:
            total += self._round_bytes(sequence.options) + len(sequence.records) * self._record_bytes(sequence.options)
        return total

    def _state_bytes(self, extra_checkpoints: int) -> int:
        """A cache also has its tail, and one regular checkpoint for which it may not have 64 slots of its own."""
        return (extra_checkpoints + 2) * self.footprint.conv_checkpoint + self.footprint.last_states

    def _round_bytes(self, options: Options) -> int:
        """The records of one round, which settles at most a block and one more token."""
        return (options.budgeted_block_size + 1) * self._record_bytes(options)

    def _record_bytes(self, options: Options) -> int:
        if not options.records:
            return 0
        return self.footprint.logits * (2 if options.output_logits and options.output_scores else 1)
