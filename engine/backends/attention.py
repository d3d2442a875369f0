"""Attention over a cache's cells: the whole batch padded into one call, or each segment in a call of its own."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.batch import Layout, upload

FOLDED_ROWS = 32
"""Up to this many rows, the heads that share keys become rows of one head. Beyond, repeating the keys costs less."""


class Group:
    """The segments from number `first` up to `stop`, as a grid [segments, width] of queries."""

    def __init__(self, layout: Layout, first: int, stop: int) -> None:
        sizes, batch, device = layout.sizes[first:stop], layout.batch, layout.keys.device
        self.count, self.width = len(sizes), max(sizes)
        offset = sum(layout.sizes[:first])
        self.rows = slice(offset, offset + sum(sizes))
        self.places = None  # of the rows in the flattened grid, if that has padding
        if min(sizes) < self.width:
            self.places = upload(np.flatnonzero(np.arange(self.width) < np.array(sizes)[:, None]), device)
        self.ranks, self.positions = self.pad(layout.ranks[self.rows]), self.pad(layout.positions[self.rows])
        self.keys = layout.keys[:, first:stop, : max(batch.ends[first:stop]) if batch else None]
        self.run: range | None = None  # cells that hold all the keys and few others, to be read where they lie
        self.in_order = True
        self.plain = False  # it needs no mask but the causal one, if any
        if batch and self.count == 1:
            segment, end = batch.segments[first], batch.ends[first]
            kv_slots = segment.cache.kv_slots[:end]
            low, high = int(kv_slots.min()), int(kv_slots.max()) + 1
            if high - low <= 1.25 * end + 32:
                self.run = range(low, high)
                self.in_order = high - low == end and bool((kv_slots[1:] > kv_slots[:-1]).all())
            causal = self.width == end and segment.is_chain and not segment.canvas
            self.plain = self.in_order and (self.width == 1 or causal)
        self._masks: dict[tuple[int | None, torch.dtype, int], Tensor] = {}

    def pad(self, packed: Tensor) -> Tensor:
        """[rows, ...] -> [segments, width, ...], with zeros on the right."""
        if self.places is not None:
            grid = packed.new_zeros(self.count * self.width, *packed.shape[1:])
            packed = grid.index_copy_(0, self.places.to(packed.device), packed)
        return packed.unflatten(0, (self.count, self.width))

    def pack(self, padded: Tensor) -> Tensor:
        """[segments, width, ...] -> [rows, ...]."""
        flat = padded.flatten(0, 1)
        return flat if self.places is None else flat.index_select(0, self.places.to(flat.device))

    def read(self, store: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, each [segments, kv_heads, keys, head_dim]."""
        if self.run:
            held = store.narrow(1, self.run.start, len(self.run)).unsqueeze(0)
        else:
            held = store.index_select(1, self.keys[0].flatten().to(store.device))
            held = held.unflatten(1, (self.count, -1)).transpose(0, 1)
        keys, values = held.chunk(2, dim=1)
        return keys, values

    def mask(self, window: int | None, dtype: torch.dtype, repeats: int = 1) -> Tensor:
        """[segments, 1, width * repeats, keys], as `read` orders them. Additive: eager attention misreads booleans."""
        if (window, dtype, repeats) not in self._masks:
            kv_slots, seen_from, seen_until, positions = self.keys[:, :, None, :]
            seen = (seen_from <= self.ranks[..., None]) & (self.ranks[..., None] < seen_until)
            if window is not None:
                seen &= positions > self.positions[..., None] - window
            if self.run and not self.in_order:
                spread = seen.new_zeros(1, self.width, len(self.run))
                seen = spread.index_copy_(2, kv_slots.flatten() - self.run.start, seen)
            mask = torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)
            self._masks[window, dtype, repeats] = mask[:, None, :, None].expand(-1, 1, -1, repeats, -1).flatten(2, 3)
        return self._masks[window, dtype, repeats]

    def attend(self, queries: Tensor, store: Tensor, window: int | None) -> Tensor:
        """[rows, heads, head_dim] -> [rows, heads * head_dim].

        A mask never goes with `enable_gqa`, which would make CUDA fall back to its slowest kernel.
        """
        keys, values = self.read(store)
        if store.device != queries.device:  # a drafter reads a split backbone's keys
            keys, values = keys.to(queries.device), values.to(queries.device)
        count, width, (_, heads, size), kv_heads = self.count, self.width, queries.shape, keys.shape[1]
        grid = queries if self.places is None else self.pad(queries)
        plain = self.plain and (window is None or self.keys.shape[2] <= window)
        if width == 1 or (width <= FOLDED_ROWS and not plain):
            folded = grid.view(count, width, kv_heads, -1).transpose(1, 2).reshape(count, kv_heads, -1, size)
            mask = None if plain else self.mask(window, keys.dtype, heads // kv_heads)
            mixed = F.scaled_dot_product_attention(folded, keys, values, mask).reshape(count, kv_heads, width, -1)
        else:
            if not plain and heads > kv_heads:
                keys, values = (held.repeat_interleave(heads // kv_heads, dim=1) for held in (keys, values))
            grid, mask = grid.view(count, width, heads, size), None if plain else self.mask(window, keys.dtype)
            mixed = F.scaled_dot_product_attention(
                grid.transpose(1, 2), keys, values, mask, is_causal=plain, enable_gqa=plain
            )
        mixed = mixed.transpose(1, 2).reshape(count * width, -1)
        return mixed if self.places is None else mixed.index_select(0, self.places)


def is_ragged(layout: Layout) -> bool:
    """Whether the segments attend sooner one by one than padded and gathered.

    The unit is using a key for one query. On a CPU, reading a key costs about 4, gathering it 8, and a call 1,500.
    """
    if layout.batch is None:
        return False
    call, ends = 1500 if layout.keys.is_cpu else 200_000, layout.batch.ends
    apart = sum(end * (4 + size) + call for end, size in zip(ends, layout.sizes, strict=True))
    return apart < len(ends) * max(ends) * (12 + max(layout.sizes))


def attend(queries: Tensor, store: Tensor, layout: Layout, window: int | None) -> Tensor:
    """[rows, heads, head_dim] -> [rows, heads * head_dim]. The rows' own keys are already in `store`."""

    def split() -> list[Group]:
        count = len(layout.sizes)
        return [Group(layout, i, i + 1) for i in range(count)] if is_ragged(layout) else [Group(layout, 0, count)]

    groups = layout.shared("groups", split)
    if len(groups) == 1:
        return groups[0].attend(queries, store, window)
    return torch.cat([group.attend(queries[group.rows], store, window) for group in groups])
