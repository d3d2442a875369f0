"""Tensors that are slow to make, kept in the disk cache and mapped from there, so that they take no memory at rest."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.native.backend import NativeBackend
from ..backends.native.build import working_kernels
from ..backends.native.kernels import Kernels
from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, label_with
from ..model.backbone import Backbone
from ..model.memory import ALIGNMENT, MappedFiles, map_file, trim_heap

logger = logging.getLogger("diffusion_lfm")

NamedTensors = Iterator[tuple[str, Tensor]]


class _StoredTensor(NamedTuple):
    """One row of an entry's index. The tensors lie in its payload in the same order, each padded to `ALIGNMENT`."""

    name: str
    dtype: str
    shape: list[int]
    checksum: int


def cached_tensors(
    entry: Entry | None, kernels: Kernels, size: int, make: Callable[[], NamedTensors]
) -> dict[str, Tensor]:
    """Return what `make` yields, which takes about `size` bytes, from the `entry` if that has it.

    New tensors go to the disk one by one. If the disk does not take them, they are made again and stay in memory.
    """
    if entry is None:
        return dict(make())
    tensors = _read(entry, kernels)
    if not tensors and _write(entry, kernels, size, make()):
        tensors = _read(entry, kernels)
    return tensors or dict(make())


def map_converted(model: Any, label: str, identity: Any) -> None:
    """Replace the matrices that loading had to copy, such as widened ones and stacked experts, by mapped ones.

    This is only done where the native engine will decode from its packed copy, and so never read them.
    """
    backbone = Backbone(model)
    mapped_files = MappedFiles()
    if not (backbone.large and mapped_files.mappings) or NativeBackend.obstacle(backbone):
        return
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
    copies = {name: weight for name, weight in matrices.items() if not mapped_files.find(weight)}
    size = sum(weight.nbytes for weight in copies.values())
    kernels = working_kernels()
    if size < MIN_CACHED_PARAMETERS or not kernels:
        return
    layout = [(name, weight.dtype, weight.shape) for name, weight in copies.items()]

    def copied_tensors() -> NamedTensors:
        logger.info("Moving the weights that loading has converted to the disk.")
        yield from ((name, weight.data) for name, weight in copies.items())

    entry = Entry("converted", label_with(label, model.dtype), identity, layout)
    mapped = cached_tensors(entry, kernels, size, copied_tensors)
    for name, weight in copies.items():
        weight.data = mapped[name]
    trim_heap()


def _padding(tensor: Tensor) -> int:
    return -tensor.nbytes % ALIGNMENT


def _write(entry: Entry, kernels: Kernels, size: int, tensors: NamedTensors) -> bool:
    index: list[_StoredTensor] = []

    def payload() -> Iterator[Any]:
        for name, tensor in tensors:
            dtype = str(tensor.dtype).removeprefix("torch.")
            index.append(_StoredTensor(name, dtype, list(tensor.shape), kernels.checksum(tensor)))
            yield tensor.contiguous().view(-1).view(torch.uint8).numpy()
            yield bytes(_padding(tensor))

    return entry.write(index, payload(), size)


def _read(entry: Entry, kernels: Kernels) -> dict[str, Tensor]:
    """Map the entry's tensors. The result is empty unless all of them are whole."""
    index = [_StoredTensor(*row) for row in entry.read() or []]
    try:
        payload = map_file(entry.payload)
    except (OSError, ValueError):  # The payload is missing or empty.
        return {}
    tensors = {}
    offset = 0
    mapped_files = MappedFiles()
    for stored in index:
        dtype = getattr(torch, stored.dtype)
        size = math.prod(stored.shape) * dtype.itemsize
        content = payload[offset : offset + size]
        if len(content) != size or kernels.checksum(content) != stored.checksum:
            return {}
        mapped_files.release([content])
        # Each tensor has a storage of its own, or copying one would copy the whole file.
        tensors[stored.name] = torch.from_numpy(content.numpy()).view(dtype).view(stored.shape)
        offset += size + _padding(content)
    return tensors
