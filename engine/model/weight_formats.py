"""The formats in which a matrix's weights can be held, each as one row of traits.

A format cuts each row of a matrix into blocks of a fixed number of weights. The native engine has the same table in
`csrc/formats.h`, and a test checks that the two agree. docs/native.md says how to add a format.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 32
"""The number of inputs that share one scale when they are rounded to 8 bits. Every block size is a multiple of it."""


@dataclass(frozen=True)
class WeightFormat:
    """What the loaders, the reference and the native engine need to know about a format."""

    name: str
    native_id: int  # Its number in the `Format` of `csrc/weights.h`.
    block_bytes: int
    block_size: int = GROUP  # The number of weights in a block.
    gguf_type: str | None = None  # The name of the GGUF type with the same bytes.
    dtype: torch.dtype | None = None  # The dtype of a format whose blocks are plain floats.
    decode: Callable[[Tensor], Tensor] | None = None  # Turns quantised [..., block_bytes] into fp32 [..., block_size].
    to_q8_0: Callable[[Tensor], Tensor] | None = None  # Turns blocks into Q8_0's, where that changes no value.
    precision: str | None = None  # The value of `quantize=` that rounds a backbone to this format.

    @property
    def quantized(self) -> bool:
        return self.decode is not None

    def row_shape(self, inputs: int) -> tuple[int, int]:
        """The shape [blocks, block_bytes] of one stored row, whose last block may be padded."""
        return -(-inputs // self.block_size), self.block_bytes


def _header(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    """The 16 bits with which each block starts."""
    return blocks[..., :2].contiguous().view(dtype)


def _nibbles(blocks: Tensor) -> Tensor:
    """The 4-bit codes behind the header, in order. Byte i holds the codes of inputs i and i + 16."""
    pairs = blocks[..., 2:]
    return torch.cat([pairs & 15, pairs >> 4], dim=-1)


def _decode_q8_0(blocks: Tensor) -> Tensor:
    """A block is an fp16 scale and 32 signed bytes."""
    return blocks[..., 2:].view(torch.int8) * _header(blocks, torch.float16).float()


def _decode_q4_0(blocks: Tensor) -> Tensor:
    """A block is an fp16 scale and 32 nibbles, of which 8 stands for zero."""
    return (_nibbles(blocks).float() - 8) * _header(blocks, torch.float16).float()


def _q4_0_to_q8_0(blocks: Tensor) -> Tensor:
    return torch.cat([blocks[..., :2], _nibbles(blocks) - 8], dim=-1)


def _decode_int4(blocks: Tensor) -> Tensor:
    """A block is Q4_0's, but its header has a 5-bit exponent, a 5-bit fraction, and a 6-bit zero point in quarters."""
    header = _header(blocks, torch.uint16).int()
    least_exponent = 103  # As fp32 stores it, so the smallest scale is 2^-24.
    scale = (((header >> 6) << 18) + (least_exponent << 23)).view(torch.float32)
    zero_point = (header & 63) / 4
    return (_nibbles(blocks).float() - zero_point) * scale


F32 = WeightFormat("f32", 0, block_bytes=128, gguf_type="F32", dtype=torch.float32)
F16 = WeightFormat("f16", 1, block_bytes=64, gguf_type="F16", dtype=torch.float16)
BF16 = WeightFormat("bf16", 2, block_bytes=64, gguf_type="BF16", dtype=torch.bfloat16)
BF12 = WeightFormat("bf12", 3, block_bytes=48)  # It exists only inside the native engine, which makes it from BF16.
Q8_0 = WeightFormat("q8_0", 4, block_bytes=34, gguf_type="Q8_0", decode=_decode_q8_0, precision="int8")
Q4_0 = WeightFormat("q4_0", 5, block_bytes=18, gguf_type="Q4_0", decode=_decode_q4_0, to_q8_0=_q4_0_to_q8_0)
INT4 = WeightFormat("int4", 6, block_bytes=18, decode=_decode_int4, precision="int4")

FORMATS = {format.name: format for format in (F32, F16, BF16, BF12, Q8_0, Q4_0, INT4)}
GGUF_FORMATS = {format.gguf_type: format for format in FORMATS.values() if format.gguf_type}
"""The GGUF types that run as they are stored, by their names in GGUF."""
PRECISIONS = {format.precision: format for format in FORMATS.values() if format.precision}
"""The values that `quantize=` takes, and the format to which each rounds."""
