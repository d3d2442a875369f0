"""Reading a GGUF file's header: its metadata, and where each tensor lies. Every count is checked against the file.

The `gguf` package's reader trusts those counts, and makes an array of each token, which takes many seconds.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..disk_cache import file_identity
from ..spelling import keyword
from .gguf_types import TensorType

MAGIC = b"GGUF"
HEADER_LIMIT = 64 << 20
"""The most bytes that a header may take. A vocabulary of 128,000 tokens takes 8 MB."""
MAX_ENTRIES = 1 << 16
"""The most tensors, and the most keys, that a file may have."""

_MAX_RANK = 4
_MAX_NAME_LENGTH = 256
_DEFAULT_ALIGNMENT = 32
# GGUF numbers the types of its values. These are the `struct` codes of the numeric ones.
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_STRING_LENGTH = struct.Struct("<Q")
_REQUIRED = object()
_SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


class GGUFError(Exception):
    """Says why a file can't be used, and what to do. The caller that knows the file's name adds it."""


def damaged(cause: str) -> GGUFError:
    return GGUFError(f"It is cut short or damaged: {cause}. Download or copy it again.")


def unsupported(feature: str) -> GGUFError:
    return GGUFError(
        f"It has {feature}, which is not read from GGUF. Give {keyword('base_model')} the model's safetensors instead."
    )


def split_names(name: str) -> list[str]:
    """Name all the splits that one belongs to, as llama-gguf-split does. A whole file's name gives only itself."""
    match = _SPLIT_NAME.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05d}-of-{match['count']}{match['suffix']}" for number in numbers]


def first_split(name: str) -> str:
    return split_names(name)[0]


def check_first_split(name: str) -> None:
    if first_split(name) != name:
        raise GGUFError(f"It is a later part of a split file. Give the first part, {first_split(name)}.")


def missing_split(name: str) -> GGUFError:
    return GGUFError(f"It is a split file, and its part {name} is missing. Put all the parts into one folder.")


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in its file, and in which type."""

    type: TensorType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    start: int
    size: int  # in bytes
    path: Path  # of the file, or of the split that holds this tensor


@dataclass(frozen=True)
class Header:
    """All of a GGUF file but its tensors' values. For a split file, `path` is the first split's."""

    path: Path
    metadata: dict[str, Any]  # an array of strings is a list, and an array of numbers is numpy's
    tensors: dict[str, StoredTensor]

    @property
    def files(self) -> list[Path]:
        """The file itself, and then its other splits."""
        return list(dict.fromkeys([self.path, *(tensor.path for tensor in self.tensors.values())]))

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A value of the metadata, which must have the type `kind`. Without a default, it must be there."""
        value = self.metadata.get(key, default)
        if value is _REQUIRED:
            raise damaged(f"it has no {key}")
        if key in self.metadata and type(value) is not kind:
            raise damaged(f"{key} has the type {type(value).__name__}")
        return value

    def positive(self, key: str, kind: type, default: Any = None, most: float = 1 << 24) -> Any:
        """A number of the metadata, which must be above 0 and at most `most`."""
        value = self.get(key, kind, _REQUIRED if default is None else default)
        if not 0 < value <= most:
            raise damaged(f"{key} is {value}")
        return value


class _Cursor:
    """Reads a header's values one after another, and never beyond the file's end or `HEADER_LIMIT`."""

    def __init__(self, content: Any) -> None:
        self.content = content
        self.position = 0
        self.end = min(len(content), HEADER_LIMIT)

    def _check_room(self, size: int) -> None:
        if size > self.end - self.position:
            raise damaged(f"its header goes on beyond byte {self.end}")

    def take(self, size: int) -> bytes:
        self._check_room(size)
        self.position += size
        return self.content[self.position - size : self.position]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def string(self) -> str:
        (length,) = _STRING_LENGTH.unpack(self.take(_STRING_LENGTH.size))
        return self.take(length).decode(errors="replace")

    def value(self) -> Any:
        (value_type,) = self.unpack("I")
        if value_type == _ARRAY:
            return self._array()
        if value_type == _STRING:
            return self.string()
        return self.unpack(_number_code(value_type))[0]

    def _array(self) -> Any:
        item_type, count = self.unpack("IQ")
        if item_type == _STRING:
            self._check_room(count * _STRING_LENGTH.size)
            return [self.string() for _ in range(count)]
        dtype = np.dtype(f"<{_number_code(item_type)}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)


def _number_code(value_type: int) -> str:
    if value_type not in _NUMBER_CODES:
        raise damaged(f"its header has a value of the unknown type {value_type}")
    return _NUMBER_CODES[value_type]


class _TensorEntry(NamedTuple):
    """A line of the header's list of tensors, before it is checked."""

    offset: int  # from the start of the data, which follows the header
    name: str
    shape: tuple[int, ...]
    type_number: int


def read_header(path: Path) -> Header:
    """Read a whole file's header, or given the first split of one, the headers of all its splits."""
    header = _read_unless_known(path, file_identity(path))
    # llama-gguf-split leaves a count of 0 in a file that it has merged.
    return _with_other_splits(header) if header.get("split.count", int, 1) > 1 else header


@lru_cache(maxsize=1)
def _read_unless_known(path: Path, identity: tuple[Any, ...]) -> Header:
    """The latest result is kept while its file is unchanged, as the config, weights and tokenizer all need it."""
    return _read(path)


def _with_other_splits(first: Header) -> Header:
    """The first split has all the metadata. Each other one has its number, and some of the tensors."""
    count = first.get("split.count", int)
    names = split_names(first.path.name)
    check_first_split(first.path.name)
    if first.get("split.no", int, 0) != 0 or len(names) != count:
        raise GGUFError(
            f"It is one of the {count} parts of a split file, which are found by their names. "
            f"Give the first part, under a name that ends in -00001-of-{count:05d}.gguf."
        )
    tensor_count = first.get("split.tensors.count", int)
    tensors = dict(first.tensors)
    for number, name in enumerate(names[1:], start=1):
        split = _read_split(first.path.with_name(name))
        numbering = [split.get(f"split.{key}", int, None) for key in ("no", "count", "tensors.count")]
        if numbering != [number, count, tensor_count] or split.tensors.keys() & tensors.keys():
            raise damaged(f"{name} is not part {number + 1} of this file")
        tensors |= split.tensors
    if len(tensors) != tensor_count:
        raise damaged(f"its parts have {len(tensors)} tensors, and should have {tensor_count}")
    return Header(first.path, first.metadata, tensors)


def _read_split(path: Path) -> Header:
    if not path.is_file():
        raise missing_split(path.name)
    try:
        return _read(path)
    except GGUFError as error:
        raise GGUFError(f"The fault is in its part {path.name}. {error}") from error


def _read(path: Path) -> Header:
    with path.open("rb") as file:
        start = file.read(24)
        if start.startswith(b"version https://git-lfs"):
            raise GGUFError("It is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        if not start.startswith(MAGIC):
            raise damaged("it does not begin with GGUF")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _parse(path, _Cursor(content), len(content))


def _parse(path: Path, cursor: _Cursor, file_size: int) -> Header:
    _, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if version not in (2, 3):
        raise GGUFError(f"It has version {version}, and only little-endian 2 and 3 are read. Use another file.")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(f"it claims {tensor_count} tensors and {key_count} keys")
    header = Header(path, metadata={}, tensors={})
    for _ in range(key_count):
        key = cursor.string()
        header.metadata[key] = cursor.value()
    entries = [_read_entry(cursor) for _ in range(tensor_count)]
    alignment = header.positive("general.alignment", int, _DEFAULT_ALIGNMENT)
    if alignment % 8:
        raise damaged(f"general.alignment is {alignment}")
    header.tensors.update(_locate(path, entries, cursor.position, alignment, file_size))
    return header


def _read_entry(cursor: _Cursor) -> _TensorEntry:
    name = cursor.string()
    (rank,) = cursor.unpack("I")
    if not 1 <= rank <= _MAX_RANK or len(name) > _MAX_NAME_LENGTH:
        raise damaged("its list of tensors can't be read")
    *shape, type_number, offset = cursor.unpack(f"{rank}QIQ")
    return _TensorEntry(offset, name, tuple(reversed(shape)), type_number)


def _locate(
    path: Path, entries: list[_TensorEntry], header_end: int, alignment: int, file_size: int
) -> dict[str, StoredTensor]:
    """Each tensor must start at the first aligned byte after the one before it, and end within the file."""
    tensors: dict[str, StoredTensor] = {}
    data_start = _round_up(header_end, alignment)
    end = data_start
    for entry in sorted(entries):
        tensor = _stored_tensor(path, entry, data_start)
        if tensor.start != _round_up(end, alignment) or entry.name in tensors:
            raise damaged(f"{entry.name} does not follow the tensor before it, or comes twice")
        end = tensor.start + tensor.size
        if end > file_size:
            raise damaged(f"{entry.name} ends at byte {end}, and the file has {file_size}")
        tensors[entry.name] = tensor
    return tensors


def _round_up(position: int, alignment: int) -> int:
    return (position + alignment - 1) // alignment * alignment


def _stored_tensor(path: Path, entry: _TensorEntry, data_start: int) -> StoredTensor:
    try:
        tensor_type = TensorType(entry.type_number)
    except ValueError:
        raise GGUFError(
            f"{entry.name} has the unknown type {entry.type_number}. Use a Q4_0, Q8_0 or Q4_K_M file."
        ) from None
    if 0 in entry.shape or entry.shape[-1] % tensor_type.block_size:
        raise damaged(f"{entry.name} has the shape {entry.shape}, which {tensor_type.name} can't hold")
    size = math.prod(entry.shape) // tensor_type.block_size * tensor_type.block_bytes
    return StoredTensor(tensor_type, entry.shape, data_start + entry.offset, size, path)
