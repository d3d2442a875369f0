"""Reading the items in a file of JSON Lines, JSON, CSV, TSV or plain text. `records` says what an item means."""

import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .cells import RowSplitter
from .fields import check_once
from .tables import DELIMITERS, read_table
from .text import numbered_matches, read_text

MAX_DEPTH = 64
# Each separator may become an object of 100 bytes, so a file's size alone does not bound the memory that it takes.
MAX_SEPARATORS = 20_000_000
_JSON_ENDINGS = (".jsonl", ".json", ".ndjson")
_TABLE_ENDINGS = (".csv", ".tsv")
_TEXT_ENDINGS = (".txt", "")  # A pipe has no ending.
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')
_STARTS_AS_TURNS = re.compile(r'\[\s*\{\s*"(role|from|content)"', re.IGNORECASE)
# Files that were joined have a byte order mark at each seam, so it counts as a space.
_SPACE = re.compile(r"[\s\ufeff]*")
_FILLED_LINE = re.compile(r"[^\s\ufeff].*")

NumberedItems = Iterator[tuple[int, Any]]


def read_items(
    path: Path, prompt_fields: Collection[str], used: Collection[str], split_rows: RowSplitter
) -> NumberedItems:
    """Yield each item of the file with its line.

    A table's header is the first row with one of `prompt_fields`. No item may have one of the `used` fields twice.
    """
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if ending not in (*_JSON_ENDINGS, *_TABLE_ENDINGS, *_TEXT_ENDINGS):
        raise ValueError(
            f"{path}: {ending} files can't be read. Save it as .jsonl, .json, .csv or .tsv, "
            "or as .txt with a prompt on each line."
        )
    text = read_text(path)
    if text.startswith(("{\\rtf", "%PDF-")):
        raise ValueError(f"{path} is an RTF or PDF document, whatever its name says. Save it as plain text.")
    if text.startswith("```") and ending not in _TEXT_ENDINGS:
        raise ValueError(f"{path} is wrapped in a Markdown code fence. Remove its first and last lines.")
    if sum(map(text.count, DELIMITERS + "\n[{")) > MAX_SEPARATORS:
        raise ValueError(f"{path} holds more than the limit of {MAX_SEPARATORS:,} lines, cells and values. Split it.")
    if ending in _TABLE_ENDINGS and text.strip():
        return read_table(text, path, prompt_fields, used, split_rows)
    if ending in _JSON_ENDINGS or (not ending and _STARTS_AS_JSON.match(text)):
        return _json_values(text, path, used)
    return ((line, match[0].strip()) for line, match in numbered_matches(_FILLED_LINE, text))


class JsonReader:
    """Parses JSON into values that can be written as JSON again. It refuses a `used` field that is there twice."""

    def __init__(self, used: Collection[str]) -> None:
        self.used = used
        self.decoder = json.JSONDecoder(
            object_pairs_hook=self._object, parse_float=_finite_or_none, parse_constant=_finite_or_none
        )

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            check_once((name for name, _ in pairs), self.used)
        return fields

    def read(self, text: str, start: int = 0) -> tuple[Any, int]:
        """Return the value that begins at `start`, and the index at which it ends."""
        too_deep = f"it is nested more than {MAX_DEPTH} levels deep"
        try:
            value, end = self.decoder.raw_decode(text, start)
        except RecursionError as error:
            raise ValueError(too_deep) from error
        if _is_deeper_than(value, MAX_DEPTH):
            raise ValueError(too_deep)
        return value, end


def _finite_or_none(text: str) -> float | None:
    """pandas writes a missing value as NaN, which JSON lacks."""
    value = float(text)
    return value if math.isfinite(value) else None


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(child, levels - 1) for child in children)


def _skip_space(text: str, position: int) -> int:
    return next(_SPACE.finditer(text, position)).end()


def _json_values(text: str, path: Path, used: Collection[str]) -> NumberedItems:
    """Yield the values that follow one another in the text, or the items of its one array."""
    reader = JsonReader(used)
    position = _skip_space(text, 0)
    # A file that starts with a list of turns is JSON Lines with a conversation on each line, and not one array.
    in_array = text.startswith("[", position) and not _STARTS_AS_TURNS.match(text, position)
    if in_array:
        position = _skip_space(text, position + 1)
    line = 1
    counted_to = 0
    while position < len(text):
        line += text.count("\n", counted_to, position)
        counted_to = position
        if in_array and text[position] == "]" and _skip_space(text, position + 1) == len(text):
            return
        try:
            item, position = reader.read(text, position)
        except ValueError as error:
            raise ValueError(
                f"{path}, line {line}: the record is not valid JSON: {error}. Mend or remove it."
            ) from error
        yield line, item
        position = _skip_space(text, position)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)
    if in_array:
        raise ValueError(f"{path}, line {line}: the array is not closed, so the file may be cut short. Copy it again.")
