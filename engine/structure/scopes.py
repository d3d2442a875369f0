"""Caches whose entries never cross scopes. Otherwise a server's client could time whether another sent a schema."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")

present_scope: ContextVar[Hashable] = ContextVar("schema_scope", default=None)


@contextmanager
def schema_scope(scope: Hashable) -> Iterator[None]:
    """Within this, what is compiled for a schema is shared only with other work of the same scope."""
    token = present_scope.set(scope)
    try:
        yield
    finally:
        present_scope.reset(token)


def cached_in_scope(size: int) -> Callable[[Callable[[str], Result]], Callable[[str], Result]]:
    """Like `lru_cache` for a function of one text, with the present scope as a part of the key."""

    def decorate(function: Callable[[str], Result]) -> Callable[[str], Result]:
        cached = lru_cache(size)(lambda scope, text: function(text))
        return lambda text: cached(present_scope.get(), text)

    return decorate
