"""Finding a C compiler, and building the native engine for this CPU once."""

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
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...disk_cache import Entry
from .kernels import Kernels

FOLDER = Path(__file__).parent / "csrc"
_LISTED = (Path(__file__).parents[2] / "files.txt").read_text().split()
SOURCES = tuple(str(FOLDER / Path(file).name) for file in _LISTED if file.endswith(".c"))
"""The C files come from the engine's list, as a folder that was upgraded in place may hold older ones too."""
FLAGS = ("-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden")
NO_COMPILER = (
    'it needs a C compiler, and none works here. Run: pip install ziglang (or, in a clone, pip install ".[native]"), '
    "or name one in the CC variable"
)
Command = tuple[str, ...]


class Compiler(NamedTuple):
    """A compiler that works here."""

    command: Command  # It includes the flags.
    macros: str  # A digest of its predefined macros, which name its version and the CPU's features.


def _candidates() -> tuple[Command, ...]:
    """The compilers to try, in order."""
    named = os.environ.get("CC")
    if named:
        return (tuple(shlex.split(named, posix=os.name == "posix")),)
    paths = [shutil.which(name) for name in ("cc", "gcc", "clang")]
    candidates: list[Command] = [(path,) for path in paths if path]
    if importlib.util.find_spec("ziglang"):
        candidates.append((sys.executable, "-m", "ziglang", "cc"))
    return tuple(candidates)


def _with_flags(candidate: Command) -> Command:
    """Put our flags before any that the user gave, so that theirs win, and can name another CPU."""
    tuning = "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native"
    for index, word in enumerate(candidate):
        if word.startswith("-") and word != "-m":  # In `python -m ziglang cc`, that is a part of the program's name.
            return (*candidate[:index], *FLAGS, tuning, *candidate[index:])
    return (*candidate, *FLAGS, tuning)


@cache
def _first_working(candidates: tuple[Command, ...]) -> Compiler | None:
    for command in map(_with_flags, candidates):
        if not shutil.which(command[0]):
            continue
        # A stub for tools that are not installed fails here, and so does a compiler without the system's headers.
        list_macros = [*command, "-E", "-dM", "-x", "c", str(FOLDER / "os.h")]
        result = subprocess.run(list_macros, capture_output=True, check=False)
        if result.returncode == 0:
            return Compiler(command, _sha256(b"".join(sorted(result.stdout.splitlines()))))
    return None


def compiler() -> Compiler | None:
    """The compiler that the CC variable names, or else the first that works."""
    return _first_working(_candidates())


def kernels() -> Kernels:
    """The engine, from the disk cache or newly compiled. If it can't be had, a RuntimeError says why."""
    chosen = compiler()
    if chosen is None:
        raise RuntimeError(f"The native engine can't be built: {NO_COMPILER}.")
    return _load(chosen)


def working_kernels() -> Kernels | None:
    """The engine, or None, for callers that can do without it. The self-test reports why it can't be had."""
    try:
        return kernels()
    except RuntimeError:
        return None


@cache
def _load(chosen: Compiler) -> Kernels:
    program, *flags = chosen.command
    source = _sha256(b"".join(file.read_bytes() for file in sorted(FOLDER.glob("*.[ch]"))))
    suffix = ".dll" if os.name == "nt" else ".so"
    entry = Entry("kernels", Path(program).name, source, flags, chosen.macros, suffix=suffix)
    library = _stored_library(entry)
    is_stored = library is not None
    if library is None:
        library = _compile(chosen.command, entry.payload.name)
        is_stored = entry.write(_sha256(library), [library])
    if is_stored:
        with suppress(OSError):  # The cache may be on a disk that runs no programs.
            return Kernels(ctypes.CDLL(str(entry.payload)), entry.name)
    return Kernels(_load_temporary_copy(library, entry), entry.name)


def _stored_library(entry: Entry) -> bytes | None:
    """The cached library, if it is whole. Loading a truncated one would kill the process."""
    try:
        library = entry.payload.read_bytes()
    except OSError:
        return None
    return library if entry.read() == _sha256(library) else None


def _compile(command: Command, name: str) -> bytes:
    linking = ("-shared",) if os.name == "nt" else ("-shared", "-fPIC", "-pthread")
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, name)
            _run(*command, *linking, *SOURCES, "-o", str(file), "-lm")
            return file.read_bytes()
    except OSError as error:
        raise RuntimeError(
            f"The native engine can't be compiled in a temporary folder ({error}). "
            "Set TMPDIR to a folder that can be written to."
        ) from error


def _load_temporary_copy(library: bytes, entry: Entry) -> ctypes.CDLL:
    # This raises no OSError, because the code that loads a model takes those for missing files or a missing network.
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, entry.payload.name)
            file.write_bytes(library)
            return ctypes.CDLL(str(file))
    except OSError as error:
        raise RuntimeError(
            f"The native engine was compiled, but can't be loaded from {entry.payload.parent} or from a temporary "
            f"folder ({error}). A disk that is mounted noexec does this. "
            "Set DIFFUSION_LFM_CACHE or TMPDIR to a folder that can be written to and that may run programs."
        ) from error


def _run(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command[:4])} ... failed: {result.stderr.strip()[-500:]}")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
