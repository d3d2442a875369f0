"""The native engine's interface, as ctypes sees it. Each module mirrors the header of its name, which explains it.

A test checks every constant, structure and function here against the compiler. A pointer is a plain address, so whoever
fills one in must keep its tensor alive.
"""

# ruff: noqa: F403, F405 (as in C, the headers share one namespace)
import ctypes
from typing import Any

from .beliefs import *
from .calls import *
from .drafting import *
from .dspark import *
from .engine import *
from .weights import *

FUNCTIONS: dict[str, Any] = {
    **GENERAL_FUNCTIONS,
    **WEIGHT_FUNCTIONS,
    **PASS_FUNCTIONS,
    **BELIEF_FUNCTIONS,
    **DRAFTING_FUNCTIONS,
    **DSPARK_FUNCTIONS,
}
"""The parameters of each function that returns a `Size`."""


def declare(library: ctypes.CDLL) -> None:
    """Tell ctypes the types of the library's functions."""
    library.instruction_set.restype = ctypes.c_char_p
    for name, parameters in FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes = parameters
        function.restype = Size
