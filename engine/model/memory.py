"""Allocating memory in huge pages, and finding out which weights still lie unchanged in their files."""

import ctypes
import mmap
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..disk_cache import file_identity

HUGE_PAGE = 2 << 20
ALIGNMENT = 64
"""Matrices start at a multiple of this many bytes, which is a cache line."""

_MAPPINGS_FILE = Path("/proc/self/smaps")
_PRIVATE_FILE_MAPPING = re.compile(
    rb"^(?P<start>\w+)-(?P<end>\w+) ...p (?P<offset>\w+) \S+ \d+ +(?P<path>/.*)\n(?P<counts>(?:[A-Z].*\n)+)",
    re.MULTILINE,
)
_WRITTEN_PAGES = re.compile(rb"^(?:Anonymous|Swap): +[1-9]", re.MULTILINE)
"""A write to a private mapping copies the page, which then counts as anonymous, or as swapped out."""


def allocate(size: int) -> Tensor:
    """Return `size` zero bytes, which take memory only once they are written."""
    return _in_huge_pages(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def map_file(path: Path) -> Tensor:
    """Return a file's bytes without reading them. Whether they get huge pages is up to the file system."""
    with path.open("rb") as file:
        return _in_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _in_huge_pages(memory: mmap.mmap) -> Tensor:
    """Ask for huge pages, which spare a pass most of its TLB misses."""
    if len(memory) >= HUGE_PAGE and sys.platform == "linux":
        with suppress(OSError):  # Some kernels are built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def trim_heap() -> None:
    """Give the memory of freed tensors back to the system, which glibc does only when it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Mapping(NamedTuple):
    """The addresses from `start` to `end` show the file at `path`, from its byte `offset` on."""

    start: int
    end: int
    offset: int
    path: Path


class MappedFiles:
    """The files that this process has mapped and never written to. Only Linux tells, so elsewhere there are none.

    Loading maps a checkpoint, so most weights lie in these. We ask the kernel because nothing recorded at loading would
    notice a write through `.data` or NumPy. Such an edit would be served from an old packed copy, and lost on release.
    """

    def __init__(self) -> None:
        self.mappings = list(_unwritten_mappings())

    def find(self, tensor: Tensor) -> Mapping | None:
        """Return the mapping in which the whole tensor lies, if there is one."""
        if not tensor.is_contiguous():
            return None
        start = tensor.data_ptr()
        end = start + tensor.nbytes
        return next((mapping for mapping in self.mappings if mapping.start <= start and end <= mapping.end), None)

    def identity(self, tensor: Tensor) -> Any:
        """Name a tensor's bytes by their file and offset, without reading them. It is None if they lie in no file."""
        mapping = self.find(tensor)
        if mapping is None:
            return None
        return file_identity(mapping.path), mapping.offset + tensor.data_ptr() - mapping.start

    def release(self, tensors: Iterable[Tensor]) -> None:
        """Let the files that hold these tensors leave this process's memory. They come back if they are read."""
        for mapping in {self.find(tensor) for tensor in tensors}:
            if mapping is not None:
                size = ctypes.c_size_t(mapping.end - mapping.start)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(mapping.start), size, mmap.MADV_DONTNEED)


def _unwritten_mappings() -> Iterator[Mapping]:
    if not _MAPPINGS_FILE.exists():
        return
    for match in _PRIVATE_FILE_MAPPING.finditer(_MAPPINGS_FILE.read_bytes()):
        if _WRITTEN_PAGES.search(match["counts"]):
            continue
        path = Path(match["path"].decode(errors="surrogateescape"))
        if path.is_file():
            yield Mapping(int(match["start"], 16), int(match["end"], 16), int(match["offset"], 16), path)
