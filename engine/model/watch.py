"""Noticing that a model's weights have changed, so that no packed or fused copy of them goes stale."""

from collections import defaultdict

import torch
from torch import Tensor, nn

SAMPLED_VALUES = 64
"""This many values from the middle of each weight are compared from one call to the next."""


class WeightWatch:
    """Gives a model's weights a signature, which changes when one is replaced, moved or written to.

    An identity that was recorded at loading could not do this: `model.backbone` is the user's to change, and torch
    has no hook for that. So each call walks the modules. torch counts the writes to a tensor, but not those through
    `.data`, which is how peft merges a LoRA and how some optimisers step. So a sample of the values counts too.
    """

    def __init__(self) -> None:
        self._structure: int | None = None
        self._samples: list[list[Tensor]] = []  # for each device, views of the weights' bytes

    def signature(self, model: nn.Module) -> int:
        modules = list(model.modules())
        weights = _resident_weights(modules)
        structure = hash((*map(id, modules), *map(_identity, weights)))
        if structure != self._structure:
            self._structure = structure
            self._samples = _samples_by_device(weights)
        values = [torch.cat(samples).cpu().numpy().tobytes() for samples in self._samples]
        return hash((structure, *values))


def _resident_weights(modules: list[nn.Module]) -> list[Tensor]:
    """Return the parameters, or none if the model is offloaded: those come and go by design, and are never copied."""
    if any("_hf_hook" in vars(module) for module in modules):
        return []
    return [weight for module in modules for weight in module._parameters.values() if weight is not None]


def _identity(weight: Tensor) -> tuple[int, torch.dtype, int]:
    write_count = 0 if weight.is_inference() else weight._version
    return weight.data_ptr(), weight.dtype, write_count


def _samples_by_device(weights: list[Tensor]) -> list[list[Tensor]]:
    samples = defaultdict(list)
    for weight in weights:
        if type(weight) is not nn.Parameter or weight.is_meta:  # another library's tensor, which no backend copies
            continue
        values = weight.detach()
        while values.ndim > 1 and not values.is_contiguous():  # flattening it would make a copy, and not a view
            values = values[len(values) // 2]
        if values.is_contiguous():
            middle = values.numel() // 2
            samples[weight.device].append(values.view(-1)[middle : middle + SAMPLED_VALUES].view(torch.uint8))
    return list(samples.values())
