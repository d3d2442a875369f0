"""Checks on one value from a caller. Each returns the value in its plain form, or raises an error with its name."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any


def plain(value: Any) -> Any:
    """Tensors and arrays become Python values, and anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {bounds}, not {value}.")
    return int(value)


def number(
    name: str, value: Any, low: float, high: float = math.inf, above: bool = False, below: bool = False
) -> float:
    """A finite number from `low` to `high`. `above` leaves out `low` itself, and `below` leaves out `high`."""
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    result = float(value)
    on_open_end = (above and result == low) or (below and result == high)
    if not math.isfinite(result) or not low <= result <= high or on_open_end:
        opening = "(" if above or low == -math.inf else "["
        closing = ")" if below or high == math.inf else "]"
        raise ValueError(f"{name} must be a finite number in {opening}{low:g}, {high:g}{closing}, not {value}.")
    return result


def choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def several(value: Any) -> tuple[Any, ...]:
    """The items of a list, or a single value as the only item. A string is a single value."""
    value = plain(value)
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def token_ids(name: str, value: Any, vocab_size: int) -> tuple[int, ...]:
    """One token id, or a list of them."""
    return tuple(integer(name, token, 0, vocab_size - 1) for token in several(value))


def list_of(name: str, value: Any, description: str, is_valid: Callable[[Any], Any]) -> tuple[Any, ...]:
    items = several(value)
    if not all(map(is_valid, items)):
        raise TypeError(f"{name} must be a list of {description}, not {value!r}.")
    return items


def having(name: str, value: Any, *methods: str) -> Any:
    if not all(hasattr(value, method) for method in methods):
        raise TypeError(f"{name} must be an object with {' and '.join(methods)} methods, not {value!r}.")
    return value
