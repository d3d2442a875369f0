"""Mapping a GGUF file's tensors into memory.

A type that the native engine can't run is converted to Q8_0 once, and then mapped from the disk cache.
"""

import logging
import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from ..backends.native.build import working_kernels
from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, file_identity, label_with
from ..extras import require
from ..model.weight_formats import GGUF_FORMATS, Q8_0, WeightFormat
from .gguf_file import Header, StoredTensor, damaged
from .gguf_types import TensorType
from .tensor_cache import cached_tensors

logger = logging.getLogger("diffusion_lfm")

_RECIPE = 1
"""Raise this number when a change to the conversion should replace what is on disk."""
_WEIGHTS_PER_STEP = 1 << 16
"""How many weights are converted at a time. So few stay in the CPU's cache."""
_EXACT_IN_Q8_0 = ("IQ4_NL",)
"""Types whose blocks have 32 weights, begin with an fp16 scale, and have codes that fit in a byte."""
_LARGEST_CODE = 127


class MappedTensor(NamedTuple):
    format: WeightFormat
    data: Tensor  # floats in the tensor's shape, or bytes as [..., outputs, blocks, block_bytes]


def is_float(stored: StoredTensor) -> bool:
    format = GGUF_FORMATS.get(stored.type.name)
    return format is not None and not format.quantized


def can_read(stored: StoredTensor) -> bool:
    """Whether a tensor runs as it is stored, or the `gguf` package can decode it."""
    if stored.type.name in GGUF_FORMATS:
        return True
    gguf = require("gguf", "gguf")
    try:
        gguf.dequantize(np.zeros((1, stored.type.block_bytes), np.uint8), stored.type)
    except NotImplementedError:
        return False
    return True


def map_tensors(header: Header, label: str) -> dict[str, MappedTensor]:
    """Give every tensor in a format that the engine runs. Each takes memory only while it is read."""
    files = {path: _map_file(path) for path in {stored.path for stored in header.tensors.values()}}
    mapped = {}
    to_convert = {}
    for name, stored in header.tensors.items():
        if stored.type.name in GGUF_FORMATS:
            mapped[name] = _view(files[stored.path], stored)
        else:
            to_convert[name] = stored
    if to_convert:
        for name, blocks in _converted(to_convert, label).items():
            mapped[name] = MappedTensor(Q8_0, blocks)
    return mapped


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _shape_in_blocks(stored: StoredTensor, format: WeightFormat) -> tuple[int, ...]:
    return (*stored.shape[:-1], *format.row_shape(stored.shape[-1]))


def _view(file: mmap.mmap, stored: StoredTensor) -> MappedTensor:
    format = GGUF_FORMATS[stored.type.name]
    # Each tensor has a storage of its own, or pickling would write the whole file once for every tensor.
    data = torch.frombuffer(file, dtype=torch.uint8, count=stored.size, offset=stored.start)
    if format.dtype is None:
        return MappedTensor(format, data.view(_shape_in_blocks(stored, format)))
    return MappedTensor(format, data.view(format.dtype).view(stored.shape))


def _converted(tensors: dict[str, StoredTensor], label: str) -> dict[str, Tensor]:
    """These tensors in Q8_0. They stay in memory if they are few, or if there is no engine to check a stored copy."""

    def convert_all() -> Iterator[tuple[str, Tensor]]:
        types = ", ".join(sorted({stored.type.name for stored in tensors.values()}))
        logger.info("Converting the matrices in %s to 8 bits.", types)
        for name, stored in tqdm(tensors.items(), desc="Converting to 8 bits", leave=False):
            yield name, _convert(stored)

    size = sum(math.prod(_shape_in_blocks(stored, Q8_0)) for stored in tensors.values())
    kernels = working_kernels() if size >= MIN_CACHED_PARAMETERS else None
    if kernels is None:
        return dict(convert_all())
    files = sorted({file_identity(stored.path) for stored in tensors.values()})
    entry = Entry("converted", label_with(label, Q8_0.gguf_type), files, sorted(tensors), _RECIPE)
    return cached_tensors(entry, kernels, size, convert_all)


def _convert(stored: StoredTensor) -> Tensor:
    converted = torch.empty(_shape_in_blocks(stored, Q8_0), dtype=torch.uint8, device="cpu")
    with stored.path.open("rb") as file:
        file.seek(stored.start)
        for piece in converted.view(-1, Q8_0.block_bytes).split(_WEIGHTS_PER_STEP // Q8_0.block_size):
            stored_blocks = len(piece) * Q8_0.block_size // stored.type.block_size
            content = bytearray(file.read(stored_blocks * stored.type.block_bytes))
            piece.copy_(_to_q8_0(np.frombuffer(content, np.uint8).reshape(stored_blocks, -1), stored.type))
    return converted


def _to_q8_0(blocks: np.ndarray, tensor_type: TensorType) -> Tensor:
    with np.errstate(all="ignore"):  # a damaged scale is reported below
        decoded = require("gguf", "gguf").dequantize(blocks.reshape(-1), tensor_type)
    values = torch.from_numpy(decoded).view(-1, Q8_0.block_size)
    if tensor_type.name in _EXACT_IN_Q8_0:
        scales = torch.from_numpy(blocks[:, :2].copy()).view(torch.float16)
    else:
        scales = (values.abs().amax(dim=1, keepdim=True) / _LARGEST_CODE).half()
    if not scales.isfinite().all():
        raise damaged("it has weights that are not finite")
    divisors = scales.masked_fill(scales == 0, 1).float()
    codes = (values / divisors).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE).to(torch.int8)
    return torch.cat([scales.view(torch.int8), codes], dim=1).view(torch.uint8)
