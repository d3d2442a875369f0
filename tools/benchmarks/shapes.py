"""The configs of real models, so that `--shape` can time them on random weights without a download."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    """The config of a real model, perhaps that of its drafter, and how it is timed by default."""

    backbone: dict[str, Any]
    suite: str = "shapes"
    new_tokens: int = 128
    drafter: dict[str, Any] | None = None
    apart: bool = False  # The contenders run one after another, as two copies would not fit in memory.


def _hybrid_layers(count: int, attention_at: Container[int]) -> dict[str, Any]:
    layer_types = ["full_attention" if index in attention_at else "conv" for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": layer_types}


_LFM2_350M = {
    "model_type": "lfm2",
    "vocab_size": 65536,
    "hidden_size": 1024,
    "intermediate_size": 4608,
    "block_auto_adjust_ff_dim": False,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    **_hybrid_layers(16, (2, 5, 8, 10, 12, 14)),
}
# Its config is not known. These are its parent's sizes, and those of the conditioning are the config class's defaults.
_LFM2_5_350M_DIFFUSION = _LFM2_350M | {"model_type": "lfm2_diffusion"}
_LFM2_5_1_2B = _LFM2_350M | {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
_LFM2_5_1_2B_DRAFTER = {
    "architectures": ["Lfm2DSparkDraftModel"],
    "vocab_size": 65536,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_hidden_layers": 5,
    "block_size": 9,
    "markov_rank": 256,
    "enable_confidence_head": True,
    "mask_token_id": 1,
    "target_layer_ids": [1, 4, 7, 10, 13],
}
_LFM2_24B_A2B = {
    "model_type": "lfm2_moe",
    "vocab_size": 65536,
    "hidden_size": 2048,
    "intermediate_size": 11776,
    "moe_intermediate_size": 1536,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "num_dense_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    **_hybrid_layers(40, range(2, 40, 4)),
}
_LFM2_8B_A1B = _LFM2_24B_A2B | {
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_experts": 32,
    **_hybrid_layers(24, (2, 6, 10, 14, 18, 21)),
}
_LFM3_1_7B = {
    "model_type": "lfm3",
    "vocab_size": 128000,
    "hidden_size": 2048,
    "intermediate_size": 7680,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 24,
    "layer_types": ["conv", *(["conv", "full_attention", "conv", "sliding_attention"] * 6)[:-1]],
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "bos_token_id": None,
    "pad_token_id": None,
}

SHAPES = {
    "lfm2-350m": Shape(_LFM2_350M),
    "lfm2.5-350m-diffusion": Shape(_LFM2_5_350M_DIFFUSION, suite="diffusion", new_tokens=256),
    "lfm2.5-1.2b": Shape(_LFM2_5_1_2B, suite="drafter", new_tokens=256, drafter=_LFM2_5_1_2B_DRAFTER),
    "lfm3-1.7b": Shape(_LFM3_1_7B, suite="plain"),
    "lfm2-8b-a1b": Shape(_LFM2_8B_A1B, suite="plain", apart=True),
    "lfm2-24b-3-layers": Shape(_LFM2_24B_A2B | {"num_dense_layers": 0, **_hybrid_layers(3, [1])}),
    "lfm2-24b-a2b": Shape(_LFM2_24B_A2B, suite="blocks", new_tokens=512),
}
