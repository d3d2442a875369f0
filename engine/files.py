"""Writing a file so that readers see either the old content or all of the new, and no new readers see any."""

import json
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
"""The suffix of a file that is still being written, or whose writer was killed."""
OWNER_ONLY = stat.S_IRUSR | stat.S_IWUSR


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a file to write. It replaces `path` once it is whole and on disk, and until then `path` is untouched.

    Only its owner can ever read a `private` file. Any other takes the permissions of the file that it replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    replaced = path.stat() if path.is_file() else None
    try:
        if private or replaced:
            partial.touch(OWNER_ONLY, exist_ok=False)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        if replaced and not private:
            _copy_permissions(replaced, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(original: os.stat_result, path: Path) -> None:
    """Only what differs is set, because some file systems fix the permissions of all files, and refuse any change."""
    mode = stat.S_IMODE(original.st_mode)
    if path.stat().st_gid != original.st_gid:
        try:
            os.chown(path, -1, original.st_gid)
        except OSError:  # We are not in that group, and our own group must not inherit its rights.
            mode &= ~stat.S_IRWXG
    if stat.S_IMODE(path.stat().st_mode) != mode:
        path.chmod(mode)


def write_bytes(path: Path, content: bytes, private: bool = False) -> None:
    with replacing(path, private) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any, indent: int | None = 2, private: bool = False) -> None:
    write_bytes(path, (json.dumps(value, indent=indent) + "\n").encode(), private)
