"""The machine that a benchmark runs on."""

import time
from importlib.metadata import version
from statistics import harmonic_mean
from typing import Any

import torch
from torch import Tensor

from ...engine.model.memory import allocate

SIZE = 1 << 30  # bytes, far more than any cache
TRIES = 8


def describe(model: Any, threads: int) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if model.device.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    versions = {package: version(package) for package in ("torch", "transformers")}
    return {"device": name, "threads": threads, "dtype": str(model.dtype), **versions}


def _memory(device: torch.device) -> Tensor:
    """On a CPU, the kind that the engine allocates: in huge pages, where the system has them."""
    return allocate(SIZE).view(torch.float32) if device.type == "cpu" else torch.empty(SIZE // 4, device=device)


class ReadRates:
    """Bytes a second, for a sum on all of torch's threads. Where others share the memory, they vary severalfold."""

    def __init__(self, device: torch.device) -> None:
        self._data, self._between_cases = _memory(device).fill_(1), list[float]()
        self._before = max(self._read() for _ in range(TRIES))

    def _read(self) -> float:
        started = time.perf_counter()
        float(self._data.sum())
        return SIZE / (time.perf_counter() - started)

    def sample(self) -> None:
        self._between_cases.append(self._read())

    def finish(self) -> dict[str, float]:
        """The best of all, and the mean over the time that the samples took."""
        best = max(self._before, *self._between_cases, *(self._read() for _ in range(TRIES)))
        return {"bandwidth": best, "mean_bandwidth": harmonic_mean(self._between_cases)}
