"""Keeping what is slow to make and can be made again: kernels, packed weights, fingerprints and verdicts.

An entry is a small JSON manifest that carries its own digest, and perhaps a payload beside it. Whatever is missing,
damaged or of another version counts as absent, and a write that fails is logged and costs nothing else. Entries are
made from weights that may be private, so only their owner can read them.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME

from .files import OWNER_ONLY, PARTIAL, replacing, write_json

logger = logging.getLogger("diffusion_lfm")

VERSION = 1
MIN_CACHED_PARAMETERS = 8_000_000
"""With fewer weights, nothing takes long enough to be worth keeping."""
UNUSED_DAYS = 30
"""An entry that was not used for this long is removed."""
REPLACED_DAYS = 3
"""An entry is removed after so few days if another of its kind and label is in use, as after an upgrade or a new
download. It does not go at once, as two programs that share the folder may each need their own."""
ABANDONED_DAYS = 1 / 24
"""A partial file that nothing was written to for this long was left by a killed process, and is removed."""
SPARE_BYTES = 1 << 30
"""A large payload is only written if this much of the disk stays free."""
DRAFTER_OF = "the drafter of "
"""The label of a drafter's entry is this, and then that of its backbone."""
_BEFORE_PRECISION = ", "
_HAS_MODES = os.name == "posix"
"""Windows shows every file as open to all, and keeps it private by its folder's access list."""
_SECONDS_A_DAY = 24 * 60 * 60
_ENTRY_FILE = re.compile(r"\.?(?P<entry>[a-z]+-[0-9a-f]{24})\.")  # A partial file's name starts with a dot.


def folder() -> Path:
    return Path(os.environ.get("DIFFUSION_LFM_CACHE") or Path(HF_HOME, "diffusion_lfm"))


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:24]


@cache
def code_digest() -> str:
    """Hash the engine's source, for entries that any change of the code could outdate."""
    engine = Path(__file__).parent
    files = sorted([*engine.rglob("*.py"), *engine.rglob("*.[ch]")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def file_identity(path: Path) -> tuple[Any, ...]:
    """Return a value that changes whenever the file's content may have changed."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def label_with(model: str, precision: object) -> str:
    """Make an entry's label from a model's name and its precision, which may be a dtype."""
    return f"{model}{_BEFORE_PRECISION}{str(precision).removeprefix('torch.')}"


def model_in(label: str) -> str:
    """Return the name of the model that a label belongs to."""
    label = label.removeprefix(DRAFTER_OF)
    return label.rpartition(_BEFORE_PRECISION)[0] or label


class Entry:
    """One thing that the cache can keep. `key` is all that its content depends on, and `label` names it for a user."""

    def __init__(self, kind: str, label: str, *key: Any, suffix: str = ".bin") -> None:
        self.name = f"{kind}-{digest(VERSION, *key)}"
        self.label = label
        self.manifest = folder() / f"{self.name}.json"
        self.payload = folder() / f"{self.name}{suffix}"

    def read(self) -> Any:
        """Return the facts that were written, or None. The payload's reader checks it, by a checksum among these."""
        stored = _read_manifest(self.manifest)
        facts = stored.get("facts")
        if stored.get("format_version") != VERSION or stored.get("digest") != digest(self.name, facts):
            return None
        with suppress(OSError):  # On a read-only disk nothing expires anyway.
            os.utime(self.manifest)
        tidy()
        return facts

    def write(self, facts: Any, payload: Iterable[Any] = (), size: int = 0) -> bool:
        """Store the entry, and return whether it is on disk now.

        `payload` is a series of buffers, of about `size` bytes in all. Making them may still add to `facts`.
        """
        try:
            folder().mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
            tidy()
            if shutil.disk_usage(folder()).free < size + min(size, SPARE_BYTES):
                raise OSError("the disk is nearly full")
            if payload:
                with replacing(self.payload, private=True) as partial, partial.open("wb") as file:
                    file.writelines(payload)
            signed = {"label": self.label, "facts": facts, "digest": digest(self.name, facts)}
            write_json(self.manifest, {"format_version": VERSION, **signed}, indent=None, private=True)
        except OSError as error:
            _warn_once(str(folder()), error.strerror or str(error))
            return False
        return True


@cache
def _warn_once(where: str, why: str) -> None:
    logger.warning("Starts are slower, as nothing can be kept in %s (%s). DIFFUSION_LFM_CACHE moves it.", where, why)


def _read_manifest(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def entries() -> dict[str, list[Path]]:
    """Return the files of each entry, by its name. Any other files in the folder are not ours."""
    files_by_entry: dict[str, list[Path]] = {}
    for file in sorted(folder().glob("*")):
        match = _ENTRY_FILE.match(file.name)
        if match and file.is_file():
            files_by_entry.setdefault(match["entry"], []).append(file)
    return files_by_entry


def kind_of(name: str) -> str:
    return name.partition("-")[0]


def label_of(name: str) -> str:
    return str(_read_manifest(folder() / f"{name}.json").get("label", "unfinished, damaged or outdated"))


def idle_days(files: list[Path]) -> float:
    """Return the days since any of these files was last used."""
    try:
        last_use = max(file.stat().st_mtime for file in files)
    except FileNotFoundError:  # Another process is replacing it.
        return 0
    return (time.time() - last_use) / _SECONDS_A_DAY


def _is_unused(name: str, days_by_entry: dict[str, float]) -> bool:
    days = days_by_entry[name]
    if days <= REPLACED_DAYS:
        return False
    recent = (other for other, idle in days_by_entry.items() if idle <= REPLACED_DAYS)
    successors = (other for other in recent if kind_of(other) == kind_of(name) and label_of(other) == label_of(name))
    return days > UNUSED_DAYS or any(successors)


def tidy() -> None:
    """Remove unused entries and abandoned partial files, and make all other files of ours private."""
    files_by_entry = entries()
    days_by_entry = {name: idle_days(files) for name, files in files_by_entry.items()}
    for name, files in files_by_entry.items():
        unused = _is_unused(name, days_by_entry)
        for file in files:
            with suppress(OSError):  # The disk is read-only, the file is another user's, or it is already gone.
                if unused or (file.name.endswith(PARTIAL) and idle_days([file]) > ABANDONED_DAYS):
                    file.unlink()
                elif _HAS_MODES and file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                    file.chmod(OWNER_ONLY)


def remove(names: Iterable[str]) -> list[str]:
    """Remove these entries, and return the names of those that the system refuses to remove.

    Windows refuses while a process has the payload open. Elsewhere that process goes on with it.
    """
    files_by_entry = entries()
    refused = []
    for name in names:
        manifest_last = sorted(files_by_entry.get(name, ()), key=lambda file: file.suffix == ".json")
        try:
            for file in manifest_last:
                file.unlink(missing_ok=True)
        except PermissionError:
            refused.append(name)
    return refused
