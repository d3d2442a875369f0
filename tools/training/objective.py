"""The denoiser's loss on a batch: cross-entropy to the backbone's sharpened distribution."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...engine.backends.ops import rotation, swiglu
from ...engine.model.architecture import AttentionShape
from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import TARGET_TEMPERATURE, Denoiser, Function, Network
from ...engine.model.description import Projection
from .batches import Batch
from .traces import unit


@contextmanager
def quick_products() -> Iterator[None]:
    """Give fp32 products to oneDNN on AMD's AVX-512 cores, where MKL reaches half its speed.

    Allowing bf16 is torch's only switch for that. oneDNN keeps fp32 all the same, unless the CPU has AMX.
    """
    cpu, products = torch.cpu.get_capabilities(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    if cpu.get("avx512_bf16") and not cpu.get("amx_tile"):
        products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


def half_products() -> torch.autocast:
    """For a training step's forward pass: products in bf16, on a CPU that has instructions for them."""
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))


def differentiable(projection: Projection) -> Function:
    def project(x: Tensor) -> Tensor:
        x = F.linear(unit(x) if projection.norm else x, projection.weights[0])
        return swiglu(x) if projection.gated else x

    return project


def _attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """q, k, v: [rows, heads, head_dim]. keys, values: [kv_heads, past, head_dim]. visible: [rows, past + rows].

    Written out, because torch's fused attention also takes the gradient of the backbone's keys and values.
    """
    rows, (kv_heads, past, size) = len(q), keys.shape
    q = (q * size**-0.5).transpose(0, 1).reshape(kv_heads, -1, size)  # the heads of a group, one under another
    scores = torch.cat([q @ keys.mT, q @ k.permute(1, 2, 0)], dim=-1).unflatten(1, (-1, rows))
    old, new = (scores + torch.where(visible, 0, -torch.inf)).softmax(dim=-1).flatten(1, 2).split((past, rows), dim=-1)
    return (old @ values + new @ v.transpose(0, 1)).view(-1, rows, size).transpose(0, 1).flatten(1)


class Objective(nn.Module):
    """`denoiser` must be in fp32 on the backbone's device, so that the network computes with its very weights."""

    def __init__(self, denoiser: Denoiser, backbone: Backbone) -> None:
        super().__init__()
        self.denoiser, self.angles = denoiser, backbone.rotary.angles
        self.network = Network(denoiser, backbone, torch.float32, differentiable, unit)

    def logits(self, batch: Batch) -> Tensor:
        """[targets, classes]. All of an example's canvases share its keys, and each sees those up to its anchor."""
        positions, shapes = batch.anchors + 1 + batch.slots, [layer[0] for layer in self.network.layers]

        def attend(qkv: Tensor, shape: AttentionShape) -> Tensor:
            layer, split = shapes.index(shape), shape.heads + shape.kv_heads
            rotated = qkv[:, :split] @ rotation(*self.angles(positions, shape.kind), shape.head_dim)
            tensors = (*rotated.split((shape.heads, shape.kv_heads), dim=1), qkv[:, split:])
            per_example = (tensor.split(batch.counts) for tensor in (*tensors, positions, batch.anchors, batch.canvas))
            mixed = []
            for keys, values, q, k, v, at, anchors, canvas in zip(batch.keys, batch.values, *per_example, strict=True):
                past = torch.arange(keys.shape[2], device=at.device)
                visible = torch.cat([past <= anchors[:, None], canvas == canvas[:, None]], dim=1)
                if shape.window is not None:
                    visible &= torch.cat([past, at]) > at[:, None] - shape.window
                mixed.append(_attention(q, k, v, keys[layer], values[layer], visible))
            return torch.cat(mixed)

        states = self.network.states(batch.taps, batch.ids, batch.canvas, batch.slots, attend)
        return self.network.logits(states[batch.rows], batch.cues)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and for each target whether the denoiser's first choice is the backbone's."""
        network, logits = self.network, self.logits(batch)
        classes = network.classes[batch.top_ids]
        classes.masked_fill_((classes == network.other) & (batch.top_ids == batch.cues[:, 2:3]), network.rare_copy)
        wanted = (batch.top_logprobs / TARGET_TEMPERATURE).softmax(dim=-1)
        losses = -(logits.log_softmax(dim=-1).gather(1, classes) * wanted).sum(dim=-1)
        hits = logits.detach()[:, :-1].max(dim=-1).indices == classes[:, 0]
        return (losses * batch.weights).sum() / batch.weights.sum(), hits
