"""The modules of a quantised backbone. What they compute is the reference that the native engine is tested against.

Their tensors are usually views of a mapped file, so nothing here reads them before a product asks for their values.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .weight_formats import FORMATS, GROUP, WeightFormat

PIECE = 1 << 20
"""The most weights that a product widens to fp32 at a time."""


def round_inputs(x: Tensor) -> Tensor:
    """Round each group of [..., inputs] to 8 bits, as the native engine does before it multiplies integers."""
    inputs = x.shape[-1]
    groups = F.pad(x, (0, -inputs % GROUP)).unflatten(-1, (-1, GROUP))
    scale = groups.abs().amax(dim=-1, keepdim=True) / 127
    codes = (groups / scale.masked_fill(scale == 0, 1)).round()
    return (codes * scale).flatten(-2)[..., :inputs]


class Blocks(nn.Module):
    """A matrix [outputs, inputs], or one for each expert, in the quantised format that `kind` names."""

    data: Tensor  # The blocks, as uint8 [..., outputs, blocks, block_bytes].
    gain: Tensor | None  # An fp32 factor for each input, applied before the inputs are rounded.
    order: Tensor | None  # Output i comes from the stored row order[i].

    def __init__(
        self, kind: str, data: Tensor, inputs: int, gain: Tensor | None = None, order: Tensor | None = None
    ) -> None:
        super().__init__()
        row = FORMATS[kind].row_shape(inputs)
        if data.dtype != torch.uint8 or data.ndim < 3 or data.shape[-2:] != row or not data.is_contiguous():
            raise ValueError(f"{inputs} inputs in {kind} need contiguous bytes in rows of {row}, not {data.shape}.")
        self.kind = kind
        self.inputs = inputs
        self.shape = torch.Size([*data.shape[:-2], inputs])
        self.register_buffer("data", data)
        self.register_buffer("gain", gain)
        self.register_buffer("order", order)

    @property
    def format(self) -> WeightFormat:
        return FORMATS[self.kind]

    def dense(self, rows: Tensor | slice | None = None, expert: int | None = None) -> Tensor:
        """Decode the stored values to fp32, without `gain`. `rows` and `expert` choose a part of them."""
        data = self.data if expert is None else self.data[expert]
        if rows is None:
            rows = slice(None)
        if self.order is not None:
            rows = self.order[rows]
        decode = self.format.decode
        assert decode is not None
        return decode(data[..., rows, :, :]).flatten(-2)[..., : self.inputs]

    def weights(self, rows: Tensor | slice | None = None) -> Tensor:
        """Decode rows of the matrix that this one stands for, which has `gain` multiplied in."""
        values = self.dense(rows)
        return values if self.gain is None else values * self.gain

    def forward(self, x: Tensor, expert: int | None = None) -> Tensor:
        """Multiply [..., inputs] to [..., outputs], computing in fp32."""
        scaled = x.float() if self.gain is None else x.float() * self.gain
        return self.multiply(round_inputs(scaled), expert).to(x.dtype)

    def multiply(self, x: Tensor, expert: int | None = None) -> Tensor:
        """Multiply fp32 inputs as they are, without the gain or any rounding. The rows are decoded in pieces."""
        step = max(PIECE // self.inputs, 1)
        products = []
        for first in range(0, self.shape[-2], step):
            products.append(x @ self.dense(slice(first, first + step), expert).mT)
        return torch.cat(products, dim=-1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow `to()` to another device, but never to another dtype."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor[:0]).device), recurse)

    def extra_repr(self) -> str:
        return f"{self.kind}, {list(self.shape)}"


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, Blocks) for module in model.modules())


class QuantizedLinear(nn.Module):
    """Stands in for `nn.Linear`."""

    def __init__(self, blocks: Blocks, bias: Tensor | None = None) -> None:
        super().__init__()
        self.blocks = blocks
        self.out_features, self.in_features = blocks.shape
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        product = self.blocks(x)
        return product if self.bias is None else product + self.bias


class QuantizedEmbedding(nn.Module):
    """Stands in for `nn.Embedding`. A tied head is a `QuantizedLinear` over the same `blocks`."""

    blank: Tensor  # An empty tensor that follows the model's dtype and device, and gives them to the output.

    def __init__(self, blocks: Blocks) -> None:
        super().__init__()
        self.blocks = blocks
        self.num_embeddings, self.embedding_dim = blocks.shape
        self.register_buffer("blank", next(blocks.buffers()).new_empty(0, dtype=torch.float32), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.blocks.weights(ids.flatten()).reshape(*ids.shape, self.embedding_dim).to(self.blank)


class QuantizedExperts(nn.Module):
    """Stands in for a mixture's experts. `gate` and `up` are [experts, width, hidden], and `down` is the reverse."""

    def __init__(self, gate: Blocks, up: Blocks, down: Blocks) -> None:
        super().__init__()
        self.gate = gate
        self.up = up
        self.down = down

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Send each row of `x` through its `chosen` experts, and add their outputs with the given `weights`."""
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            inner = F.silu(self.gate(x[rows], expert)) * self.up(x[rows], expert)
            weighted = self.down(inner, expert) * weights[rows, ranks, None]
            total.index_add_(0, rows, weighted.to(total))
        return total
