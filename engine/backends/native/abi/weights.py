"""The mirror of `csrc/weights.h`."""

from ctypes import POINTER
from enum import IntEnum
from typing import Any

from ....model.weight_formats import FORMATS
from .calls import Address, Real, Resources, Size, struct

Format: Any = IntEnum("Format", {name.upper(): format.native_id for name, format in FORMATS.items()})  # type: ignore[misc]

Part = struct("Part", panels=Address, format=Size, rows=Size, max_outliers=Size)

Projection = struct(
    "Projection",
    panels=Address,
    gain=Address,
    bias=Address,
    input_squares=Address,
    format=Size,
    inputs=Size,
    outputs=Size,
    gated=Size,
    matrices=Size,
    max_outliers=Size,
    normed=Size,
    eps=Real,
    parts=Address,
    part_count=Size,
)

WEIGHT_FUNCTIONS = {
    "packed_bytes": (POINTER(Projection),),
    "pack": (POINTER(Resources), POINTER(Projection), Size, Size, Size, Address, Address),
    "unpack": (POINTER(Resources), POINTER(Projection), Size, Size, Address, Address),
    "count_outliers": (POINTER(Resources), POINTER(Projection), POINTER(Size)),
    "encode_bf12": (POINTER(Resources), POINTER(Projection), POINTER(Projection)),
    "quantize": (POINTER(Resources), Size, Address, Address, Size, Size, Address),
    "project": (POINTER(Resources), POINTER(Projection), Address, Size, Address),
}
