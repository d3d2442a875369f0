"""A repository's config.json and generation_config.json: checking them, and what the backbone contributes."""

import json
import os
from typing import Any

from ..checks import choice, integer
from ..decode.keywords import KEYWORDS, check_settings
from .formats import check_format
from .quantizer import PRECISIONS
from .repository_files import find_file

SPECIAL_IDS = ("eos_token_id", "pad_token_id")
_BOOKKEEPING = ("transformers_version", "_from_model_config")


def check_config(config: Any, where: str) -> None:
    check_format(config.format_version, where)
    try:
        integer("block_size", config.block_size, 1)
        integer("steps", config.steps, 1)
        choice("shift_logits", config.shift_logits, (True, False))
        if config.prefix_window is not None:
            integer("prefix_window", config.prefix_window, 0)
        for name in ("base_model_name_or_path", "base_model_revision", "drafter_name_or_path"):
            value = getattr(config, name)
            if not isinstance(value, str | os.PathLike | None):
                raise TypeError(f"{name} must be a string, not {value!r}.")
    except (TypeError, ValueError) as error:
        raise OSError(f"In {where}, {error} Correct it, or restore the file.") from error


def reconcile_options(config: Any, options: dict[str, Any]) -> None:
    """Leave in `options` what is for the backbone, and in `config` what is for us. The Auto classes mix them up."""
    options.setdefault("dtype", config.dtype)
    options.setdefault("attn_implementation", config._attn_implementation)
    options.setdefault("experts_implementation", config._experts_implementation)
    config._attn_implementation = None
    config._experts_implementation = None
    config.shift_logits = bool(options.pop("shift_logits", config.shift_logits))
    config.quantize = options.setdefault("quantize", config.quantize)
    if config.quantize is not None:
        choice("quantize", config.quantize, PRECISIONS)


def read_generation_settings(repository: str, hub: dict[str, Any], swapped: bool) -> dict[str, Any]:
    """Read the repository's defaults for `generate()`. Its token ids do not hold for a `swapped` backbone."""
    file = find_file(repository, "generation_config.json", hub)
    try:
        settings = dict(json.loads(file.read_bytes())) if file else {}
        check_settings(settings)
    except (TypeError, ValueError) as error:
        raise OSError(f"{file} is damaged: {error} Correct it, or delete it to get the defaults.") from error
    if swapped:
        settings = {name: value for name, value in settings.items() if name not in SPECIAL_IDS}
    return without_bookkeeping(settings)


def apply_generation_settings(generation_config: Any, settings: dict[str, Any]) -> None:
    """Set the entries that transformers knows, and our own options, which its `update` would drop."""
    for name, value in generation_config.update(**settings).items():
        if name in KEYWORDS:
            setattr(generation_config, name, value)


def without_bookkeeping(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out the entries that transformers adds to a generation config for itself."""
    return {name: value for name, value in settings.items() if name not in _BOOKKEEPING}


def special_ids(backbone: Any) -> dict[str, Any]:
    """Return the EOS and padding ids, which are all that we take from the backbone's generation config."""
    text_config = backbone.config.get_text_config()
    ids = {}
    for name in SPECIAL_IDS:
        values = (getattr(config, name, None) for config in (backbone.generation_config, backbone.config, text_config))
        ids[name] = next((value for value in values if value is not None), None)
    if ids["pad_token_id"] is not None and not 0 <= ids["pad_token_id"] < text_config.vocab_size:
        ids["pad_token_id"] = None  # some configs say "no padding" with -1
    return ids
