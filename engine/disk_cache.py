"""What is slow to make and can be made again: kernels, packed weights, fingerprints, verdicts and timings.

An entry is a small JSON file that carries its own digest, and perhaps a payload beside it. Whatever is missing, damaged
or of another version counts as absent, and a write that fails is logged and costs nothing else.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from .files import replacing, write_json

logger = logging.getLogger("diffusion_lfm")

VERSION = 1
MIN_CACHED_PARAMETERS = 8_000_000
"""With fewer weights, nothing takes long enough to be worth keeping, or timing."""
UNUSED_DAYS = 30
SPARE_BYTES = 1 << 30
"""A large payload is only written if so much of the disk stays free."""
_FILE = re.compile(r"\.?((?:[a-z]+-)?[0-9a-f]{24})\.")  # also one that is half written


def folder() -> Path:
    return Path(os.environ.get("DIFFUSION_LFM_CACHE") or Path(HF_HOME, "diffusion_lfm"))


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:24]


@cache
def code_digest() -> str:
    """Of the engine's source."""
    files = sorted(file for pattern in ("*.py", "*.[ch]") for file in Path(__file__).parent.rglob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def file_identity(path: Path) -> tuple[Any, ...]:
    """Changes whenever the file's content may have."""
    found = path.stat()
    return str(path.resolve()), found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns


class Entry:
    """`key` is all that the content depends on. `label` tells a user what it is for."""

    def __init__(self, kind: str, label: str, *key: Any, suffix: str = ".bin") -> None:
        self.name, self.label = f"{kind}-{digest(VERSION, *key)}", label
        self.manifest, self.payload = folder() / f"{self.name}.json", folder() / f"{self.name}{suffix}"

    def read(self) -> Any:
        """The facts, or None. Checking the payload is up to its reader, which puts what that takes among the facts."""
        stored = _manifest(self.manifest)
        if stored.get("format_version") != VERSION or stored.get("digest") != digest(self.name, stored.get("facts")):
            return None
        with suppress(OSError):  # on a read-only disk, nothing expires anyway
            self.manifest.touch()
        return stored["facts"]

    def write(self, facts: Any, payload: Iterable[Any] = (), size: int = 0) -> bool:
        """`payload` is a series of buffers, of about `size` bytes, and making them may add to `facts`.

        Returns whether the entry is on disk now.
        """
        try:
            folder().mkdir(parents=True, exist_ok=True)
            remove([name for name, files in entries().items() if idle_days(files) > UNUSED_DAYS])
            if shutil.disk_usage(folder()).free < size + min(size, SPARE_BYTES):
                raise OSError("the disk is nearly full")
            if payload:
                with replacing(self.payload) as partial, partial.open("wb") as file:
                    file.writelines(payload)
            signed = {"label": self.label, "facts": facts, "digest": digest(self.name, facts)}
            write_json(self.manifest, {"format_version": VERSION, **signed}, indent=None)
        except OSError as error:
            _cannot_write(str(folder()), error.strerror or str(error))
            return False
        return True


@cache
def _cannot_write(where: str, why: str) -> None:
    logger.warning("Starts are slower, as nothing can be kept in %s (%s). DIFFUSION_LFM_CACHE moves it.", where, why)


def _manifest(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def entries() -> dict[str, list[Path]]:
    """The files of each entry. Any others in the folder are not ours."""
    found: dict[str, list[Path]] = {}
    for file in sorted(folder().glob("*")):
        if (match := _FILE.match(file.name)) and file.is_file():
            found.setdefault(match[1], []).append(file)
    return found


def label_of(name: str) -> str:
    return str(_manifest(folder() / f"{name}.json").get("label", "unfinished, damaged or outdated"))


def idle_days(files: list[Path]) -> float:
    with suppress(FileNotFoundError):  # another process is replacing it
        return (time.time() - max(file.stat().st_mtime for file in files)) / 86400
    return 0


def remove(names: Sequence[str]) -> None:
    """A process that has the files open goes on with them."""
    for name, files in entries().items():
        for file in files if name in names else ():
            file.unlink(missing_ok=True)
