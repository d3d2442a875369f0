"""How many of a backbone's weights decoding holds, and how many it reads in a pass."""

from typing import Any

from torch import Tensor

from ...engine.architectures.registry import language_model


def _decoder_weights(backbone: Any) -> set[Tensor]:
    """Return the language model's weights, which leaves out a vision encoder's."""
    return {*language_model(backbone).parameters(), *backbone.get_output_embeddings().parameters()}


def decoder_parameters(backbone: Any) -> int:
    return sum(weight.numel() for weight in _decoder_weights(backbone))


def decoder_bytes(backbone: Any) -> int:
    vision_weights = set(backbone.parameters()) - _decoder_weights(backbone)
    return backbone.get_memory_footprint() - sum(weight.nbytes for weight in vision_weights)


def pass_bytes(backbone: Any, bytes_per_weight: float) -> float:
    """Return the bytes that a pass over one token reads. Of a mixture's experts, only the chosen ones count."""
    config = backbone.config
    decoder_weights = _decoder_weights(backbone)
    count = 0.0
    for name, weight in backbone.named_parameters():
        only_looked_up = weight is backbone.get_input_embeddings().weight and not config.tie_word_embeddings
        if weight not in decoder_weights or only_looked_up:
            continue
        share = config.num_experts_per_tok / config.num_experts if ".experts." in name else 1
        count += weight.numel() * share
    return count * bytes_per_weight
