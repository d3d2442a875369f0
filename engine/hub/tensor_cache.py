"""Tensors that are slow to make, kept in the disk cache and mapped from there, so that they take no memory at rest."""

import mmap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..backends.native.backend import NativeBackend
from ..backends.native.build import working_kernels
from ..backends.native.kernels import Kernels
from ..disk_cache import MIN_CACHED_PARAMETERS, Entry
from ..model.backbone import Backbone
from ..model.memory import ALIGNMENT, MappedFiles, trim_heap


def cached_tensors(
    entry: Entry | None, kernels: Kernels, size: int, make: Callable[[], Iterator[tuple[str, Tensor]]]
) -> dict[str, Tensor]:
    """What `make` yields, which is about `size` bytes. They go to the disk one by one, or else stay in memory."""
    if entry is None:
        return dict(make())
    index: list[Any] = []

    def pieces() -> Iterator[Any]:
        for name, tensor in make():
            index.append([name, str(tensor.dtype).removeprefix("torch."), tensor.shape, kernels.checksum(tensor)])
            yield tensor.contiguous().view(-1).view(torch.uint8).numpy()
            yield bytes(-tensor.nbytes % ALIGNMENT)

    return _read(entry, kernels) or (entry.write(index, pieces(), size) and _read(entry, kernels)) or dict(make())


def map_converted(model: Any, label: str, identity: Any) -> None:
    """Loading copies the weights that it widens, and the experts that it stacks. Put mapped ones in their place, where
    the native engine will decode from a packed copy and never read them."""
    backbone, files = Backbone(model), MappedFiles()
    if not (backbone.large and files.mappings) or NativeBackend.obstacle(backbone):
        return
    copies = {name: one for name, one in model.named_parameters() if one.ndim > 1 and not files.find(one)}
    size, build = sum(one.nbytes for one in copies.values()), working_kernels()
    if size < MIN_CACHED_PARAMETERS or not build:
        return
    entry = Entry("converted", label, identity, [(name, one.dtype, one.shape) for name, one in copies.items()])
    mapped = cached_tensors(entry, build, size, lambda: ((name, one.data) for name, one in copies.items()))
    for name, weight in copies.items():
        weight.data = mapped[name]
    trim_heap()


def _read(entry: Entry, kernels: Kernels) -> dict[str, Tensor]:
    """Nothing, unless all are whole."""
    index, found, at = entry.read() or [], {}, 0
    try:
        with entry.payload.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        files = MappedFiles()
        for name, dtype, shape, checksum in index:
            count = torch.Size(shape).numel()
            tensor = found[name] = torch.frombuffer(memory, dtype=getattr(torch, dtype), count=count, offset=at).view(
                shape
            )
            at += tensor.nbytes + -tensor.nbytes % ALIGNMENT
            if kernels.checksum(tensor) != checksum:
                return {}
            files.release([tensor])
    except (OSError, ValueError):  # missing, or cut short
        return {}
    return found
