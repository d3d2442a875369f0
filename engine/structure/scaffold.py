"""A scaffold as the caller writes it: fixed texts, and scaffold slots between them for the model to fill."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ..checks import integer
from .patterns import MAX_PATTERN

MAX_SIZE = 1 << 20  # bytes of fixed text and tokens of slots, together
MAX_SLOTS = 4_096
MAX_REGEXES = 256  # each is compiled, and searched for a match that fits


@dataclass(frozen=True)
class Slot:
    """A gap in a scaffold. If it has a `regex`, the whole text in it must match."""

    max_tokens: int
    name: str | None = None
    regex: str | None = None


def parse_scaffold(scaffold: Any) -> tuple[str | Slot, ...]:
    """Check a caller's scaffold, and return its fixed texts and slots. Neighbouring texts are joined."""
    if not isinstance(scaffold, list | tuple) or not scaffold:
        raise TypeError("scaffold must be a non-empty list of strings (fixed text), and numbers or dicts (slots).")
    pieces: list[str | Slot] = []
    slots: list[Slot] = []
    names: set[str | None] = set()
    size = 0
    for index, entry in enumerate(scaffold):
        where = f"scaffold[{index}]"
        if isinstance(entry, str):
            size += _size_in_bytes(where, entry)
            pieces.append(entry)
        else:
            slot = _parse_slot(where, entry)
            if slot.name is not None and slot.name in names:
                raise ValueError(f"{where} repeats the name {reprlib.repr(slot.name)}. Give each slot its own.")
            names.add(slot.name)
            size += slot.max_tokens
            slots.append(slot)
            pieces.append(slot)
        if len(slots) > MAX_SLOTS or size > MAX_SIZE:
            raise ValueError(
                f"{where} takes the scaffold over its limit: {MAX_SLOTS:,} slots, and {MAX_SIZE:,} for its bytes of "
                "text and its slots' max_tokens together. Use a smaller one."
            )
    if len({(slot.regex, slot.max_tokens) for slot in slots if slot.regex}) > MAX_REGEXES:
        raise ValueError(f"scaffold has over {MAX_REGEXES} different pairs of regex and max_tokens. Use fewer.")
    return _join_texts(pieces)


def _parse_slot(where: str, entry: Any) -> Slot:
    settings = entry if isinstance(entry, Mapping) else {"max_tokens": entry}
    unknown = set(settings) - {"name", "max_tokens", "regex"}
    if unknown:
        raise ValueError(f"{where} has the key {reprlib.repr(unknown.pop())}. A slot takes name, max_tokens and regex.")
    max_tokens = integer(f"{where}'s max_tokens", settings.get("max_tokens"), 1, MAX_SIZE)
    slot = Slot(max_tokens, settings.get("name"), settings.get("regex"))
    if not isinstance(slot.name, str | None) or not isinstance(slot.regex, str | None):
        raise TypeError(f"{where}'s name and regex must be strings.")
    if _size_in_bytes(f"{where}'s regex", slot.regex or "") > MAX_PATTERN:
        raise ValueError(f"{where}'s regex is over the limit of {MAX_PATTERN:,} bytes. Shorten it.")
    return slot


def _size_in_bytes(where: str, text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"{where} has half of a surrogate pair at character {error.start}. Remove it.") from error


def _join_texts(pieces: list[Any]) -> tuple[str | Slot, ...]:
    joined: list[str | Slot] = []
    not_empty = [piece for piece in pieces if piece != ""]
    for is_text, run in groupby(not_empty, key=lambda piece: isinstance(piece, str)):
        if is_text:
            joined.append("".join(run))
        else:
            joined += run
    return tuple(joined)
