"""LFM2 with a mixture of experts in place of the feed-forward block of all but its first layers."""

from typing import Any

from .base import GGUFLayout, GGUFMetadata, register
from .lfm2 import LFM2_TENSORS, Lfm2, hybrid_settings
from .plans import ExpertsPlan, FeedForwardPlan

_EXPERT_TENSORS = {
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward.experts.gate": "ffn_gate_exps.weight",
    "feed_forward.experts.up": "ffn_up_exps.weight",
    "feed_forward.experts.down": "ffn_down_exps.weight",
}
_SIGMOID = 2  # in llama.cpp's list of functions that score experts


@register
class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"
    gguf = GGUFLayout("lfm2moe", LFM2_TENSORS | _EXPERT_TENSORS, final_norm="token_embd_norm")

    def feed_forward(self, config: Any, index: int) -> FeedForwardPlan | ExpertsPlan:
        if index < config.num_dense_layers:
            return super().feed_forward(config, index)
        return ExpertsPlan(
            "feed_forward",
            router="gate",
            experts="experts",
            bias="expert_bias" if config.use_expert_bias else None,
            experts_per_token=config.num_experts_per_tok,
            normalised=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            activation="silu",
        )

    def rotary_name(self, decoder: Any) -> str:
        return "pos_emb" if hasattr(decoder, "pos_emb") else "rotary_emb"  # transformers 5.17 has the former

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        expert_count = metadata.count("expert_count")
        experts_per_token = metadata.count("expert_used_count")
        if experts_per_token > expert_count:
            raise metadata.unsupported(f"a choice of {experts_per_token} among {expert_count} experts")
        if metadata.count("expert_gating_func") != _SIGMOID:
            raise metadata.unsupported("a router that does not score with a sigmoid")
        return hybrid_settings(metadata) | {
            "num_dense_layers": metadata.count("leading_dense_block_count", 0, may_be_zero=True),
            "num_experts": expert_count,
            "num_experts_per_tok": experts_per_token,
            "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
            "use_expert_bias": metadata.has_tensor(".exp_probs_b.bias"),
            "norm_topk_prob": True,
            "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        }
