"""How many threads a command computes with. torch counts the machine's cores, even where a container may use few."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch


def use_threads(requested: int | None) -> None:
    """Apply --threads, or else the default."""
    threads = requested or default_threads(torch.get_num_threads())
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def default_threads(torch_threads: int, root: Path = Path("/")) -> int:
    """Lower torch's choice to what the affinity and any CPU quota allow. `root` holds the folders `proc` and `sys`."""
    if os.environ.get("OMP_NUM_THREADS"):  # torch has followed it
        return torch_threads
    limits = [torch_threads, *_quotas(root)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return max(1, min(limits))


def _quotas(root: Path) -> Iterator[int]:
    """Yield the quotas of the process's control group and of those above it, in whole CPUs.

    A part of a CPU is left out, because a thread that the quota pauses holds up all the others.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2 of control groups
            mount = root / "sys/fs/cgroup"
            files = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup/cpu"
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            words = [word for file in files for word in _read(mount / folder / file).split()]
            if len(words) == 2 and words[0].isdigit():  # no quota is written as "max" or -1
                quota, period = map(int, words)
                yield quota // period


def _read(path: Path) -> str:
    """The file's text, which is empty on a system that has no such file."""
    return path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
