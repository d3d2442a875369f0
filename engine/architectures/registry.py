"""Finding the architecture of a config, a model or a GGUF file."""

from typing import Any

# Importing a file registers what it defines.
from . import (  # noqa: F401
    lfm2,
    lfm2_diffusion,
    lfm2_moe,
    lfm2_vl,
    lfm3,
    lfm3_vl,
    llama,
    mistral,
    qwen2,
    qwen3,
    smollm3,
    smolvlm,
)
from .base import ARCHITECTURES, VISION_FAMILIES, Architecture, VisionFamily
from .unknown import guess_language_model

IMAGE_INPUTS = tuple(dict.fromkeys(name for family in VISION_FAMILIES.values() for name in family.inputs))
"""The outputs of any family's processor that describe images."""

GGUF_ARCHITECTURES = {
    architecture.gguf.name: architecture for architecture in ARCHITECTURES.values() if architecture.gguf
}
"""The architectures that are read from GGUF files, by the names that those files give them."""


def find_architecture(config: Any) -> Architecture | None:
    """The architecture of a language model's config, or None if it has no file here.

    The files describe transformers' classes. A repository's own code may mean something else by the same model type.
    """
    architecture = ARCHITECTURES.get(config.model_type)
    is_stock = any(base.__module__.startswith("transformers.models.") for base in type(config).__mro__)
    return architecture if is_stock else None


def find_vision_family(config: Any) -> VisionFamily | None:
    return VISION_FAMILIES.get(config.model_type)


def language_model(model: Any) -> Any:
    """The decoder of a causal LM or of a vision model: its embeddings, layers and final norm, without the head."""
    family = find_vision_family(model.config)
    if family:
        return getattr(model.base_model, family.language_model)
    return guess_language_model(model.base_model) or model.base_model


def fix_config(config: Any) -> Any:
    """Rewrite the settings that transformers would misread, in place, and return the config.

    It takes a language model's or a vision model's config, and may be called any number of times.
    """
    text_config = config.get_text_config()
    architecture = find_architecture(text_config)
    if architecture:
        architecture.fix_config(text_config)
    return config
