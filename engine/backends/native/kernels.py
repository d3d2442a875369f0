"""Calling the native engine, and giving it threads and scratch memory."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...model.memory import allocate
from . import abi


def _thread_limiter(name: str) -> Callable[[int], int]:
    """A function in torch's libraries that limits the calling thread's helpers, or a no-op in a build without it."""
    # Windows looks for a name only in the library that is asked, and not in those that it depends on.
    windows_libraries = [Path(torch.__file__).parent / "lib" / file for file in ("libiomp5md.dll", "torch_cpu.dll")]
    for file in (torch._C.__file__, *filter(Path.exists, windows_libraries)):
        library = ctypes.CDLL(str(file))
        if hasattr(library, name):
            return getattr(library, name)
    return lambda threads: 0


_limit_openmp = _thread_limiter("omp_set_num_threads")
# MKL follows OpenMP's limit only until it gets its own, as from `torch.set_num_threads`. This returns its former limit.
_limit_mkl = _thread_limiter("MKL_Set_Num_Threads_Local")


class _Caller(threading.local):
    """What each Python thread keeps between its calls."""

    def __init__(self) -> None:
        self.resources = abi.Resources()
        self.scratch = torch.empty(0)
        self.threads = 0  # Within `own_the_cores`, the number of threads that torch had before. Otherwise 0.
        self.seconds = 0.0


_caller = _Caller()


@contextmanager
def own_the_cores() -> Iterator[None]:
    """Keep torch on one thread. Its others would spin after each operation, on the cores that the engine needs."""
    outer_threads = _caller.threads
    threads = outer_threads or torch.get_num_threads()
    _caller.threads = threads
    _limit_openmp(1)
    mkl_threads = _limit_mkl(1)
    try:
        yield
    finally:
        _caller.threads = outer_threads
        _limit_openmp(1 if outer_threads else threads)
        _limit_mkl(mkl_threads)


def seconds_in_c() -> float:
    """The seconds that this thread has spent inside the native engine."""
    return _caller.seconds


def address(tensor: Tensor | None) -> int | None:
    """A tensor's address, or a null pointer for None."""
    return None if tensor is None else tensor.data_ptr()


def rows_for_c(x: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Check that `x` is rows of this width and dtype, and make it contiguous. C would read others out of bounds."""
    if x.ndim != 2 or x.shape[1] != width or x.dtype != dtype or not x.is_cpu:
        raise ValueError(f"The native engine needs rows of {width} {dtype} on the CPU, not {x.dtype} {list(x.shape)}.")
    return x.contiguous()


class Kernels:
    """One compiled and loaded build of the engine. `build` is a name that changes whenever the build does."""

    def __init__(self, library: ctypes.CDLL, build: str) -> None:
        abi.declare(library)
        self.library = library
        self.build = build
        self.instruction_set: str = library.instruction_set().decode()

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function of the interface with this thread's resources, and then the arguments."""
        function = getattr(self.library, name)
        resources = _caller.resources
        resources.threads = _caller.threads or torch.get_num_threads()
        started = time.perf_counter()
        result = function(resources, *arguments)
        while result > 0:
            # The call did nothing but ask for so many bytes. A quarter more lets the next ones grow a little.
            _caller.scratch = allocate(result + result // 4)
            resources.scratch = _caller.scratch.data_ptr()
            resources.bytes = len(_caller.scratch)
            result = function(resources, *arguments)
        _caller.seconds += time.perf_counter() - started
        if result:
            raise ValueError(f"The native engine was given a batch with {abi.FAULT_CAUSES[result]}.")

    def checksum(self, tensor: Tensor) -> int:
        """A quick digest of the tensor's bytes, which shows accidental damage."""
        tensor = tensor.contiguous()
        digest = ctypes.c_uint64()
        self.call("checksum", tensor.data_ptr(), tensor.nbytes, digest)
        return digest.value
