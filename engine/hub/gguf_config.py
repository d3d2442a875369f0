"""Turning a GGUF file's metadata into transformers' config. Each architecture's file adds its own settings."""

from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING, AutoConfig

from ..architectures.base import Architecture
from ..architectures.registry import GGUF_ARCHITECTURES
from .gguf_file import GGUFError, Header, damaged, unsupported
from .gguf_special_tokens import end_of_generation_ids, special_id

_MIN_TENSORS_PER_LAYER = 8
_DEFAULT_ROPE_THETA = 1e4
_MAX_NUMBER = 1e12
_MAX_CONTEXT = 1 << 31
_YARN_KEYS = ("type", "factor", "original_context_length", "finetuned")
_OPTIONAL_FEATURES = ("expert_count", "attention.sliding_window")
"""Keys that change what a model computes. A file that has one is refused unless its architecture reads it."""
_SAMPLING_KEYS = {
    "temp": ("temperature", float, 0, 100),
    "top_k": ("top_k", int, 1, _MAX_CONTEXT),
    "top_p": ("top_p", float, 1e-6, 1),
    "min_p": ("min_p", float, 0, 1),
    "penalty_repeat": ("repetition_penalty", float, 1e-6, 100),
    "penalty_last_n": ("repetition_window", int, 0, _MAX_CONTEXT),
}
"""For each key under general.sampling: its name in a generation config, its type, and its least and largest value."""
_FLOAT32_DIGITS = 6
_OTHER_CONTENTS = {
    **dict.fromkeys(("mmproj", "projector", "clip", "clip-vision"), "an encoder of images or sound"),
    "adapter": "a LoRA",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
}
"""What a file that is no model holds, by its general.type or its general.architecture."""


def read_config(header: Header) -> Any:
    _check_is_model(header)
    name = header.get("general.architecture", str)
    architecture = _find_architecture(name)
    if not header.get(f"{name}.attention.causal", bool, True):
        raise unsupported("attention that is not causal")
    metadata = _Metadata(header, name)
    settings = _shared_settings(header, metadata) | architecture.gguf_settings(metadata)
    for key in _OPTIONAL_FEATURES:
        if key not in metadata.counts_read and header.get(f"{name}.{key}", int, 0):
            raise unsupported(f"{name}.{key}")
    return AutoConfig.for_model(architecture.model_type, **settings)


def read_sampling_settings(header: Header) -> dict[str, Any]:
    """Return the publisher's advice on sampling, as entries of a generation config. Absurd values are left out."""
    settings: dict[str, Any] = {}
    for key, (name, kind, least, most) in _SAMPLING_KEYS.items():
        value: Any = header.metadata.get(f"general.sampling.{key}")
        if type(value) in (int, float) and least <= value <= most:
            settings[name] = kind(round(value, _FLOAT32_DIGITS))
    if "temperature" in settings:
        settings["do_sample"] = settings["temperature"] > 0
    return settings


def _check_is_model(header: Header) -> None:
    """Sound files of other kinds lie beside models, and among Ollama's blobs. Fetching one again would not help."""
    for key in ("general.type", "general.architecture"):
        content = _OTHER_CONTENTS.get(header.get(key, str, ""))
        if content:
            raise GGUFError(f"It holds {content}, and not a language model. Give the model's own GGUF file.")
    if not header.tensors:
        raise GGUFError("It has no weights, and at most a vocabulary. Give the model's own GGUF file.")


def _find_architecture(name: str) -> Architecture:
    architecture = GGUF_ARCHITECTURES.get(name)
    if architecture is None:
        raise unsupported(f"the architecture {name[:40]!r} and not one of {', '.join(sorted(GGUF_ARCHITECTURES))}")
    if architecture.model_type not in CONFIG_MAPPING:
        raise GGUFError(f"This version of transformers has no {name!r} architecture. Run: pip install -U transformers")
    return architecture


class _Metadata:
    """The keys under a file's architecture name. It is the `GGUFMetadata` that an architecture's file reads."""

    def __init__(self, header: Header, prefix: str) -> None:
        self.header = header
        self.prefix = prefix
        self.counts_read: set[str] = set()
        most_layers = len(header.tensors) // _MIN_TENSORS_PER_LAYER
        self.layer_count = header.positive(f"{prefix}.block_count", int, most=most_layers)
        self.heads = self.count("attention.head_count")
        self.kv_heads = self._kv_heads()
        self.is_convolution = [count == 0 for count in self.kv_heads]
        self.norm_eps = self.number("attention.layer_norm_rms_epsilon")
        self.rope = self._rope()

    def count(self, key: str, default: int | None = None, may_be_zero: bool = False) -> int:
        self.counts_read.add(key)
        if may_be_zero and self.header.get(f"{self.prefix}.{key}", int, default) == 0:
            return 0
        return self.header.positive(f"{self.prefix}.{key}", int, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self.header.positive(f"{self.prefix}.{key}", float, default, most=_MAX_NUMBER)

    def flags(self, key: str) -> list[bool]:
        values = self.header.get(f"{self.prefix}.{key}", np.ndarray)
        if len(values) != self.layer_count:
            raise damaged(f"{self.prefix}.{key} does not fit {self.layer_count} layers")
        return values.astype(bool).tolist()

    def has_key(self, key: str) -> bool:
        return f"{self.prefix}.{key}" in self.header.metadata

    def has_tensor(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.header.tensors)

    def unsupported(self, feature: str) -> Exception:
        return unsupported(feature)

    def _kv_heads(self) -> list[int]:
        """The number of key and value heads in each layer. A file has one number for all layers, or a list."""
        key = f"{self.prefix}.attention.head_count_kv"
        stored = self.header.metadata.get(key, self.heads)
        is_list = isinstance(stored, np.ndarray) and len(stored) == self.layer_count
        counts = stored.tolist() if is_list else [stored] * self.layer_count
        if any(type(count) is not int for count in counts) or max(counts) < 1 or self.heads % max(counts):
            raise damaged(f"{key} does not fit {self.layer_count} layers of {self.heads} heads")
        return counts

    def _rope(self) -> dict[str, Any]:
        """The rotary embedding's settings. Llama 3's scaling is not among them, as it is the tensor rope_freqs."""
        rope = {"rope_type": "default", "rope_theta": self.number("rope.freq_base", _DEFAULT_ROPE_THETA)}
        scaling = self.header.get(f"{self.prefix}.rope.scaling.type", str, "linear")
        if scaling not in ("none", "linear", "yarn"):
            raise unsupported(f"the rotary scaling {scaling[:40]!r}")
        # Older files have another name for the factor.
        factor_key = "rope.scaling.factor" if self.has_key("rope.scaling.factor") else "rope.scale_linear"
        if scaling == "none" or self.header.get(f"{self.prefix}.{factor_key}", float, 0.0) in (0, 1):
            return rope
        rope |= {"rope_type": scaling, "factor": self.number(factor_key)}
        if scaling == "yarn":
            self._refuse_other_yarn_keys()
            rope["original_max_position_embeddings"] = self.count("rope.scaling.original_context_length")
        return rope

    def _refuse_other_yarn_keys(self) -> None:
        start = f"{self.prefix}.rope.scaling."
        for key in sorted(self.header.metadata):
            if key.startswith(start) and key.removeprefix(start) not in _YARN_KEYS:
                raise unsupported(key)


def _shared_settings(header: Header, metadata: _Metadata) -> dict[str, Any]:
    """The settings that have the same names in every architecture's config."""
    hidden_size = metadata.count("embedding_length")
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None or embedding.shape[1:] != (hidden_size,) or hidden_size % metadata.heads:
        raise damaged(f"token_embd.weight, {metadata.heads} heads and a width of {hidden_size} do not fit together")
    head_dim = metadata.count("attention.key_length", hidden_size // metadata.heads)
    if head_dim % 2 or head_dim != metadata.count("rope.dimension_count", head_dim):
        raise unsupported("a partial rotary embedding")
    vocab_size = embedding.shape[0]
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": metadata.count("feed_forward_length"),
        "num_hidden_layers": metadata.layer_count,
        "num_attention_heads": metadata.heads,
        "num_key_value_heads": max(metadata.kv_heads),
        "head_dim": head_dim,
        "max_position_embeddings": header.positive(f"{metadata.prefix}.context_length", int, most=_MAX_CONTEXT),
        "rope_parameters": metadata.rope,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": special_id(header, "bos", vocab_size),
        "eos_token_id": _as_eos_setting(end_of_generation_ids(header, vocab_size)),
        "pad_token_id": special_id(header, "padding", vocab_size),
        "dtype": "float32",
    }


def _as_eos_setting(ids: list[int]) -> int | list[int] | None:
    """Configs hold a list only for several ids."""
    if len(ids) > 1:
        return ids
    return ids[0] if ids else None
