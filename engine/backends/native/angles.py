"""The rotary embedding's cosines and sines, in the tables that the native engine reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...model.batch import Batch
from ...model.rotary import Rotary
from . import abi

STEP = 512
"""Angles are computed for so many positions at a time, so that their bits never depend on a pass's shape."""


class AngleTables(NamedTuple):
    """A table [length, 2, pairs] for each kind of layer, and the array of `abi.Angles` that points to them."""

    length: int
    tables: list[Tensor]
    structs: Any


def _table(cos: Tensor, sin: Tensor) -> Tensor:
    """Join transformers' cosines and sines, each [length, 2 * pairs] with two equal halves, into one table."""
    pairs = cos.shape[1] // 2
    return torch.stack([cos[:, :pairs], sin[:, :pairs]], dim=1).to("cpu", torch.float32)


def _described(length: int, tables: list[Tensor], by_row: bool) -> AngleTables:
    structs = [abi.Angles(table.data_ptr(), len(table), table.shape[2], by_row) for table in tables]
    return AngleTables(length, tables, (abi.Angles * len(structs))(*structs))


class AngleCache:
    """Gives the angles that a batch needs for these `kinds` of layers, and keeps those that can serve again."""

    def __init__(self, rotary: Rotary, kinds: Sequence[str]) -> None:
        self.rotary = rotary
        self.kinds = kinds
        self._by_position = _described(0, [], by_row=False)

    def for_batch(self, batch: Batch) -> AngleTables:
        if self.rotary.limit is not None:
            # Dynamic RoPE and LongRoPE depend on each sequence's length, so every row gets angles of its own.
            layout = batch.layout(torch.device("cpu"))
            tables = [_table(*self.rotary.of(layout, kind)) for kind in self.kinds]
            return _described(0, tables, by_row=True)
        angles = self._by_position  # This is read once, since another thread may put a shorter table in its place.
        if angles.length < batch.dimensions.keys:
            angles = self._extended(angles, batch.dimensions.keys)
            self._by_position = angles
        return angles

    def _extended(self, angles: AngleTables, positions: int) -> AngleTables:
        """Tables for at least so many positions. They grow by half or more, so that they are seldom copied."""
        length = max(positions, angles.length * 3 // 2)
        length += -length % STEP
        steps = torch.arange(angles.length, length).split(STEP)
        tables = []
        for index, kind in enumerate(self.kinds):
            pieces = [angles.tables[index]] if angles.tables else []
            pieces += [_table(*self.rotary.angles(step, kind)) for step in steps]
            tables.append(torch.cat(pieces))
        return _described(length, tables, by_row=False)
