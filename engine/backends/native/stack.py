"""A stack of layers in the engine, and a batch as the engine reads it."""

import ctypes
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...model.batch import ROOT, Batch, Layout
from ...model.cache import KVPool
from ...model.description import Convolution, Layer
from ...model.rotary import Rotary
from . import abi
from .builder import Builder, attention_shapes, expect, rotary_kinds
from .kernels import rows_for_c

ANGLES_STEP = 512
"""Angles are computed for so many positions at a time, so that their bits never depend on a pass's shape."""


def _address(values: np.ndarray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(values.data))  # `values.ctypes` is ten times as slow


def _halves(cos: Tensor, sin: Tensor) -> Tensor:
    """Each [n, turning], whose halves are equal -> [n, 2, turning / 2]."""
    return torch.stack([cos.chunk(2, dim=1)[0], sin.chunk(2, dim=1)[0]], dim=1).to("cpu", torch.float32)


class NativeStack:
    """Keys and values are kept in `kv_dtype`, which is fp32 or fp16."""

    def __init__(
        self,
        builder: Builder,
        layers: Sequence[Layer],
        rotary: Rotary,
        kv_dtype: torch.dtype = torch.float32,
        feature_layers: Collection[int] = (),
    ) -> None:
        self.builder, self.rotary, self.kv_dtype = builder, rotary, kv_dtype
        block: Any = layers[0].feed_forward
        self.hidden: int = getattr(block.down, "weights", [block.down])[0].shape[-2]
        self.struct, self.shapes = builder.stack(layers, self.hidden, feature_layers), attention_shapes(layers)
        self.kinds = rotary_kinds(self.shapes)
        self.tails = [len(layer.mixer.kernel) - 1 for layer in layers if isinstance(layer.mixer, Convolution)]
        expect("the sizes of the convolutions", set(self.tails), set(self.tails[:1]))
        self._stores: WeakKeyDictionary[KVPool, tuple[int, Any]] = WeakKeyDictionary()
        self._table: tuple[int, Any, list[Tensor]] = (0, None, [])

    def _addresses(self, pool: KVPool) -> Any:
        """Of the layers' stores, which only move when the cache grows."""
        capacity, addresses = self._stores.get(pool, (0, None))
        if capacity != pool.capacity:
            addresses = (abi.Address * len(self.shapes))()
            for i, shape in enumerate(self.shapes):
                store = pool.store(shape.layer, 2 * shape.kv_heads, torch.empty(shape.head_dim, dtype=self.kv_dtype))
                wanted = (2 * shape.kv_heads, pool.capacity, shape.head_dim), self.kv_dtype, True
                expect("a store of the cache", (tuple(store.shape), store.dtype, store.is_cpu), wanted)
                addresses[i] = store.data_ptr()
            self._stores[pool] = pool.capacity, addresses
        return addresses

    def _angles(self, batch: Batch) -> tuple[int, Any, list[Tensor]]:
        """How many there are, the structures, and their tables."""
        known = self._table  # read once: another thread may put a shorter one in its place
        by_row, (length, _, tables) = self.rotary.limit is not None, known
        if by_row:
            layout = batch.layout(torch.device("cpu"))
            tables = [_halves(*self.rotary.of(layout, kind)) for kind in self.kinds]
        elif length < batch.dimensions.keys:
            end = -(-max(batch.dimensions.keys, length * 3 // 2) // ANGLES_STEP) * ANGLES_STEP
            steps = torch.arange(length, end).split(ANGLES_STEP)
            more = [[_halves(*self.rotary.angles(step, kind)) for step in steps] for kind in self.kinds]
            tables = [torch.cat(tables[i : i + 1] + pieces) for i, pieces in enumerate(more)]
        else:
            return known
        structs = (abi.Angles(table.data_ptr(), len(table), table.shape[2], by_row) for table in tables)
        self._table = found = len(tables[0]), (abi.Angles * len(tables))(*structs), tables
        return found

    def describe(self, batch: Batch) -> Any:
        """The batch's structure, without its embeddings and convolutions. It keeps what it points to."""
        numbers: list[int] = []
        tokens: list[int] = []
        parents: list[int] = []
        kv_slots = []
        for segment, start, end in zip(batch.segments, batch.starts, batch.ends, strict=True):
            kv_slots.append(own := segment.cache.kv_slots)
            if len(own) < end or own.strides != (8,):
                raise ValueError("A slot has given back the cells that this batch was lent. Make a new batch.")
            numbers += end - start, start, segment.canvas, segment.silent, _address(own)
            tokens += segment.tokens
            parents += range(ROOT, end - start - 1) if segment.parents is None else segment.parents
        rows, table = len(tokens), array("q", tokens + parents + numbers)
        if len(parents) != rows or batch.padded:
            raise ValueError("The native engine needs one parent for each token, and no padding.")
        at, stores, angles = table.buffer_info()[0], self._addresses(batch.pool), self._angles(batch)
        found = _Described(at + 16 * rows, at, at + 8 * rows, len(kv_slots), rows)
        found.stores, found.angles = ctypes.addressof(stores), ctypes.addressof(angles[1])
        found.capacity, found.half = batch.pool.capacity, self.kv_dtype == torch.float16
        found.kept = table, kv_slots, stores, angles
        return found

    def __call__(self, x: Tensor, layout: Layout) -> tuple[Tensor]:
        """For a drafter, which has no convolutions: [rows, hidden] -> the last layer's output."""
        assert layout.batch and not self.tails
        described, x = self.describe(layout.batch), rows_for_c(x, self.hidden).clone()
        expect("the number of rows", len(x), described.rows)
        self.builder.kernels.call("run_stack", self.struct, described, x.data_ptr())
        return (x,)

    @contextmanager
    def probing(self, described: Any, look: Callable[[int, int, Tensor], Tensor]) -> Iterator[None]:
        """Meanwhile, the pass shows `look` a layer, a place in it and its value, and goes on with the result."""
        errors: list[BaseException] = []

        @abi.Probe
        def callback(layer: int, place: int, at: int) -> None:
            try:
                value = torch.frombuffer(
                    (ctypes.c_float * (described.rows * self.hidden)).from_address(at), dtype=torch.float32
                )
                value.copy_(look(layer, place, value.view(-1, self.hidden).clone()).flatten())
            except BaseException as error:  # it can't pass through C
                errors.append(error)

        described.probe = abi.Address.from_buffer(callback).value
        yield
        if errors:
            raise errors[0]


class _Described(abi.Batch):
    kept: Any
