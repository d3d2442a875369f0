"""Exceptions in the Python code that llguidance calls back, to tokenise text.

llguidance answers any exception there with a panic. That prints a Rust backtrace, and looks like a fault in the
grammar. So the exception is kept, and raised when llguidance has returned.
"""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class _ThreadState(threading.local):
    errors: list[BaseException] | None = None  # None outside `call_guarded`


_state = _ThreadState()


def call_guarded(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function of llguidance that may call back, and then raise whatever the callback raised.

    Ctrl-C is held back meanwhile. Python would raise it on entering the callback, before any `try` in there begins.
    """
    errors: list[BaseException] = []
    interrupts: list[tuple[Any, ...]] = []
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    try:
        _state.errors = errors
        if callable(handler):
            signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
        result = function(*arguments)
    finally:
        _state.errors = None
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
            if interrupts:
                handler(*interrupts[0])
    if errors:
        raise errors[0]
    return result


def run_callback(encode: Callable[[bytes], list[int]], text: bytes) -> list[int]:
    """Tokenise for llguidance. If that raises, keep the exception for `call_guarded`, and give no tokens."""
    if _state.errors is None:
        return encode(text)
    try:
        return encode(text)
    except BaseException as error:
        _state.errors.append(error)
        return []
