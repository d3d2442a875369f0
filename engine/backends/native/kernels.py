"""Calling the engine: its threads, and its scratch memory."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...model.memory import allocate
from . import abi

# Through these, the libraries in torch take a limit for the calling thread alone. MKL follows OpenMP's only until it is
# given its own, as by `torch.set_num_threads`. It returns the limit that it had.
_limit_openmp, _limit_mkl = (
    getattr(ctypes.CDLL(torch._C.__file__), name, lambda threads: 0)
    for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
)


class _Caller(threading.local):
    def __init__(self) -> None:
        self.resources, self.scratch = abi.Resources(), torch.empty(0)
        self.threads = 0  # while torch is limited: how many it had
        self.seconds = 0.0


_caller = _Caller()


@contextmanager
def own_the_cores() -> Iterator[None]:
    """Keep torch on one thread. Its others would spin after each operation, on the cores that the engine needs."""
    outer = _caller.threads
    _caller.threads = threads = outer or torch.get_num_threads()
    _limit_openmp(1)
    mkl_threads = _limit_mkl(1)
    try:
        yield
    finally:
        _caller.threads = outer
        _limit_openmp(1 if outer else threads)
        _limit_mkl(mkl_threads)


def seconds_in_c() -> float:
    """That this thread has spent there so far."""
    return _caller.seconds


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def rows_for_c(x: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`x`, contiguous. C can't see its shape, and would read out of bounds."""
    if x.ndim != 2 or x.shape[1] != width or x.dtype != dtype or not x.is_cpu:
        raise ValueError(f"The native engine needs rows of {width} {dtype} on the CPU, not {x.dtype} {list(x.shape)}.")
    return x.contiguous()


class Kernels:
    """One build of the engine. `build` names it."""

    def __init__(self, library: ctypes.CDLL, build: str) -> None:
        abi.declare(library)
        self.library, self.build = library, build
        self.instruction_set: str = library.instruction_set().decode()

    def call(self, name: str, *arguments: Any) -> None:
        function, resources = getattr(self.library, name), _caller.resources
        resources.threads = _caller.threads or torch.get_num_threads()
        started = time.perf_counter()
        while (result := function(resources, *arguments)) > 0:
            _caller.scratch = allocate(result + result // 4)
            resources.scratch, resources.bytes = _caller.scratch.data_ptr(), len(_caller.scratch)
        _caller.seconds += time.perf_counter() - started
        if result:
            raise ValueError(f"The native engine was given a batch with {abi.FAULTS[result]}.")

    def checksum(self, tensor: Tensor) -> int:
        tensor, found = tensor.contiguous(), ctypes.c_uint64()
        self.call("checksum", tensor.data_ptr(), tensor.nbytes, found)
        return found.value
