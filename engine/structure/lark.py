"""Pieces of grammars in llguidance's dialect of Lark, and the check of a whole one."""

import json
from collections.abc import Iterable

from .matchers import byte_tokenizer, complaint, make_matcher
from .scopes import cached_in_scope

EMPTY = '""'


def literal(text: str) -> str:
    """An expression that matches exactly this text, whatever characters it has."""
    return json.dumps(text)


def either(expressions: Iterable[str | None]) -> str | None:
    """An expression that matches any of these. Here and in the grammars, None stands for one that matches nothing."""
    distinct = list(dict.fromkeys(expression for expression in expressions if expression is not None))
    if len(distinct) > 1:
        return f"({' | '.join(distinct)})"
    return distinct[0] if distinct else None


def in_turn(*expressions: str | None) -> str | None:
    """An expression that matches these, one after another."""
    possible = [expression for expression in expressions if expression is not None]
    return " ".join(possible) if len(possible) == len(expressions) else None


def repeated(expression: str, least: int, most: int | None) -> str:
    if most == 0:
        return EMPTY
    return f"({expression}){{{least},{'' if most is None else most}}}"


@cached_in_scope(256)
def fault_in(grammar: str) -> str:
    """Why llguidance refuses a grammar, or "" if it does not."""
    return complaint(make_matcher(byte_tokenizer(), grammar))
