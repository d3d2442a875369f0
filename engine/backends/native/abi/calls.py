"""The mirror of `csrc/calls.h`."""

import ctypes
from ctypes import POINTER
from enum import IntEnum
from typing import Any

Size = ctypes.c_int64
Real = ctypes.c_double
Address = ctypes.c_void_p

DONE = 0


class Fault(IntEnum):
    BAD_TOKEN = -1
    BAD_PARENT = -2
    BAD_KV_SLOT = -3
    BAD_POSITION = -4
    BAD_SEGMENT = -5


FAULT_CAUSES = {
    Fault.BAD_TOKEN: "a token outside the vocabulary",
    Fault.BAD_PARENT: "a parent that does not come before its token",
    Fault.BAD_KV_SLOT: "a KV slot outside the cache",
    Fault.BAD_POSITION: "a position without angles",
    Fault.BAD_SEGMENT: "segments that do not add up to its rows",
}


def struct(name: str, **fields: Any) -> Any:
    """Define a structure. Its empty `__slots__` makes it an error to set a field that it lacks."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__slots__": ()})


Resources = struct("Resources", scratch=Address, bytes=Size, threads=Size)

GENERAL_FUNCTIONS = {
    "checksum": (POINTER(Resources), Address, Size, POINTER(ctypes.c_uint64)),
}
