"""The machine that a benchmark runs on, and how fast it reads memory."""

import time
from importlib.metadata import version
from statistics import harmonic_mean
from typing import Any

import torch
from torch import Tensor

from ...engine.model.memory import allocate

SIZE = 1 << 30
"""The bytes that one measurement reads, which is far more than any cache holds."""
TRIES = 8
"""How many measurements are taken before a race, and again after it."""


def describe(model: Any, threads: int) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if model.device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    versions = {package: version(package) for package in ("torch", "transformers")}
    return {"device": name, "threads": threads, "dtype": str(model.dtype), **versions}


def _buffer(device: torch.device) -> Tensor:
    """On a CPU, the buffer is allocated as the native engine's weights are: in huge pages, where there are any."""
    if device.type == "cpu":
        return allocate(SIZE).view(torch.float32)
    return torch.empty(SIZE // 4, device=device)


class ReadRates:
    """Measures bytes a second, for a sum on all of torch's threads. On a shared machine they vary severalfold."""

    def __init__(self, device: torch.device) -> None:
        self._buffer = _buffer(device).fill_(1)
        self._best_before = self._best_of_tries()
        self._samples: list[float] = []

    def sample(self) -> None:
        """Take one measurement between two cases."""
        self._samples.append(self._measure())

    def finish(self) -> dict[str, float]:
        """Return the best rate of all, and the mean rate between the cases."""
        best = max(self._best_before, *self._samples, self._best_of_tries())
        return {"bandwidth": best, "mean_bandwidth": harmonic_mean(self._samples)}

    def _best_of_tries(self) -> float:
        return max(self._measure() for _ in range(TRIES))

    def _measure(self) -> float:
        started = time.perf_counter()
        float(self._buffer.sum())
        return SIZE / (time.perf_counter() - started)
