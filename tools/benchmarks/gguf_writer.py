"""A backbone as the GGUF file that llama.cpp's converter would write. It has no tokenizer: we hand over token ids."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...engine.extras import require
from ...engine.files import replacing

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ARCHITECTURES = {"llama": "LLAMA", "lfm2": "LFM2", "lfm2_moe": "LFM2MOE", "lfm2_diffusion": "LFM2"}
# llama.cpp runs the parent of the block-diffusion LFM, which lacks these.
_DIFFUSION_ONLY = ("model.sigma_embed.", "model.adaln_", "model.selfcond_")
# llama.cpp takes these settings for granted.
_ASSUMED = {
    "hidden_act": "silu",
    "conv_bias": False,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
    "rope_type": "default",
}
# These matrices stay in fp32 in every type of file, as all vectors do.
_ALWAYS_F32 = ("conv.conv.weight", "feed_forward.gate.weight")


def write_gguf(backbone: Any, kind: str, file: Path) -> None:
    """Write the backbone with its matrices in `kind`, which is one of `FLOATS`, converting one tensor at a time."""
    gguf = require("gguf", "bench")
    config = backbone.config
    _check(config)
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = []
    for name, values in _tensors(backbone):
        stays_f32 = values.ndim == 1 or name.endswith(_ALWAYS_F32)
        tensors.append((name, values, "F32" if stays_f32 else kind))
    with replacing(file, private=True) as partial:
        writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[architecture])
        for name, value in _metadata(backbone, gguf).items():
            getattr(writer, f"add_{name}")(value)
        for name, values, stored in tensors:
            renamed = "output.weight" if name == "lm_head.weight" else names.get_name(name, (".weight", ".bias"))
            size = values.numel() * FLOATS[stored].itemsize
            writer.add_tensor_info(renamed, values.shape, np.float32, size, gguf.GGMLQuantizationType[stored])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, values, stored in tensors:
            if config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
                # llama.cpp rotates neighbouring rows of a Llama's head, and transformers rows half a head apart.
                values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            writer.write_tensor_data(values.to("cpu", FLOATS[stored]).flatten().view(torch.uint8).numpy())
        writer.close()


def _check(config: Any) -> None:
    if config.model_type not in _ARCHITECTURES:
        raise ValueError(
            f"The llama.cpp contender takes a backbone of {', '.join(_ARCHITECTURES)}, not {config.model_type}. "
            "Name the others with --contender."
        )
    settings = config.to_dict() | config.rope_parameters
    for name, assumed in _ASSUMED.items():
        if settings.get(name, assumed) != assumed:
            raise ValueError(
                f"The llama.cpp contender needs {name}={assumed!r}, and this backbone has {settings[name]!r}. "
                "Name the others with --contender."
            )


def _metadata(backbone: Any, gguf: Any) -> dict[str, Any]:
    config = backbone.config
    metadata = {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "context_length": config.max_position_embeddings,
        "rope_freq_base": config.rope_parameters["rope_theta"],
    }
    if config.model_type == "llama":
        widths = dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), config.head_dim)
        return metadata | widths | {"layer_norm_rms_eps": config.rms_norm_eps}
    metadata |= {
        "layer_norm_rms_eps": config.norm_eps,
        "shortconv_l_cache": config.conv_L_cache,
        "head_count_kv": [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types],
    }
    if config.model_type != "lfm2_moe":  # Its layers may adjust the config's width.
        return metadata | {"feed_forward_length": backbone.model.layers[0].feed_forward.w1.out_features}
    return metadata | {
        "leading_dense_block_count": config.num_dense_layers,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
    }


def _tensors(backbone: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield views of the weights in llama.cpp's shapes, under names that the gguf package knows."""
    for name, values in backbone.state_dict().items():
        if name.startswith(_DIFFUSION_ONLY):
            continue
        if name.endswith("experts.gate_up_proj"):  # [experts, 2 * width, hidden]
            for part, half in zip(("gate", "up"), values.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", values
        elif name.endswith("expert_bias"):
            yield f"{name}.bias", values
        elif name.endswith("conv.conv.weight"):  # [hidden, 1, kernel]
            yield name, values.squeeze(1)
        elif name != "lm_head.weight" or not backbone.config.tie_word_embeddings:
            yield name, values
