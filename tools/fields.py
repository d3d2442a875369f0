"""The names of a record's fields: how they are compared, checked and shown."""

from collections.abc import Collection, Iterable
from itertools import islice

_LISTED_NAMES = 12
_LISTED_CHARACTERS = 40


def fold(name: str) -> str:
    """Return the form in which field names are compared."""
    return name.strip().lower()


def listed(names: Iterable[str]) -> str:
    """Join names from a file into a text that is short enough for a message."""
    shown = [repr(name[:_LISTED_CHARACTERS]) for name in islice(names, _LISTED_NAMES + 1)]
    if len(shown) > _LISTED_NAMES:
        shown[-1] = "..."
    return ", ".join(shown) or "none"


def check_once(names: Iterable[str], used: Collection[str]) -> None:
    """Refuse a name that occurs twice, if it is one of the `used` fields, whose value would then be ambiguous."""
    seen = set()
    for name in names:
        if name in seen and fold(name) in used:
            raise ValueError(f"the field {name!r} is there twice")
        seen.add(name)
