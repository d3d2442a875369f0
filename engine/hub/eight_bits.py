"""Storing an adapter's matrices in one byte a weight.

Each row's scale is a power of two, so that bf16 holds the stored values exactly.
"""

import torch
from torch import Tensor

SCALE = ".scale"
"""The suffix that names a matrix's scales."""
_LARGEST_CODE = 127
_SMALLEST_SCALE = 2.0**-100  # for a row of zeros


def _scales(matrix: Tensor) -> Tensor:
    """Return for each row the least power of two that brings it within ±127, as [rows, 1]."""
    largest = matrix.float().abs().amax(dim=1, keepdim=True)
    exact_scales = (largest.double() / _LARGEST_CODE).clamp_min(_SMALLEST_SCALE)
    return exact_scales.log2().ceil().exp2().float()


def rounded(matrix: Tensor) -> Tensor:
    """Return the nearest values that `to_bytes` can store, in bf16."""
    scales = _scales(matrix)
    return ((matrix / scales).round() * scales).bfloat16()


def to_bytes(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn every matrix that loses nothing by it into int8, with its scales beside it."""
    stored = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bfloat16 and tensor.ndim == 2 and torch.equal(rounded(tensor), tensor):
            scales = _scales(tensor)
            stored[name] = (tensor / scales).to(torch.int8)
            stored[name + SCALE] = scales.bfloat16()
    return stored


def from_bytes(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo `to_bytes`. Scales that fit no matrix stay, so that the check of shapes can name them."""
    tensors = dict(stored)
    for name, tensor in stored.items():
        scales = stored.get(name + SCALE)
        is_byte_matrix = tensor.dtype == torch.int8 and tensor.ndim == 2
        if is_byte_matrix and scales is not None and scales.shape == (len(tensor), 1):
            tensors[name] = tensor.bfloat16() * scales.bfloat16()
            del tensors[name + SCALE]
    return tensors
