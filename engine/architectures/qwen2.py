"""Qwen2 and Qwen2.5: Llama's layers, always with biases on the queries, keys and values."""

from typing import Any

from .base import GGUFLayout, GGUFMetadata, register
from .llama import LLAMA_TENSORS, Llama


@register
class Qwen2(Llama):
    model_type = "qwen2"
    gguf = GGUFLayout("qwen2", LLAMA_TENSORS)

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        return {"rms_norm_eps": metadata.norm_eps}
