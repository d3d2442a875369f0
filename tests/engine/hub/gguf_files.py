"""Tiny GGUF files, laid out as llama.cpp's converter does."""

import json

import numpy as np
import pytest
import torch
from helpers import ROOT, load, tiny_backbone, tiny_tokenizer

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
REPOSITORY = ROOT / "tests/format-1/repository"
IDS = torch.tensor(np.random.RandomState(0).randint(384, size=(1, 40)), dtype=torch.long)
MIXED = ["Q4_0", "F16", "Q8_0", "Q5_0", "BF16", "Q4_1", "F32"]


def error(actual, expected):
    """The median token's relative error."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().detach())


def small_backbone(kind, **changes):
    """Of widths that blocks can hold, with an epsilon and a base that are no one's default."""
    own = {"rms_norm_eps": 1e-3} if kind == "llama" else {"norm_eps": 1e-3, "conv_bias": False}
    rope = {"rope_type": "default", "rope_theta": 500.0}
    return tiny_backbone(kind, **{"hidden_size": 64, "intermediate_size": 96, "rope_parameters": rope} | own | changes)


def scaled(name):
    """A Llama with a scaled rotary embedding, and the arguments with which `write` says so in its file."""
    rope = {"rope_type": name, "rope_theta": 500.0, "factor": 4.0}
    rope |= {} if name == "linear" else {"original_max_position_embeddings": 512 if name == "yarn" else 32}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if name == "llama3" else {}
    model = small_backbone("llama", rope_parameters=rope)
    if name == "llama3":
        factors = small_backbone("llama").model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
        return model, {"tensors": {"rope_freqs.weight": (factors.numpy(), Type.F32)}}
    told = {"type": name, "factor": 4.0, "original_context_length": rope.get("original_max_position_embeddings")}
    return model, {"metadata": {f"llama.rope.scaling.{key}": value for key, value in told.items()}}


def load_gguf(file, **options):
    return load(REPOSITORY, base_model=file, **options)


def vocabulary():
    tokenizer = tiny_tokenizer()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))),
        "tokenizer.ggml.token_type": [3 if i in tokenizer.added_tokens_decoder else 1 for i in range(len(tokenizer))],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.padding_token_id": tokenizer.pad_token_id,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _facts(config):
    llama, kv_heads = config.model_type == "llama", config.num_key_value_heads
    facts = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": kv_heads if llama else [kv_heads * (one != "conv") for one in config.layer_types],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps if llama else config.norm_eps,
        "rope.freq_base": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
    }
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    facts |= dict.fromkeys(widths, config.head_dim) if llama else {"shortconv.l_cache": config.conv_L_cache}
    return {f"{config.model_type}.{key}": value for key, value in facts.items()}


def write(file, model, kind="F32", metadata=None, tensors=None, architecture=None):
    """`kind` is the matrices' type, or types to take turns. `tensors` maps names to (data, type). None removes."""
    config, kinds = model.config, [kind] if isinstance(kind, str) else kind
    writer = gguf.GGUFWriter(file, architecture or config.model_type)
    for key, value in (_facts(config) | vocabulary() | (metadata or {})).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    stored = {}
    for i, (name, parameter) in enumerate(model.named_parameters()):
        values = parameter.detach().numpy()
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        own = Type[kinds[i % len(kinds)] if values.ndim == 2 else "F32"]
        stored[names.get_name(name, (".weight", ".bias"))] = gguf.quantize(np.squeeze(values), own), own
    for name, found in (stored | (tensors or {})).items():
        if found:
            writer.add_tensor(name, found[0], raw_dtype=found[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def split(file, folder, tensors_each, first_is_empty=False):
    """Cut a file up as llama-gguf-split does: the first split has all the metadata, and each one has its number."""
    reader = gguf.GGUFReader(file)
    starts = range(0, len(reader.tensors), tensors_each)
    groups = [reader.tensors[start : start + tensors_each] for start in starts]
    if first_is_empty:
        groups.insert(0, [])
    paths = [folder / f"{file.stem}-{number + 1:05d}-of-{len(groups):05d}.gguf" for number in range(len(groups))]
    for number, (path, tensors) in enumerate(zip(paths, groups, strict=True)):
        writer = gguf.GGUFWriter(path, "")
        writer.kv_data[0].clear()
        for key, field in reader.fields.items():
            if number == 0 and not key.startswith("GGUF."):
                writer.add_key_value(key, field.contents(), *field.types)
        writer.add_uint16("split.no", number)
        writer.add_uint16("split.count", len(groups))
        writer.add_int32("split.tensors.count", len(reader.tensors))
        for tensor in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return paths
