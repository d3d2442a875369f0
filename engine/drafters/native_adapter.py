"""An adapter in the native engine: the denoising pass is one call, and so is the head's loop over a greedy draft."""

import ctypes
from array import array
from typing import Any

import torch
from torch import Tensor

from ..backends.native import abi
from ..backends.native.backend import NativeBackend
from ..backends.native.builder import expect
from ..backends.native.kernels import rows_for_c
from ..backends.native.stack import NativeStack
from ..model.batch import Batch
from ..model.denoiser import Denoiser, DraftVocabulary
from ..model.description import Attention, FeedForward, Layer, Norm, Projection
from .adapter import AdapterDrafter
from .draft import CARRIED, FRESH, Draft, Node
from .pacing import Pacer


def _described(matrix: Any) -> Projection:
    return Projection((matrix.weight.detach(),), None, matrix.norm, matrix.gated)


def _block(block: Any) -> FeedForward:
    return FeedForward(_described(block.up), _described(block.down))


def _bridged(matrix: Any, bridge: Any) -> Tensor:
    """A matrix that reads embeddings, side by side, with the bridge multiplied in."""
    weight = matrix.weight.detach()
    if bridge is None:
        return weight
    return (weight.float().unflatten(1, (-1, len(weight))) @ bridge.weight.float()).flatten(1).to(weight.dtype)


class NativeNetwork(DraftVocabulary):
    """`Network`, in C. A narrow denoiser's bridge and lift become part of the matrices beside them."""

    def __init__(self, denoiser: Denoiser, backend: NativeBackend) -> None:
        backbone, builder = backend.backbone, backend.ops.builder
        super().__init__(denoiser, backbone)
        self.backend, self.hidden = backend, len(denoiser.gain)
        wide, hidden, size, own = backbone.config.hidden_size, self.hidden, len(self.vocabulary), builder.own
        feature_layers = torch.tensor(
            [*map(backbone.feature_layers.index, denoiser.shape.taps), len(backbone.feature_layers)]
        )
        layers: list[Any] = list(denoiser.layers)
        body = [
            Layer(Attention(one.shape, _described(one.qkv), _described(one.out)), _block(one.feed_forward))
            for one in layers
        ]
        token, cue = (_bridged(matrix, denoiser.bridge) for matrix in (denoiser.token, denoiser.cue))
        rows = backbone.head_rows(self.vocabulary)
        if denoiser.lift:  # without the offset that all rows share, which would take most of the bits
            rows = ((rows - rows.mean(dim=0)) @ denoiser.lift.weight.float()).to(denoiser.gain.dtype)
        found = self.struct = abi.Adapter(slot_count=len(denoiser.slot))
        found.embedding = abi.Embedding(backend.struct.embedding.table, own(denoiser.mask_embedding, wide))
        found.context = builder.projection(_described(denoiser.context), len(feature_layers) * wide, hidden)
        found.token = builder.projection(Projection((token,), norm=Norm()), wide, hidden)
        self.body = NativeStack(builder, body, backbone.rotary, backend.kv_dtype)
        found.body, found.cue = self.body.struct, builder.projection(Projection((cue,)), 3 * wide, hidden)
        found.head = builder.stack([Layer(None, _block(block)) for block in denoiser.head], hidden)
        found.readout = builder.projection(Projection((rows,), norm=Norm(denoiser.gain)), hidden, size)
        found.extra = builder.projection(Projection((denoiser.extra.weight.detach(),), norm=Norm()), hidden, 3)
        found.slots, found.bias = own(denoiser.slot, found.slot_count, hidden), own(denoiser.bias, size + 2)
        found.matches = own(denoiser.match, abi.MATCHES, hidden)
        lists = self.vocabulary, self.classes, feature_layers
        found.vocabulary, found.classes, found.taps = (own(one, len(one), dtype=torch.int64) for one in lists)
        expect("the denoiser's width", self.body.hidden, hidden)

    def states(self, batch: Batch) -> Tensor:
        described, depths = self.body.describe(batch), len(self.backend.backbone.feature_layers) + 1
        last = [rows_for_c(segment.cache.last, self.struct.token.inputs) for segment in batch.segments]
        expect("the number of a token's states", {one.shape[0] for one in last}, {depths})
        addresses = (abi.Address * len(last))(*(one.data_ptr() for one in last))
        states = last[0].new_empty(described.rows, self.hidden)
        self.backend.kernels.call("denoise", self.struct, described, addresses, states.data_ptr())
        return states

    def logits(self, states: Tensor, cues: Tensor) -> Tensor:
        states, cues = rows_for_c(states, self.hidden), rows_for_c(cues, 4, torch.int64)
        expect("the number of cues", len(cues), len(states))
        logits = states.new_empty(len(states), self.other + 1)
        where = states.data_ptr(), cues.data_ptr(), len(states), logits.data_ptr()
        self.backend.kernels.call("adapter_logits", self.struct, *where)
        return logits


class NativeAdapterDrafter(AdapterDrafter):
    backend: NativeBackend
    network: NativeNetwork  # type: ignore[assignment]

    def _build(self, denoiser: Denoiser) -> None:
        self.network = NativeNetwork(denoiser, self.backend)

    def _denoised(self, batch: Batch) -> Tensor:
        return self.network.states(batch)

    def _watch(self, states: Tensor, rows: dict[Draft, list[int]], pacer: Pacer) -> None:
        if any(draft.noise or draft.guide or not draft.spare for draft in rows):  # these need the host at each step
            super()._watch(states, rows, pacer)
            return
        trees, kept = (abi.Tree * len(rows))(), []
        for tree, (draft, own) in zip(trees, rows.items(), strict=True):
            tree.length, tree.limit, tree.capacity = len(draft.context), draft.limit, 1 + abi.CANDIDATES * draft.limit
            text, guesses = array("i", draft.context + [0] * draft.limit), (abi.Guess * tree.capacity)()
            tree.text, tree.rows[:], tree.guesses = text.buffer_info()[0], own, ctypes.addressof(guesses)
            kept.append((text, guesses))
        pace = abi.Pace(draft.floor, pacer.step_price(len(rows)), FRESH, CARRIED)
        self.backend.kernels.call("grow_trees", self.network.struct, states.data_ptr(), pace, trees, len(trees))
        for tree, draft, (_, guesses) in zip(trees, rows, kept, strict=True):
            draft.steps = tree.steps
            draft.adopt([Node(one.token, one.parent - 1, one.chance) for one in guesses[1 : tree.count]])
