"""A plain description of LFM and Llama layers: their weights, under the same names for every architecture.

Backends are built from it, and never see transformers' modules.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import AttentionShape, child
from .backbone import Backbone
from .narrow import NarrowEmbedding, NarrowLinear
from .quantized import QuantizedEmbedding, QuantizedExperts, QuantizedLinear

ARCHITECTURES = ("llama", "lfm2", "lfm2_moe", "lfm3", "qwen2", "qwen3", "mistral")
_LINEAR = ("_proj", ".w1", ".w2", ".w3", "lm_head")

Matrix = Any
"""A tensor, or for the native backend also `Blocks`."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor | None = None
    eps: float = 1e-6


@dataclass(frozen=True)
class Projection:
    """The norm, the matrices [out, in] side by side, the bias, and SwiGLU over the halves if `gated`."""

    weights: tuple[Matrix, ...]
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False


@dataclass(frozen=True)
class Attention:
    shape: AttentionShape
    qkv: Projection
    out: Projection
    gate: Projection | None = None  # a sigmoid for each head's output
    head_norm: Norm | None = None  # [heads + kv_heads, head_dim], over queries and keys

    @property
    def rotary(self) -> bool:
        return self.shape.rotary


@dataclass(frozen=True)
class Convolution:
    into: Projection  # to a gate before the convolution, one after it, and the value
    out: Projection
    kernel: Tensor  # [size, hidden]
    bias: Tensor | None


@dataclass(frozen=True)
class FeedForward:
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Experts:
    """Each token goes to the `chosen` experts with the highest sigmoid score plus `bias`."""

    norm: Norm
    router: Tensor  # [experts, hidden]
    bias: Tensor | None
    chosen: int
    normalised: bool  # the chosen scores are divided by their sum
    scale: float
    up: tuple[Matrix, ...]  # side by side [experts, 2 * width, hidden], gated
    down: Matrix  # [experts, hidden, width]


@dataclass(frozen=True)
class Layer:
    mixer: Attention | Convolution | None
    feed_forward: FeedForward | Experts
    after_mixer: Norm | None = None
    after_feed_forward: Norm | None = None


@dataclass(frozen=True)
class Description:
    layers: list[Layer]
    norm: Norm
    head: Projection
    embedding: Matrix | None  # None where the head's matrix serves


def is_supported(config: Any) -> bool:
    return config.model_type in ARCHITECTURES and getattr(config, "hidden_act", "silu") == "silu"


def obstacle(backbone: Backbone) -> str | None:
    """Why this backbone has no description, if it has none."""
    config, model = backbone.config, backbone.model
    if not is_supported(config):
        return f"it does not know the {config.model_type!r} architecture"
    if backbone.dispatched or len({weight.device for weight in model.parameters()}) > 1:
        return "the backbone is offloaded or split over devices"
    for name, module in [*backbone.decoder.named_modules(prefix="model"), ("lm_head", backbone.head)]:  # no tower's
        plain = type(module) in (nn.Linear, nn.Embedding) and type(module.weight) is nn.Parameter
        ours = isinstance(module, QuantizedLinear | QuantizedEmbedding | NarrowLinear | NarrowEmbedding)
        if (name.endswith(_LINEAR) or module is backbone.embedding) and not (plain or ours):
            return f"{name} is a {type(module).__name__}: quantised or otherwise replaced"
    return None


def describe(backbone: Backbone) -> Description:
    layers = [describe_layer(layer, backbone.attentions.get(i)) for i, layer in enumerate(backbone.layers)]
    head, table = (child(module, "blocks", "weight") for module in (backbone.head, backbone.embedding))
    final = norm(child(backbone.decoder, "norm", "embedding_norm"))
    return Description(layers, final, projection(backbone.head), None if table is head else _matrix(backbone.embedding))


def describe_layer(module: Any, shape: AttentionShape | None) -> Layer:
    """`shape` is None for a convolution."""
    first = norm(child(module, "operator_norm", "input_layernorm"))
    second = norm(child(module, "ffn_norm", "post_attention_layernorm"))
    after = (child(module, name) for name in ("post_operator_norm", "post_ffn_norm"))
    return Layer(
        _attention(module.self_attn, first, shape) if shape else _convolution(module.conv, first),
        _feed_forward(child(module, "feed_forward", "mlp"), second),
        *(norm(found) if hasattr(found, "weight") else None for found in after),
    )


def norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)


def _matrix(module: Any) -> Matrix:
    return module.blocks if hasattr(module, "blocks") else module.weight.detach()


def projection(*linears: Any, before: Norm | None = None, gated: bool = False) -> Projection:
    bias = None
    if (like := next((linear.bias for linear in linears if linear.bias is not None), None)) is not None:
        bias = torch.cat([like.new_zeros(m.out_features) if m.bias is None else m.bias for m in linears]).detach()
    return Projection(tuple(map(_matrix, linears)), bias, before, gated)


def _attention(module: Any, before: Norm, shape: AttentionShape) -> Attention:
    head_norm = None
    if queries := child(module, "q_layernorm", "q_norm"):
        keys = child(module, "k_layernorm", "k_norm")
        weight = torch.cat([queries.weight.expand(shape.heads, -1), keys.weight.expand(shape.kv_heads, -1)])
        head_norm = Norm(weight.detach(), queries.variance_epsilon)
    return Attention(
        shape,
        projection(module.q_proj, module.k_proj, module.v_proj, before=before),
        projection(child(module, "o_proj", "out_proj")),
        projection(gate, before=before) if (gate := child(module, "g_proj")) else None,
        head_norm,
    )


def _convolution(module: Any, before: Norm) -> Convolution:
    kernel, bias = module.conv.weight.detach()[:, 0].T, module.conv.bias
    into, out = projection(module.in_proj, before=before), projection(module.out_proj)
    return Convolution(into, out, kernel, None if bias is None else bias.detach())


def _feed_forward(module: Any, before: Norm) -> FeedForward | Experts:
    if not hasattr(module, "experts"):
        up = projection(child(module, "gate_proj", "w1"), child(module, "up_proj", "w3"), before=before, gated=True)
        return FeedForward(up, projection(child(module, "down_proj", "w2")))
    router, experts = module.gate, module.experts
    quantized = isinstance(experts, QuantizedExperts)
    return Experts(
        norm=before,
        router=router.weight.detach(),
        bias=module.expert_bias if module.use_expert_bias else None,
        chosen=router.top_k,
        normalised=router.norm_topk_prob,
        scale=router.routed_scaling_factor,
        up=(experts.gate, experts.up) if quantized else (experts.gate_up_proj.detach(),),
        down=experts.down if quantized else experts.down_proj.detach(),
    )
