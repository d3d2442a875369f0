"""A backbone's layers as plain records of weights, under the same names for every architecture.

The fast backends are built from these records, and never see transformers' modules. An architecture's file says where
each part of a layer is, and `describe` collects the weights from there.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..architectures.plans import AttentionPlan, ConvolutionPlan, ExpertsPlan, FeedForwardPlan, LayerPlan
from ..architectures.registry import find_architecture
from .architecture import AttentionShape, attention_layers
from .backbone import Backbone
from .narrow import NarrowEmbedding, NarrowLinear
from .quantized import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from .stacked import StackedMatrices

ACTIVATIONS = ("silu", "swish")
"""transformers' names for the one activation that the fast backends compute."""

Matrix = Any
"""A tensor, or for the native engine also `Blocks`."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor | None = None
    eps: float = 1e-6


@dataclass(frozen=True)
class Projection:
    """Applies the norm, then the matrices, whose outputs lie side by side, and then the bias.

    If it is `gated`, the result is the SiLU of the first half of those outputs times the second half.
    """

    weights: tuple[Matrix, ...]  # each [outputs, inputs]
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention."""

    shape: AttentionShape
    qkv: Projection
    out: Projection
    gate: Projection | None = None  # gives one number for each head, whose sigmoid scales the head's output
    head_norm: Norm | None = None  # over each query head and key head; its weight is [heads + kv_heads, head_dim]

    @property
    def rotary(self) -> bool:
        """Whether queries and keys get a rotary embedding."""
        return self.shape.rotary


@dataclass(frozen=True)
class Convolution:
    """A short causal convolution over each channel, with a gate before it and a gate after it."""

    into: Projection  # gives the first gate, the second gate and the value, side by side
    out: Projection
    kernel: Tensor  # [size, hidden]
    bias: Tensor | None


@dataclass(frozen=True)
class FeedForward:
    up: Projection
    down: Projection


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Each token goes to the `chosen` experts with the highest sigmoid score plus `bias`."""

    norm: Norm
    router: Tensor  # [experts, hidden]
    bias: Tensor | None
    chosen: int
    normalised: bool  # whether the chosen scores are divided by their sum
    scale: float
    up: tuple[Matrix, ...]  # side by side they make a gated [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]


@dataclass(frozen=True)
class Layer:
    """A mixer and a feed-forward block. Each one's output passes its norm, if any, and joins the residual stream."""

    mixer: Attention | Convolution | None
    feed_forward: FeedForward | Experts
    after_mixer: Norm | None = None
    after_feed_forward: Norm | None = None


@dataclass(frozen=True)
class Description:
    """A whole language model."""

    layers: list[Layer]
    norm: Norm
    head: Projection
    embedding: Matrix | None  # None where it is tied to the head's matrix


def _config_obstacle(config: Any) -> str | None:
    architecture = find_architecture(config)
    if architecture is None:
        return f"it does not know the {config.model_type!r} architecture"
    for index in range(config.num_hidden_layers):
        activation = architecture.layer(config, index).feed_forward.activation
        if activation not in ACTIVATIONS:
            return f"it does not know the activation {activation!r}"
    return None


def is_supported(config: Any) -> bool:
    """Whether the language model of this config has a description."""
    return _config_obstacle(config) is None


def obstacle(backbone: Backbone) -> str | None:
    """Why this backbone has no description, or None if it has one."""
    if any(hasattr(module, "base_layer") for module in backbone.model.modules()):  # peft wraps a module so
        return "it has a LoRA that is not merged. Load that with base_model=THE_LORA instead, which merges it"
    reason = _config_obstacle(backbone.config)
    if reason:
        return reason
    if backbone.architecture is None:
        return f"the backbone's modules are not those of transformers' {backbone.config.model_type!r} architecture"
    if backbone.dispatched or len({weight.device for weight in backbone.model.parameters()}) > 1:
        return "the backbone is offloaded or split over devices"
    for name, module in _matrix_modules(backbone).items():
        is_plain = type(module) in (nn.Linear, nn.Embedding) and type(module.weight) is nn.Parameter
        is_ours = isinstance(module, QuantizedLinear | QuantizedEmbedding | NarrowLinear | NarrowEmbedding)
        if not (is_plain or is_ours):
            return f"{name} is a {type(module).__name__}: quantised or otherwise replaced"
    return None


def _matrix_modules(backbone: Backbone) -> dict[str, Any]:
    """The modules that each hold one matrix, by their names in a causal LM."""
    modules = {"model.embed_tokens": backbone.embedding}
    for index, (layer, plan) in enumerate(zip(backbone.layers, backbone.plans, strict=True)):
        for path in plan.matrices():
            modules[f"model.layers.{index}.{path}"] = layer.get_submodule(path)
    modules["lm_head"] = backbone.head
    return modules


def describe(backbone: Backbone) -> Description:
    """The description of a backbone that has no `obstacle`."""
    assert backbone.architecture is not None
    is_tied = _stored_matrix(backbone.embedding) is _stored_matrix(backbone.head)
    return Description(
        layers=describe_layers(backbone.layers, backbone.config),
        norm=norm(getattr(backbone.decoder, backbone.architecture.final_norm)),
        head=projection(backbone.head),
        embedding=None if is_tied else _matrix(backbone.embedding),
    )


def describe_layers(
    layers: Iterable[Any], config: Any, shapes: Mapping[int, AttentionShape] | None = None
) -> list[Layer]:
    """Describe transformers' decoder layers. `shapes` may take the place of those in the config, by layer index."""
    architecture = find_architecture(config)
    assert architecture is not None
    shapes = shapes or attention_layers(config)
    return [_layer(layer, architecture.layer(config, index), shapes.get(index)) for index, layer in enumerate(layers)]


def norm(module: Any) -> Norm:
    """Describe one of transformers' RMS norms."""
    return Norm(module.weight.detach(), module.variance_epsilon)


def projection(*linears: Any, before: Norm | None = None, gated: bool = False) -> Projection:
    """Describe linear modules that read the same input as one projection, with the norm `before` them."""
    return Projection(tuple(map(_matrix, linears)), _joined_bias(linears), before, gated)


def _joined_bias(linears: tuple[Any, ...]) -> Tensor | None:
    """The modules' biases side by side, with zeros for a module that has none."""
    biases = [linear.bias for linear in linears if linear.bias is not None]
    if not biases:
        return None
    pieces = [biases[0].new_zeros(linear.out_features) if linear.bias is None else linear.bias for linear in linears]
    return torch.cat(pieces).detach()


def _stored_matrix(module: Any) -> Any:
    return module.blocks if isinstance(module, QuantizedLinear | QuantizedEmbedding) else module.weight


def _matrix(module: Any) -> Matrix:
    stored = _stored_matrix(module)
    return stored.detach() if isinstance(stored, Tensor) else stored


def _layer(layer: Any, plan: LayerPlan, shape: AttentionShape | None) -> Layer:
    mixer_module = getattr(layer, plan.mixer.module)
    mixer_norm = norm(getattr(layer, plan.mixer_norm))
    mixer: Attention | Convolution
    if isinstance(plan.mixer, AttentionPlan):
        assert shape is not None
        mixer = _attention(mixer_module, plan.mixer, mixer_norm, shape)
    else:
        mixer = _convolution(mixer_module, plan.mixer, mixer_norm)

    feed_forward_module = getattr(layer, plan.feed_forward.module)
    feed_forward_norm = norm(getattr(layer, plan.feed_forward_norm))
    feed_forward: FeedForward | Experts
    if isinstance(plan.feed_forward, ExpertsPlan):
        feed_forward = _experts(feed_forward_module, plan.feed_forward, feed_forward_norm)
    else:
        feed_forward = _feed_forward(feed_forward_module, plan.feed_forward, feed_forward_norm)

    return Layer(
        mixer,
        feed_forward,
        after_mixer=_optional_norm(layer, plan.norm_after_mixer),
        after_feed_forward=_optional_norm(layer, plan.norm_after_feed_forward),
    )


def _optional_norm(layer: Any, name: str | None) -> Norm | None:
    return norm(getattr(layer, name)) if name else None


def _attention(module: Any, plan: AttentionPlan, before: Norm, shape: AttentionShape) -> Attention:
    head_norm = None
    if plan.query_norm and plan.key_norm:
        query_norm = getattr(module, plan.query_norm)
        key_norm = getattr(module, plan.key_norm)
        weight = torch.cat([query_norm.weight.expand(shape.heads, -1), key_norm.weight.expand(shape.kv_heads, -1)])
        head_norm = Norm(weight.detach(), query_norm.variance_epsilon)
    qkv = [getattr(module, name) for name in (plan.query, plan.key, plan.value)]
    return Attention(
        shape,
        qkv=projection(*qkv, before=before),
        out=projection(getattr(module, plan.output)),
        gate=projection(getattr(module, plan.gate), before=before) if plan.gate else None,
        head_norm=head_norm,
    )


def _convolution(module: Any, plan: ConvolutionPlan, before: Norm) -> Convolution:
    conv1d = getattr(module, plan.kernel)  # its weight is [hidden, 1, size]
    return Convolution(
        into=projection(getattr(module, plan.input), before=before),
        out=projection(getattr(module, plan.output)),
        kernel=conv1d.weight.detach()[:, 0].T,
        bias=None if conv1d.bias is None else conv1d.bias.detach(),
    )


def _feed_forward(module: Any, plan: FeedForwardPlan, before: Norm) -> FeedForward:
    return FeedForward(
        up=projection(getattr(module, plan.gate), getattr(module, plan.up), before=before, gated=True),
        down=projection(getattr(module, plan.down)),
    )


def _experts(module: Any, plan: ExpertsPlan, before: Norm) -> Experts:
    experts = getattr(module, plan.experts)
    up: tuple[Matrix, ...]
    if isinstance(experts, QuantizedExperts):
        up = (_expert_matrices(experts.gate), _expert_matrices(experts.up))
        down = _expert_matrices(experts.down)
    else:
        up = (experts.gate_up_proj.detach(),)
        down = experts.down_proj.detach()
    return Experts(
        norm=before,
        router=getattr(module, plan.router).weight.detach(),
        bias=getattr(module, plan.bias) if plan.bias else None,
        chosen=plan.experts_per_token,
        normalised=plan.normalised,
        scale=plan.scale,
        up=up,
        down=down,
    )


def _expert_matrices(module: Any) -> Matrix:
    return module.weight if isinstance(module, StackedMatrices) else module
