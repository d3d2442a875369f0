"""Which of a backbone's tensors `quantize=` rounds, and which of those the native engine reads side by side."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..architectures.plans import AttentionPlan, ExpertsPlan
from ..architectures.registry import find_architecture

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Group(NamedTuple):
    """Matrices that read the same input, by the names that `install` takes."""

    names: tuple[str, ...]
    gated: bool = False


class Inventory:
    """The tensors that a `skeleton` needs. A mixture's matrices have the shape [experts, outputs, inputs]."""

    def __init__(self, model: Any) -> None:
        self.matrices: dict[str, torch.Size] = {}
        self.unrounded: dict[str, torch.Size] = {}  # These are the small tensors, such as norms and biases.
        for name, tensor in model.state_dict().items():
            if not (name == HEAD and model.config.tie_word_embeddings):
                self._add(model, name, tensor.shape)

        joined = {name: group for group in _side_by_side(model.config) for name in group.names}
        self.groups = list(dict.fromkeys(joined.get(name, Group((name,))) for name in self.matrices))

    def _add(self, model: Any, name: str, shape: torch.Size) -> None:
        path, _, attribute = name.rpartition(".")
        if attribute == "gate_up_proj":  # transformers joins two of the experts' matrices.
            experts, joined_outputs, inputs = shape
            for part in ("gate", "up"):
                self.matrices[f"{path}.{part}"] = torch.Size([experts, joined_outputs // 2, inputs])
        elif attribute == "down_proj":
            self.matrices[f"{path}.down"] = shape
        elif attribute == "weight" and isinstance(model.get_submodule(path), nn.Linear | nn.Embedding):
            self.matrices[name] = shape
        else:
            self.unrounded[name] = shape


def _side_by_side(config: Any) -> Iterator[Group]:
    """Yield the groups of more than one matrix, as `describe` makes them."""
    architecture = find_architecture(config)
    assert architecture is not None
    for index in range(config.num_hidden_layers):
        plan = architecture.layer(config, index)
        mixer = plan.mixer
        if isinstance(mixer, AttentionPlan):
            path = f"model.layers.{index}.{mixer.module}"
            yield Group(tuple(f"{path}.{name}.weight" for name in (mixer.query, mixer.key, mixer.value)))
        block = plan.feed_forward
        path = f"model.layers.{index}.{block.module}"
        if isinstance(block, ExpertsPlan):
            yield Group((f"{path}.{block.experts}.gate", f"{path}.{block.experts}.up"), gated=True)
        else:
            yield Group((f"{path}.{block.gate}.weight", f"{path}.{block.up}.weight"), gated=True)
