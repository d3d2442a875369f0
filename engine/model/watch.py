"""Noticing that a model's weights have changed, so that no packed or fused copy of them goes stale."""

import mmap
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

SAMPLED_VALUES = 64
"""This many values from the middle of each weight are compared from one call to the next."""

_PAGE_TABLE = Path("/proc/self/pagemap")
_ENTRY_BYTES = 8
_PRESENT_OR_SWAPPED = 0b11 << 62
_OF_A_FILE = 1 << 61


class _Sample(NamedTuple):
    values: Tensor  # a view of the weight, as bytes
    page: int | None  # its page of this process's private memory, if it lies there


class WeightWatch:
    """Gives a model's weights a signature, which changes when one is replaced, moved or written to.

    An identity that was recorded at loading could not do this: `model.backbone` is the user's to change, and torch
    has no hook for that. So each call walks the modules. torch counts the writes to a tensor, but not those through
    `.data`, which is how peft merges a LoRA and how some optimisers step. So a sample of the values counts too.
    """

    def __init__(self) -> None:
        self._structure: int | None = None
        self._samples: list[_Sample] = []

    def signature(self, model: nn.Module) -> int:
        modules = list(model.modules())
        weights = _resident_weights(modules)
        structure = hash((*map(id, modules), *map(_identity, weights)))
        if structure != self._structure:
            self._structure = structure
            self._samples = [sample for sample in map(_sample, weights) if sample]
        by_device = defaultdict(list)
        for sample in _possibly_written(self._samples):
            by_device[sample.values.device].append(sample.values)
        contents = [torch.cat(views).cpu().numpy().tobytes() for views in by_device.values()]
        return hash((structure, *contents))


def _resident_weights(modules: list[nn.Module]) -> list[Tensor]:
    """Return the parameters, or none if the model is offloaded: those come and go by design, and are never copied."""
    if any("_hf_hook" in vars(module) for module in modules):
        return []
    return [weight for module in modules for weight in module._parameters.values() if weight is not None]


def _identity(weight: Tensor) -> tuple[int, torch.dtype, int]:
    write_count = 0 if weight.is_inference() else weight._version
    return weight.data_ptr(), weight.dtype, write_count


def _sample(weight: Tensor) -> _Sample | None:
    if type(weight) is not nn.Parameter or weight.is_meta:  # another library's tensor, which no backend copies
        return None
    values = weight.detach()
    while not values.is_contiguous():  # flattening it would make a copy, and not a view
        values = values[len(values) // 2]
    middle = values.numel() // 2
    values = values.flatten()[middle : middle + SAMPLED_VALUES]
    is_private = values.is_cpu and not values.is_shared()
    return _Sample(values.view(torch.uint8), values.data_ptr() // mmap.PAGESIZE if is_private else None)


def _possibly_written(samples: list[_Sample]) -> list[_Sample]:
    """Leave out the samples that Linux says are still as their file has them.

    Reading those would bring the original weights back into memory, beside the packed copy that replaces them.
    """
    if not os.access(_PAGE_TABLE, os.R_OK):
        return samples
    with _PAGE_TABLE.open("rb", buffering=0) as page_table:
        return [sample for sample in samples if sample.page is None or _is_written(page_table.fileno(), sample.page)]


def _is_written(page_table: int, page: int) -> bool:
    """A write to a privately mapped file gives the process a page of its own, which no longer belongs to the file."""
    entry = int.from_bytes(os.pread(page_table, _ENTRY_BYTES, page * _ENTRY_BYTES), sys.byteorder)
    return bool(entry & _PRESENT_OR_SWAPPED) and not entry & _OF_A_FILE
