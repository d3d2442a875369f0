"""Liquid's LFM2 and LFM2.5: most layers mix tokens with a short convolution, and a few with attention."""

from typing import Any, ClassVar

from .base import Architecture, GGUFLayout, GGUFMetadata, register
from .plans import AttentionPlan, ConvolutionPlan, ExpertsPlan, FeedForwardPlan, LayerPlan

LFM2_TENSORS = {
    "operator_norm": "attn_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}


@register
class Lfm2(Architecture):
    model_type = "lfm2"
    final_norm = "embedding_norm"
    gguf: ClassVar[GGUFLayout | None] = GGUFLayout("lfm2", LFM2_TENSORS, final_norm="token_embd_norm")

    def layer(self, config: Any, index: int) -> LayerPlan:
        convolution = ConvolutionPlan("conv", input="in_proj", kernel="conv", output="out_proj")
        return LayerPlan(
            mixer_norm="operator_norm",
            mixer=convolution if config.layer_types[index] == "conv" else self.attention(config),
            feed_forward_norm="ffn_norm",
            feed_forward=self.feed_forward(config, index),
        )

    def attention(self, config: Any) -> AttentionPlan:
        return AttentionPlan(
            "self_attn",
            query="q_proj",
            key="k_proj",
            value="v_proj",
            output="out_proj",
            query_norm="q_layernorm",
            key_norm="k_layernorm",
        )

    def feed_forward(self, config: Any, index: int) -> FeedForwardPlan | ExpertsPlan:
        return FeedForwardPlan("feed_forward", gate="w1", up="w3", down="w2", activation="silu")

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        # A file has the feed-forward width that the layers really use, so transformers must not adjust it again.
        return hybrid_settings(metadata) | {"block_auto_adjust_ff_dim": False}


def hybrid_settings(metadata: GGUFMetadata) -> dict[str, Any]:
    """The settings that the GGUF files of all LFMs state in the same way."""
    return {
        "norm_eps": metadata.norm_eps,
        "layer_types": ["conv" if is_convolution else "full_attention" for is_convolution in metadata.is_convolution],
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "conv_bias": metadata.has_tensor(".shortconv.conv.bias"),
    }
