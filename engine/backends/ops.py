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
from .attention import attend

Function = Callable[[Tensor], Tensor]
Step = Callable[[Tensor, Layout], Tensor]


def argmax(scores: Tensor) -> Tensor:
    """The first of each row's largest, [n, 1]. On a CPU, numpy's is ten times as fast as torch's."""
    if scores.is_cpu:
        return torch.from_numpy(scores.numpy().argmax(axis=1, keepdims=True))
    return scores.argmax(dim=1, keepdim=True)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def convolve(
    projected: Tensor, tails: Tensor, windows: Tensor, kernel: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A gated short convolution, [rows, 3 * hidden] -> [rows, hidden]. Also returns its inputs, after the tails."""
    before, after, value = projected.chunk(3, dim=1)
    inputs = torch.cat([tails, before * value])
    mixed = (inputs.index_select(0, windows.flatten()).view(-1, *kernel.shape) * kernel).sum(1)
    return (mixed if bias is None else mixed + bias) * after, inputs


def rotation(cos: Tensor, sin: Tensor, head_dim: int) -> Tensor:
    """Rotary embedding as matrices [rows, head_dim, head_dim]: one product a layer, in place of six small steps."""
    half = cos.shape[1] // 2
    matrices = torch.diag_embed(F.pad(cos, (0, head_dim - 2 * half), value=1.0))
    matrices.diagonal(half, 1, 2)[:, :half] = sin[:, half:]
    matrices.diagonal(-half, 1, 2)[:, :half] = -sin[:, :half]
    return matrices


class Ops:
    """Builds the steps of a pass. It may copy up to `budget` bytes of weights, to fuse them."""

    def __init__(self, device: torch.device, dtype: torch.dtype, budget: float = 0) -> None:
        self.device, self.budget = device, budget
        self.on_cpu = device.type == "cpu"
        # On a CPU, 16-bit activations only add conversions.
        self.dtype = torch.promote_types(dtype, torch.float32) if self.on_cpu else dtype
        self.swiglu, self.convolve = swiglu, convolve

    def unlimited(self) -> "Ops":
        """The same operations for a drafter, which is always worth fusing if anything is."""
        other = copy(self)
        other.budget = math.inf if self.budget else 0
        return other

    def own(self, weight: Tensor | None) -> Tensor | None:
        """A small weight, as the activations meet it."""
        return None if weight is None else weight.detach().to(self.device, self.dtype)

    def norm(self, norm: Norm) -> Function:
        weight = self.own(norm.weight)
        if not self.on_cpu:
            if weight is not None and weight.ndim > 1:
                return lambda x: F.rms_norm(x, x.shape[-1:], None, norm.eps) * weight
            return lambda x: F.rms_norm(x, x.shape[-1:], weight, norm.eps)
        eps = torch.tensor(norm.eps, dtype=self.dtype, device=self.device)

        def normalise(x: Tensor) -> Tensor:  # on a CPU, F.rms_norm is a longer chain than this
            length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            x = x * torch.addcmul(eps, length, length, value=1 / x.shape[-1]).rsqrt_()
            return x if weight is None else x.mul_(weight)

        return normalise

    def projection(self, projection: Projection) -> Function:
        """[rows, in] -> [rows, out]."""
        product = self._product([weight.detach() for weight in projection.weights])
        normalise = self.norm(projection.norm) if projection.norm else None
        bias, gate = self.own(projection.bias), self.swiglu if projection.gated else None

        def project(x: Tensor) -> Tensor:
            x = product(normalise(x) if normalise else x)
            if bias is not None:
                x += bias
            return gate(x) if gate else x

        return project

    def _product(self, weights: list[Tensor]) -> Function:
        if len(weights) > 1 and (size := sum(weight.nbytes for weight in weights)) < self.budget:
            self.budget, weights = self.budget - size, [torch.cat(weights)]

        def product(x: Tensor) -> Tensor:
            parts = [F.linear(x.to(weight.dtype), weight) for weight in weights]
            return (torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]).to(dtype)

        dtype = self.dtype
        return product

    def placement(self, shape: AttentionShape, rotary: Rotary, head_norm: Norm | None = None) -> Step:
        """Norm and rotate [rows, heads + 2 * kv_heads, head_dim] in place, and store the keys and values.

        The step returns the queries.
        """
        normalise = self.norm(head_norm) if head_norm else None

        def place(qkv: Tensor, layout: Layout) -> Tensor:
            queries_and_keys = qkv.narrow(1, 0, shape.heads + shape.kv_heads)
            x = normalise(queries_and_keys) if normalise else queries_and_keys
            if shape.rotary:
                matrices = layout.shared(
                    ("rotation", shape.kind), lambda: rotation(*rotary.of(layout, shape.kind), shape.head_dim).to(qkv)
                )
                x = torch.bmm(x, matrices)
            queries_and_keys.copy_(x)
            queries, entries = qkv.split_with_sizes((shape.heads, 2 * shape.kv_heads), dim=1)
            layout.pool.write(shape.layer, layout.kv_slots, entries)
            return queries

        return place

    def attention(self, shape: AttentionShape, rotary: Rotary, head_norm: Norm | None = None) -> Step:
        """[rows, heads + 2 * kv_heads, head_dim], which is used up -> [rows, heads * head_dim]."""
        place = self.placement(shape, rotary, head_norm)
        return lambda qkv, layout: attend(place(qkv, layout), layout.pool.stores[shape.layer], layout, shape.window)
