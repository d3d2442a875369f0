"""Python's string literals, as models write them in calls: in either kind of quotes, with escapes or without.

Beyond what Python takes, a string may hold raw newlines, and its own quote wherever no delimiter follows, as in 'it's'.
"""

import re

from ....engine.structure.lark import literal
from ....engine.structure.shapes import Shape
from ....engine.structure.values import UNICODE_ESCAPE, to_json
from .scanners import DELIMITERS
from .strings import Alphabet, string_regex

QUOTES = "'\""

_NAMED_ESCAPES = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True))
_LONG_ESCAPE = r"U(?:000[1-9a-fA-F]|0010)[0-9a-fA-F]{4}"
_CHARACTER_ESCAPE = rf"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{{2}}|{UNICODE_ESCAPE}|{_LONG_ESCAPE})"""
_ESCAPE = re.compile(rf"{_CHARACTER_ESCAPE}|\\[0-7]{{1,3}}|\\\n")
_COMMON_ESCAPES = {"\\": r"\\\\", "'": r"\\'", '"': r'\\"', "\n": r"\\n", "\r": r"\\r", "\t": r"\\t"}


def _lenient_regex(quote: str) -> str:
    """Any string between a pair of these quotes. A backslash that starts no escape stands for itself."""
    character = rf"[^{quote}\\]|\\(?s:.)"
    after_a_quote = rf"[^{quote}\\\n{re.escape(DELIMITERS)}]|\\(?s:.)"
    inner = f"{character}|{quote}+(?:{after_a_quote})"
    first = f"{character}|{quote}(?:{after_a_quote})"  # Three quotes in a row open the other kind of string.
    return f"{quote}(?:(?:{first})(?:{inner})*{quote}*)?{quote}"


def _triple_quoted_regex(quote: str) -> str:
    return rf"{quote}{{3}}(?:{quote}{{0,2}}(?:[^{quote}\\]|\\(?s:.)))*{quote}{{3}}"


ANY_STRING = " | ".join(f"/{_lenient_regex(quote)}/ | /{_triple_quoted_regex(quote)}/" for quote in QUOTES)


def quoted_string(shape: Shape, quote: str) -> str | None:
    """The expression for the shape's strings between a pair of these quotes, or None if they can't be written so."""
    # Where a string must go on, an unescaped quote could not be told from an end that came too early.
    is_lenient = not shape.has_any(("minLength", "pattern"))
    never_bare = r"\\" if is_lenient else rf"\\{quote}"
    text = string_regex(shape, Alphabet(f"[^{never_bare}]|{_CHARACTER_ESCAPE}", _COMMON_ESCAPES, f"[{never_bare}]"))
    if text is None:
        return None
    quoted = f"({literal(quote)} {text} {literal(quote)})"
    return f"({quoted} & /{_lenient_regex(quote)}/)" if is_lenient else quoted


def read_string(quoted: str) -> str:
    quotes = 3 if quoted.startswith(quoted[0] * 3) else 1
    return _ESCAPE.sub(_read_escape, quoted[quotes:-quotes])


def _read_escape(match: re.Match[str]) -> str:
    escape = match[0][1:]
    if escape == "\n":
        return ""
    if escape in _NAMED_ESCAPES:
        return _NAMED_ESCAPES[escape]
    if escape.isdigit():
        return chr(int(escape, 8))
    if escape.startswith("u"):
        return bytes.fromhex(escape[1:].replace("\\u", "")).decode("utf-16-be")
    return chr(int(escape[1:], 16))


def escaped_if_needed(text: str, quote: str) -> str:
    """What reads back as the text between a pair of these quotes. If the text itself does, it stays as it is."""
    quoted = quote + text + quote
    if re.fullmatch(_lenient_regex(quote), quoted) and read_string(quoted) == text:
        return text
    return _escaped(text, quote)


def _escaped(text: str, quote: str) -> str:
    return text.replace("\\", "\\\\").replace(quote, f"\\{quote}")


def string_spellings(text: str) -> list[str]:
    """The literals that templates write for this text."""
    spellings = [repr(text), to_json(text)]
    for quote in QUOTES:
        on_one_line = _escaped(text, quote).replace("\n", "\\n").replace("\r", "\\r")
        spellings += [quote + on_one_line + quote, quote + escaped_if_needed(text, quote) + quote]
    return list(dict.fromkeys(spellings))
