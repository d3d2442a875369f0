"""Turning the description of layers into the engine's structures. C trusts their sizes, so all are checked here."""

import ctypes
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...model.architecture import AttentionShape
from ...model.description import Attention, Convolution, Experts, FeedForward, Layer, Matrix, Norm, Projection
from ...model.quantized import Blocks
from ...model.weight_formats import Q8_0
from . import abi
from .packer import Packer
from .rounding import round_matrix


def expect(what: str, actual: Any, wanted: Any) -> None:
    """Raise a ValueError unless a size is what C will take it to be."""
    if actual != wanted:
        raise ValueError(f"The layers do not fit together: {what} is {actual}, and should be {wanted}.")


def attention_shapes(layers: Sequence[Layer]) -> list[AttentionShape]:
    """The attention layers' shapes, in the order of `abi.Batch.stores`."""
    return [layer.mixer.shape for layer in layers if isinstance(layer.mixer, Attention)]


def rotary_kinds(shapes: Sequence[AttentionShape]) -> list[str]:
    """The kinds of layers that need angles, in the order of `abi.Batch.angles`."""
    return sorted({shape.kind for shape in shapes if shape.rotary})


def _input_gain(weights: Sequence[Matrix], norm: Norm | None) -> Tensor | None:
    """The factor for each input: the norm's weight times the gain that quantised matrices may have."""
    gains: list[Any] = [getattr(weight, "gain", None) for weight in weights]
    gain = gains[0]
    if not all(other is gain or torch.equal(other, gain) for other in gains):
        raise ValueError("Quantised matrices that read the same input must scale it alike.")
    if norm is None or norm.weight is None:
        return gain
    return norm.weight if gain is None else norm.weight.float() * gain


class Builder:
    """Builds structures of `abi`, and owns all that they point to.

    With `rounding`, matrices of floats are held in 8 bits. For calibration, `squares` gets a tensor for each matrix, to
    which every pass adds the squares of that matrix's inputs.
    """

    def __init__(self, packer: Packer, rounding: bool = False, squares: dict[Any, Tensor] | None = None) -> None:
        self.packer = packer
        self.kernels = packer.kernels
        self.rounding = rounding
        self.squares = squares
        self._tensors: list[Tensor] = []
        self._layer_arrays: list[Any] = []

    @property
    def bytes(self) -> int:
        """The size of all weights that have been built into structures."""
        return self.packer.bytes + sum(tensor.nbytes for tensor in self._tensors)

    def keep_copy(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int | None:
        """Check a small tensor's shape, keep a copy of it, and return that copy's address."""
        if tensor is None:
            return None
        expect("a small weight's shape", tuple(tensor.shape), shape)
        copy = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        self._tensors.append(copy)
        return copy.data_ptr()

    def norm(self, norm: Norm | None, *shape: int) -> Any:
        if norm is None:
            return abi.Norm(enabled=False)
        weight = torch.ones(shape) if norm.weight is None else norm.weight
        return abi.Norm(enabled=True, weight=self.keep_copy(weight, *shape), eps=norm.eps)

    def projection(self, projection: Projection, inputs: int | None = None, outputs: int | None = None) -> Any:
        """Build an `abi.Projection`, and check those of its sizes that are given."""
        weights = projection.weights
        if self.rounding:
            weights = tuple(self._in_8_bits(weight) for weight in weights)
        struct = self.packer.place(weights, projection.gated)
        wanted = (outputs or struct.outputs, inputs or struct.inputs)
        expect("a matrix's shape", (struct.outputs, struct.inputs), wanted)
        if projection.norm is not None:
            struct.normed = True
            struct.eps = projection.norm.eps
        struct.gain = self.keep_copy(_input_gain(weights, projection.norm), struct.inputs)
        struct.bias = self.keep_copy(projection.bias, 2 * struct.outputs if projection.gated else struct.outputs)
        if self.squares is not None:
            struct.input_squares = self.keep_copy(torch.zeros(struct.inputs), struct.inputs)
            self.squares |= dict.fromkeys(weights, self._tensors[-1])
        return struct

    def _in_8_bits(self, weight: Tensor) -> Blocks:
        return Blocks(Q8_0.name, round_matrix(self.kernels, weight, Q8_0.name), weight.shape[1])

    def stack(self, layers: Sequence[Layer], hidden: int, feature_layers: Collection[int] = ()) -> Any:
        """Build an `abi.Stack`."""
        shapes = attention_shapes(layers)
        structs = (abi.Layer * len(layers))()
        self._layer_arrays.append(structs)
        for depth, (layer, struct) in enumerate(zip(layers, structs, strict=True)):
            if layer.mixer is None:
                struct.mixer = abi.MixerKind.MIXER_NONE
            elif isinstance(layer.mixer, Attention):
                self._fill_attention(struct, layer.mixer, hidden, shapes)
            else:
                self._fill_convolution(struct, layer.mixer, hidden)
            if isinstance(layer.feed_forward, Experts):
                self._fill_experts(struct, layer.feed_forward, hidden)
            else:
                struct.feed_forward = abi.FeedForwardKind.FEED_FORWARD_DENSE
                self._fill_up_and_down(struct, layer.feed_forward, hidden, matrices=1)
            struct.after_mixer = self.norm(layer.after_mixer, hidden)
            struct.after_feed_forward = self.norm(layer.after_feed_forward, hidden)
            struct.is_feature_layer = depth in feature_layers
        return abi.Stack(layers=ctypes.addressof(structs), depth=len(layers), hidden=hidden)

    def _fill_attention(self, struct: Any, mixer: Attention, hidden: int, shapes: list[AttentionShape]) -> None:
        shape = mixer.shape
        expect("the remainder of the heads divided by the heads of keys", shape.heads % shape.kv_heads, 0)
        struct.mixer = abi.MixerKind.MIXER_ATTENTION
        struct.into = self.projection(mixer.qkv, hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        if mixer.gate is not None:
            struct.gate = self.projection(mixer.gate, hidden, shape.heads)
        struct.out = self.projection(mixer.out, shape.heads * shape.head_dim, hidden)
        struct.attention = abi.Attention(
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            window=shape.window or 0,
            forward_window=shape.forward_window or 0,
            rotary=shape.rotary,
            gated=mixer.gate is not None,
            store_index=shapes.index(shape),
            angles_index=rotary_kinds(shapes).index(shape.kind) if shape.rotary else 0,
            head_norm=self.norm(mixer.head_norm, shape.heads + shape.kv_heads, shape.head_dim),
        )

    def _fill_convolution(self, struct: Any, mixer: Convolution, hidden: int) -> None:
        size = len(mixer.kernel)
        struct.mixer = abi.MixerKind.MIXER_CONVOLUTION
        struct.into = self.projection(mixer.into, hidden, 3 * hidden)
        struct.out = self.projection(mixer.out, hidden, hidden)
        struct.convolution = abi.Convolution(
            kernel=self.keep_copy(mixer.kernel, size, hidden), bias=self.keep_copy(mixer.bias, hidden), size=size
        )

    def _fill_experts(self, struct: Any, block: Experts, hidden: int) -> None:
        struct.feed_forward = abi.FeedForwardKind.FEED_FORWARD_EXPERTS
        struct.router = self.projection(Projection((block.router,), norm=block.norm), hidden)
        experts = struct.router.outputs
        expect("the number of chosen experts", block.chosen, min(max(block.chosen, 1), experts))
        struct.routing = abi.Routing(
            bias=self.keep_copy(block.bias, experts),
            chosen=block.chosen,
            normalised=block.normalised,
            scale=block.scale,
        )
        stacked = FeedForward(Projection(block.up, norm=block.norm, gated=True), Projection((block.down,)))
        self._fill_up_and_down(struct, stacked, hidden, matrices=experts)

    def _fill_up_and_down(self, struct: Any, block: FeedForward, hidden: int, matrices: int) -> None:
        struct.up = self.projection(block.up, hidden)
        struct.down = self.projection(block.down, struct.up.outputs, hidden)
        expect("the number of experts", (struct.up.matrices, struct.down.matrices), (matrices, matrices))
