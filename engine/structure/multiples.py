"""`multipleOf`, computed in decimals. In binary floats, 1.11 is no multiple of 0.01.

The keyword's setting is called the step.
"""

import math
from collections.abc import Iterator
from decimal import MIN_EMIN, Context, Decimal
from typing import Any

from .matchers import byte_tokenizer, complaint, json_grammar, make_matcher
from .nodes import Node
from .scopes import cached_in_scope

_EXACT = Context(prec=1000, Emin=MIN_EMIN)  # a result that needs more digits raises an ArithmeticError
_NEIGHBOURS = 2  # floats on each side of a step, which may stand in for it
_MAX_FACTOR = 20  # of a coarser step
_MAX_DIGITS = 3  # of a coarser step: llguidance needs a state for each remainder
_LISTED_MULTIPLES = 100  # on each side of 0, beside those of a coarser step


class WrittenFloat(float):
    """A number from JSON text, which remembers its digits. A float keeps only about 16 of them."""

    def __init__(self, text: str) -> None:
        self.text = text


def as_decimal(number: float) -> Decimal:
    return Decimal(number.text if isinstance(number, WrittenFloat) else repr(number))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_multiple(number: float, step: float) -> bool:
    if isinstance(number, int) and isinstance(step, int):
        return number % step == 0
    return math.isfinite(number) and _EXACT.remainder(as_decimal(number), as_decimal(step)) == 0


def settle_multiples(part: Node) -> list[Node]:
    """Change a node in place, so that llguidance's binary arithmetic gives the decimal result.

    Return the term that takes the place of its `multipleOf`, if it needs one. Its bounds must not be draft 4's flags.
    """
    step = part.get("multipleOf")
    if step is None or step == int(step):
        return []
    if "enum" in part or "const" in part:
        del part["multipleOf"]
        values = [part["const"]] if "const" in part else part["enum"]
        fitting = [value for value in values if not is_number(value) or is_multiple(value, step)]
        if len(fitting) < len(values):
            part["enum"] = fitting
        return []
    _move_bounds_to_multiples(part, as_decimal(step))
    only_value = part.get("minimum")
    if only_value is not None and only_value == part.get("maximum") and is_multiple(only_value, step):
        del part["multipleOf"]
        return []
    readable = _readable_float(str(as_decimal(step)))
    if readable is None:
        return _some_multiples(part, as_decimal(step))
    part["multipleOf"] = readable
    return []


def _move_bounds_to_multiples(part: dict[str, Any], step: Decimal) -> None:
    """Replace the bounds by the first and the last multiple between them, where floats can hold those."""
    sides = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
    for inclusive, exclusive, inward in sides:
        keywords = [keyword for keyword in (inclusive, exclusive) if keyword in part]
        counts = []  # of steps from 0, in the inward direction
        for keyword in keywords:
            steps = _EXACT.divide(as_decimal(part[keyword] * inward), step)
            counts.append(math.floor(steps) + 1 if keyword == exclusive else math.ceil(steps))
        if counts:
            bound = _EXACT.multiply(max(counts) * inward, step)
            if as_decimal(float(bound)) == bound:
                part.pop(exclusive, None)
                part[inclusive] = float(bound)


def _some_multiples(part: Node, step: Decimal) -> list[Node]:
    """For a step that llguidance can't read, allow the multiples near 0, and those of a coarser step that it can."""
    del part["multipleOf"]
    near_zero = [step * count for count in range(-_LISTED_MULTIPLES, _LISTED_MULTIPLES + 1)]
    listed = [float(number) for number in near_zero if as_decimal(float(number)) == number]
    choices = [Node(part.source, {"enum": listed})]
    for factor in range(2, _MAX_FACTOR + 1):
        coarser = (step * factor).normalize()
        readable = _readable_float(str(coarser)) if len(coarser.as_tuple().digits) <= _MAX_DIGITS else None
        if readable:
            choices.append(Node(part.source, {"multipleOf": readable}))
            break
    return [Node(part.source, {"anyOf": choices}, "multipleOf")]


@cached_in_scope(1024)
def _readable_float(step: str) -> float | None:
    """Return the float that llguidance reads as this step, if there is one.

    It multiplies a float by 10 until that is whole. For 0.07 this ends at 7000000000000001, which it refuses, and for
    the float just below at 7.
    """
    for candidate in _floats_around(float(step)):
        grammar = json_grammar({"type": "number", "multipleOf": candidate})
        if not complaint(make_matcher(byte_tokenizer(), grammar)):
            return candidate
    return None


def _floats_around(number: float) -> Iterator[float]:
    yield number
    for direction in (0, math.inf):
        neighbour = number
        for _ in range(_NEIGHBOURS):
            neighbour = math.nextafter(neighbour, direction)
            yield neighbour
