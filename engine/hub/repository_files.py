"""Finding the files of a model repository, in a folder or on the Hub, and naming the one that is damaged."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
FETCH_AGAIN = "Download or copy it again."
_LFS_POINTER = b"version https://git-lfs"


class UnusableFileError(OSError):
    """A file's content is wrong, so neither the network nor a token is to blame."""


def find_file(repository: str, name: str, hub: dict[str, Any]) -> Path | None:
    """Return the local path of a repository's file, or None if it has no such file. `hub` has the Hub's options."""
    if not Path(repository).is_dir():
        cached = cached_file(repository, name, _raise_exceptions_for_missing_entries=False, **hub)
        return Path(cached) if cached else None
    path = Path(repository, hub.get("subfolder") or "", name)
    if path.is_symlink() and not path.exists():
        raise UnusableFileError(f"{path} is a link to a file that is gone. {FETCH_AGAIN}")
    return path if path.is_file() else None


def weight_files(repository: str, hub: dict[str, Any]) -> list[Path]:
    """Return the safetensors files that hold a model's weights: the single one, or all of its shards."""
    if single_file := find_file(repository, SINGLE_FILE, hub):
        return [single_file]
    index = find_file(repository, SHARD_INDEX, hub)
    if index is None:
        raise FileNotFoundError(f"{SINGLE_FILE} is missing. Only safetensors are read, since pickles can run code.")
    shards = []
    for name in _shard_names(index):
        shard = find_file(repository, name, hub)
        if shard is None:
            raise FileNotFoundError(f"{name} is missing, though {SHARD_INDEX} lists it. {FETCH_AGAIN}")
        shards.append(shard)
    return shards


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise UnusableFileError(f"{index} has no weight_map that gives each tensor's file. {FETCH_AGAIN}")
    return sorted(set(names))


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. This is as strict as transformers, which skips some files that it can't read."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise _damage(path, error) from error
    if not isinstance(content, dict):
        raise UnusableFileError(f"{path} must hold a JSON object, not {content!r:.40}. {FETCH_AGAIN}")
    return content


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file. Its tensors are mapped, so their values are read only when they are used."""
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise _damage(path, error) from error
    except FileNotFoundError:
        path.open("rb").close()  # safetensors reports any failure to open as a missing file. This raises the real one.
        raise


def _damage(path: Path, error: Exception) -> UnusableFileError:
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        return UnusableFileError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in that folder.")
    return UnusableFileError(f"{path} is cut short or damaged ({error}). {FETCH_AGAIN}")


@contextmanager
def blaming(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """While transformers reads these files of `folder`, turn whatever it raises into an error that names the file.

    Errors that already explain themselves pass through, unless one of the files turns out to be damaged.
    """
    try:
        yield
    except Exception as error:
        suspects = [folder / name for name in names if (folder / name).is_file()]
        for suspect in suspects:
            _check_readable(suspect)
        if isinstance(error, OSError | ImportError | MemoryError) or type(error) is ValueError:
            raise
        listed = " or ".join(suspect.name for suspect in suspects)
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UnusableFileError(
            f"transformers fails on a value in {listed} ({cause}). Correct the value, or restore the file."
        ) from error


def _check_readable(path: Path) -> None:
    if path.suffix == ".json":
        read_json(path)
        return
    try:
        path.read_text(encoding="utf-8")
    except UnicodeError as error:
        raise _damage(path, error) from error
