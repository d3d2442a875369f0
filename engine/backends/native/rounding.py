"""Rounding a matrix to a quantised format, with the native engine's search for the best scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.weight_formats import FORMATS
from .kernels import Kernels

PIECE = 1 << 22
"""The most weights that are widened to fp32 at a time."""


def round_matrix(
    kernels: Kernels, weight: Tensor, kind: str, gain: Tensor | None = None, importance: Tensor | None = None
) -> Tensor:
    """Round a matrix [outputs, inputs] to the `data` of `Blocks` of this `kind` and with this `gain`.

    `importance` is the mean square of each input, which is how much an error in that input's weights costs.
    """
    format = FORMATS[kind]
    if format.precision is None:
        raise ValueError(f"The native engine can't round weights to {kind}.")
    outputs, inputs = weight.shape
    row_blocks, block_bytes = format.row_shape(inputs)
    padding = -inputs % format.block_size

    costs = weight.new_ones(inputs, dtype=torch.float32) if importance is None else importance.float().reshape(inputs)
    if gain is not None:
        costs = costs * gain**2
    costs = F.pad(costs / costs.mean(), (0, padding)).float()

    data = weight.new_empty(outputs, row_blocks, block_bytes, dtype=torch.uint8)
    step = max(PIECE // inputs, 1)
    for rows, blocks in zip(weight.detach().split(step), data.split(step), strict=True):
        values = rows.float() if gain is None else rows / gain
        if padding:
            values = F.pad(values, (0, padding))
        values = values.float().contiguous()
        if not values.sum().isfinite():
            raise ValueError("The backbone has weights that are not finite. Download or copy it again.")
        kernels.call(
            "quantize", format.native_id, values.data_ptr(), costs.data_ptr(), len(rows), row_blocks, blocks.data_ptr()
        )
    return data
