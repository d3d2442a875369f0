"""The denoiser's loss on a batch, which is the cross-entropy to the backbone's sharpened distribution."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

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
    capabilities = torch.cpu.get_capabilities()
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    precision_before = products.fp32_precision
    if capabilities.get("avx512_bf16") and not capabilities.get("amx_tile"):
        products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = precision_before


def half_products() -> torch.autocast:
    """Return a context for a training step's forward pass, with products in bf16 if the CPU has such instructions."""
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu.get_capabilities().get("avx512_bf16")))


def differentiable(projection: Projection) -> Function:
    """Build a projection from plain torch operations, through which gradients flow."""

    def project(x: Tensor) -> Tensor:
        x = F.linear(unit(x) if projection.norm else x, projection.weights[0])
        return swiglu(x) if projection.gated else x

    return project


class Objective(nn.Module):
    """Computes the loss. `denoiser` must be in fp32 on the backbone's device, so that its weights are not copied."""

    def __init__(self, denoiser: Denoiser, backbone: Backbone) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.angles = backbone.rotary.angles
        self.network = Network(denoiser, backbone, torch.float32, differentiable, unit)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss, and for each target whether the denoiser's first choice is the backbone's."""
        logits = self.logits(batch)
        classes = self._classes(batch)
        probabilities = (batch.top_logprobs / TARGET_TEMPERATURE).softmax(dim=-1)
        losses = -(logits.log_softmax(dim=-1).gather(1, classes) * probabilities).sum(dim=-1)
        # The last class stands for all other tokens, so it can't be drafted.
        hits = logits.detach()[:, :-1].max(dim=-1).indices == classes[:, 0]
        return (losses * batch.weights).sum() / batch.weights.sum(), hits

    def logits(self, batch: Batch) -> Tensor:
        """Return the denoiser's logits, of shape [targets, classes]."""
        attend = partial(self._attend, batch)
        states = self.network.states(batch.features, batch.ids, batch.canvas_numbers, batch.canvas_positions, attend)
        return self.network.logits(states[batch.target_rows], batch.cues)

    def _classes(self, batch: Batch) -> Tensor:
        """Map the backbone's likeliest tokens to the denoiser's classes."""
        classes = self.network.classes[batch.top_ids]
        copied = batch.cues[:, 2:3]
        is_rare_copy = (classes == self.network.other) & (batch.top_ids == copied)
        return classes.masked_fill_(is_rare_copy, self.network.rare_copy)

    def _attend(self, batch: Batch, qkv: Tensor, shape: AttentionShape) -> Tensor:
        """Let each row attend to its own canvas, and to its example's keys up to the canvas's anchor."""
        layer = [layer.shape for layer in self.network.layers].index(shape)
        positions = batch.anchors + 1 + batch.canvas_positions
        queries_and_keys = qkv[:, : shape.heads + shape.kv_heads]
        if shape.rotary:
            queries_and_keys = queries_and_keys @ rotation(*self.angles(positions, shape.kind), shape.head_dim)
        queries, keys = queries_and_keys.split((shape.heads, shape.kv_heads), dim=1)
        values = qkv[:, shape.heads + shape.kv_heads :]

        def by_example(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
            return zip(*(tensor.split(batch.row_counts) for tensor in tensors), strict=True)

        places = by_example(positions, batch.anchors, batch.canvas_numbers)
        outputs = []
        for index, (q, k, v) in enumerate(by_example(queries, keys, values)):
            past_keys = batch.keys[index][layer]
            past_values = batch.values[index][layer]
            visible = _visible(past_keys.shape[1], shape.window, *next(places))
            outputs.append(_attention(q, k, v, past_keys, past_values, visible))
        return torch.cat(outputs)


def _visible(past: int, window: int | None, positions: Tensor, anchors: Tensor, canvas_numbers: Tensor) -> Tensor:
    """Return which of the past keys and of the rows each row of one example sees, as [rows, past + rows]."""
    past_positions = torch.arange(past, device=positions.device)
    in_prefix = past_positions <= anchors[:, None]
    in_canvas = canvas_numbers == canvas_numbers[:, None]
    visible = torch.cat([in_prefix, in_canvas], dim=1)
    if window is not None:
        visible &= torch.cat([past_positions, positions]) > positions[:, None] - window
    return visible


def _attention(q: Tensor, k: Tensor, v: Tensor, past_keys: Tensor, past_values: Tensor, visible: Tensor) -> Tensor:
    """Compute grouped-query attention by hand, since torch's would also take the gradient of the backbone's keys.

    q, k and v are [rows, heads, head_dim], and the past keys and values are [kv_heads, past, head_dim].
    """
    rows = len(q)
    kv_heads, past, head_dim = past_keys.shape
    # The heads that share their keys go one under another.
    q = (q * head_dim**-0.5).transpose(0, 1).reshape(kv_heads, -1, head_dim)
    scores = torch.cat([q @ past_keys.mT, q @ k.permute(1, 2, 0)], dim=-1).unflatten(1, (-1, rows))
    weights = (scores + torch.where(visible, 0, -torch.inf)).softmax(dim=-1).flatten(1, 2)
    past_weights, canvas_weights = weights.split((past, rows), dim=-1)
    mixed = past_weights @ past_values + canvas_weights @ v.transpose(0, 1)
    return mixed.view(-1, rows, head_dim).transpose(0, 1).flatten(1)
