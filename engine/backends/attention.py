"""Attention over the KV slots of a pool: the whole batch padded into one call, or each segment in a call of its own."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.batch import Layout, upload

MAX_FOLDED_ROWS = 32
"""Up to this many rows, the heads that share keys become rows of one head. Beyond it, repeating the keys costs less."""
SPAN_RATIO = 1.25
SPAN_SLACK = 32
"""Keys are read where they lie if they span at most this ratio of their number, plus this many KV slots."""

# What attention costs, in units of using one key for one query.
READ_COST = 4
GATHER_COST = 8
CPU_CALL_COST = 1500
ACCELERATOR_CALL_COST = 200_000


class Reach(NamedTuple):
    """How far a query sees, as in `AttentionShape`. None is no limit."""

    window: int | None
    forward_window: int | None = None


class Group:
    """The segments from number `first` up to `stop`, whose queries form one padded grid [segments, width]."""

    def __init__(self, layout: Layout, first: int, stop: int) -> None:
        sizes = layout.sizes[first:stop]
        batch = layout.batch
        offset = sum(layout.sizes[:first])
        self.count = len(sizes)
        self.width = max(sizes)
        self.rows = slice(offset, offset + sum(sizes))
        self.grid_indices = None  # where the rows lie in the flattened grid, if that has padding
        if min(sizes) < self.width:
            is_row = np.arange(self.width) < np.array(sizes)[:, None]
            self.grid_indices = upload(np.flatnonzero(is_row), layout.keys.device)
        self.ranks = self.pad(layout.ranks[self.rows])
        self.positions = self.pad(layout.positions[self.rows])
        key_count = max(batch.ends[first:stop]) if batch else None
        self.keys = layout.keys[:, first:stop, :key_count]
        self._masks: dict[tuple[Reach, torch.dtype, int], Tensor] = {}

        # A single segment may be able to do without gathering its keys, or even without a mask.
        self.span: range | None = None  # KV slots that hold all its keys and few others
        self.in_order = True
        self.needs_mask = True
        if batch and self.count == 1:
            segment = batch.segments[first]
            end = batch.ends[first]
            self._find_span(segment.cache.kv_slots[:end])
            is_causal = self.width == end and segment.is_chain and not segment.canvas
            self.needs_mask = not (self.in_order and (self.width == 1 or is_causal))

    def _find_span(self, kv_slots: np.ndarray) -> None:
        span = range(int(kv_slots.min()), int(kv_slots.max()) + 1)
        if len(span) <= SPAN_RATIO * len(kv_slots) + SPAN_SLACK:
            self.span = span
            self.in_order = len(span) == len(kv_slots) and bool((kv_slots[1:] > kv_slots[:-1]).all())

    def pad(self, packed: Tensor) -> Tensor:
        """Turn [rows, ...] into [segments, width, ...], with zeros on the right."""
        if self.grid_indices is not None:
            grid = packed.new_zeros(self.count * self.width, *packed.shape[1:])
            packed = grid.index_copy_(0, self.grid_indices.to(packed.device), packed)
        return packed.unflatten(0, (self.count, self.width))

    def pack(self, padded: Tensor) -> Tensor:
        """Undo `pad`."""
        flat = padded.flatten(0, 1)
        return flat if self.grid_indices is None else flat.index_select(0, self.grid_indices.to(flat.device))

    def read(self, store: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each [segments, kv_heads, keys, head_dim]."""
        if self.span:
            entries = store.narrow(1, self.span.start, len(self.span)).unsqueeze(0)
        else:
            kv_slots = self.keys[0].flatten().to(store.device)
            entries = store.index_select(1, kv_slots).unflatten(1, (self.count, -1)).transpose(0, 1)
        keys, values = entries.chunk(2, dim=1)
        return keys, values

    def mask(self, reach: Reach, dtype: torch.dtype, repeats: int = 1) -> Tensor:
        """Return the mask [segments, 1, width * repeats, keys] for the keys as `read` orders them.

        It is additive, because eager attention misreads a boolean one.
        """
        if (reach, dtype, repeats) not in self._masks:
            visible = self._visible(reach)
            mask = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)
            self._masks[reach, dtype, repeats] = mask[:, None, :, None].expand(-1, 1, -1, repeats, -1).flatten(2, 3)
        return self._masks[reach, dtype, repeats]

    def _visible(self, reach: Reach) -> Tensor:
        """Return whether each query sees each key, [segments, width, keys]."""
        kv_slots, seen_from, seen_until, key_positions = self.keys[:, :, None, :]
        ranks = self.ranks[..., None]
        visible = (seen_from <= ranks) & (ranks < seen_until)
        if reach.window is not None:
            visible &= key_positions > self.positions[..., None] - reach.window
        if reach.forward_window is not None:
            visible &= key_positions < self.positions[..., None] + reach.forward_window
        if self.span and not self.in_order:
            over_span = visible.new_zeros(1, self.width, len(self.span))
            visible = over_span.index_copy_(2, kv_slots.flatten() - self.span.start, visible)
        return visible

    def attend(self, queries: Tensor, store: Tensor, reach: Reach) -> Tensor:
        """Attend with queries [rows, heads, head_dim], and return [rows, heads * head_dim]."""
        keys, values = self.read(store)
        if store.device != queries.device:  # a drafter reads the keys of a backbone that is split over devices
            keys = keys.to(queries.device)
            values = values.to(queries.device)
        _, heads, head_dim = queries.shape
        grid = queries if self.grid_indices is None else self.pad(queries)
        grid = grid.view(self.count, self.width, heads, head_dim)
        needs_mask = self.needs_mask or (reach.window is not None and self.keys.shape[2] > reach.window)
        if self.width == 1 or (needs_mask and self.width <= MAX_FOLDED_ROWS):
            mixed = self._attend_folded(grid, keys, values, reach, needs_mask)
        elif needs_mask:
            mixed = self._attend_repeated(grid, keys, values, reach)
        else:
            mixed = F.scaled_dot_product_attention(grid.transpose(1, 2), keys, values, is_causal=True, enable_gqa=True)
        mixed = mixed.transpose(1, 2).reshape(self.count * self.width, -1)
        return mixed if self.grid_indices is None else mixed.index_select(0, self.grid_indices)

    # Two ways to avoid `enable_gqa`, which together with a mask makes CUDA fall back to its slowest kernel.

    def _attend_folded(self, grid: Tensor, keys: Tensor, values: Tensor, reach: Reach, masked: bool) -> Tensor:
        """Treat the heads that share keys as more rows of one head."""
        count, width, heads, head_dim = grid.shape
        kv_heads = keys.shape[1]
        folded = grid.view(count, width, kv_heads, -1).transpose(1, 2).reshape(count, kv_heads, -1, head_dim)
        mask = self.mask(reach, keys.dtype, heads // kv_heads) if masked else None
        return F.scaled_dot_product_attention(folded, keys, values, mask).reshape(count, kv_heads, width, -1)

    def _attend_repeated(self, grid: Tensor, keys: Tensor, values: Tensor, reach: Reach) -> Tensor:
        """Give each head a copy of its keys and values."""
        repeats = grid.shape[2] // keys.shape[1]
        if repeats > 1:
            keys = keys.repeat_interleave(repeats, dim=1)
            values = values.repeat_interleave(repeats, dim=1)
        return F.scaled_dot_product_attention(grid.transpose(1, 2), keys, values, self.mask(reach, keys.dtype))


def is_ragged(layout: Layout) -> bool:
    """Whether the segments attend sooner one by one than padded and gathered into a single call."""
    if layout.batch is None:
        return False
    key_counts = layout.batch.ends
    call_cost = CPU_CALL_COST if layout.keys.is_cpu else ACCELERATOR_CALL_COST
    apart = sum(keys * (READ_COST + rows) + call_cost for keys, rows in zip(key_counts, layout.sizes, strict=True))
    together = len(key_counts) * max(key_counts) * (READ_COST + GATHER_COST + max(layout.sizes))
    return apart < together


def _group_segments(layout: Layout) -> list[Group]:
    count = len(layout.sizes)
    if is_ragged(layout):
        return [Group(layout, index, index + 1) for index in range(count)]
    return [Group(layout, 0, count)]


def attend(queries: Tensor, store: Tensor, layout: Layout, reach: Reach) -> Tensor:
    """Turn queries [rows, heads, head_dim] into [rows, heads * head_dim]. The rows' keys must be in `store` already."""
    groups = layout.shared("groups", lambda: _group_segments(layout))
    if len(groups) == 1:
        return groups[0].attend(queries, store, reach)
    return torch.cat([group.attend(queries[group.rows], store, reach) for group in groups])
