"""The operations that a layer is made of, in as few torch calls as we can. A subclass replaces those it does better."""

import math
from collections.abc import Callable
from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.architecture import AttentionShape
from ..model.batch import Layout
from ..model.description import Norm, Projection
from ..model.rotary import Rotary
from .attention import Reach, attend

Function = Callable[[Tensor], Tensor]
Step = Callable[[Tensor, Layout], Tensor]
"""An operation that also needs the layout of the pass."""


def argmax(scores: Tensor) -> Tensor:
    """Return the index of each row's first largest score, [n, 1]. On a CPU, numpy is ten times as fast as torch."""
    if scores.is_cpu:
        return torch.from_numpy(scores.numpy().argmax(axis=1, keepdims=True))
    return scores.argmax(dim=1, keepdim=True)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def convolve(
    projected: Tensor, tails: Tensor, windows: Tensor, kernel: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Apply a gated short convolution to [rows, 3 * hidden].

    Returns its output [rows, hidden], and its inputs, which are the tails and then the rows'.
    """
    input_gate, output_gate, value = projected.chunk(3, dim=1)
    inputs = torch.cat([tails, input_gate * value])
    windowed = inputs.index_select(0, windows.flatten()).view(-1, *kernel.shape)
    mixed = (windowed * kernel).sum(1)
    if bias is not None:
        mixed = mixed + bias
    return mixed * output_gate, inputs


def rotation(cos: Tensor, sin: Tensor, head_dim: int) -> Tensor:
    """Return the rotary embedding as matrices [rows, head_dim, head_dim], so that one product replaces six steps."""
    half = cos.shape[1] // 2
    matrices = torch.diag_embed(F.pad(cos, (0, head_dim - 2 * half), value=1.0))
    matrices.diagonal(half, 1, 2)[:, :half] = sin[:, half:]
    matrices.diagonal(-half, 1, 2)[:, :half] = -sin[:, :half]
    return matrices


class Ops:
    """Builds the steps of a pass as functions. It may copy up to `budget` bytes of weights, to fuse their products."""

    def __init__(self, device: torch.device, dtype: torch.dtype, budget: float = 0) -> None:
        self.device = device
        self.budget = budget
        self.on_cpu = device.type == "cpu"
        # On a CPU, 16-bit activations would only add conversions.
        self.dtype = torch.promote_types(dtype, torch.float32) if self.on_cpu else dtype
        self.swiglu = swiglu
        self.convolve = convolve

    def unlimited(self) -> "Ops":
        """Return the same operations for a drafter, which is small enough to fuse wholly wherever anything is fused."""
        ops = copy(self)
        ops.budget = math.inf if self.budget else 0
        return ops

    def cast(self, weight: Tensor | None) -> Tensor | None:
        """Bring a small weight to the activations' device and dtype."""
        return None if weight is None else weight.detach().to(self.device, self.dtype)

    def norm(self, norm: Norm) -> Function:
        weight = self.cast(norm.weight)
        if not self.on_cpu:
            if weight is not None and weight.ndim > 1:  # one row for each head, which F.rms_norm does not take
                return lambda x: F.rms_norm(x, x.shape[-1:], None, norm.eps) * weight
            return lambda x: F.rms_norm(x, x.shape[-1:], weight, norm.eps)
        eps = torch.tensor(norm.eps, dtype=self.dtype, device=self.device)

        def normalise(x: Tensor) -> Tensor:  # on a CPU, F.rms_norm is a longer chain of calls than this
            length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            mean_square = torch.addcmul(eps, length, length, value=1 / x.shape[-1])
            x = x * mean_square.rsqrt_()
            return x if weight is None else x.mul_(weight)

        return normalise

    def projection(self, projection: Projection) -> Function:
        """Build a function from [rows, inputs] to [rows, outputs]."""
        normalise = self.norm(projection.norm) if projection.norm else None
        product = self._product([weight.detach() for weight in projection.weights])
        bias = self.cast(projection.bias)
        gate = self.swiglu if projection.gated else None

        def project(x: Tensor) -> Tensor:
            x = product(normalise(x) if normalise else x)
            if bias is not None:
                x += bias
            return gate(x) if gate else x

        return project

    def _product(self, weights: list[Tensor]) -> Function:
        size = sum(weight.nbytes for weight in weights)
        if len(weights) > 1 and size < self.budget:
            self.budget -= size
            weights = [torch.cat(weights)]
        dtype = self.dtype

        def product(x: Tensor) -> Tensor:
            parts = [F.linear(x.to(weight.dtype), weight) for weight in weights]
            joined = torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]
            return joined.to(dtype)

        return product

    def placement(self, shape: AttentionShape, rotary: Rotary, head_norm: Norm | None = None) -> Step:
        """Build the step that stores a layer's keys and values, and returns its queries.

        It takes [rows, heads + 2 * kv_heads, head_dim], and norms and rotates the queries and keys in place.
        """
        normalise = self.norm(head_norm) if head_norm else None

        def place(qkv: Tensor, layout: Layout) -> Tensor:
            def make_matrices() -> Tensor:
                return rotation(*rotary.of(layout, shape.kind), shape.head_dim).to(qkv)

            queries_and_keys = qkv.narrow(1, 0, shape.heads + shape.kv_heads)
            x = normalise(queries_and_keys) if normalise else queries_and_keys
            if shape.rotary:
                x = torch.bmm(x, layout.shared(("rotation", shape.kind), make_matrices))
            queries_and_keys.copy_(x)
            queries, keys_and_values = qkv.split_with_sizes((shape.heads, 2 * shape.kv_heads), dim=1)
            layout.pool.write(shape.layer, layout.kv_slots, keys_and_values)
            return queries

        return place

    def attention(self, shape: AttentionShape, rotary: Rotary, head_norm: Norm | None = None) -> Step:
        """Build the step that does `placement` and then attends. It returns [rows, heads * head_dim]."""
        place = self.placement(shape, rotary, head_norm)
        reach = Reach(shape.window, shape.forward_window)

        def step(qkv: Tensor, layout: Layout) -> Tensor:
            queries = place(qkv, layout)
            return attend(queries, layout.pool.stores[shape.layer], layout, reach)

        return step
