"""Finding a C compiler, and building the native engine for this CPU once."""

import ctypes
import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...disk_cache import Entry
from .kernels import Kernels

logger = logging.getLogger("diffusion_lfm")

FOLDER = Path(__file__).parent / "csrc"
_LISTED = (Path(__file__).parents[2] / "files.txt").read_text(encoding="utf-8").split()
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
        return (_split_command(named),)
    paths = [shutil.which(name) for name in ("cc", "gcc", "clang")]
    if sys.platform == "darwin" and not _has_apples_tools():
        paths = [path for path in paths if path and not path.startswith("/usr/bin/")]
    installed: list[Command] = [(path,) for path in paths if path]
    bundled: list[Command] = [(sys.executable, "-m", "ziglang", "cc")] if importlib.util.find_spec("ziglang") else []
    # A gcc on Windows misaligns vectors on the stack, and may build for Cygwin or for 32 bits.
    return (*bundled, *installed) if sys.platform == "win32" else (*installed, *bundled)


def _split_command(text: str) -> Command:
    """On Windows a backslash is a part of a path. In that mode `shlex` leaves the quotes around a word."""
    if sys.platform == "win32":
        return tuple(word.strip('"') for word in shlex.split(text, posix=False))
    return tuple(shlex.split(text))


@cache
def _has_apples_tools() -> bool:
    """Without them, the compilers in macOS's /usr/bin are stubs that open a window which offers to install them."""
    return subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True, check=False).returncode == 0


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
    suffix = ".dll" if sys.platform == "win32" else ".so"
    entry = Entry("kernels", Path(program).name, source, flags, chosen.macros, suffix=suffix)
    library = _stored_library(entry)
    is_stored = library is not None
    if library is None:
        logger.info("Compiling the native engine for this CPU. Later starts reuse it.")
        library = _compile(chosen.command, entry.payload.name)
        is_stored = entry.write(_sha256(library), [library])
    if not is_stored:
        return Kernels(_load_temporary_copy(library, entry), entry.name)
    try:
        loaded = ctypes.CDLL(str(entry.payload))
    except OSError as error:
        loaded = _load_temporary_copy(library, entry)
        logger.warning(
            "Each start copies the native engine to a temporary folder, as it can't run from %s (%s). A disk that is "
            "mounted noexec does this. Set DIFFUSION_LFM_CACHE to a folder that may run programs.",
            entry.payload.parent,
            error,
        )
    return Kernels(loaded, entry.name)


def _stored_library(entry: Entry) -> bytes | None:
    """The cached library, if it is whole. Loading a truncated one would kill the process."""
    try:
        library = entry.payload.read_bytes()
    except OSError:
        return None
    return library if entry.read() == _sha256(library) else None


def library_command(command: Command, file: Path, system: str = sys.platform) -> Command:
    """The whole command with which a compiler builds the engine as a shared library for a `sys.platform`."""
    linking = ("-shared",) if system == "win32" else ("-shared", "-fPIC", "-pthread")
    return (*command, *linking, *SOURCES, "-o", str(file), "-lm")


def _compile(command: Command, name: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            file = Path(scratch, name)
            _run(*library_command(command, file))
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
