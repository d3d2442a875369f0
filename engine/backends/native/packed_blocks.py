"""Quantised matrices that exist only in the native engine's layout, so that memory and disk hold them once.

The engine multiplies by them where they lie. Whatever else needs their rows, such as transformers' forward, the
self-test or a drafter, has just those rows unpacked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...model.quantized import Blocks
from ...model.weight_formats import FORMATS
from . import abi
from .kernels import Kernels

_PATTERN_ROWS = 134
_PATTERN_INPUTS = 512
"""The size of the matrix by which a layout is recognised. It fills several panels, and the last one only in part."""


@dataclass(frozen=True)
class PanelShape:
    """The shape of matrices that are packed side by side, because they read the same input."""

    kind: str  # the name of their weight format
    inputs: int
    row_counts: tuple[int, ...]  # one for each of the matrices
    gated: bool = False
    experts: int | None = None

    def projection(self, panels: Tensor | None = None) -> Any:
        """Describe the matrices to the engine, as an `abi.Projection` without a norm or a bias."""
        rows = sum(self.row_counts)
        return abi.Projection(
            panels=None if panels is None else panels.data_ptr(),
            format=FORMATS[self.kind].native_id,
            inputs=self.inputs,
            outputs=rows // 2 if self.gated else rows,
            gated=self.gated,
            matrices=self.experts or 1,
        )

    def first_row(self, index: int) -> int:
        return sum(self.row_counts[:index])

    def size(self, kernels: Kernels) -> int:
        """The number of bytes that the panels take."""
        return kernels.library.packed_bytes(self.projection())

    def empty_panels(self, kernels: Kernels) -> Tensor:
        return torch.zeros(self.size(kernels), dtype=torch.uint8, device="cpu")

    def pack(self, kernels: Kernels, panels: Tensor, index: int, expert: int, blocks: Tensor) -> None:
        """Put one expert's part of matrix number `index` into the panels. Without experts, `expert` is 0."""
        rows = Blocks(self.kind, blocks, self.inputs)
        if rows.shape != (self.row_counts[index], self.inputs) or len(panels) != self.size(kernels):
            raise ValueError(f"Blocks of the shape {list(rows.shape)} do not fit into {self}.")
        kernels.call(
            "pack", self.projection(panels), expert, self.first_row(index), len(blocks), blocks.data_ptr(), None
        )


def layout_digest(kernels: Kernels, kind: str) -> list[int]:
    """Return a value that differs between two builds if they lay out this format differently.

    It comes from packing a fixed pattern, so panels outlive a new compiler, and most changes to the engine.
    """
    row_shape = FORMATS[kind].row_shape(_PATTERN_INPUTS)
    generator = torch.Generator("cpu").manual_seed(0)
    pattern = torch.randint(256, (_PATTERN_ROWS, *row_shape), generator=generator, dtype=torch.uint8, device="cpu")
    checksums = []
    for gated in (False, True):
        shape = PanelShape(kind, _PATTERN_INPUTS, (_PATTERN_ROWS,), gated)
        panels = shape.empty_panels(kernels)
        shape.pack(kernels, panels, 0, 0, pattern)
        checksums.append(kernels.checksum(panels))
    return checksums


class PackedBlocks(Blocks):
    """Matrix number `index` of those that lie side by side in `panels`. A copy or a pickle is a plain `Blocks`."""

    panels: Tensor

    def __init__(
        self, kernels: Kernels, panel_shape: PanelShape, panels: Tensor, index: int, gain: Tensor | None = None
    ) -> None:
        nn.Module.__init__(self)  # The constructor of `Blocks` would need the rows.
        if panels.dtype != torch.uint8 or panels.shape != (panel_shape.size(kernels),) or not panels.is_contiguous():
            raise ValueError(f"{panels.dtype} {list(panels.shape)} are not the panels of {panel_shape}.")
        self.kernels = kernels
        self.panel_shape = panel_shape
        self.index = index
        self.kind = panel_shape.kind
        self.inputs = panel_shape.inputs
        experts = [] if panel_shape.experts is None else [panel_shape.experts]
        self.shape = torch.Size([*experts, panel_shape.row_counts[index], self.inputs])
        self.register_buffer("panels", panels)
        self.register_buffer("gain", gain)
        self.register_buffer("order", None)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        """A new copy of all the blocks, as `Blocks` holds them."""
        return self._unpack(slice(None), expert=None)

    def dense(self, rows: Tensor | slice | None = None, expert: int | None = None) -> Tensor:
        blocks = self._unpack(slice(None) if rows is None else rows, expert)
        return Blocks(self.kind, blocks, self.inputs).dense()

    def _unpack(self, rows: Tensor | slice, expert: int | None) -> Tensor:
        """Return these rows' blocks. C trusts its indices, so they are taken from ranges, which refuse a wrong one."""
        expert_count = self.panel_shape.experts
        if expert is None and expert_count is not None:
            return torch.stack([self._unpack(rows, expert) for expert in range(expert_count)])
        matrix = range(expert_count or 1)[expert or 0]
        first_row = self.panel_shape.first_row(self.index)
        all_rows = torch.arange(first_row, first_row + self.shape[-2], device="cpu")
        chosen = all_rows[rows.cpu() if isinstance(rows, Tensor) else rows].contiguous()
        blocks = torch.empty(*chosen.shape, *self.format.row_shape(self.inputs), dtype=torch.uint8, device="cpu")
        panels = self.panels.cpu()
        projection = self.panel_shape.projection(panels)
        self.kernels.call("unpack", projection, matrix, chosen.numel(), chosen.data_ptr(), blocks.data_ptr())
        return blocks.to(self.panels.device)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Blocks, (self.kind, self.data, self.inputs, self.gain)  # Another machine may have another layout.


class Panels(NamedTuple):
    shape: PanelShape
    data: Tensor

    def projection(self) -> Any:
        return self.shape.projection(self.data)


def shared_panels(kernels: Kernels, weights: Sequence[Any], gated: bool) -> Panels | None:
    """Return the panels in which just these matrices lie side by side, if these kernels have packed them so."""
    first = weights[0]
    if not all(isinstance(weight, PackedBlocks) and weight.kernels is kernels for weight in weights):
        return None
    shape = first.panel_shape
    places = [(weight.panels.data_ptr(), weight.index) for weight in weights]
    wanted = [(first.panels.data_ptr(), index) for index in range(len(shape.row_counts))]
    if places != wanted or shape.gated != gated or not first.panels.is_cpu:
        return None
    return Panels(shape, first.panels)
