"""The draft memory: which tokens the backbone ranked first after the endings that it has met most recently.

A text is a string with one character for each token. An *ending* is its last few tokens, so it is a slice, and a key.
A *scope* is a group of requests that may learn from one another, such as those of one client of the server.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import count

ENDING_LENGTHS = (1, 2, 3, 5, 8, 16)
SHORT_LENGTHS = ENDING_LENGTHS[:2]
"""Short endings come up in many senses, so what followed them is averaged. A longer one keeps only the latest."""

MAX_ENDINGS = 1 << 17
"""All scopes together remember this many endings. The one that was written longest ago goes first."""
MAX_SCOPES = 256
"""This many scopes keep their memory. The one that has gone longest without a request starts afresh."""

TOKENS_IN_AVERAGE = 8
NEWEST_WEIGHT = 0.35
"""The weight of the latest observation in a short ending's running average."""

Probabilities = dict[int, float]
"""A probability for each of a few tokens. Those in a memory are never changed in place, so threads can read them."""


def weighted_sum(sources: Sequence[Probabilities], weights: Sequence[float]) -> Probabilities:
    total: Probabilities = {}
    for source, weight in zip(sources, weights, strict=True):
        for token, probability in source.items():
            total[token] = total.get(token, 0) + weight * probability
    return total


def likeliest(probabilities: Probabilities, count: int) -> Probabilities:
    """Keep the `count` likeliest tokens."""
    tokens = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
    return {token: probabilities[token] for token in tokens[:count]}


def _running_average(old: Probabilities, new: Probabilities) -> Probabilities:
    return likeliest(weighted_sum((old, new), (1 - NEWEST_WEIGHT, NEWEST_WEIGHT)), TOKENS_IN_AVERAGE)


class SharedMemory:
    """One bounded table for the memories of all scopes. Each key starts with its scope's prefix."""

    def __init__(self) -> None:
        self.table: OrderedDict[str, Probabilities] = OrderedDict()
        self.lock = threading.Lock()
        self._memories: OrderedDict[Hashable, Memory] = OrderedDict()
        self._serial_numbers = count()

    def __len__(self) -> int:
        return len(self.table)

    def of(self, scope: Hashable) -> "Memory":
        with self.lock:
            if scope not in self._memories:
                # No prefix is used twice, so the endings of a dropped scope are never read again, and age out.
                self._memories[scope] = Memory(self, prefix=f"{next(self._serial_numbers)}:")
            self._memories.move_to_end(scope)
            if len(self._memories) > MAX_SCOPES:
                self._memories.popitem(last=False)
            return self._memories[scope]


class Memory:
    """What one scope has learnt. Threads can share it. Without `shared`, it has a table to itself."""

    def __init__(self, shared: SharedMemory | None = None, prefix: str = "") -> None:
        if shared is None:
            shared = SharedMemory()
        self._table = shared.table
        self._lock = shared.lock
        self._prefix = prefix
        self.source_weights: dict[Hashable, tuple[float, ...]] = {}  # fitted by `History`, for each situation

    def remember(self, text: str, probabilities: Probabilities, lengths: Sequence[int] = ENDING_LENGTHS) -> None:
        """Note what follows `text`, under its ending of each length."""
        table = self._table
        with self._lock:
            for length in lengths:
                key = self._prefix + text[-length:]
                earlier = table.pop(key, None)
                if earlier and length in SHORT_LENGTHS:
                    table[key] = _running_average(earlier, probabilities)
                else:
                    table[key] = probabilities
            while len(table) > MAX_ENDINGS:
                table.popitem(last=False)

    def recall(self, text: str) -> list[Probabilities]:
        """Return what followed the endings of `text`, from the shortest up to the first that is unknown."""
        recalled = []
        with self._lock:
            for length in ENDING_LENGTHS:
                probabilities = self._table.get(self._prefix + text[-length:])
                if probabilities is None:
                    break
                recalled.append(probabilities)
        return recalled
