"""An adapter in the native engine: the denoising pass is one call, and so is the head's loop over the drafts."""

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
from ..model.cues import Cue
from ..model.denoiser import Denoiser, DraftVocabulary
from ..model.description import Attention, FeedForward, Layer, Norm, Projection
from .adapter import AdapterDrafter
from .draft import BASE_CONFIDENCE, CARRIED_CONFIDENCE, Draft, Node
from .pacing import Pacer

FREE_TEXT_SHARE = 0.01
"""A guide that forbids less than this share of the vocabulary is in free text, and need only prune a finished tree."""


def _describe_matrix(matrix: Any) -> Projection:
    return Projection((matrix.weight.detach(),), None, matrix.norm, matrix.gated)


def _describe_feed_forward(block: Any) -> FeedForward:
    return FeedForward(_describe_matrix(block.up), _describe_matrix(block.down))


def _describe_layer(layer: Any) -> Layer:
    attention = Attention(layer.shape, _describe_matrix(layer.qkv), _describe_matrix(layer.out))
    return Layer(attention, _describe_feed_forward(layer.feed_forward))


def _with_bridge(matrix: Any, bridge: Any) -> Tensor:
    """Multiply the bridge into a matrix that reads one or more bridged embeddings side by side."""
    weight = matrix.weight.detach()
    if bridge is None:
        return weight
    per_embedding = weight.float().unflatten(1, (-1, len(weight)))
    return (per_embedding @ bridge.weight.float()).flatten(1).to(weight.dtype)


class NativeNetwork(DraftVocabulary):
    """What `Network` computes, in C. A narrow denoiser's bridge and lift become part of the matrices beside them."""

    def __init__(self, denoiser: Denoiser, backend: NativeBackend) -> None:
        super().__init__(denoiser, backend.backbone)
        self.backend = backend
        self.hidden = len(denoiser.gain)
        self.struct = abi.Adapter()
        self._pack_denoising_pass(denoiser)
        self._pack_head(denoiser)

    def _pack_denoising_pass(self, denoiser: Denoiser) -> None:
        backend = self.backend
        builder = backend.ops.builder
        base_hidden = backend.backbone.config.hidden_size
        state_indices = torch.tensor(denoiser.state_indices(backend.backbone))
        token = Projection((_with_bridge(denoiser.token, denoiser.bridge),), norm=Norm())
        layers = [_describe_layer(layer) for layer in denoiser.layers]
        self.body = NativeStack(builder, layers, backend.backbone.rotary, backend.kv_dtype)
        expect("the denoiser's width", self.body.hidden, self.hidden)

        struct = self.struct
        mask_embedding = builder.keep_copy(denoiser.mask_embedding, base_hidden)
        struct.embedding = abi.Embedding(backend.struct.embedding.table, mask_embedding)
        struct.feature_indices = builder.keep_copy(state_indices, len(state_indices), dtype=torch.int64)
        context = _describe_matrix(denoiser.context)
        struct.context = builder.projection(context, len(state_indices) * base_hidden, self.hidden)
        struct.token = builder.projection(token, base_hidden, self.hidden)
        struct.canvas_length = len(denoiser.slot)
        struct.canvas_embeddings = builder.keep_copy(denoiser.slot, len(denoiser.slot), self.hidden)
        struct.body = self.body.struct

    def _pack_head(self, denoiser: Denoiser) -> None:
        backbone = self.backend.backbone
        builder = self.backend.ops.builder
        hidden = self.hidden
        vocabulary_size = len(self.vocabulary)
        cue = Projection((_with_bridge(denoiser.cue, denoiser.bridge),))
        blocks = [Layer(None, _describe_feed_forward(block)) for block in denoiser.head]
        readout = backbone.head_rows(self.vocabulary)
        if denoiser.lift:  # without the offset that all rows share, which would take most of the bits
            readout -= readout.mean(dim=0)
            readout = (readout @ denoiser.lift.weight.float()).to(denoiser.gain.dtype)

        struct = self.struct
        struct.cue = builder.projection(cue, 3 * backbone.config.hidden_size, hidden)
        struct.matches = builder.keep_copy(denoiser.match, abi.MATCH_KINDS, hidden)
        struct.head = builder.stack(blocks, hidden)
        struct.readout = builder.projection(Projection((readout,), norm=Norm(denoiser.gain)), hidden, vocabulary_size)
        struct.extra = builder.projection(Projection((denoiser.extra.weight.detach(),), norm=Norm()), hidden, 3)
        struct.bias = builder.keep_copy(denoiser.bias, vocabulary_size + 2)
        struct.vocabulary = builder.keep_copy(self.vocabulary, vocabulary_size, dtype=torch.int64)
        struct.classes = builder.keep_copy(self.classes, len(self.classes), dtype=torch.int64)

    def states(self, batch: Batch) -> Tensor:
        """Run one denoising pass, and return each row's state."""
        native_batch = self.body.describe(batch)
        last_states = [rows_for_c(segment.cache.last, self.struct.token.inputs) for segment in batch.segments]
        states_per_token = len(self.backend.backbone.feature_layers) + 1
        expect("the number of a token's states", {last.shape[0] for last in last_states}, {states_per_token})
        addresses = (abi.Address * len(last_states))(*(last.data_ptr() for last in last_states))
        states = last_states[0].new_empty(native_batch.rows, self.hidden)
        self.backend.kernels.call("denoise", self.struct, native_batch, addresses, states.data_ptr())
        return states

    def logits(self, states: Tensor, cues: Tensor) -> Tensor:
        """Run the head on states [n, hidden] and their cues [n, 4], and return logits [n, classes]."""
        states = rows_for_c(states, self.hidden)
        cues = rows_for_c(cues, len(Cue._fields), torch.int64)
        count = len(states)
        expect("the number of cues", len(cues), count)
        logits = states.new_empty(count, self.other + 1)
        kernels = self.backend.kernels
        kernels.call("adapter_logits", self.struct, states.data_ptr(), cues.data_ptr(), count, logits.data_ptr())
        return logits


class NativeAdapterDrafter(AdapterDrafter):
    backend: NativeBackend
    network: NativeNetwork  # type: ignore[assignment]

    def _build(self, denoiser: Denoiser) -> None:
        self.network = NativeNetwork(denoiser, self.backend)

    def _denoise_batch(self, batch: Batch) -> Tensor:
        return self.network.states(batch)

    def _run_head(self, states: Tensor, rows: dict[Draft, list[int]], pacer: Pacer) -> None:
        """Grow trees in C. A single line, or a guide that narrows the choice, needs Python at each step."""
        if any(not draft.spare or _is_constrained(draft) for draft in rows):
            super()._run_head(states, rows, pacer)
            return
        trees = (abi.Tree * len(rows))()
        buffers = [_open_tree(tree, draft, rows[draft]) for tree, draft in zip(trees, rows, strict=True)]
        floor = next(iter(rows)).floor  # the drafts of one round share it
        pace = abi.Pace(floor, pacer.step_price(len(rows)), BASE_CONFIDENCE, CARRIED_CONFIDENCE)
        self.backend.kernels.call("grow_trees", self.network.struct, states.data_ptr(), pace, trees, len(trees))
        for tree, draft, (_, guesses) in zip(trees, rows, buffers, strict=True):
            draft.steps = tree.steps
            # In C the root is guess number 0, so every index is one more than ours.
            draft.adopt(
                [Node(guess.token, guess.parent - 1, guess.reach_probability) for guess in guesses[1 : tree.count]]
            )


def _is_constrained(draft: Draft) -> bool:
    forbidden = draft.forbidden("")
    return forbidden is not None and int(forbidden.count_nonzero()) > FREE_TEXT_SHARE * len(forbidden)


def _open_tree(tree: Any, draft: Draft, rows: list[int]) -> tuple[Any, Any]:
    """Describe an empty draft to C. Returns the buffers for its text and its guesses, which must outlive the call."""
    capacity = 1 + abi.CANDIDATES * draft.limit
    text = array("i", draft.context + [0] * draft.limit)
    guesses = (abi.Guess * capacity)()
    tree.text = text.buffer_info()[0]
    tree.length = len(draft.context)
    tree.limit = draft.limit
    tree.rows[:] = rows
    if draft.noise:
        tree.is_sampled = True
        tree.noise = abi.Noise(*draft.noise)
    tree.guesses = ctypes.addressof(guesses)
    tree.capacity = capacity
    return text, guesses
