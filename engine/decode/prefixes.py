"""Prefix reuse between requests: where a later one can go on from, and what is kept for it."""

from itertools import pairwise

import numpy as np

from ..model.cache import INTERVAL, SequenceCache
from .sequence import Sequence

MAX_KEPT = 128
"""The most caches that are kept, since each is compared with every new prompt."""

BEFORE_PROMPT_END = (0, 1, 9)
"""Without a scope, conv checkpoints lie this far before a prompt's end. A sliding window goes back to that end, and a
chat template may rewrite it."""

MAX_EXTRA_CHECKPOINTS = 16
"""The most conv checkpoints that a sequence makes beside the regular ones."""

EARLY_CHECKPOINTS = 2
"""Of too many candidates, this many of the first stay, for a system prompt. The other places go to the latest."""


class PrefixCache:
    """The caches of the latest sequences that have left, within `budget` bytes. What several share counts once.

    A prefix that is in use stays new, since each cache that starts from it names the same KV slots.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.caches: list[SequenceCache] = []  # the newest first
        self._sizes: list[int] = []  # the bytes that each adds to the newer ones

    @property
    def bytes(self) -> int:
        return sum(self._sizes)

    def keep(self, cache: SequenceCache) -> None:
        """Take a cache over. It pushes out the oldest, unless it is too big by itself."""
        cache.trim()
        cache.embeddings = {}
        candidates = [cache, *(older for older in self.caches if not cache.supersedes(older))]
        sizes = self._sizes_that_fit(candidates[:MAX_KEPT])
        if not sizes:
            cache.release()
            return
        kept = candidates[: len(sizes)]
        for dropped in set(self.caches).difference(kept):
            dropped.release()
        self.caches = kept
        self._sizes = sizes

    def evict_oldest(self) -> None:
        self.caches.pop().release()
        self._sizes.pop()

    def clear(self) -> None:
        while self.caches:
            self.evict_oldest()

    def _sizes_that_fit(self, caches: list[SequenceCache]) -> list[int]:
        """The bytes that each cache adds to those before it, for as many as stay within the budget."""
        pool = caches[0].pool
        slot_bytes = pool.bytes_per_token()
        counted_slots = np.zeros(pool.capacity, bool)
        counted_tails: set[int] = set()
        sizes: list[int] = []
        left = self.budget
        for cache in caches:
            new_slots = int(np.count_nonzero(~counted_slots[cache.kv_slots]))
            new_tails = {id(tail) for tail in (cache.tail, *cache.conv_checkpoints.values())} - counted_tails
            size = new_slots * slot_bytes + len(new_tails) * cache.tail.nbytes + cache.last.nbytes
            if size > left:
                break
            counted_slots[cache.kv_slots] = True
            counted_tails |= new_tails
            sizes.append(size)
            left -= size
        return sizes


def checkpoint_lengths(sequence: Sequence) -> set[int]:
    """Where a later prompt is likely to part from this one, so that a conv checkpoint pays."""
    if sequence.scope is None:
        near_end = {len(sequence.prompt) - distance for distance in BEFORE_PROMPT_END}
        lengths = sorted(near_end | _image_ends(sequence))
    else:
        lengths = sorted(sequence.message_ends)
    return {*lengths[:EARLY_CHECKPOINTS], *lengths[EARLY_CHECKPOINTS - MAX_EXTRA_CHECKPOINTS :]}


def _image_ends(sequence: Sequence) -> set[int]:
    """Where another question about the same image would begin. An image's tokens are negative."""
    if not sequence.embeddings:
        return set()
    return {length for length, (before, token) in enumerate(pairwise(sequence.prompt), 1) if before < 0 <= token}


def answer_endings(sequence: Sequence, cache: SequenceCache) -> list[list[int]]:
    """What must follow the cache's tokens in a later prompt, for that to hold this answer as a whole message.

    The cache lacks at least the answer's last token. A chat template then closes the message with an EOS, also if the
    answer was cut short, and perhaps with another EOS than the model chose.
    """
    eos_tokens = sequence.options.eos_token_id
    text = sequence.prompt + sequence.tokens
    if sequence.scope is None or not sequence.tokens or text[: len(cache.tokens)] != cache.tokens:
        return []
    unread = text[len(cache.tokens) :]
    if text[-1] not in eos_tokens:
        return [[*unread, eos] for eos in eos_tokens]
    if not unread:
        return [[]]
    return [[*unread[:-1], eos] for eos in eos_tokens]


def will_read_for(reader: Sequence, waiter: Sequence) -> bool:
    """Whether `reader`, which is still in its prompt, is about to read a stretch that `waiter` could then reuse.

    Within a scope the stretch must end where reuse may, or the wait would tell how far the two prompts match.
    """
    cache = reader.cache
    if not cache or reader.scope != waiter.scope or len(reader.prompt) - len(cache.tokens) <= 1:
        return False
    end = min(len(reader.prompt), len(cache.tokens) + INTERVAL)
    if reader.scope is not None:
        end = cache.boundary_before(end)
        if not len(cache.tokens) < end < len(waiter.prompt):
            return False
    return waiter.prompt[:end] == reader.prompt[:end]
