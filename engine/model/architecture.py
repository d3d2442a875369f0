"""What a backbone's config says about the shapes of its layers and its context, and whether we can run it."""

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..architectures.plans import AttentionPlan, UniformDiffusionPlan
from ..architectures.registry import find_architecture
from ..spelling import keyword

_LAYER_TYPES = {"full_attention", "sliding_attention", "conv"}
_LOGIT_SCALINGS = ("final_logit_softcapping", "logits_scaling", "logit_scale")
_ROPES_THAT_EXTEND = ("yarn", "linear", "longrope", "proportional")


@dataclass(frozen=True)
class AttentionShape:
    """All that the cache, a backend or a denoiser must know about an attention layer, apart from its weights."""

    layer: Hashable  # names the layer's store in the cache; the backbone's layers use their indices
    kind: str  # transformers' layer type; layers of one kind share their mask and their rotary angles
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None  # how many tokens a query sees, itself included, if the layer has a sliding window
    rotary: bool = True  # False where the layer applies no rotary embedding to its queries and keys
    forward_window: int | None = None  # how many positions of a canvas a query sees from its own on; 1 is causal


@cache
def _reads_setting(config_class: type, name: str) -> bool:
    if not config_class.__module__.startswith("transformers.models."):  # a repository's own code may read any setting
        return True
    return hasattr(config_class, name) or name in inspect.signature(config_class).parameters


def declared(config: Any, name: str) -> Any:
    """A setting's value if the config's class knows it. Files often carry stray settings, which the model ignores."""
    return getattr(config, name, None) if _reads_setting(type(config), name) else None  # type: ignore[arg-type]


def attention_layers(config: Any) -> dict[int, AttentionShape]:
    """The shape of each layer that is not a convolution, by its index."""
    heads = config.num_attention_heads
    window = declared(config, "sliding_window")
    default_kind = "sliding_attention" if window else "full_attention"
    kinds = declared(config, "layer_types") or [default_kind] * config.num_hidden_layers
    return {
        index: AttentionShape(
            layer=index,
            kind=kind,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            window=window if kind == "sliding_attention" else None,
            rotary=_has_rotary(config, index),
        )
        for index, kind in enumerate(kinds)
        if kind != "conv"
    }


def _has_rotary(config: Any, index: int) -> bool:
    architecture = find_architecture(config)
    if architecture is None:
        return True
    mixer = architecture.layer(config, index).mixer
    return isinstance(mixer, AttentionPlan) and mixer.rotary


def uniform_diffusion(config: Any) -> UniformDiffusionPlan | None:
    """How a block-diffusion checkpoint with a sampler of its own denoises, or None for any other language model."""
    architecture = find_architecture(config)
    return architecture.uniform_diffusion(config) if architecture else None


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The rotary embedding's settings: either one set for all layers, or one for each kind of layer."""
    settings = config.rope_parameters
    by_kind = [value for value in settings.values() if isinstance(value, dict)]
    return by_kind or [settings]


def context_length(config: Any) -> int | None:
    """The most positions that the backbone is made for, or None if it has no limit."""
    stated = getattr(config, "max_position_embeddings", None)
    ropes = rope_settings(config)
    if stated is None or any(rope.get("rope_type") == "dynamic" for rope in ropes):
        return None
    lengths = [stated]
    for rope in ropes:
        trained = rope.get("original_max_position_embeddings") or stated
        factor = rope.get("factor") if rope.get("rope_type") in _ROPES_THAT_EXTEND else None
        lengths.append(int((factor or 1) * trained))
    return max(lengths)


def check_architecture(config: Any) -> None:
    """Refuse, from the config alone, what no backend could run correctly."""
    kinds = set(declared(config, "layer_types") or ())
    has_known_layers = kinds <= _LAYER_TYPES and kinds != {"conv"}
    scales_logits = any(getattr(config, name, None) not in (None, 1) for name in _LOGIT_SCALINGS)
    # With latent attention, keys and values differ in shape, and the cache holds them side by side.
    has_latent_attention = declared(config, "kv_lora_rank") or declared(config, "v_head_dim")
    has_rotary = getattr(config, "rope_parameters", None)
    if scales_logits or has_latent_attention or not has_known_layers or not has_rotary:
        raise unsupported(config)
    if not getattr(config, "is_causal", True):
        raise ValueError(
            "The backbone's config says is_causal=False, so it is an encoder, whose tokens see later ones. "
            f"Give {keyword('base_model')} a causal language model."
        )


def check_attention(implementation: str | None) -> None:
    if implementation not in (None, "sdpa", "eager"):
        raise ValueError(
            f"attn_implementation={implementation!r} can't take the canvas's two-way mask. Use 'sdpa' or 'eager'."
        )


def unsupported(config: Any) -> ValueError:
    return ValueError(
        f"The backbone's architecture {config.model_type!r} is not supported. "
        f"Give {keyword('base_model')} an lfm2, lfm2_moe, lfm2_diffusion, lfm3 or Llama-like model, "
        "or for images lfm2_vl, lfm3_vl or SmolVLM."
    )
