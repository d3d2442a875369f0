"""Diffusion LFM: block-diffusion decoding for LFM and Llama backbones."""

import importlib
from typing import Any

# Each name is imported from its module when it is first used. So `--help` needs no torch, and pytest can import this
# file from a folder with any name.
_EXPORTS = {
    "DiffusionLFM": "tools.published",
    "from_pretrained": "tools.published",
    "DiffusionLFMConfig": "configuration_diffusion_lfm",
    "DiffusionLFMForCausalLM": "modeling_diffusion_lfm",
    "DiffusionLFMTokenizer": "tokenization_diffusion_lfm",
    "python_scorer": "engine.decode.best_of",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
