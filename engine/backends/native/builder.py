"""From the plain description to the engine's structures. C trusts their sizes, so all are checked here."""

import ctypes
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...model.architecture import AttentionShape
from ...model.description import Attention, Convolution, Experts, FeedForward, Layer, Norm, Projection
from ...model.quantized import Blocks
from . import abi
from .packer import Packer
from .rounding import round_matrix


def expect(what: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        raise ValueError(f"The layers do not fit together: {what} is {found}, and should be {wanted}.")


class Builder:
    """Owns all that its structures point to. If `rounding`, matrices of floats are held in 8 bits.

    `squares` gets a tensor for each matrix, to which every pass adds the squares of that matrix's inputs.
    """

    def __init__(self, packer: Packer, rounding: bool = False, squares: dict[Any, Tensor] | None = None) -> None:
        self.packer, self.kernels, self.rounding, self.squares = packer, packer.kernels, rounding, squares
        self._tensors: list[Tensor] = []
        self._arrays: list[Any] = []

    @property
    def bytes(self) -> int:
        return self.packer.bytes + sum(tensor.nbytes for tensor in self._tensors)

    def own(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int | None:
        """The address of a copy of a small tensor."""
        if tensor is None:
            return None
        expect("a small weight's shape", tuple(tensor.shape), shape)
        self._tensors.append(tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format))
        return self._tensors[-1].data_ptr()

    def norm(self, norm: Norm | None, *shape: int) -> Any:
        if norm is None:
            return abi.Norm()
        return abi.Norm(self.own(torch.ones(shape) if norm.weight is None else norm.weight, *shape), norm.eps)

    def projection(self, projection: Projection, inputs: int | None = None, outputs: int | None = None) -> Any:
        weights, norm = projection.weights, projection.norm
        if self.rounding:
            weights = tuple(Blocks("q8_0", round_matrix(self.kernels, one, "q8_0"), one.shape[1]) for one in weights)
        found = self.packer.place(weights, projection.gated)
        expect("a matrix's shape", (found.outputs, found.inputs), (outputs or found.outputs, inputs or found.inputs))
        gains: list[Any] = [getattr(weight, "gain", None) for weight in weights]
        gain = gains[0]
        if not all(other is gain or torch.equal(other, gain) for other in gains):
            raise ValueError("Quantised matrices that read the same input must scale it alike.")
        if norm and norm.weight is not None:
            gain = norm.weight if gain is None else norm.weight.float() * gain
        found.normed, found.eps = norm is not None, norm.eps if norm else 0
        found.gain = self.own(gain, found.inputs)
        found.bias = self.own(projection.bias, found.outputs * (1 + projection.gated))
        if self.squares is not None:
            found.squares = self.own(torch.zeros(found.inputs), found.inputs)
            self.squares |= dict.fromkeys(weights, self._tensors[-1])
        return found

    def stack(self, layers: Sequence[Layer], hidden: int, feature_layers: Collection[int] = ()) -> Any:
        shapes = attention_shapes(layers)
        built = (abi.Layer * len(layers))()
        for depth, (layer, found) in enumerate(zip(layers, built, strict=True)):
            if isinstance(layer.mixer, Attention):
                self._attention(layer.mixer, shapes, hidden, found)
            elif layer.mixer:
                self._convolution(layer.mixer, hidden, found)
            self._feed_forward(layer.feed_forward, hidden, found)
            found.after_mixer = self.norm(layer.after_mixer, hidden)
            found.after_feed_forward = self.norm(layer.after_feed_forward, hidden)
            found.tapped = depth in feature_layers
        self._arrays.append(built)
        return abi.Stack(ctypes.addressof(built), len(layers), hidden)

    def _attention(self, mixer: Attention, shapes: list[AttentionShape], hidden: int, found: Any) -> None:
        shape = mixer.shape
        heads, kv_heads, dim = shape.heads, shape.kv_heads, shape.head_dim
        expect("the rest of the heads by the heads of keys", heads % kv_heads, 0)
        found.into = self.projection(mixer.qkv, hidden, (heads + 2 * kv_heads) * dim)
        if mixer.gate:
            found.gate = self.projection(mixer.gate, hidden, heads)
        found.out = self.projection(mixer.out, heads * dim, hidden)
        places = shapes.index(shape), rotary_kinds(shapes).index(shape.kind)
        norm = self.norm(mixer.head_norm, heads + kv_heads, dim)
        found.mixer = abi.MixerKind.ATTENTION
        found.attention = abi.Attention(heads, kv_heads, dim, shape.window or 0, mixer.rotary, *places, norm)

    def _convolution(self, mixer: Convolution, hidden: int, found: Any) -> None:
        found.into = self.projection(mixer.into, hidden, 3 * hidden)
        found.out = self.projection(mixer.out, hidden, hidden)
        size = len(mixer.kernel)
        found.mixer = abi.MixerKind.CONVOLUTION
        found.convolution = abi.Convolution(self.own(mixer.kernel, size, hidden), self.own(mixer.bias, hidden), size)

    def _feed_forward(self, block: FeedForward | Experts, hidden: int, found: Any) -> None:
        count = 1
        found.feed_forward = abi.FeedForwardKind.DENSE
        if isinstance(block, Experts):
            found.feed_forward = abi.FeedForwardKind.EXPERTS
            found.router = self.projection(Projection((block.router,), norm=block.norm), hidden)
            count = found.router.outputs
            expect("the number of chosen experts", block.chosen, min(max(block.chosen, 1), count))
            found.routing = abi.Routing(self.own(block.bias, count), block.chosen, block.normalised, block.scale)
            block = FeedForward(Projection(block.up, None, block.norm, gated=True), Projection((block.down,)))
        found.up = self.projection(block.up, hidden)
        found.down = self.projection(block.down, found.up.outputs, hidden)
        expect("the number of experts", (found.up.count, found.down.count), (count, count))


def attention_shapes(layers: Sequence[Layer]) -> list[AttentionShape]:
    return [layer.mixer.shape for layer in layers if isinstance(layer.mixer, Attention)]


def rotary_kinds(shapes: Sequence[AttentionShape]) -> list[str]:
    return sorted({shape.kind for shape in shapes})
