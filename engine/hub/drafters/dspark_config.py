"""The config.json of a published drafter. Each publisher has a layout of its own, and all become one `BlockConfig`."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import Qwen3Config

from ...model.architecture import AttentionShape, attention_layers
from ...spelling import keyword

FIRST_POSITIONS = {"DFlashDraftModel": 1, "Qwen3DSparkModel": 0, "Lfm2DSparkDraftModel": 0}
"""For each architecture but the speculators library's, the canvas position that predicts the next token."""
MAX_BLOCK_SIZE = 256

_SLIDING = "sliding_attention"
_QWEN3_SETTINGS = (
    "attention_bias",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "layer_types",
    "max_position_embeddings",
    "max_window_layers",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "sliding_window",
    "use_sliding_window",
    "vocab_size",
)


@dataclass(frozen=True)
class BlockConfig:
    """What a drafter's config.json says, whatever its layout."""

    layers: Any  # a Qwen3Config
    block_size: int
    first_position: int  # the canvas position that predicts the next token
    mask_token: int
    feature_layers: list[int]
    head_size: int  # how many tokens its head scores; if that is not all of them, the tensor `d2t` says which
    markov_rank: int  # 0 without a Markov head
    confidence_inputs: int  # 0 without a confidence head
    causal_kinds: frozenset[str]  # the layer types in which a canvas position sees no later one
    interleaved_rotary: bool  # whether the rotated pairs are (2i, 2i + 1)
    unused_tensors: tuple[str, ...]  # these may be in its file all the same

    @classmethod
    def of(cls, config: dict[str, Any]) -> "BlockConfig":
        settings = _flattened(config)
        layers = Qwen3Config(**{name: settings[name] for name in _QWEN3_SETTINGS if settings.get(name) is not None})
        head_size = settings.get("draft_vocab_size") or layers.vocab_size
        markov_rank = settings.get("markov_rank") or 0
        confidence_inputs = 0
        if settings.get("enable_confidence_head"):
            markov_inputs = markov_rank if settings.get("confidence_head_with_markov", True) else 0
            confidence_inputs = layers.hidden_size + markov_inputs
        return cls(
            layers=layers,
            block_size=settings["block_size"],
            first_position=_first_position(settings),
            mask_token=settings["mask_token_id"],
            feature_layers=_feature_layers(settings),
            head_size=head_size,
            markov_rank=markov_rank,
            confidence_inputs=confidence_inputs,
            causal_kinds=_causal_kinds(settings),
            interleaved_rotary=not settings.get("rope_is_neox_style", True),
            unused_tensors=_unused_tensors(settings, scores_all_tokens=head_size == layers.vocab_size),
        )

    def attention_shapes(self) -> dict[int, AttentionShape]:
        """Return each layer's shape. Its store is named so that it can lie beside the backbone's."""
        shapes = {}
        for index, shape in attention_layers(self.layers).items():
            # A window reaches as far ahead as back, unless the layer is causal.
            forward_window = 1 if shape.kind in self.causal_kinds else shape.window
            shapes[index] = replace(shape, layer=("drafter", index), forward_window=forward_window)
        return shapes


def is_block_drafter(config: dict[str, Any]) -> bool:
    return _is_from_speculators(config) or any(config.get("architectures") == [name] for name in FIRST_POSITIONS)


def _is_from_speculators(config: dict[str, Any]) -> bool:
    return config.get("speculators_model_type") == "dspark"


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Bring the settings that a layout keeps in a section of their own to the root."""
    if _is_from_speculators(config):
        return config["transformer_layer_config"] | config
    return config | config.get("dflash_config", {})


def _first_position(settings: dict[str, Any]) -> int:
    if _is_from_speculators(settings):
        return 0 if settings.get("sample_from_anchor") else 1
    return FIRST_POSITIONS[settings["architectures"][0]]


def _feature_layers(settings: dict[str, Any]) -> list[int]:
    """speculators numbers a hidden state by the layer that reads it, as we do, and the others by its writer."""
    if _is_from_speculators(settings):
        return list(settings["aux_hidden_state_layer_ids"])
    return [layer + 1 for layer in settings["target_layer_ids"]]


def _causal_kinds(settings: dict[str, Any]) -> frozenset[str]:
    is_causal = settings.get("is_causal")
    if is_causal is not None:
        return frozenset({_SLIDING, "full_attention"} if is_causal else ())
    return frozenset(() if settings.get("sliding_window_non_causal") else {_SLIDING})


def _unused_tensors(settings: dict[str, Any], scores_all_tokens: bool) -> tuple[str, ...]:
    """Name the inverse of `d2t`, and the copies of the backbone's weights that speculators' older files hold."""
    if not _is_from_speculators(settings):
        return ()
    unused = ("t2d", "embed_tokens.weight")
    return (*unused, "d2t", "lm_head.weight") if scores_all_tokens else unused


def check_fit(name: str, config: dict[str, Any], base_config: Any) -> None:
    """Refuse a drafter that was made for another backbone, or that has a feature which we can't run."""
    settings = _flattened(config)
    _check_backbone(name, settings, base_config)
    for field, is_supported in _supported_settings(settings, base_config).items():
        if not is_supported:
            raise ValueError(
                f"The drafter {name} has {field}={settings.get(field)!r}, which can't be run. Use another one."
            )


def _check_backbone(name: str, settings: dict[str, Any], base_config: Any) -> None:
    needed = {"hidden_size": base_config.hidden_size, "vocab_size": base_config.vocab_size}
    needed_if_stated = {
        "num_target_layers": base_config.num_hidden_layers,
        "target_hidden_size": base_config.hidden_size,
    }
    needed |= {field: value for field, value in needed_if_stated.items() if settings.get(field) is not None}
    for field, value in needed.items():
        if settings[field] != value:
            raise ValueError(
                f"The drafter {name} has {field}={settings[field]}, and this backbone needs {value}. "
                f"Give {keyword('base_model')} the backbone that it was trained for."
            )


def _supported_settings(settings: dict[str, Any], base_config: Any) -> dict[str, bool]:
    """Say for each setting that matters whether its value can be run."""
    vocab_size = base_config.vocab_size
    features_field = "aux_hidden_state_layer_ids" if _is_from_speculators(settings) else "target_layer_ids"
    feature_layers = _feature_layers(settings)
    has_features = bool(feature_layers) and all(
        _is_within(depth, 0, base_config.num_hidden_layers - 1) for depth in feature_layers
    )
    kinds = set(settings.get("layer_types") or ())
    slides = _SLIDING in kinds
    has_markov_head = bool(settings.get("markov_rank"))
    return {
        features_field: has_features,
        "mask_token_id": _is_within(settings["mask_token_id"], 0, vocab_size - 1),
        "block_size": _is_within(settings["block_size"], 2, MAX_BLOCK_SIZE),
        "draft_vocab_size": _is_within(settings.get("draft_vocab_size") or vocab_size, 1, vocab_size),
        "layer_types": kinds <= {"full_attention", _SLIDING},
        "use_sliding_window": not slides or bool(settings.get("use_sliding_window")),
        "sliding_window": not slides or _is_within(settings.get("sliding_window") or 0, 1, 2**31),
        "hidden_act": settings.get("hidden_act", "silu") == "silu",
        "markov_head_type": not has_markov_head or settings.get("markov_head_type", "vanilla") == "vanilla",
    }


def _is_within(value: int, low: int, high: int) -> bool:
    return low <= value <= high and isinstance(value, int)
