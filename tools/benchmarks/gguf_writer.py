"""A backbone as the GGUF file that llama.cpp's converter would write. It has no tokenizer: we hand over token ids."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...engine.architectures.base import GGUFLayout
from ...engine.architectures.registry import ARCHITECTURES
from ...engine.extras import require
from ...engine.files import replacing
from ...engine.hub.gguf_types import TensorType
from ...engine.hub.gguf_weights import ROPE_FACTORS, name_in_file

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MODEL_TYPES = ("llama", "lfm2", "lfm2_moe", "lfm3", "lfm2_diffusion")
# llama.cpp runs the parent of the block-diffusion LFM, which lacks these.
_DIFFUSION_ONLY = ("model.sigma_embed.", "model.adaln_", "model.selfcond_")
# llama.cpp takes these settings for granted.
_ASSUMED = {
    "hidden_act": "silu",
    "conv_bias": False,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
    "use_attention_gate": True,
    "rope_type": "default",
    "factor": 1,
    "partial_rotary_factor": 1,
}
# These matrices stay in fp32 in every type of file, as all vectors do.
_ALWAYS_F32 = ("shortconv.conv.weight", "ffn_gate_inp.weight")
_STOPPING_FACTOR = 1e30
"""Dividing a rotary pair's frequency by this keeps the pair from rotating."""


class FileTensor(NamedTuple):
    """A tensor to write. Its bytes are made only when its turn comes."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    make_bytes: Callable[[], np.ndarray]


def write_gguf(backbone: Any, kind: str, file: Path) -> None:
    """Write the backbone with its matrices in `kind`, which is one of `FLOATS`."""
    _check(backbone.config)
    tensors = []
    for name, values in named_tensors(backbone):
        stays_f32 = values.ndim == 1 or name.endswith(_ALWAYS_F32)
        stored = "F32" if stays_f32 else kind
        make_bytes = partial(_float_bytes, backbone.config, name, values, FLOATS[stored])
        tensors.append(FileTensor(name, tuple(values.shape), TensorType[stored], make_bytes))
    write_tensors(backbone, tensors, file)


def write_tensors(backbone: Any, tensors: list[FileTensor], file: Path) -> None:
    """Write a file with the backbone's settings and these tensors."""
    gguf = require("gguf", "bench")
    with replacing(file, private=True) as unfinished:
        writer = gguf.GGUFWriter(unfinished, _layout(backbone.config).name)
        for key, value in _metadata(backbone, gguf).items():
            getattr(writer, f"add_{key}")(value)
        for tensor in tensors:
            size = prod(tensor.shape) // tensor.type.block_size * tensor.type.block_bytes
            writer.add_tensor_info(tensor.name, tensor.shape, np.float32, size, tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor.make_bytes())
        writer.close()


def named_tensors(backbone: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield views of the weights, with the names and the shapes that they have in a file."""
    config = backbone.config
    for name, values in _weights(backbone):
        yield name_in_file(name, ARCHITECTURES[config.model_type], _layout(config)), values
    if config.model_type == "lfm3":
        share = config.rope_parameters["full_attention"].get("partial_rotary_factor", 1)
        factors = torch.ones(config.head_dim // 2)
        factors[int(share * config.head_dim) // 2 :] = _STOPPING_FACTOR
        yield ROPE_FACTORS, factors


def _layout(config: Any) -> GGUFLayout:
    written_as = "lfm2" if config.model_type == "lfm2_diffusion" else config.model_type
    layout = ARCHITECTURES[written_as].gguf
    assert layout is not None
    return layout


def _weights(backbone: Any) -> Iterator[tuple[str, Tensor]]:
    for name, values in backbone.state_dict().items():
        if name.startswith(_DIFFUSION_ONLY):
            continue
        if name.endswith("experts.gate_up_proj"):  # [experts, 2 * width, hidden]
            for part, half in zip(("gate", "up"), values.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", part), half
        elif name.endswith("experts.down_proj"):
            yield name.removesuffix("_proj"), values
        elif name.endswith("conv.conv.weight"):  # [hidden, 1, kernel]
            yield name, values.squeeze(1)
        elif name != "lm_head.weight" or not backbone.config.tie_word_embeddings:
            yield name, values


def _float_bytes(config: Any, name: str, values: Tensor, dtype: torch.dtype) -> np.ndarray:
    if _layout(config).interleaves(name):
        values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
    return values.to("cpu", dtype).flatten().view(torch.uint8).numpy()


def _check(config: Any) -> None:
    if config.model_type not in _MODEL_TYPES:
        raise ValueError(
            f"The llama.cpp contender takes a GGUF file or a backbone of {', '.join(_MODEL_TYPES)}, "
            f"not {config.model_type}. Name the others with --contender."
        )
    for rope in _ropes_that_must_be_plain(config):
        settings = config.to_dict() | rope
        for name, assumed in _ASSUMED.items():
            if settings.get(name, assumed) != assumed:
                raise ValueError(
                    f"The llama.cpp contender needs {name}={assumed!r}, and this backbone has {settings[name]!r}. "
                    "Name the others with --contender."
                )


def _ropes_that_must_be_plain(config: Any) -> list[dict[str, Any]]:
    """Return the settings of each rotary embedding, without the partial rotation that a file of LFM3 can state."""
    if config.model_type != "lfm3":
        return [config.rope_parameters]
    full = config.rope_parameters["full_attention"] | {"partial_rotary_factor": 1}
    if full["rope_type"] == "proportional":
        full["rope_type"] = "default"
    return [full, config.rope_parameters["sliding_attention"]]


def _metadata(backbone: Any, gguf: Any) -> dict[str, Any]:
    """Return each setting under the name of the method that adds it to the gguf package's writer."""
    config = backbone.config
    attention = next(module for module in backbone.modules() if hasattr(module, "q_proj"))
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    metadata = {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "context_length": config.max_position_embeddings,
        "rope_freq_base": rope["rope_theta"],
        **dict.fromkeys(("key_length", "value_length", "rope_dimension_count"), attention.head_dim),
    }
    if config.model_type == "llama":
        return metadata | {"layer_norm_rms_eps": config.rms_norm_eps}
    metadata |= {
        "layer_norm_rms_eps": config.norm_eps,
        "shortconv_l_cache": config.conv_L_cache,
        "head_count_kv": [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types],
    }
    if config.model_type == "lfm2_moe":
        return metadata | {
            "leading_dense_block_count": config.num_dense_layers,
            "expert_count": config.num_experts,
            "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": config.moe_intermediate_size,
            "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
        }
    if config.model_type == "lfm3":
        metadata |= {
            "sliding_window": config.sliding_window,
            "sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "rope_freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        }
    # A dense LFM's layers may adjust the config's width.
    return metadata | {"feed_forward_length": backbone.model.layers[0].feed_forward.w1.out_features}
