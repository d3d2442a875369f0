"""A stack of layers in the native engine, and a batch as the engine reads it."""

import ctypes
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...model.batch import ROOT, Batch
from ...model.cache import KVPool
from ...model.description import Convolution, Experts, Layer
from ...model.rotary import Rotary
from . import abi
from .angles import AngleCache
from .builder import Builder, attention_shapes, expect, rotary_kinds

_INT64_BYTES = 8


class _DescribedBatch(abi.Batch):
    """An `abi.Batch` that keeps alive what it points to."""

    kept_alive: Any


class _StoreAddresses(NamedTuple):
    """Where a stack's stores lie, as long as their pool stays in this generation."""

    generation: int
    addresses: Any


def _array_address(values: np.ndarray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(values.data))  # `values.ctypes` is ten times as slow.


def _hidden_size(layer: Layer) -> int:
    block = layer.feed_forward
    down = block.down if isinstance(block, Experts) else block.down.weights[0]
    return int(down.shape[-2])


class NativeStack:
    """The layers of a backbone or of a drafter. Keys and values are kept in `kv_dtype`, which is fp32 or fp16."""

    def __init__(
        self,
        builder: Builder,
        layers: Sequence[Layer],
        rotary: Rotary,
        kv_dtype: torch.dtype = torch.float32,
        feature_layers: Collection[int] = (),
    ) -> None:
        self.builder = builder
        self.kv_dtype = kv_dtype
        self.hidden = _hidden_size(layers[0])
        self.struct = builder.stack(layers, self.hidden, feature_layers)
        self.shapes = attention_shapes(layers)
        kernel_sizes = [len(layer.mixer.kernel) for layer in layers if isinstance(layer.mixer, Convolution)]
        expect("the sizes of the convolutions", set(kernel_sizes), set(kernel_sizes[:1]))
        self.convolutions = len(kernel_sizes)
        self.tail_rows = kernel_sizes[0] - 1 if kernel_sizes else 0
        self._angles = AngleCache(rotary, rotary_kinds(self.shapes))
        self._stores: WeakKeyDictionary[KVPool, _StoreAddresses] = WeakKeyDictionary()

    def _store_addresses(self, pool: KVPool) -> Any:
        """The array for `abi.Batch.stores`. A pool can shrink and grow back, so only its generation shows a move."""
        known = self._stores.get(pool)
        if known is not None and known.generation == pool.generation:
            return known.addresses
        addresses = (abi.Address * len(self.shapes))()
        for index, shape in enumerate(self.shapes):
            store = pool.store(shape.layer, 2 * shape.kv_heads, torch.empty(shape.head_dim, dtype=self.kv_dtype))
            expect("a KV store's shape", tuple(store.shape), (2 * shape.kv_heads, pool.capacity, shape.head_dim))
            expect("a KV store's dtype", store.dtype, self.kv_dtype)
            expect("whether a KV store is contiguous and on the CPU", store.is_contiguous() and store.is_cpu, True)
            addresses[index] = store.data_ptr()
        self._stores[pool] = _StoreAddresses(pool.generation, addresses)
        return addresses

    def describe(self, batch: Batch) -> Any:
        """Make the `abi.Batch`, but for its embeddings and convolutions."""
        tokens: list[int] = []
        parents: list[int] = []
        segment_fields: list[int] = []  # These follow the order of `abi.Segment`.
        all_kv_slots = []
        for segment, start, end in zip(batch.segments, batch.starts, batch.ends, strict=True):
            kv_slots = segment.cache.kv_slots
            if len(kv_slots) < end or kv_slots.strides != (_INT64_BYTES,):
                raise ValueError("A sequence has given back the KV slots that this batch was lent. Make a new batch.")
            all_kv_slots.append(kv_slots)
            segment_fields += (end - start, start, segment.canvas, segment.silent, _array_address(kv_slots))
            tokens += segment.tokens
            parents += range(ROOT, end - start - 1) if segment.parents is None else segment.parents
        rows = len(tokens)
        if len(parents) != rows or batch.padded:
            raise ValueError("The native engine needs one parent for each token, and no padding.")

        # One array for all the numbers is quicker to make than ctypes' arrays and structures.
        numbers = array("q", tokens + parents + segment_fields)
        stores = self._store_addresses(batch.pool)
        angles = self._angles.for_batch(batch)
        described = _DescribedBatch()
        described.tokens = numbers.buffer_info()[0]
        described.parents = described.tokens + rows * _INT64_BYTES
        described.segments = described.parents + rows * _INT64_BYTES
        described.segment_count = len(all_kv_slots)
        described.rows = rows
        described.stores = ctypes.addressof(stores)
        described.capacity = batch.pool.capacity
        described.kv_in_fp16 = self.kv_dtype == torch.float16
        described.angles = ctypes.addressof(angles.structs)
        described.kept_alive = (numbers, all_kv_slots, stores, angles)
        return described

    @contextmanager
    def probing(self, described: Any, look: Callable[[int, int, Tensor], Tensor]) -> Iterator[None]:
        """Within this, a pass calls `look` with a layer, an `abi.ProbePlace` and its value, and uses the result."""
        errors: list[BaseException] = []

        @abi.Probe
        def callback(layer: int, place: int, address: int) -> None:
            try:
                floats = (ctypes.c_float * (described.rows * self.hidden)).from_address(address)
                value = torch.frombuffer(floats, dtype=torch.float32)
                value.copy_(look(layer, place, value.view(-1, self.hidden).clone()).flatten())
            except BaseException as error:  # An exception can't pass through C, so it is raised after the pass.
                errors.append(error)

        described.probe = abi.Address.from_buffer(callback).value
        yield
        if errors:
            raise errors[0]
