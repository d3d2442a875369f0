"""Exponents for numbers that have bounds. llguidance writes none there, so a model's 1e-05 would end as 1.

A number's *mantissa* is what stands before its exponent. Here it has one digit before the point, which is not 0.
"""

from collections import defaultdict
from collections.abc import Collection

from .shapes import Shape

EXPONENTS = range(-30, 31)
_DIGITS = range(1, 10)


def with_exponents(shape: Shape, bounded_mantissa: bool = False) -> str | None:
    """Return an expression for the shape's numbers that have an exponent, or None if there are none.

    With `bounded_mantissa`, the mantissa by itself must be within the bounds too.
    """
    if shape.has_any(["multipleOf"]):
        return None
    exponents_after: dict[str, list[str]] = defaultdict(list)
    for sign in ("", "-"):
        valid_alone = _valid_digits(shape, sign, 0)
        for exponent in EXPONENTS:
            digits = _valid_digits(shape, sign, exponent)
            if bounded_mantissa:
                digits &= valid_alone
            for mantissa in _mantissas(digits):
                exponents_after[sign + mantissa].append(_spellings(exponent))
    patterns = [f"/{mantissa}[eE](?:{'|'.join(exponents)})/" for mantissa, exponents in exponents_after.items()]
    return " | ".join(patterns) or None


def _valid_digits(shape: Shape, sign: str, exponent: int) -> set[int]:
    """Return the whole mantissas that are within the bounds with this exponent. 10 counts, as the end of 9's range."""
    return {digit for digit in (*_DIGITS, 10) if shape.is_within_bounds(float(f"{sign}{digit}e{exponent}"))}


def _mantissas(valid_digits: Collection[int]) -> list[str]:
    """Any fraction may follow a valid digit if the next digit is valid too. Otherwise only zeros may."""
    inner = "".join(str(digit) for digit in _DIGITS if digit in valid_digits and digit + 1 in valid_digits)
    last = "".join(str(digit) for digit in _DIGITS if digit in valid_digits and digit + 1 not in valid_digits)
    patterns = []
    if inner:
        patterns.append(rf"[{inner}](?:\.[0-9]+)?")
    if last:
        patterns.append(rf"[{last}](?:\.0+)?")
    return patterns


def _spellings(exponent: int) -> str:
    return f"-0?{-exponent}" if exponent < 0 else rf"\+?0?{exponent}"
