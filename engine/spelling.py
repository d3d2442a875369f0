"""How a message spells the name of an argument: as Python does, or as a flag while a command runs.

A message marks an argument by calling `argument` or `keyword` when it is made, so nothing else in it is ever changed.
A setting that is stored in a file is no argument, and is written out plainly.
"""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

_flags: ContextVar[Mapping[str, str]] = ContextVar("flags", default=MappingProxyType({}))


@contextmanager
def using_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Within this, messages use these flags, which are keyed by their arguments' names. Other arguments keep theirs."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)


def argument(name: str) -> str:
    """Return `top_p`, or on the command line `--top-p`."""
    return _flags.get().get(name, name)


def keyword(name: str, value: Any = ...) -> str:
    """Return `quantize='int4'`, or on the command line `--quantize int4`. With no value, Python's is `quantize=`."""
    flag = _flags.get().get(name)
    if flag is None:
        return f"{name}=" if value is ... else f"{name}={value!r}"
    if value is ... or value is True:
        return flag
    if value is False:
        return flag.replace("--", "--no-", 1)
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {_as_typed(item)}" for item in values)


def _as_typed(value: Any) -> str:
    """Return a value as it is typed in a shell. There a dtype has no prefix."""
    return shlex.quote(value) if isinstance(value, str) else str(value).removeprefix("torch.")
