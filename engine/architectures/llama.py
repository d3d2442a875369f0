"""Llama, and the many models that are published under its name, such as SmolLM2."""

from typing import Any, ClassVar

from .base import Architecture, GGUFLayout, GGUFMetadata, register
from .plans import AttentionPlan, FeedForwardPlan, LayerPlan

LLAMA_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@register
class Llama(Architecture):
    model_type = "llama"
    final_norm = "norm"
    gguf: ClassVar[GGUFLayout | None] = GGUFLayout("llama", LLAMA_TENSORS, interleaves_rotary_pairs=True)

    def layer(self, config: Any, index: int) -> LayerPlan:
        return LayerPlan(
            mixer_norm="input_layernorm",
            mixer=self.attention(config, index),
            feed_forward_norm="post_attention_layernorm",
            feed_forward=FeedForwardPlan(
                "mlp", gate="gate_proj", up="up_proj", down="down_proj", activation=config.hidden_act
            ),
        )

    def attention(self, config: Any, index: int) -> AttentionPlan:
        return AttentionPlan("self_attn", query="q_proj", key="k_proj", value="v_proj", output="o_proj")

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        return {
            "rms_norm_eps": metadata.norm_eps,
            "attention_bias": metadata.has_tensor(".attn_q.bias"),
            "mlp_bias": metadata.has_tensor(".ffn_up.bias"),
        }
