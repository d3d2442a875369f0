"""What sequences had read when they left, kept for later ones to start from."""

import numpy as np

from ..model.cache import SequenceCache

MAX_SLOTS = 128
"""Each is compared with every new prompt."""


class PrefixCache:
    """The newest slots that fit in `budget` bytes. What several of them share counts once.

    A prefix that is in use stays new, since each slot that starts from it names the same cells.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self.bytes = budget, 0
        self.caches: list[SequenceCache] = []  # the newest first

    def keep(self, cache: SequenceCache) -> None:
        cache.trim()
        older = (one for one in self.caches if not _continues(cache, one))
        kv_slots, tails = np.zeros(cache.pool.capacity, bool), set[int]()
        each, kept, total = cache.pool.bytes_per_token(), list[SequenceCache](), 0
        for one in (cache, *older):
            own = {id(tail) for tail in (one.tail, *one.conv_checkpoints.values())} - tails
            size = each * int(np.count_nonzero(~kv_slots[one.kv_slots])) + len(own) * one.tail.nbytes + one.last.nbytes
            if total + size > self.budget or len(kept) == MAX_SLOTS:
                break
            kv_slots[one.kv_slots], total = True, total + size
            tails |= own
            kept.append(one)
        if kept:  # a slot that is too big by itself pushes nothing out
            self.caches, self.bytes = kept, total


def _continues(cache: SequenceCache, other: SequenceCache) -> bool:
    return cache.provenance == other.provenance and cache.tokens[: len(other.tokens)] == other.tokens
