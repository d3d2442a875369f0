"""Guessing the parts of a Llama-like model that has no file here, from the names that transformers usually gives them.

Such a model runs through its own forward, so only its larger parts must be found. Each function may return None.
"""

from typing import Any


def _first_attribute(module: Any, *names: str) -> Any:
    for name in names:
        if getattr(module, name, None) is not None:
            return getattr(module, name)
    return None


def guess_language_model(base_model: Any) -> Any:
    return _first_attribute(base_model, "language_model", "text_model")


def guess_rotary(decoder: Any) -> Any:
    return _first_attribute(decoder, "rotary_emb", "pos_emb")


def guess_mixer(layer: Any, is_attention: bool) -> Any:
    return _first_attribute(layer, "self_attn" if is_attention else "conv")


def guess_feed_forward(layer: Any) -> Any:
    return _first_attribute(layer, "feed_forward", "mlp", "block_sparse_moe")
