"""Compiling the engine for this CPU, once."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from ...disk_cache import Entry
from .kernels import Kernels

FOLDER = Path(__file__).parent / "csrc"
UNITS = (
    "adapter",
    "attention",
    "best",
    "checksum",
    "convolution",
    "encode_bf12",
    "experts",
    "panels",
    "pass",
    "plan",
    "pool",
    "product",
    "quantize",
    "trees",
)
SOURCES = tuple(str(FOLDER / f"{unit}.c") for unit in UNITS)
FLAGS = ("-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden")
NO_COMPILER = (
    'it needs a C compiler, and none works here. Run: pip install ziglang (or, in a clone, pip install ".[native]"), '
    "or name one in the CC variable"
)
Command = tuple[str, ...]


def _candidates() -> tuple[Command, ...]:
    if named := os.environ.get("CC"):
        return (tuple(shlex.split(named, posix=os.name == "posix")),)
    zig = [(sys.executable, "-m", "ziglang", "cc")] if importlib.util.find_spec("ziglang") else []
    return (*((found,) for name in ("cc", "gcc", "clang") if (found := shutil.which(name))), *zig)


def _run(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command[:4])} ... failed: {result.stderr.strip()[-500:]}")
    return result.stdout


@cache
def _first_working(candidates: tuple[Command, ...]) -> tuple[Command, str] | None:
    """With its flags, and its predefined macros, which name its version and the CPU's features."""
    tuning = "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native"
    for compiler in candidates:
        # A user's own flags come last, and so may name another CPU.
        split = next((i for i, word in enumerate(compiler) if word.startswith("-") and word != "-m"), len(compiler))
        command = (*compiler[:split], *FLAGS, tuning, *compiler[split:])
        if shutil.which(command[0]):
            # A stub for tools that are not installed fails here, and so does a compiler without the system's headers.
            result = subprocess.run(
                [*command, "-E", "-dM", "-x", "c", str(FOLDER / "os.h")], capture_output=True, check=False
            )
            if not result.returncode:
                return command, hashlib.sha256(b"".join(sorted(result.stdout.splitlines()))).hexdigest()
    return None


def compiler() -> tuple[Command, str] | None:
    return _first_working(_candidates())


def kernels() -> Kernels:
    found = compiler()
    if found is None:
        raise RuntimeError(f"The native engine can't be built: {NO_COMPILER}.")
    return _load(*found)


def working_kernels() -> Kernels | None:
    """For what can do without them. The self-test reports why they can't be had."""
    try:
        return kernels()
    except (RuntimeError, OSError):
        return None


@cache
def _load(command: Command, macros: str) -> Kernels:
    source = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(FOLDER.glob("*.[ch]")))).hexdigest()
    suffix = ".dll" if os.name == "nt" else ".so"
    entry = Entry("kernels", Path(command[0]).name, source, command[1:], macros, suffix=suffix)
    if library := _stored(entry):
        return Kernels(library, entry.name)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        file = Path(scratch, entry.payload.name)
        _run(*command, "-shared", *(() if os.name == "nt" else ("-fPIC", "-pthread")), *SOURCES, "-o", str(file), "-lm")
        content = file.read_bytes()
        entry.write(hashlib.sha256(content).hexdigest(), [content])
        return Kernels(_stored(entry) or ctypes.CDLL(str(file)), entry.name)


def _stored(entry: Entry) -> ctypes.CDLL | None:
    """Checked first, since loading a truncated library would kill the process."""
    try:
        whole = entry.read() == hashlib.sha256(entry.payload.read_bytes()).hexdigest()
        return ctypes.CDLL(str(entry.payload)) if whole else None
    except OSError:  # missing, or on a disk that runs no programs
        return None
