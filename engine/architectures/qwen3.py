"""Qwen3: Llama's layers, with a norm over each query head and each key head."""

from dataclasses import replace
from typing import Any

from .base import GGUFLayout, GGUFMetadata, register
from .llama import LLAMA_TENSORS, Llama
from .plans import AttentionPlan


@register
class Qwen3(Llama):
    model_type = "qwen3"
    gguf = GGUFLayout("qwen3", LLAMA_TENSORS | {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"})

    def attention(self, config: Any, index: int) -> AttentionPlan:
        return replace(super().attention(config, index), query_norm="q_norm", key_norm="k_norm")

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        return {"rms_norm_eps": metadata.norm_eps, "attention_bias": metadata.has_tensor(".attn_q.bias")}
