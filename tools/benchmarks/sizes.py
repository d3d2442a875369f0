"""How many of a backbone's weights decoding holds, and how many it reads in a pass."""

from typing import Any

from ...engine.architectures.registry import language_model
from ...engine.model.backbone import Backbone, weight_sizes


def decoder_parameters(model: Any) -> int:
    """Count the weights of the layers, the embeddings and the head, however they are held."""
    backbone = Backbone(model)
    in_layers = sum(size for layer in backbone.layers for _, size in weight_sizes(layer))
    tables = 1 if model.config.tie_word_embeddings else 2
    return in_layers + tables * backbone.config.vocab_size * backbone.config.hidden_size


def decoder_bytes(model: Any) -> int:
    """Return the size of the model's tensors, without a vision encoder's."""
    decoder_weights = {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    vision_weights = set(model.parameters()) - decoder_weights
    return model.get_memory_footprint() - sum(weight.nbytes for weight in vision_weights)


def pass_bytes(model: Any, bytes_per_weight: float) -> float:
    """Return the bytes that a pass over one token reads. Of a mixture's experts, only the chosen ones count."""
    return Backbone(model).active_parameters * bytes_per_weight
