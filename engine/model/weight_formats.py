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
    precision: str | None = None  # The value of `quantize=` that rounds a backbone to this format.

    @property
    def quantized(self) -> bool:
        return self.decode is not None

    def row_shape(self, inputs: int) -> tuple[int, int]:
        """The shape [blocks, block_bytes] of one stored row, whose last block may be padded."""
        return -(-inputs // self.block_size), self.block_bytes


def _header(blocks: Tensor, dtype: torch.dtype, start: int = 0) -> Tensor:
    """The 16 bits at each block's byte number `start`."""
    return blocks[..., start : start + 2].clone(memory_format=torch.contiguous_format).view(dtype)


def _fp16(blocks: Tensor, start: int = 0) -> Tensor:
    return _header(blocks, torch.float16, start).float()


def _bit_fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Cut bytes into fields of `bits` bits. Each `run` of bytes gives its lowest fields first, and so on upwards."""
    runs = data.unflatten(-1, (-1, run))
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.cat(fields, dim=-1).flatten(-2)


def _nibbles(blocks: Tensor) -> Tensor:
    """The 4-bit codes in a block's last 16 bytes, in order. Byte i holds the codes of inputs i and i + 16."""
    return _bit_fields(blocks[..., -16:], bits=4, run=16)


def _decode_q8_0(blocks: Tensor) -> Tensor:
    """A block is an fp16 scale and 32 signed bytes."""
    return blocks[..., 2:].view(torch.int8) * _fp16(blocks)


def _decode_q4_0(blocks: Tensor) -> Tensor:
    """A block is an fp16 scale and 32 nibbles, of which 8 stands for zero."""
    return (_nibbles(blocks).float() - 8) * _fp16(blocks)


def _decode_int4(blocks: Tensor) -> Tensor:
    """A block is Q4_0's, but its header has a 5-bit exponent, a 5-bit fraction, and a 6-bit zero point in quarters."""
    header = _header(blocks, torch.uint16).int()
    least_exponent = 103  # As fp32 stores it, so the smallest scale is 2^-24.
    scale = (((header >> 6) << 18) + (least_exponent << 23)).view(torch.float32)
    zero_point = (header & 63) / 4
    return (_nibbles(blocks).float() - zero_point) * scale


def _decode_q5_0(blocks: Tensor) -> Tensor:
    """A block is an fp16 scale, each code's fifth bit, and Q4_0's nibbles. The code 16 stands for zero."""
    codes = _nibbles(blocks) | _bit_fields(blocks[..., 2:6], bits=1, run=1) << 4
    return (codes.float() - 16) * _fp16(blocks)


def _scale_with_minima(blocks: Tensor, codes: Tensor) -> Tensor:
    """Apply the header of Q4_K or Q5_K: two fp16 factors, and a scale and a minimum of 6 bits for each 32 codes."""
    first_scales, first_minima, nibbles = blocks[..., 4:16].chunk(3, dim=-1)
    # The last four of each have their low bits in `nibbles`, and their top bits above those of the first four.
    scales = torch.cat([first_scales & 63, nibbles & 15 | first_scales >> 6 << 4], dim=-1) * _fp16(blocks)
    minima = torch.cat([first_minima & 63, nibbles >> 4 | first_minima >> 6 << 4], dim=-1) * _fp16(blocks, 2)
    return codes.unflatten(-1, (8, 32)).float().mul_(scales[..., None]).sub_(minima[..., None]).flatten(-2)


def _decode_q4_k(blocks: Tensor) -> Tensor:
    """A block is a header of 16 bytes and 256 nibbles."""
    return _scale_with_minima(blocks, _bit_fields(blocks[..., 16:], bits=4, run=32))


def _decode_q5_k(blocks: Tensor) -> Tensor:
    """A block is Q4_K's, with each code's fifth bit between the header and the nibbles."""
    fifth_bits = _bit_fields(blocks[..., 16:48], bits=1, run=32)
    return _scale_with_minima(blocks, _bit_fields(blocks[..., 48:], bits=4, run=32) | fifth_bits << 4)


def _decode_q6_k(blocks: Tensor) -> Tensor:
    """A block is 256 nibbles, their two top bits, a signed scale for each 16 codes, and the scales' fp16 factor."""
    top_bits = _bit_fields(blocks[..., 128:192], bits=2, run=32)
    codes = _bit_fields(blocks[..., :128], bits=4, run=64) | top_bits << 4
    scales = blocks[..., 192:208].view(torch.int8) * _fp16(blocks, 208)
    return codes.unflatten(-1, (16, 16)).float().sub_(32).mul_(scales[..., None]).flatten(-2)


F32 = WeightFormat("f32", 0, block_bytes=128, gguf_type="F32", dtype=torch.float32)
F16 = WeightFormat("f16", 1, block_bytes=64, gguf_type="F16", dtype=torch.float16)
BF16 = WeightFormat("bf16", 2, block_bytes=64, gguf_type="BF16", dtype=torch.bfloat16)
BF12 = WeightFormat("bf12", 3, block_bytes=48)  # It exists only inside the native engine, which makes it from BF16.
Q8_0 = WeightFormat("q8_0", 4, block_bytes=34, gguf_type="Q8_0", decode=_decode_q8_0, precision="int8")
Q4_0 = WeightFormat("q4_0", 5, block_bytes=18, gguf_type="Q4_0", decode=_decode_q4_0)
INT4 = WeightFormat("int4", 6, block_bytes=18, decode=_decode_int4, precision="int4")
Q5_0 = WeightFormat("q5_0", 7, block_bytes=22, gguf_type="Q5_0", decode=_decode_q5_0)
Q4_K = WeightFormat("q4_k", 8, block_bytes=144, block_size=256, gguf_type="Q4_K", decode=_decode_q4_k)
Q5_K = WeightFormat("q5_k", 9, block_bytes=176, block_size=256, gguf_type="Q5_K", decode=_decode_q5_k)
Q6_K = WeightFormat("q6_k", 10, block_bytes=210, block_size=256, gguf_type="Q6_K", decode=_decode_q6_k)

FORMATS = {format.name: format for format in (F32, F16, BF16, BF12, Q8_0, Q4_0, INT4, Q5_0, Q4_K, Q5_K, Q6_K)}
GGUF_FORMATS = {format.gguf_type: format for format in FORMATS.values() if format.gguf_type}
"""The GGUF types that run as they are stored, by their names in GGUF."""
PRECISIONS = {format.precision: format for format in FORMATS.values() if format.precision}
"""The values that `quantize=` takes, and the format to which each rounds."""
