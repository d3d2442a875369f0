"""Random matrices in each quantised format, whose weights have a sane size."""

import torch
from diffusion_lfm.engine.model.quantized import Blocks
from diffusion_lfm.engine.model.weight_formats import FORMATS

QUANTIZED_FORMATS = [name for name, format in FORMATS.items() if format.quantized]
EXPONENT_BYTES = {
    "q8_0": {1: 0x18},
    "q4_0": {1: 0x28},
    "int4": {1: 0x90},
    "q5_0": {1: 0x24},
    "q4_k": {1: 0x10, 3: 0x1C},
    "q5_k": {1: 0x0C, 3: 0x1C},
    "q6_k": {209: 0x08},
}
"""For each format, the places in a block of the bytes with its exponents, and values for them."""


def random_blocks(kind, *shape):
    data = torch.randint(256, (*shape[:-1], *FORMATS[kind].row_shape(shape[-1])), dtype=torch.uint8)
    for place, value in EXPONENT_BYTES[kind].items():
        data[..., place] = value
    return Blocks(kind, data, shape[-1])
