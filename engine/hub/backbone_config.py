"""Reading a backbone's config.json and generation_config.json, and refusing values that can't be right."""

from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig

from ..architectures.registry import fix_config
from ..checks import choice, integer, number, several
from ..model.architecture import check_architecture
from ..model.vision import is_vision_model
from . import lfm2_diffusion
from .repository_files import UnusableFileError, blaming, find_file, read_json

MAX_LAYERS = 1024
"""No real model comes near this, and transformers would take minutes to build the layers of a mistyped count."""
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "conv_L_cache",
)
_POSITIVE_NUMBERS = ("rms_norm_eps", "norm_eps", "rope_theta", "factor")
_SECTIONS = ("text_config", "vision_config", "rope_parameters", "rope_scaling", "full_attention", "sliding_attention")
"""These keys hold further settings: those of a part of the model, or of its rotary embedding."""


def load_config(repository: str, hub: dict[str, Any], trust_code: bool, **overrides: Any) -> Any:
    """Load the whole backbone's config, with `overrides` for the file's values, and its architecture's corrections."""
    file = find_file(repository, "config.json", hub)
    if file is None:
        raise FileNotFoundError("config.json is missing.")
    settings = read_json(file)
    _check_settings(settings, file)
    is_block_diffusion = settings.get("model_type") == lfm2_diffusion.MODEL_TYPE  # Our own classes run that one.
    has_code = "auto_map" in settings
    if not (has_code or is_block_diffusion):
        _check_model_type(settings.get("model_type"), file)
    location = repository if has_code else file.parent  # Only code makes it worth asking the Hub again.
    with blaming(file.parent, [file.name]):
        if is_block_diffusion:
            config = lfm2_diffusion.read_config(file, **overrides)
        else:
            config = AutoConfig.from_pretrained(location, trust_remote_code=trust_code, **hub, **overrides)
        config.name_or_path = repository
        check_architecture(config.text_config if is_vision_model(config) else config)
        return fix_config(config)


def load_generation_config(repository: str, hub: dict[str, Any]) -> Any:
    """Return None if there is no such file. transformers does that for a damaged one too, and loses the EOS ids."""
    file = find_file(repository, "generation_config.json", hub)
    if file is None:
        return None
    _check_settings(read_json(file), file)
    with blaming(file.parent, [file.name]):
        return GenerationConfig.from_pretrained(file.parent)


def _check_model_type(model_type: Any, file: Path) -> None:
    if not isinstance(model_type, str):
        raise UnusableFileError(f"{file} has no model_type. Restore the file.")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"This version of transformers does not know the model_type {model_type!r} in config.json. "
            "Correct it, or run: pip install --upgrade transformers"
        )


def _check_settings(settings: dict[str, Any], file: Path) -> None:
    try:
        _check_values(settings)
        _check_layers(settings)
        _check_heads_and_experts(settings)
    except (TypeError, ValueError) as error:
        raise UnusableFileError(f"In {file}, {error} Correct it, or restore the file.") from error
    for name in _SECTIONS:
        if isinstance(settings.get(name), dict):
            _check_settings(settings[name], file)


def _check_values(settings: dict[str, Any]) -> None:
    """A null is left to transformers, for which it often means that the value follows from others."""
    for name, value in settings.items():
        if value is None:
            continue
        if name in _SIZES:
            integer(name, value, 1)
        elif name in _POSITIVE_NUMBERS:
            number(name, value, 0, above=True)
        elif name in ("dtype", "torch_dtype") and not _is_dtype(value):
            raise ValueError(f"{name} must be the name of a dtype, such as 'bfloat16', not {value!r}.")
        elif name == "tie_word_embeddings":
            choice(name, value, (True, False))
        elif name in ("bos_token_id", "eos_token_id", "pad_token_id") and not all(map(_is_integer, several(value))):
            raise TypeError(f"{name} must be an integer or a list of them, not {value!r}.")


def _is_integer(value: Any) -> bool:
    return type(value) is int


def _is_dtype(value: Any) -> bool:
    """A model of several parts may give a dtype for each."""
    return isinstance(value, dict) or isinstance(getattr(torch, str(value), None), torch.dtype)


def _check_layers(settings: dict[str, Any]) -> None:
    count = settings.get("num_hidden_layers")
    if count is None:
        return
    integer("num_hidden_layers", count, 1, MAX_LAYERS)
    kinds = settings.get("layer_types")
    if isinstance(kinds, list) and len(kinds) != count:
        raise ValueError(f"num_hidden_layers is {count}, but layer_types lists {len(kinds)} layers.")


def _check_heads_and_experts(settings: dict[str, Any]) -> None:
    heads = settings.get("num_attention_heads")
    kv_heads = settings.get("num_key_value_heads")
    if heads and kv_heads and heads % kv_heads:
        raise ValueError(f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads}).")
    if settings.get("num_experts") and "num_experts_per_tok" in settings:
        experts = integer("num_experts", settings["num_experts"], 1)
        integer("num_experts_per_tok", settings["num_experts_per_tok"], 1, experts)
