"""The tokens of one pass, and what the pass makes of them.

A batch is a forest: a prompt is a chain of tokens, a draft is a tree, and a canvas is a chain that sees both ways.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .cache import KVPool, SequenceCache

T = TypeVar("T")
HOST = torch.device("cpu")

MASK = -1
"""The token of an open canvas position. Tokens from 0 up are ids, and those below MASK name embeddings."""

ROOT = -1
"""The parent of a token that directly follows what the cache holds."""

ROW_FIELDS = 5
"""How many numbers a batch's table has for each row. `Layout` names them."""

KEY_FIELDS = 4
"""How many numbers a batch's table has for each key. `Layout` names them."""


def name_embeddings(rows: Tensor) -> tuple[list[int], dict[int, Tensor]]:
    """A token for each of the rows [n, hidden], which is a digest of its content, and the row of each token."""
    digests = (hashlib.blake2b(row.tobytes(), digest_size=7).digest() for row in rows.detach().cpu().float().numpy())
    tokens = [MASK - 1 - int.from_bytes(digest, "little") for digest in digests]
    return tokens, dict(zip(tokens, rows.detach(), strict=True))


def upload(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    """A list or an array as a tensor. CUDA stages the copy, so the host need not wait for the work that is queued."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor if device == HOST else tensor.to(device, non_blocking=device.type == "cuda")


class CanvasNoise(NamedTuple):
    """What a uniform-diffusion backbone is told about a canvas. `conditioning.py` explains it."""

    sigma: float
    feedback: Tensor | None = None  # [canvas, hidden]; a block's first step has none


@dataclass(eq=False)
class Segment:
    """One sequence's tokens in a pass. Each sees what `cache` holds, its ancestors, and itself."""

    cache: SequenceCache
    tokens: list[int]
    parents: list[int] | None = None  # each is an earlier token's index, or ROOT; None for a chain
    canvas: int = 0  # how many tokens at a chain's end also see each other
    silent: int = 0  # how many tokens at its start have final states that nobody reads, and a backend may leave out
    noise: CanvasNoise | None = None  # of the canvas; all other tokens are clean, which is a sigma of 0

    @classmethod
    def tree(cls, cache: SequenceCache, trunk: list[int], tokens: list[int], parents: list[int]) -> "Segment":
        """A chain, and a tree that grows from its end. `parents` count within `tokens`."""
        tree_parents = [parent + len(trunk) for parent in parents]
        return cls(cache, trunk + tokens, [*range(ROOT, len(trunk) - 1), *tree_parents])

    @cached_property
    def is_chain(self) -> bool:
        return self.parents is None or self.parents == list(range(ROOT, len(self.tokens) - 1))

    def outline(self) -> np.ndarray:
        """A table [5, tokens] of each token's parent, depth and rank, and the start and end of the ranks that see it.

        Ranks count depth first, so a token's descendants have the ranks right after its own.
        """
        if self.parents is None or self.is_chain:
            return _chain_outline(len(self.tokens), self.canvas)
        return _tree_outline(self.parents)


def _chain_outline(count: int, canvas: int) -> np.ndarray:
    outline = np.empty((5, count), np.int64)
    outline[:] = np.arange(count)
    parents, _, _, seen_from, seen_until = outline
    parents -= 1
    seen_from[count - canvas :] = count - canvas
    seen_until[:] = count
    return outline


def _tree_outline(parents: list[int]) -> np.ndarray:
    # Each list has one more entry at its end, which the index ROOT reaches.
    entries = len(parents) + 1
    subtree_sizes = [1] * entries
    for token in reversed(range(len(parents))):
        subtree_sizes[parents[token]] += subtree_sizes[token]
    depths = [-1] * entries
    ranks = [-1] * entries
    ranks_taken = [1] * entries  # by a token itself, and by the subtrees of its children so far
    for token, parent in enumerate(parents):
        depths[token] = depths[parent] + 1
        ranks[token] = ranks[parent] + ranks_taken[parent]
        ranks_taken[parent] += subtree_sizes[token]
    ends = [rank + size for rank, size in zip(ranks, subtree_sizes, strict=True)]
    return np.array([parents, depths[:-1], ranks[:-1], ranks[:-1], ends[:-1]])


class Dimensions(NamedTuple):
    """All that decides the shapes of a pass's tensors."""

    sizes: tuple[int, ...]  # the rows of each segment
    keys: int  # the keys of every segment: what its cache holds, its tokens, and padding
    kernel: int  # the convolutions' width, or 1 if there are none

    def sections(self) -> list[int]:
        """The lengths of the three sections of a batch's table: rows, convolution windows and keys."""
        rows = sum(self.sizes)
        return [ROW_FIELDS * rows, self.kernel * rows, KEY_FIELDS * len(self.sizes) * self.keys]


class Batch:
    """Segments, one after another. With `padded` (rows, keys), each has exactly so many, so that shapes repeat."""

    def __init__(self, segments: Sequence[Segment], padded: tuple[int, int] | None = None) -> None:
        self.segments = segments
        self.padded = padded is not None
        self.pool = segments[0].cache.pool
        if len({id(segment.cache) for segment in segments if segment.cache.pool is self.pool}) < len(segments):
            raise ValueError("Each segment of a batch needs a cache of its own, and all must be in one pool.")
        self.starts = [len(segment.cache.tokens) for segment in segments]
        self.ends = [start + len(segment.tokens) for start, segment in zip(self.starts, segments, strict=True)]
        self.versions = [segment.cache.lend(end) for segment, end in zip(segments, self.ends, strict=True)]
        if padded:
            rows, keys = padded
            sizes = (rows,) * len(segments)
        else:
            sizes = tuple(len(segment.tokens) for segment in segments)
            keys = max(self.ends)
        self.dimensions = Dimensions(sizes, keys, self.pool.kernel)
        self.offsets = list(accumulate(sizes, initial=0))  # each segment's first row

    @cached_property
    def table(self) -> np.ndarray:
        """The whole batch as one array, so that a pass needs one upload. `Layout` explains it."""
        rows_end, windows_end, keys_end = accumulate(self.dimensions.sections())
        table = np.zeros(keys_end, np.int64)
        rows = table[:rows_end].reshape(ROW_FIELDS, -1)
        windows = table[rows_end:windows_end].reshape(self.offsets[-1], -1)
        keys = table[windows_end:].reshape(KEY_FIELDS, len(self.segments), -1)
        outlines = [segment.outline() for segment in self.segments]
        for index, outline in enumerate(outlines):
            self._fill_segment(index, outline, rows[:, self.offsets[index] : self.offsets[index + 1]], keys[:, index])
        self._fill_windows(outlines, windows)
        return table

    def _fill_segment(self, index: int, outline: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> None:
        segment = self.segments[index]
        start = self.starts[index]
        end = self.ends[index]
        kv_slots = segment.cache.kv_slots
        _, depths, ranks, seen_from, seen_until = outline
        positions = start + depths
        rows[:4, : end - start] = segment.tokens, positions, kv_slots[start:end], ranks
        rows[4] = index
        # Every rank sees the keys that the cache holds.
        keys[0, :start] = kv_slots[:start]
        keys[2, :start] = end - start
        keys[3, :start] = np.arange(start)
        keys[:, start:end] = kv_slots[start:end], seen_from, seen_until, positions
        # No rank sees the padding, but it is read, and another sequence's slot might hold a NaN.
        keys[0, end:] = kv_slots[0]

    def _fill_windows(self, outlines: list[np.ndarray], windows: np.ndarray) -> None:
        """For each row, the convolution's inputs that end with it. The inputs are all the tails, then the rows."""
        tail_length = self.dimensions.kernel - 1
        first_row = len(self.segments) * tail_length
        inputs = first_row + self.offsets[-1]
        previous = np.arange(-1, inputs - 1)
        for index, outline in enumerate(outlines):
            parents = outline[0]
            first = first_row + self.offsets[index]
            tail_end = (index + 1) * tail_length - 1
            previous[first : first + len(parents)] = np.where(parents == ROOT, tail_end, first + parents)
        windows[:, -1] = np.arange(first_row, inputs)
        for column in reversed(range(tail_length)):
            windows[:, column] = previous[windows[:, column + 1]]

    def embeddings(self) -> list[Tensor]:
        """The rows of the tokens that name embeddings, in order."""
        rows: list[Tensor] = []
        for segment in self.segments:
            if segment.cache.embeddings:
                rows += [segment.cache.embeddings[token] for token in segment.tokens if token < MASK]
        return rows

    def noisy_canvases(self) -> Iterator[tuple[slice, CanvasNoise]]:
        """The rows and the noise of each canvas that has any."""
        for segment, offset in zip(self.segments, self.offsets, strict=False):
            if segment.noise:
                end = offset + len(segment.tokens)
                yield slice(end - segment.canvas, end), segment.noise

    def tails(self) -> Tensor:
        """The convolutions' inputs before each segment, as [convolutions, segments * (kernel - 1), hidden]."""
        tails = [segment.cache.tail for segment in self.segments]
        return tails[0] if len(tails) == 1 else torch.cat(tails, dim=1)

    def layout(self, device: torch.device) -> "Layout":
        return Layout(upload(self.table, device), self.dimensions, self.pool, None if self.padded else self)


class Layout:
    """A batch on the device. Without `batch`, a pass can depend only on the dimensions, and so can be replayed.

    A row of padding has the id 0, and writes to the pool's padding slot.
    """

    def __init__(self, table: Tensor, dimensions: Dimensions, pool: KVPool, batch: Batch | None) -> None:
        self.sizes = dimensions.sizes
        self.pool = pool
        self.batch = batch
        rows, windows, keys = table.split_with_sizes(dimensions.sections())
        # Each of these is [rows]. A row's key goes to its KV slot, and `owners` says which segment the row is in.
        self.tokens, self.positions, self.kv_slots, self.ranks, self.owners = rows.view(ROW_FIELDS, -1)
        # A convolution's inputs are `Batch.tails` and then the rows. A row's window is the inputs that end with it.
        self.windows = windows.view(-1, dimensions.kernel)
        # For each segment and key: its KV slot, the start and the end of the ranks that see it, and its position.
        self.keys = keys.view(KEY_FIELDS, len(self.sizes), dimensions.keys)
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """A value that every layer of the pass needs, which only the first one makes."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


@dataclass(frozen=True)
class ForwardOutput:
    """What one pass computed. None of it is part of a cache until `commit`."""

    batch: Batch
    states: Tensor  # [rows, feature layers + 1, hidden], of which the last is the final hidden state
    conv_inputs: Tensor  # [convolutions, tails + rows, hidden]

    def hidden(self, index: int, first: int = 0) -> Tensor:
        """The final states of segment number `index`, from its token number `first` on. ROOT is the cache's last."""
        segment = self.batch.segments[index]
        offset = self.batch.offsets[index]
        states = self.states[offset + max(first, 0) : offset + len(segment.tokens), -1]
        return torch.cat([segment.cache.last[-1:], states]) if first == ROOT else states

    def commit(self, paths: Sequence[Sequence[int]]) -> None:
        """Append to each segment's cache the tokens on its path, which starts at a root. The rest leave no trace."""
        for index, (segment, path) in enumerate(zip(self.batch.segments, paths, strict=True)):
            if segment.cache.version != self.batch.versions[index]:
                raise RuntimeError("A later pass or commit has used this output's scratch slots. Read it again.")
            if path:
                self._append(index, segment, path)

    def _append(self, index: int, segment: Segment, path: Sequence[int]) -> None:
        batch = self.batch
        cache = segment.cache
        offset = batch.offsets[index]
        cache.version += 1
        cache.tokens += [segment.tokens[node] for node in path]
        cache.last = self.states[offset + path[-1]]
        if batch.pool.tracing:
            cache.trail.append(self.states[upload([offset + node for node in path], cache.last.device)])
        if path[-1] >= len(path):
            # The path leaves the first chain. Its slots move to the front of the scratch space, and no key is copied.
            scratch = cache.kv_slots[batch.starts[index] : batch.ends[index]]
            scratch[:] = np.append(scratch[path], np.delete(scratch, path))
        if batch.pool.blank.numel():
            self._advance_convolutions(index, cache, path)

    def _advance_convolutions(self, index: int, cache: SequenceCache, path: Sequence[int]) -> None:
        batch = self.batch
        tail_length = batch.pool.kernel - 1
        first_row = len(batch.segments) * tail_length + batch.offsets[index]
        old_tail = range(index * tail_length, (index + 1) * tail_length)
        inputs = [*old_tail, *[first_row + node for node in path]]
        cache.tail = _select_inputs(self.conv_inputs, inputs[-tail_length:])
        for count in range(1, len(path) + 1):
            length = batch.starts[index] + count
            if cache.wants_checkpoint(length):
                tail = _select_inputs(self.conv_inputs, inputs[count : count + tail_length])
                cache.conv_checkpoints[length] = tail.clone()


def _select_inputs(inputs: Tensor, rising: list[int]) -> Tensor:
    if rising[-1] - rising[0] < len(rising):  # a view costs an accelerator nothing
        return inputs.narrow(1, rising[0], len(rising))
    return inputs.index_select(1, upload(rising, inputs.device))
