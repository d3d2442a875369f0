"""A published drafter in the native engine: storing its context is one call, and so is a whole draft."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backends.native import abi
from ..backends.native.backend import NativeBackend
from ..backends.native.builder import Builder, expect
from ..backends.native.kernels import own_the_cores, rows_for_c
from ..backends.native.packer import Packer
from ..backends.native.rounding import round_matrix
from ..backends.native.stack import NativeStack
from ..disk_cache import DRAFTER_OF, MIN_CACHED_PARAMETERS, Entry
from ..model.backbone import Backbone
from ..model.batch import Batch, ForwardOutput, Segment
from ..model.cache import SequenceCache
from ..model.description import Matrix, Projection, projection
from ..model.quantized import Blocks
from ..model.weight_formats import INT4, Q8_0, WeightFormat
from .draft import Candidates, Draft
from .dspark import MAX_ODDS, BlockDescription, BlockDrafter
from .pacing import Pacer

MAX_BITS_FOR_INT4 = 6
"""Beside a backbone whose weights take fewer bits than this on average, a drafter is held in 4 bits."""
DEFERRED_ROWS = 16
"""While drafting pauses, the context is stored so many rows at a time. Row by row, reading the weights for that would
slow plain decoding by 4%."""


def drafter_format(backbone: Backbone, weights: int) -> WeightFormat | None:
    """Choose the format of a drafter's matrices. One that is too small for its memory traffic to matter stays exact."""
    if weights < MIN_CACHED_PARAMETERS:
        return None
    matrices = [module for module in backbone.model.modules() if isinstance(module, Blocks)]
    bits = 8 * sum(matrix.shape.numel() * _bytes_per_weight(matrix.format) for matrix in matrices)
    return INT4 if bits < MAX_BITS_FOR_INT4 * sum(matrix.shape.numel() for matrix in matrices) else Q8_0


class FirstRows:
    """The first rows of a quantised matrix. They may have to be unpacked, which waits until they are needed."""

    def __init__(self, matrix: Blocks, count: int) -> None:
        expect("the order of a matrix's rows", matrix.order, None)
        self.matrix = matrix
        self.shape = torch.Size([count, matrix.inputs])
        self.gain = matrix.gain

    def blocks(self) -> Blocks:
        return Blocks(self.matrix.kind, self.matrix.data[: self.shape[0]], self.matrix.inputs)


class RoundingPacker(Packer):
    """Rounds the matrices that it packs to `rounding`, if that is set. Those from the disk cache are never read."""

    rounding: WeightFormat | None = None

    def place(
        self, weights: Sequence[Matrix], gated: bool = False, make: Callable[[], Sequence[Matrix]] | None = None
    ) -> Any:
        return super().place(weights, gated, lambda: list(map(self._rounded, make() if make else weights)))

    def _rounded(self, weight: Matrix) -> Matrix:
        if isinstance(weight, FirstRows):
            weight = weight.blocks()
        if self.rounding is None:
            return weight
        if isinstance(weight, Blocks):
            if _bytes_per_weight(weight.format) <= _bytes_per_weight(self.rounding):
                return weight
            weight = weight.dense()
        return Blocks(self.rounding.name, round_matrix(self.kernels, weight, self.rounding.name), weight.shape[1])


def _bytes_per_weight(format: WeightFormat) -> float:
    return format.block_bytes / format.block_size


def _first_rows_of_head(backbone: Backbone, count: int) -> Projection:
    """Describe the first rows of the backbone's head, without reading them."""
    head = projection(backbone.head)
    (matrix,) = head.weights
    if isinstance(matrix, Blocks):
        rows: Matrix = FirstRows(matrix, count)
    else:
        rows = matrix[:count]
    return Projection((rows,), None if head.bias is None else head.bias[:count])


class NativeBlockDrafter(BlockDrafter):
    """`identity` has facts that change whenever the drafter's weights do. They name its packed copy on disk."""

    backend: NativeBackend

    def __init__(self, backend: NativeBackend, description: BlockDescription, identity: Any) -> None:
        super().__init__(backend, description)
        # For each cache, the states of its last tokens by position, if they have yet to be stored.
        self._deferred: WeakKeyDictionary[SequenceCache, dict[int, Tensor]] = WeakKeyDictionary()
        backbone = backend.backbone
        format = drafter_format(backbone, description.weights)
        entry = None
        if format and backbone.label:
            key = backend.identity, identity, format.name, len(description.tokens)
            entry = Entry("packed", DRAFTER_OF + backbone.label, *key)
        self.struct = abi.BlockDrafter(
            block_size=description.block_size, first_position=description.first_position, max_odds=MAX_ODDS
        )
        packer = RoundingPacker(backend.kernels, entry)
        with own_the_cores(), packer:
            builder = Builder(packer)
            self._pack_tables(builder, description)
            # The hidden states that `features` reads have a few huge channels, whose weights 4 bits would spoil.
            packer.rounding = format and Q8_0
            self._pack_features(builder, description)
            packer.rounding = format
            self._pack_layers(builder, description)
            self._pack_heads(builder, description)

    def _pack_tables(self, builder: Builder, description: BlockDescription) -> None:
        """Pack the matrices of which a draft reads only a few rows."""
        config = self.backend.backbone.config
        struct = self.struct
        struct.embedding = self.backend.struct.embedding
        if description.embedding is not None:
            embedding = Projection((description.embedding,))
            struct.embedding.table = builder.projection(embedding, config.hidden_size, config.vocab_size)
        if description.markov:
            vectors = Projection((description.markov.vectors,))
            struct.markov_vectors = builder.projection(vectors, outputs=config.vocab_size)

    def _pack_features(self, builder: Builder, description: BlockDescription) -> None:
        backbone = self.backend.backbone
        hidden = backbone.config.hidden_size
        count = len(self.state_indices)
        self.struct.features = builder.projection(description.features, count * hidden, hidden)
        self.struct.feature_indices = builder.keep_copy(torch.tensor(self.state_indices), count, dtype=torch.int64)
        self.struct.states_per_row = len(backbone.feature_layers) + 1

    def _pack_layers(self, builder: Builder, description: BlockDescription) -> None:
        hidden = self.backend.backbone.config.hidden_size
        self._body = NativeStack(builder, description.layers, description.rotary, self.backend.kv_dtype)
        expect("the drafter's width", self._body.hidden, hidden)
        projections = [
            builder.projection(keys_and_values, hidden, 2 * shape.kv_heads * shape.head_dim)
            for keys_and_values, shape in zip(description.keys_and_values, self._body.shapes, strict=True)
        ]
        self._keys_and_values = (abi.Projection * len(projections))(*projections)
        self.struct.keys_and_values = ctypes.addressof(self._keys_and_values)
        self.struct.body = self._body.struct
        self.struct.norm = builder.norm(description.norm, hidden)

    def _pack_heads(self, builder: Builder, description: BlockDescription) -> None:
        backbone = self.backend.backbone
        hidden = backbone.config.hidden_size
        head_size = len(description.tokens)
        struct = self.struct
        rank = struct.markov_vectors.inputs
        head = description.head or _first_rows_of_head(backbone, head_size)
        struct.head = builder.projection(head, hidden, head_size)
        struct.tokens = builder.keep_copy(description.tokens, head_size, dtype=torch.int64)
        if description.markov:
            struct.markov_head = builder.projection(description.markov.to_logits, rank, head_size)
        if description.confidence:
            (weights,) = description.confidence.weights
            assert description.confidence.bias is not None
            # A head that leaves out the Markov vector gets zeros for it.
            padded = torch.nn.functional.pad(weights[0], (0, hidden + rank - weights.shape[1]))
            struct.confidence_weights = builder.keep_copy(padded, hidden + rank)
            struct.confidence_bias = float(description.confidence.bias)

    def observe(self, output: ForwardOutput) -> None:
        batch = output.batch
        caches = [segment.cache for segment in batch.segments]
        # A sequence's first pass is never put off, since it makes the pool's stores, which a memory budget counts.
        is_plain_step = len(output.states) == len(caches) and all(batch.starts)
        if not is_plain_step or len(caches) >= DEFERRED_ROWS:
            self.finish_observing(caches)
            self._store_context(batch, output.states)
            return
        if sum(len(self._deferred.get(cache, ())) for cache in caches) >= DEFERRED_ROWS:
            self.finish_observing(caches)
        for cache, position, states in zip(caches, batch.starts, output.states, strict=True):
            self._deferred.setdefault(cache, {})[position] = states

    def finish_observing(self, caches: Sequence[SequenceCache]) -> None:
        segments = []
        states: list[Tensor] = []
        for cache in caches:
            deferred = self._deferred.pop(cache, None)
            if deferred and cache.tokens:  # a cache that has been released has none
                # This copy names the same KV slots, and ends where the deferred rows begin. Their ids are not read.
                earlier_cache = replace(cache, tokens=cache.tokens[: min(deferred)])
                segments.append(Segment(earlier_cache, [0] * len(deferred)))
                states += deferred.values()
        if segments:
            self._store_context(self.backend.batch(segments), torch.stack(states))

    def _store_context(self, batch: Batch, states: Tensor) -> None:
        described = self._body.describe(batch)
        states = rows_for_c(states.flatten(1), self.struct.states_per_row * self._body.hidden)
        expect("the number of rows", len(states), described.rows)
        self.backend.kernels.call("store_context", self.struct, described, states.data_ptr())

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        self.finish_observing([draft.cache for draft in drafts])
        batch = self._body.describe(self.canvases(drafts))
        blocks = (abi.Block * len(drafts))()
        picks = [(abi.BlockPick * self.positions)() for _ in drafts]
        for block, draft, block_picks in zip(blocks, drafts, picks, strict=True):
            block.floor = draft.floor
            if draft.noise:
                block.noise = abi.Noise(*draft.noise)
            block.picks = ctypes.addressof(block_picks)
        self.backend.kernels.call("draft_blocks", self.struct, batch, blocks)
        for block, draft, block_picks in zip(blocks, drafts, picks, strict=True):
            draft.follow([_candidates(pick) for pick in block_picks[: block.count]])


def _candidates(pick: Any) -> Candidates:
    return pick.tokens[:], pick.confidences[:]
