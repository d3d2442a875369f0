"""How much more memory this process can take on a device."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

ASSUMED_BYTES = 4 << 30
"""Stands in where neither the system nor torch tells."""


class _CgroupFiles(NamedTuple):
    """What one version of Linux's control groups calls the memory controller's files and statistics."""

    mount: str
    limit: str
    usage: str
    file_cache: tuple[str, str]
    mapped: str


_CGROUP_V1 = _CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "total_mapped_file",
)
_CGROUP_V2 = _CgroupFiles(
    "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"), "file_mapped"
)


def available_memory(device: torch.device, root: Path = Path("/")) -> int:
    """The bytes that are still to be had: on an accelerator its own, and on a CPU the least that any limit leaves.

    The file cache counts as available, except for mapped files, since those are where weights lie. `root` is the folder
    that holds `proc` and `sys`.
    """
    if device.type == "cuda":
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_by_torch
    if device.type == "xpu":
        return torch.xpu.mem_get_info(device)[0]
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return max(0, min(_left_by_machine(root), *_left_by_cgroups(root), *_left_by_process_limits(root), sys.maxsize))


def _left_by_machine(root: Path) -> int:
    kibibytes = _read_table(root / "proc/meminfo")
    if "MemAvailable" in kibibytes:
        return (kibibytes["MemAvailable"] - kibibytes.get("Mapped", 0)) << 10
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):  # macOS tells only the total
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return ASSUMED_BYTES


def _left_by_cgroups(root: Path) -> Iterator[int]:
    """A limit may be set on the process's own group, or on any group above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(name.lstrip("/"))
        for folder in (root / files.mount / path for path in (group, *group.parents)):
            limit = _read(folder / files.limit).strip()
            if limit.isdigit():
                statistics = _read_table(folder / "memory.stat")
                file_cache = sum(statistics.get(key, 0) for key in files.file_cache)
                reclaimable = max(0, file_cache - statistics.get(files.mapped, 0))
                yield int(limit) - int(_read(folder / files.usage) or 0) + reclaimable


def _left_by_process_limits(root: Path) -> Iterator[int]:
    """These are what `ulimit -v` and `ulimit -d` set."""
    if sys.platform == "win32":
        return
    import resource

    kibibytes = _read_table(root / "proc/self/status")
    for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - (kibibytes.get(usage, 0) << 10)


def _read(path: Path) -> str:
    """The file's text, which is empty on a system that has no such file."""
    return path.read_text(errors="replace") if os.access(path, os.R_OK) else ""


def _read_table(path: Path) -> dict[str, int]:
    """The lines that have a name and then a number, as in "MemFree: 12 kB"."""
    lines = [line.split() for line in _read(path).splitlines()]
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}
