"""Bounds on numbers and sizes, moved inward to where llguidance keeps them exactly."""

import math
from typing import Any, NamedTuple

LARGEST = 2**63 - 1024  # llguidance holds a bound as a float, and counts its digits as an int64
_LARGEST_COUNT = 2**31 - 1
_FLOATS_SKIP_INTEGERS_FROM = 2**53
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


class _Side(NamedTuple):
    """The keywords for one end of a range, and the sign of a step from that end into the range."""

    exclusive: str
    inclusive: str
    inward: int


_LOWER = _Side("exclusiveMinimum", "minimum", 1)
_UPPER = _Side("exclusiveMaximum", "maximum", -1)


def tighten(part: dict[str, Any]) -> None:
    """Change a schema's bounds in place, so that llguidance lets nothing through that they forbid."""
    for keyword in _COUNTS:
        if keyword in part:
            part[keyword] = min(int(part[keyword]), _LARGEST_COUNT)
    for side in (_LOWER, _UPPER):
        _upgrade_draft_4(part, side)
        for keyword in part.keys() & {side.exclusive, side.inclusive}:
            part[keyword] = _representable(part[keyword], side.inward, is_exclusive=keyword == side.exclusive)
    _tighten_narrow_range(part)


def _upgrade_draft_4(part: dict[str, Any], side: _Side) -> None:
    """In draft 4, `exclusiveMinimum` is a flag on `minimum`. In later drafts it is the bound itself."""
    if isinstance(part.get(side.exclusive), bool):
        is_exclusive = part.pop(side.exclusive)
        if is_exclusive and side.inclusive in part:
            part[side.exclusive] = part.pop(side.inclusive)


def _representable(bound: float, inward: int, is_exclusive: bool) -> float:
    """Return the nearest bound that a float holds exactly, and that allows no more than `bound` does."""
    if bound * inward < -LARGEST:
        return -LARGEST * inward
    if not _FLOATS_SKIP_INTEGERS_FROM <= abs(bound) <= LARGEST:
        return bound
    nearest = float(bound)
    moved_inward = (int(nearest) - int(bound)) * inward
    if moved_inward < 0 or (moved_inward == 0 and is_exclusive):
        nearest = math.nextafter(nearest, inward * math.inf)
    return int(nearest)


def _tighten_narrow_range(part: dict[str, Any]) -> None:
    """llguidance lets a whole-numbered exclusive bound itself through when the range is narrower than 1."""
    low = part.get(_LOWER.exclusive, part.get(_LOWER.inclusive))
    high = part.get(_UPPER.exclusive, part.get(_UPPER.inclusive))
    if low is None or high is None or not low < high < low + 1 or part.get("type") == "integer":
        return
    margin = (high - low) / 100
    for side in (_LOWER, _UPPER):
        bound = part.get(side.exclusive)
        if bound is not None and bound == int(bound):
            part[side.exclusive] = round(bound + side.inward * margin, 12)
