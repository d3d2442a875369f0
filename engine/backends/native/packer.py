"""Copying matrices into the engine's panels, from their weights or from the disk, where an earlier start left them."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from types import TracebackType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...disk_cache import Entry
from ...model.description import Matrix
from ...model.memory import ALIGNMENT, MappedFiles, allocate, map_file
from ...model.precision import holds_exactly
from ...model.quantized import Blocks
from ...model.weight_formats import BF12, BF16, F16, F32, WeightFormat
from . import abi
from .kernels import Kernels, address
from .packed_blocks import shared_panels

logger = logging.getLogger("diffusion_lfm")

SLAB_BYTES = 64 << 20
"""Matrices lie one after another in slabs of at least this size, in the order in which a pass reads them."""
MAX_BF12_SHARE = 0.78
"""The most bytes that a matrix may take in BF12, as a share of BF16's. More means too many outliers to add quickly."""
_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")


def _quantized_format(weight: Matrix) -> WeightFormat | None:
    return weight.format if isinstance(weight, Blocks) else None


def choose_format(weights: Sequence[Matrix]) -> WeightFormat:
    """The narrowest format that holds these matrices exactly. They are all floats, or all in one quantised format."""
    if isinstance(weights[0], Blocks):
        return weights[0].format
    # Weights that already have 16 bits need not be read to decide.
    for format in (BF16, F16):
        if all(weight.dtype == format.dtype for weight in weights):
            return format
    for format in (BF16, F16):
        if format.dtype and all(holds_exactly(weight, format.dtype) for weight in weights):
            return format
    return F32


def _rows(weight: Matrix, index: int, format: WeightFormat) -> tuple[Tensor, Tensor | None]:
    """Give matrix number `index` as rows of blocks in `format`, and the order in which to take those rows, if any."""
    is_stacked = len(weight.shape) == 3
    if format.quantized:
        data = weight.data[index] if is_stacked else weight.data
        if weight.order is not None and not torch.equal(weight.order.sort().values, torch.arange(len(data))):
            raise ValueError("A quantised matrix's order is no permutation of its rows.")
        return data, weight.order
    values = weight[index] if is_stacked else weight
    values = values.to(format.dtype)
    padding = -values.shape[1] % format.block_size
    if padding:
        values = F.pad(values, (0, padding))
    return values.contiguous(), None


def _empty_projection(weights: Sequence[Matrix], gated: bool) -> Any:
    """A projection with the shape of these matrices side by side."""
    *experts, _, inputs = weights[0].shape
    rows = sum(weight.shape[-2] for weight in weights)
    rows_per_output = 2 if gated else 1
    fit_together = all(list(weight.shape[:-2]) == experts and weight.shape[-1] == inputs for weight in weights)
    if not fit_together or rows % rows_per_output:
        shapes = [list(weight.shape) for weight in weights]
        raise ValueError(f"Matrices of the shapes {shapes} can't stand side by side.")
    matrices = experts[0] if experts else 1
    return abi.Projection(inputs=inputs, outputs=rows // rows_per_output, gated=gated, matrices=matrices)


class _Placed(NamedTuple):
    projection: Any
    panels: Tensor


class _Record(NamedTuple):
    """What the disk cache notes about each packed matrix."""

    format: int
    max_outliers: int
    checksum: int


class Packer:
    """Packs matrices, and owns their panels.

    With an `entry`, use it as a context. Matrices then come from that entry as long as they are whole, and go there at
    the context's end. They are mapped, so a start copies nothing, and processes with the same model share its memory.

    A `large` model's mapped weights leave memory as soon as they are packed. With `use_bf12`, bf16 is held in 12 bits.
    """

    def __init__(
        self, kernels: Kernels, entry: Entry | None = None, large: bool = False, use_bf12: bool = False
    ) -> None:
        self.kernels = kernels
        self.entry = entry
        self.large = large
        self.use_bf12 = use_bf12
        self.bytes = 0
        self._placed: list[_Placed] = []
        self._kept_alive: list[Any] = []
        self._announced = False
        self._free_slab = _NO_BYTES
        self._records: list[_Record] = []
        self._unread_payload = _NO_BYTES
        self._source_files: MappedFiles | None = None

    def __enter__(self) -> "Packer":
        if self.large:
            self._source_files = MappedFiles()
        records = self.entry.read() if self.entry else None
        if self.entry and records:
            with suppress(OSError, ValueError):  # The payload is missing or empty, so everything is packed again.
                self._unread_payload = map_file(self.entry.payload)
                self._records = [_Record(*record) for record in records]
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.entry and error is None and len(self._records) < len(self._placed):
            records = [
                _Record(projection.format, projection.max_outliers, self.kernels.checksum(panels))
                for projection, panels in self._placed
            ]
            payload = [placed.panels.numpy() for placed in self._placed]
            self.entry.write(records, payload, sum(map(len, payload)))
        self.entry = None
        self._records = []
        self._unread_payload = _NO_BYTES
        self._source_files = None

    def place(
        self, weights: Sequence[Matrix], gated: bool = False, make: Callable[[], Sequence[Matrix]] | None = None
    ) -> Any:
        """Pack matrices [outputs, inputs], or [experts, outputs, inputs], side by side.

        The result is an `abi.Projection` without a norm or a bias, which is valid as long as this packer lives.
        With `make`, `weights` only give the shapes, and the real matrices are made only if the disk does not have them.
        """
        packed = shared_panels(self.kernels, weights, gated)
        if packed is not None:  # They are in this build's layout already, so they are used where they lie.
            self._kept_alive.append(packed.data)
            self.bytes += len(packed.data)
            return packed.projection()
        projection = _empty_projection(weights, gated)
        runs = [list(run) for _, run in groupby(weights, _quantized_format)]
        if len(runs) > 1:
            return self._place_in_parts(projection, runs)
        panels = self._read_stored(projection)
        if panels is None:
            self._announce_packing()
            panels = self._pack(projection, make() if make else weights)
        projection.panels = panels.data_ptr()
        self.bytes += len(panels)
        self._placed.append(_Placed(projection, panels))
        return projection

    def _place_in_parts(self, projection: Any, runs: list[list[Matrix]]) -> Any:
        """Pack each run of matrices of one format apart, so that none has to be widened to another's."""
        parts = (abi.Part * len(runs))()
        for index, run in enumerate(runs):
            placed = self.place(run)
            parts[index] = abi.Part(placed.panels, placed.format, placed.outputs, placed.max_outliers)
        if projection.gated and any(part.rows != projection.outputs for part in parts):
            raise ValueError("A gated matrix can change its format only between its gates and its values.")
        self._kept_alive.append(parts)
        projection.parts = ctypes.addressof(parts)
        projection.part_count = len(parts)
        return projection

    def _announce_packing(self) -> None:
        if self.entry and not self._announced:
            logger.info("Packing the weights for the native engine. Later starts reuse them.")
            self._announced = True

    def _size(self, projection: Any) -> int:
        size = self.kernels.library.packed_bytes(projection)
        return size + -size % ALIGNMENT

    def _take_from_slab(self, projection: Any) -> Tensor:
        size = self._size(projection)
        if len(self._free_slab) < size:
            self._free_slab = allocate(max(size, SLAB_BYTES))
        panels = self._free_slab[:size]
        self._free_slab = self._free_slab[size:]
        return panels

    def _read_stored(self, projection: Any) -> Tensor | None:
        """The panels of the next stored matrix, if there is one. Once one is damaged, the rest are not trusted."""
        if len(self._placed) >= len(self._records):
            return None
        record = self._records[len(self._placed)]
        projection.format = record.format
        projection.max_outliers = record.max_outliers
        size = self._size(projection)
        panels = self._unread_payload[:size]
        self._unread_payload = self._unread_payload[size:]
        if len(panels) == size and self.kernels.checksum(panels) == record.checksum:
            return panels
        self._records = []
        # Windows can't replace the payload while it is mapped. Without its manifest, the next start does not map it.
        if self.entry:
            with suppress(OSError):  # The disk is read-only, or another process has removed it.
                self.entry.manifest.unlink()
        return None

    def _pack(self, projection: Any, weights: Sequence[Matrix]) -> Tensor:
        format = choose_format(weights)
        projection.format = format.native_id
        try_bf12 = self.use_bf12 and format == BF16
        # BF12 is encoded from panels in BF16, which are only needed until then.
        panels = allocate(self._size(projection)) if try_bf12 else self._take_from_slab(projection)
        projection.panels = panels.data_ptr()
        for index in range(projection.matrices):
            first_row = 0
            for weight in weights:
                rows, order = _rows(weight, index, format)
                self.kernels.call("pack", projection, index, first_row, len(rows), rows.data_ptr(), address(order))
                first_row += len(rows)
        if self._source_files:
            self._source_files.release(weight.data for weight in weights)
        return self._encode_bf12(projection, panels) if try_bf12 else panels

    def _encode_bf12(self, projection: Any, bf16_panels: Tensor) -> Tensor:
        """Move a matrix in BF16 to the slab, and turn it into BF12 on the way if that saves enough."""
        bf16 = abi.Projection.from_buffer_copy(projection)
        max_outliers = abi.Size()
        self.kernels.call("count_outliers", bf16, max_outliers)
        projection.format = BF12.native_id
        projection.max_outliers = max_outliers.value
        if self._size(projection) > MAX_BF12_SHARE * len(bf16_panels):
            projection.format = BF16.native_id
            return self._take_from_slab(projection).copy_(bf16_panels)
        panels = self._take_from_slab(projection)
        projection.panels = panels.data_ptr()
        self.kernels.call("encode_bf12", bf16, projection)
        return panels
