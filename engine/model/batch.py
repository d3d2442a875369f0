"""The tokens of one pass. A batch is a forest: a prompt is a chain, a draft a tree, and a canvas sees both ways."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from .cache import KVPool, SequenceCache

T = TypeVar("T")
HOST = torch.device("cpu")

MASK = -1
"""The token of an open slot. Tokens from 0 up are ids, and those below MASK name embeddings."""

ROOT = -1
"""The parent of a token that directly follows what the cache holds."""


def name_embeddings(rows: Tensor) -> tuple[list[int], dict[int, Tensor]]:
    """A token for each of the rows [n, hidden], which is a digest of its content, and the row of each token."""
    digests = (hashlib.blake2b(row.tobytes(), digest_size=7).digest() for row in rows.detach().cpu().float().numpy())
    tokens = [MASK - 1 - int.from_bytes(digest, "little") for digest in digests]
    return tokens, dict(zip(tokens, rows.detach(), strict=True))


def upload(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    """A list or an array as a tensor. CUDA stages the copy, so the host need not wait for the work that is queued."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor if device == HOST else tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(eq=False)
class Segment:
    """One sequence's tokens in a pass. Each sees what `slot` holds, its ancestors, and itself."""

    cache: "SequenceCache"
    tokens: list[int]
    parents: list[int] | None = None  # each an earlier token's index, or ROOT; None for a chain
    canvas: int = 0  # so many tokens at a chain's end also see each other
    silent: int = 0  # nobody will read the final states of so many at its start, so a backend may leave them out

    @classmethod
    def tree(cls, cache: "SequenceCache", trunk: list[int], tokens: list[int], parents: list[int]) -> "Segment":
        """A chain, and a tree that grows from its end. `parents` count within `tokens`."""
        return cls(cache, trunk + tokens, [*range(ROOT, len(trunk) - 1), *(parent + len(trunk) for parent in parents)])

    @cached_property
    def is_chain(self) -> bool:
        return self.parents is None or self.parents == list(range(ROOT, len(self.tokens) - 1))

    def outline(self) -> np.ndarray:
        """[5, tokens]: each token's parent, depth and rank, and the range of the ranks that see it.

        Ranks count depth first, so a token's descendants have the ranks right after its own.
        """
        count = len(self.tokens)
        if self.parents is None or self.is_chain:
            outline = np.arange(count) + np.array([[-1], [0], [0], [0], [0]])
            outline[3, count - self.canvas :], outline[4] = count - self.canvas, count
            return outline
        # Each list has an entry more, at its end, for ROOT.
        sizes, depths, ranks, taken = [1] * (count + 1), [-1] * (count + 1), [-1] * (count + 1), [1] * (count + 1)
        for token in reversed(range(count)):
            sizes[self.parents[token]] += sizes[token]
        for token, parent in enumerate(self.parents):
            depths[token], ranks[token] = depths[parent] + 1, ranks[parent] + taken[parent]
            taken[parent] += sizes[token]
        ends = [rank + size for rank, size in zip(ranks, sizes, strict=True)]
        return np.array([self.parents, depths[:-1], ranks[:-1], ranks[:-1], ends[:-1]])


class Dimensions(NamedTuple):
    """All that decides the shapes of a pass's tensors."""

    sizes: tuple[int, ...]  # rows for each segment
    keys: int  # for each segment: what its slot holds, its tokens, and padding
    kernel: int  # of the convolutions; 1 if there are none


class Batch:
    """Segments, one after another. Given `padded` (rows, keys), each has just so many, so that shapes repeat."""

    def __init__(self, segments: Sequence[Segment], padded: tuple[int, int] | None = None) -> None:
        self.segments, self.padded = segments, padded is not None
        self.pool = segments[0].cache.pool
        if len({id(segment.cache) for segment in segments if segment.cache.pool is self.pool}) < len(segments):
            raise ValueError("Each segment of a batch needs a slot of its own, and all in one cache.")
        self.starts = [len(segment.cache.tokens) for segment in segments]
        self.ends = [start + len(segment.tokens) for start, segment in zip(self.starts, segments, strict=True)]
        self.turns = [segment.cache.lend(end) for segment, end in zip(segments, self.ends, strict=True)]
        sizes = tuple(padded[0] if padded else len(segment.tokens) for segment in segments)
        self.dimensions = Dimensions(sizes, padded[1] if padded else max(self.ends), self.pool.kernel)
        self.offsets = list(accumulate(sizes, initial=0))

    @cached_property
    def table(self) -> np.ndarray:
        """The whole batch as one array, which `Layout` explains, so that a pass needs one upload."""
        (sizes, length, kernel), total = self.dimensions, self.offsets[-1]
        table = np.zeros((5 + kernel) * total + 4 * len(sizes) * length, np.int64)
        rows, keys = table[: 5 * total].reshape(5, -1), table[(5 + kernel) * total :].reshape(4, len(sizes), -1)
        tails = len(sizes) * (kernel - 1)
        before = np.arange(-1, tails + total - 1)  # among a convolution's inputs
        for i, (segment, start, end) in enumerate(zip(self.segments, self.starts, self.ends, strict=True)):
            first, count, kv_slots = self.offsets[i], end - start, segment.cache.kv_slots
            parents, depths, ranks, seen_from, seen_until = segment.outline()
            positions = start + depths
            rows[:4, first : first + count] = segment.tokens, positions, kv_slots[start:end], ranks
            rows[4, first : first + sizes[i]] = i
            keys[0, i, :start], keys[2, i, :start], keys[3, i, :start] = kv_slots[:start], count, np.arange(start)
            keys[:, i, start:end] = kv_slots[start:end], seen_from, seen_until, positions
            keys[0, i, end:] = kv_slots[0]  # unseen, but read: another sequence's cell might hold a NaN
            first += tails
            before[first : first + count] = np.where(parents == ROOT, (i + 1) * (kernel - 1) - 1, first + parents)
        windows = table[5 * total : (5 + kernel) * total].reshape(total, kernel)
        windows[:, -1] = np.arange(tails, tails + total)
        for column in reversed(range(kernel - 1)):
            windows[:, column] = before[windows[:, column + 1]]
        return table

    def embeddings(self) -> list[Tensor]:
        """The rows of the tokens that name embeddings, in order."""
        given = (segment for segment in self.segments if segment.cache.embeddings)
        return [segment.cache.embeddings[token] for segment in given for token in segment.tokens if token < MASK]

    def tails(self) -> Tensor:
        """[convolutions, segments * (kernel - 1), hidden]: the inputs before each segment."""
        tails = [segment.cache.tail for segment in self.segments]
        return tails[0] if len(tails) == 1 else torch.cat(tails, dim=1)

    def layout(self, device: torch.device) -> "Layout":
        return Layout(upload(self.table, device), self.dimensions, self.pool, None if self.padded else self)


class Layout:
    """A batch on the device. Without `batch`, a pass can depend only on the dimensions, and so can be replayed.

    A row of padding has the id 0, and writes to the cache's cell 0, which no sequence owns.
    """

    def __init__(self, table: Tensor, dimensions: Dimensions, pool: "KVPool", batch: Batch | None) -> None:
        self.sizes, self.pool, self.batch = dimensions.sizes, pool, batch
        total = sum(self.sizes)
        rows, windows, keys = table.split_with_sizes(
            [5 * total, dimensions.kernel * total, 4 * len(self.sizes) * dimensions.keys]
        )
        # Each [rows]. A row's key goes to its cell, and `owners` says whose segment it is in.
        self.tokens, self.positions, self.kv_slots, self.ranks, self.owners = rows.view(5, total)
        # A convolution's inputs are `Batch.tails`, then the rows. These are the ones that end with each row's own.
        self.windows = windows.view(total, dimensions.kernel)
        # [4, segments, keys]: a key's cell, the range of ranks that see it, and its position.
        self.keys = keys.view(4, len(self.sizes), dimensions.keys)
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What every layer of the pass needs, made once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


@dataclass(frozen=True)
class ForwardOutput:
    """What one pass computed. None of it is part of the cache until `Cache.commit`."""

    batch: Batch
    states: Tensor  # [rows, taps + 1, hidden]; the last is the final hidden state
    conv_inputs: Tensor  # [convolutions, tails + rows, hidden]

    def hidden(self, index: int, first: int = 0) -> Tensor:
        """The final states of segment number `index`, from its token number `first` on. ROOT is the slot's last."""
        segment, offset = self.batch.segments[index], self.batch.offsets[index]
        own = self.states[offset + max(first, 0) : offset + len(segment.tokens), -1]
        return torch.cat([segment.cache.last[-1:], own]) if first == ROOT else own

    def commit(self, paths: Sequence[Sequence[int]]) -> None:
        """Append to each segment's cache the tokens on its path, which starts at a root. The rest leave no trace."""
        self.batch.pool.commit(self, paths)
