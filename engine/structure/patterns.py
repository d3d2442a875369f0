"""Regexes, matched by llguidance's automata. Python's `re` backtracks, and some patterns keep it busy for years."""

import json
import re
from typing import Any

from .matchers import brief, byte_tokenizer, complaint, json_grammar, llguidance, make_matcher
from .scopes import cached_in_scope

MAX_PATTERN = 10_000  # bytes

# llguidance reads these classes as JavaScript does in a schema, and as Rust does elsewhere. Python differs from both.
_PYTHON_CLASSES = {
    r"\d": r"\p{Nd}",
    r"\D": r"\P{Nd}",
    r"\w": r"[\p{L}\p{N}_]",
    r"\W": r"[^\p{L}\p{N}_]",
    r"\s": r"[\s\x1c-\x1f]",
    r"\S": r"[^\s\x1c-\x1f]",
}
_NEGATED_CLASS = re.compile(r"\\[DW]|\[\^[^]]*\\[dw]")


def _as_python_reads(pattern: str) -> str:
    """Spell out the character classes, so that llguidance gives them Python's meaning."""
    return re.sub(r"\\.", lambda escape: _PYTHON_CLASSES.get(escape[0], escape[0]), pattern)


def readings(pattern: str) -> list[str]:
    r"""Return the patterns that a string must match in order to pass both JavaScript's and Python's validators.

    The two differ in negated classes. For example, "é" is \W in JavaScript, but not in Python.
    """
    return [pattern, _as_python_reads(pattern)] if _NEGATED_CLASS.search(pattern) else [pattern]


@cached_in_scope(256)
def _fresh_matcher(grammar: str) -> Any:
    """Return a shared matcher at the start of a grammar. Copy it before use."""
    return make_matcher(byte_tokenizer(), grammar)


def _accepts(grammar: str, text: str) -> bool:
    matcher = _fresh_matcher(grammar).deep_copy()
    data = list(text.encode())
    accepted = matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()
    if matcher.is_error():
        raise ValueError(f"{brief(text)!r} can't be checked against its regex: {complaint(matcher)}. Simplify it.")
    return accepted


def string_fits(keywords: dict[str, str], text: str) -> bool:
    """Whether the grammar for a string with this `pattern` or `format` could write `text`."""
    quoted = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # grammars escape DEL too
    return _accepts(json_grammar({"type": "string", **keywords}), quoted)


def search(pattern: str, text: str) -> bool:
    """Whether the pattern matches somewhere in the text, as `re.search` would say. It takes linear time."""
    return string_fits({"pattern": _as_python_reads(pattern)}, text)


def regex_grammar(regex: str) -> str:
    return llguidance().LLMatcher.grammar_from_regex(_as_python_reads(regex))


def fullmatch(regex: str, text: str) -> bool:
    """Whether the regex matches the whole text, as `re.fullmatch` would say. It takes linear time."""
    return _accepts(regex_grammar(regex), text)
