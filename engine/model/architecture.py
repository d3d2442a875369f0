"""What a backbone's config says about its shape, and whether we can run it."""

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class AttentionShape:
    layer: Hashable  # its store in the cache: for the backbone's own layers, their index
    kind: str
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    rotary: bool = True  # False where the layer applies no rotary embedding to its queries and keys


def child(module: Any, *names: str) -> Any:
    """The first of these attributes that a module has, or None."""
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def language_model(model: Any) -> Any:
    """The layers of a causal LM, or of a vision model's, without the head."""
    return child(model.base_model, "language_model", "text_model") or model.base_model


@cache
def _knows(kind: type, name: str) -> bool:
    if not kind.__module__.startswith("transformers.models."):  # code of its own may read any setting
        return True
    return hasattr(kind, name) or name in inspect.signature(kind).parameters


def declared(config: Any, name: str) -> Any:
    """A setting that the config's class knows. Files often carry stray ones, which the model then ignores."""
    return getattr(config, name, None) if _knows(type(config), name) else None  # type: ignore[arg-type]


def attention_layers(config: Any) -> dict[int, AttentionShape]:
    """The shape of each layer that is not a convolution, by its index."""
    heads, window = config.num_attention_heads, declared(config, "sliding_window")
    uniform = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    return {
        index: AttentionShape(
            layer=index,
            kind=kind,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            window=window if kind == "sliding_attention" else None,
        )
        for index, kind in enumerate(declared(config, "layer_types") or uniform)
        if kind != "conv"
    }


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The rotary embedding's settings: one for all layers, or one for each kind."""
    settings = config.rope_parameters
    return [one for one in settings.values() if isinstance(one, dict)] or [settings]


def context_length(config: Any) -> int | None:
    """The most positions that the backbone is made for. Scaled rotary embeddings go beyond the trained ones."""
    trained, lengths = getattr(config, "max_position_embeddings", None), []
    for rope in rope_settings(config):
        if trained is None or rope.get("rope_type") == "dynamic":
            return None
        factor = rope.get("factor") if rope.get("rope_type") in ("yarn", "linear", "longrope") else None
        lengths.append(max(trained, int((factor or 1) * (rope.get("original_max_position_embeddings") or trained))))
    return max(lengths)


def check_architecture(config: Any) -> None:
    """Refuse, from the config alone, what no backend could run correctly."""
    kinds = set(declared(config, "layer_types") or ())
    rescaled = any(
        getattr(config, key, None) not in (None, 1)
        for key in ("final_logit_softcapping", "logits_scaling", "logit_scale")
    )
    latent = declared(config, "kv_lora_rank") or declared(config, "v_head_dim")  # keys and values differ in shape
    known_layers = kinds <= {"full_attention", "sliding_attention", "conv"} and kinds != {"conv"}
    if rescaled or latent or not known_layers or not getattr(config, "rope_parameters", None):
        raise unsupported(config)


def check_attention(implementation: str | None) -> None:
    if implementation not in (None, "sdpa", "eager"):
        raise ValueError(
            f"attn_implementation={implementation!r} can't take the canvas's two-way mask. Use 'sdpa' or 'eager'."
        )


def unsupported(config: Any) -> ValueError:
    return ValueError(
        f"The backbone's architecture {config.model_type!r} is not supported. "
        "Give base_model= an lfm2, lfm2_moe, lfm3 or Llama-like model, or for images lfm2_vl, lfm3_vl or SmolVLM."
    )
