"""Mapping a GGUF file's tensors into memory. A type that the native engine can't run is first converted to Q8_0."""

import mmap
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from ..extras import require
from ..model.weight_formats import GGUF_FORMATS, Q8_0, WeightFormat
from .gguf_file import GGUFError, Header, StoredTensor, damaged

_WEIGHTS_PER_STEP = 1 << 16
"""How many weights are converted at a time. So few stay in the CPU's cache."""
_EXACT_IN_Q8_0 = ("Q5_0", "IQ4_NL")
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
    _, block_bytes = gguf.GGML_QUANT_SIZES[stored.type]
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), stored.type)
    except NotImplementedError:
        return False
    return True


def map_tensors(header: Header) -> dict[str, MappedTensor]:
    """Converted tensors go to a temporary file, so that they too take memory only while they are read."""
    as_stored = {name: stored for name, stored in header.tensors.items() if stored.type.name in GGUF_FORMATS}
    to_convert = {name: stored for name, stored in header.tensors.items() if name not in as_stored}
    with header.path.open("rb") as file:
        tensors = _map(file, as_stored)
        if to_convert:
            with tempfile.TemporaryFile() as scratch:
                tensors |= _map(scratch, _convert(file, to_convert, scratch))
    return tensors


def _map(file: IO[bytes], tensors: dict[str, StoredTensor]) -> dict[str, MappedTensor]:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    mapped = {}
    for name, stored in tensors.items():
        format = GGUF_FORMATS[stored.type.name]
        # Each tensor has a storage of its own, or pickling would write the whole file once for every tensor.
        data = torch.frombuffer(memory, dtype=torch.uint8, count=stored.size, offset=stored.start)
        if format.dtype is None:
            data = data.view(*stored.shape[:-1], *format.row_shape(stored.shape[-1]))
        else:
            data = data.view(format.dtype).view(stored.shape)
        mapped[name] = MappedTensor(format, data)
    return mapped


def _convert(file: IO[bytes], tensors: dict[str, StoredTensor], scratch: IO[bytes]) -> dict[str, StoredTensor]:
    """Write the tensors to `scratch` in Q8_0, and return where they lie there."""
    q8_0 = require("gguf", "gguf").GGMLQuantizationType[Q8_0.gguf_type]
    converted = {}
    for name, stored in tqdm(tensors.items(), desc="Converting to 8 bits"):
        start = scratch.tell()
        try:
            scratch.writelines(_pieces_in_q8_0(file, stored))
            scratch.flush()
        except OSError as error:
            raise GGUFError(
                f"Its copy in 8 bits can't be written to {tempfile.gettempdir()} ({error}). "
                "Set TMPDIR to a folder with room, or use a Q4_0 or Q8_0 file, which needs no copy."
            ) from error
        converted[name] = StoredTensor(q8_0, stored.shape, start, scratch.tell() - start)
    return converted


def _pieces_in_q8_0(file: IO[bytes], stored: StoredTensor) -> Iterator[bytes]:
    block_size, block_bytes = require("gguf", "gguf").GGML_QUANT_SIZES[stored.type]
    step = _WEIGHTS_PER_STEP // block_size * block_bytes
    file.seek(stored.start)
    for done in range(0, stored.size, step):
        content = bytearray(file.read(min(step, stored.size - done)))
        yield _to_q8_0(np.frombuffer(content, np.uint8).reshape(-1, block_bytes), stored.type)


def _to_q8_0(blocks: np.ndarray, tensor_type: Any) -> bytes:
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
    return torch.cat([scales.view(torch.int8), codes], dim=1).numpy().tobytes()
