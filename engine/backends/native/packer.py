"""Copying matrices into the engine's panels: from the weights, or from the disk, where an earlier start left them."""

from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...disk_cache import Entry
from ...model.description import Matrix
from ...model.memory import ALIGNMENT, MappedFiles, allocate, map_file
from ...model.precision import holds_exactly
from ...model.quantized import GROUP, Blocks
from . import abi
from .abi import Format
from .kernels import Kernels, address

SLAB = 64 << 20
"""Matrices lie one after another in slabs of at least this size, in the order in which a pass reads them."""
SQUEEZED = 0.78
"""The most bytes that a matrix may take in BF12, as a share of BF16's. More would be too many strays to add quickly."""
_DTYPES = {Format.BF16: torch.bfloat16, Format.F16: torch.float16, Format.F32: torch.float32}
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


def choose_format(weights: Sequence[Matrix]) -> Format:
    """The narrowest that holds all of them exactly."""
    if any(isinstance(weight, Blocks) for weight in weights):
        kinds = {Format[weight.kind.upper()] if isinstance(weight, Blocks) else Format.F32 for weight in weights}
        return kinds.pop() if len(kinds) == 1 else Format.Q8_0 if kinds == {Format.Q4_0, Format.Q8_0} else Format.F32
    for format, dtype in _DTYPES.items():
        if all(weight.dtype == dtype for weight in weights) and dtype.itemsize == 2:
            return format
    return next(format for format, dtype in _DTYPES.items() if all(holds_exactly(one, dtype) for one in weights))


def _rows(weight: Matrix, index: int, format: Format) -> tuple[Tensor, Tensor | None]:
    """Matrix number `index` as blocks of `format`, and the order of its rows."""
    if not isinstance(weight, Blocks):
        values = weight[index] if weight.ndim == 3 else weight
    elif format in _DTYPES:
        values = weight.dense(expert=index if len(weight.shape) == 3 else None)
    else:
        data = weight.data[index] if len(weight.shape) == 3 else weight.data
        if weight.kind.upper() != format.name:  # Q4_0 beside Q8_0
            data = torch.cat([data[..., :2], (data[..., 2:] & 15) - 8, (data[..., 2:] >> 4) - 8], dim=-1)
        if weight.order is not None and not torch.equal(weight.order.sort().values, torch.arange(len(data))):
            raise ValueError("A quantised matrix's order is no permutation of its rows.")
        return data, weight.order
    values, lacking = values.to(_DTYPES[format]), -values.shape[1] % GROUP
    return (F.pad(values, (0, lacking)) if lacking else values).contiguous(), None


class Packer:
    """Given an `entry`, it is a context: matrices come from there while they are whole, and go there at its end.
    They are mapped, so a start copies nothing, and processes with the same model share its memory.

    A `large` model's mapped weights leave memory as soon as they are packed. If `squeezing`, bf16 is held in 12 bits.
    """

    def __init__(
        self, kernels: Kernels, entry: Entry | None = None, large: bool = False, squeezing: bool = False
    ) -> None:
        self.kernels, self.entry, self.large, self.squeezing, self.bytes = kernels, entry, large, squeezing, 0
        self._slab = self._mapped = _NOTHING  # what is left of each
        self._placed: list[tuple[Any, Tensor]] = []
        self._stored: list[list[int]] = []  # each matrix's format, strays and checksum
        self._sources: MappedFiles | None = None

    def __enter__(self) -> "Packer":
        self._sources = MappedFiles() if self.large else None
        if self.entry and (stored := self.entry.read()):
            with suppress(OSError, ValueError):  # missing, or empty
                self._mapped, self._stored = map_file(self.entry.payload), stored
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.entry and error is None and len(self._stored) < len(self._placed):
            facts = [[one.format, one.strays, self.kernels.checksum(panels)] for one, panels in self._placed]
            self.entry.write(facts, [panels.numpy() for _, panels in self._placed], self.bytes)
        self.entry, self._sources, self._stored, self._mapped = None, None, [], _NOTHING

    def _size(self, projection: Any) -> int:
        return -(-self.kernels.library.packed_bytes(projection) // ALIGNMENT) * ALIGNMENT

    def _take(self, projection: Any) -> Tensor:
        size = self._size(projection)
        if len(self._slab) < size:
            self._slab = allocate(max(size, SLAB))
        taken, self._slab = self._slab[:size], self._slab[size:]
        return taken

    def _read(self, found: Any) -> Tensor | None:
        """The next stored matrix, if there is one. Once one is damaged, the rest are not trusted."""
        if len(self._placed) < len(self._stored):
            found.format, found.strays, checksum = self._stored[len(self._placed)]
            size = self._size(found)
            taken, self._mapped = self._mapped[:size], self._mapped[size:]
            if len(taken) == size and self.kernels.checksum(taken) == checksum:
                return taken
            self._stored = []
        return None

    def _pack(self, found: Any, weights: Sequence[Matrix]) -> Tensor:
        found.format = format = choose_format(weights)
        squeezing = self.squeezing and format == Format.BF16
        panels = allocate(self._size(found)) if squeezing else self._take(found)
        found.panels = panels.data_ptr()
        for index in range(found.count):
            first = 0
            for weight in weights:
                rows, order = _rows(weight, index, format)
                self.kernels.call("pack", found, index, first, len(rows), rows.data_ptr(), address(order))
                first += len(rows)
        if self._sources:
            self._sources.release(weight.data for weight in weights)
        return self._squeeze(found, panels) if squeezing else panels

    def _squeeze(self, found: Any, panels: Tensor) -> Tensor:
        """Move a matrix in BF16 to the slab: in BF12, if that suits it."""
        wide, strays = abi.Projection.from_buffer_copy(found), abi.Size()
        self.kernels.call("count_strays", wide, strays)
        found.format, found.strays = Format.BF12, strays.value
        if self._size(found) > SQUEEZED * len(panels):
            found.format = Format.BF16
            return self._take(found).copy_(panels)
        squeezed = self._take(found)
        found.panels = squeezed.data_ptr()
        self.kernels.call("squeeze", wide, found)
        return squeezed

    def place(self, weights: Sequence[Matrix], gated: bool = False) -> Any:
        """Matrices [out, in], or [experts, out, in], side by side -> a bare projection, which lives as long as this."""
        (*stacked, _, inputs), outputs = weights[0].shape, sum(weight.shape[-2] for weight in weights)
        if any([*one.shape[:-2], one.shape[-1]] != [*stacked, inputs] for one in weights) or outputs % (1 + gated):
            raise ValueError(f"Matrices of the shapes {[list(one.shape) for one in weights]} can't stand side by side.")
        count = stacked[0] if stacked else 1
        found = abi.Projection(inputs=inputs, outputs=outputs // (1 + gated), gated=gated, count=count)
        panels = self._read(found)
        if panels is None:
            panels = self._pack(found, weights)
        found.panels, self.bytes = panels.data_ptr(), self.bytes + len(panels)
        self._placed.append((found, panels))
        return found
