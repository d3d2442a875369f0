"""Building a transformers model from a GGUF file. Its matrices are views of the mapped file."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..architectures.base import Architecture, GGUFLayout
from ..architectures.registry import find_architecture
from ..model.quantized import Blocks
from .assembly import install, skeleton
from .gguf_file import GGUFError, Header, damaged, unsupported
from .gguf_tensors import MappedTensor, can_read, is_float, map_tensors

ROPE_FACTORS = "rope_freqs.weight"
_STOPPING_FACTOR = 1e29
"""llama.cpp's converter stops a rotary pair by dividing its frequency by a factor above this."""
_LAYER_TENSOR = re.compile(r"model\.layers\.(\d+)\.(.+)")


class _Weight(NamedTuple):
    """A tensor that the model needs."""

    name: str  # as `install` takes it
    shape: tuple[int, ...]
    is_matrix: bool  # a matrix stays in the file's type, and any other tensor is copied to fp32

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """A file leaves out the middle dimension of a convolution's kernel, which is [hidden, 1, size]."""
        is_kernel = len(self.shape) == 3 and not self.is_matrix
        return (self.shape[0], self.shape[2]) if is_kernel else self.shape


def read_model(header: Header, config: Any, label: str, **options: Any) -> Any:
    """The model of a file and of its `read_config`. Its activations, norms, biases and convolutions are fp32.

    `label` names the model in the disk cache.
    """
    architecture = find_architecture(config)
    assert architecture is not None and architecture.gguf is not None
    layout = architecture.gguf
    model = skeleton(config, **options)
    needed = {name_in_file(weight.name, architecture, layout): weight for weight in _weights(model)}
    _check_tensors(header, needed, config.head_dim)

    tensors = map_tensors(header, label)
    weights: dict[str, Tensor | Blocks] = {}
    for stored_name, weight in needed.items():
        order = _deinterleaving_order(weight.shape[0], config.head_dim) if layout.interleaves(stored_name) else None
        weights[weight.name] = _value(stored_name, tensors[stored_name], weight, order)
    if ROPE_FACTORS in tensors:
        rotary = getattr(model.base_model, architecture.rotary_name(model.base_model))
        _scale_frequencies(rotary, layout.scaled_frequencies, tensors[ROPE_FACTORS].data)
    return install(model, weights)


def _weights(model: Any) -> Iterator[_Weight]:
    for name, tensor in model.state_dict().items():
        path, _, attribute = name.rpartition(".")
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        if attribute == "gate_up_proj":  # transformers joins two of the experts' matrices, and a file does not
            experts, double_width, hidden = tensor.shape
            yield _Weight(f"{path}.gate", (experts, double_width // 2, hidden), is_matrix=True)
            yield _Weight(f"{path}.up", (experts, double_width // 2, hidden), is_matrix=True)
        elif attribute == "down_proj":
            yield _Weight(f"{path}.down", tuple(tensor.shape), is_matrix=True)
        else:
            is_matrix = attribute == "weight" and isinstance(model.get_submodule(path), nn.Linear | nn.Embedding)
            yield _Weight(name, tuple(tensor.shape), is_matrix)


def name_in_file(name: str, architecture: Architecture, layout: GGUFLayout) -> str:
    """The name that a file gives to one of the model's tensors."""
    in_layer = _LAYER_TENSOR.fullmatch(name)
    if in_layer is None:
        outside_layers = {
            "model.embed_tokens.weight": "token_embd.weight",
            f"model.{architecture.final_norm}.weight": f"{layout.final_norm}.weight",
            "lm_head.weight": "output.weight",
        }
        return outside_layers[name]
    index, path = in_layer.groups()
    if path in layout.layer_tensors:
        return f"blk.{index}.{layout.layer_tensors[path]}"
    module, _, attribute = path.rpartition(".")
    return f"blk.{index}.{layout.layer_tensors[module]}.{attribute}"


def _check_tensors(header: Header, needed: dict[str, _Weight], head_dim: int) -> None:
    """The file must have the needed tensors, in their shapes and in types that we can read, and no others."""
    if ROPE_FACTORS in header.tensors:
        needed = needed | {ROPE_FACTORS: _Weight(ROPE_FACTORS, (head_dim // 2,), is_matrix=False)}
    unknown = header.tensors.keys() - needed.keys()
    if unknown:
        raise unsupported(f"the tensor {min(unknown)!r}")
    for name, weight in needed.items():
        stored = header.tensors.get(name)
        if stored is None or stored.shape != weight.stored_shape:
            actual = stored.shape if stored else "missing"
            raise damaged(f"{name} is {actual}, and by its metadata should be {weight.stored_shape}")
        if not (is_float(stored) or (weight.is_matrix and can_read(stored))):
            raise GGUFError(f"{name} is in {stored.type.name}, which can't be read. Use a Q4_0, Q8_0 or Q4_K_M file.")


def _deinterleaving_order(rows: int, head_dim: int) -> Tensor:
    """For each of transformers' rows, the row of a file in which the dimensions of a rotary pair are neighbours."""
    return torch.arange(rows).view(-1, head_dim // 2, 2).mT.flatten()


def _value(stored_name: str, tensor: MappedTensor, weight: _Weight, order: Tensor | None) -> Tensor | Blocks:
    if stored_name.endswith("norm.weight") and not tensor.data.any():
        # An unfinished download may have its full size, with zeros for what is missing. No trained norm is all zeros.
        raise damaged(f"{stored_name} has only zeros, as in a download that has not finished")
    if tensor.format.quantized:
        return Blocks(tensor.format.name, tensor.data, weight.shape[-1], order=order)
    values = tensor.data if order is None else tensor.data[order]
    return values if weight.is_matrix else _finite_copy(stored_name, values).view(weight.shape)


def _scale_frequencies(rotary: Any, buffer_name: str, factors: Tensor) -> None:
    if not hasattr(rotary, buffer_name):
        raise unsupported(f"{ROPE_FACTORS} but no layer that it applies to")
    frequencies = _finite_copy(ROPE_FACTORS, getattr(rotary, buffer_name) / factors)
    # An exact zero keeps denormal numbers, which are slow, out of the rotation.
    setattr(rotary, buffer_name, frequencies.masked_fill(factors > _STOPPING_FACTOR, 0))


def _finite_copy(stored_name: str, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise damaged(f"{stored_name} is not finite")
    return values.to(torch.float32, copy=True)
