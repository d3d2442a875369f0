"""SmolLM3: Llama's layers, of which every fourth has no rotary embedding."""

from dataclasses import replace
from typing import Any

from .base import GGUFLayout, GGUFMetadata, register
from .llama import LLAMA_TENSORS, Llama
from .plans import AttentionPlan


@register
class SmolLM3(Llama):
    model_type = "smollm3"
    gguf = GGUFLayout("smollm3", LLAMA_TENSORS, interleaves_rotary_pairs=True)

    def attention(self, config: Any, index: int) -> AttentionPlan:
        if index >= len(config.no_rope_layers):
            raise ValueError(f"The config's no_rope_layers has no entry for layer {index}. Give one for each layer.")
        # Despite its name, no_rope_layers holds 1 for each layer that does have a rotary embedding.
        return replace(super().attention(config, index), rotary=bool(config.no_rope_layers[index]))

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        settings = super().gguf_settings(metadata)
        if metadata.has_key("attention.rope_pattern"):  # older files lack it, and mean the class's default
            settings["no_rope_layers"] = [int(rotates) for rotates in metadata.flags("attention.rope_pattern")]
        return settings
