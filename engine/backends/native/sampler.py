"""Sampling in the native engine."""

import ctypes
from collections.abc import Mapping, Sequence

from torch import Tensor

from . import abi
from .kernels import Kernels, rows_for_c

_PICK_SIZE = 3


class NativeSampler:
    """A `RowSampler` that makes one call into C for any number of rows."""

    def __init__(self, kernels: Kernels, key: int, temperature: float, cutoffs: Mapping[str, float]) -> None:
        self.kernels = kernels
        described = [abi.Cutoff(abi.CutoffKind[name.upper()], value) for name, value in cutoffs.items()]
        self._cutoffs = (abi.Cutoff * len(described))(*described)
        self._sampling = abi.Sampling(key, temperature, ctypes.addressof(self._cutoffs), len(described))

    @staticmethod
    def supports(cutoffs: Mapping[str, float]) -> bool:
        """Whether C has all these cut-offs. A new option works without it, in torch."""
        return all(name.upper() in abi.CutoffKind.__members__ for name in cutoffs)

    def __call__(self, scores: Tensor, positions: Sequence[int]) -> list[Sequence[float]]:
        rows, width = scores.shape
        scores = rows_for_c(scores, width)
        picks = (abi.Real * (rows * _PICK_SIZE))()
        self.kernels.call(
            "sample", self._sampling, scores.data_ptr(), rows, width, (abi.Size * rows)(*positions), picks
        )
        return [picks[start : start + _PICK_SIZE] for start in range(0, len(picks), _PICK_SIZE)]
