"""Building a transformers model around tensors that lie elsewhere, such as in a mapped file, without copying them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ..architectures.registry import find_architecture, fix_config
from ..model.narrow import NarrowEmbedding, NarrowLinear
from ..model.quantized import Blocks, QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from ..model.stacked import StackedMatrices
from .lora import refuse_adapter

EXPERT_PARTS = ("gate", "up", "down")


def skeleton(config: Any, **options: Any) -> Any:
    """A causal LM of a described architecture in fp32, whose weights take no memory until `install` gives them."""
    architecture = find_architecture(fix_config(config))
    assert architecture is not None
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    # No file stores the rotary frequencies, so their module is built again on a real device.
    decoder = model.base_model
    rotary_name = architecture.rotary_name(decoder)
    rotary_class = type(getattr(decoder, rotary_name))
    setattr(decoder, rotary_name, rotary_class(model.config))
    return model


def install(model: Any, weights: dict[str, Tensor | Blocks]) -> Any:
    """Give a skeleton its weights, by their names in the model.

    A mixture's matrices are named "experts.gate", "experts.up" and "experts.down". A missing head is the embedding.
    """
    weights = {"lm_head.weight": weights["model.embed_tokens.weight"]} | weights
    # In sorted order a bias comes before its weight, so a module that replaces a linear one can take the bias over.
    for name, value in sorted(weights.items()):
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if attribute in EXPERT_PARTS:
            parts = [_expert_matrices(weights[f"{path}.{part}"]) for part in EXPERT_PARTS]
            model.set_submodule(path, QuantizedExperts(*parts))
        elif isinstance(value, Blocks) or value.dtype != torch.float32:
            model.set_submodule(path, _replacement(module, value))
        elif isinstance(getattr(module, attribute), nn.Parameter):
            setattr(module, attribute, nn.Parameter(value))
        else:
            setattr(module, attribute, value)
    if model.config.tie_word_embeddings and type(model.lm_head) is nn.Linear:
        model.tie_weights()
    model.load_adapter = refuse_adapter  # peft knows none of the modules above.
    return model.eval().requires_grad_(False)


def _expert_matrices(matrices: Tensor | Blocks) -> Any:
    return matrices if isinstance(matrices, Blocks) else StackedMatrices(matrices)


def _replacement(module: Any, matrix: Tensor | Blocks) -> nn.Module:
    """What takes the place of an embedding or a linear module whose matrix is not in fp32."""
    if isinstance(module, nn.Embedding):
        return QuantizedEmbedding(matrix) if isinstance(matrix, Blocks) else NarrowEmbedding(matrix)
    return QuantizedLinear(matrix, module.bias) if isinstance(matrix, Blocks) else NarrowLinear(matrix, module.bias)
