"""`csrc/engine.h`, as ctypes sees it. A pointer is a plain address: whoever fills one in keeps its tensor alive."""

import ctypes
from enum import IntEnum
from typing import Any

Size, Real, Address = ctypes.c_int64, ctypes.c_double, ctypes.c_void_p
CANDIDATES, DENOISED, MATCHES = 7, 3, 16

FAULTS = {
    -1: "a token outside the vocabulary",
    -2: "a parent that does not come before its token",
    -3: "a cell outside the cache",
    -4: "a position without angles",
    -5: "segments that do not add up to its rows",
}


class Format(IntEnum):
    F32, F16, BF16, BF12, Q8_0, Q4_0, INT4 = range(7)


class MixerKind(IntEnum):
    NONE = 0
    ATTENTION = 1
    CONVOLUTION = 2


class FeedForwardKind(IntEnum):
    DENSE = 0
    EXPERTS = 1


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


Resources = _struct("Resources", (Address, "scratch"), (Size, "bytes threads"))
Projection = _struct(
    "Projection",
    (Address, "panels gain bias squares"),
    (Size, "format inputs outputs gated count strays normed"),
    (Real, "eps"),
)
Norm = _struct("Norm", (Address, "weight"), (Real, "eps"))
Attention = _struct("Attention", (Size, "heads kv_heads dim window rotary store angles"), (Norm, "norm"))
Convolution = _struct("Convolution", (Address, "kernel bias"), (Size, "size"))
Routing = _struct("Routing", (Address, "bias"), (Size, "chosen normalised"), (Real, "scale"))
Layer = _struct(
    "Layer",
    (Size, "mixer feed_forward"),
    (Projection, "into gate out router up down"),
    (Attention, "attention"),
    (Convolution, "convolution"),
    (Routing, "routing"),
    (Norm, "after_mixer after_feed_forward"),
    (Size, "tapped"),
)
Stack = _struct("Stack", (Address, "layers"), (Size, "depth hidden"))
Segment = _struct("Segment", (Size, "rows cached canvas silent"), (Address, "cells"))
Angles = _struct("Angles", (Address, "table"), (Size, "length pairs by_row"))
Batch = _struct(
    "Batch",
    (Address, "segments tokens parents"),
    (Size, "count rows"),
    (Address, "given"),
    (Size, "given_rows"),
    (Address, "stores"),
    (Size, "capacity half"),
    (Address, "angles tails conv_inputs probe"),
)
Embedding = _struct("Embedding", (Projection, "table"), (Address, "mask"))
Backbone = _struct("Backbone", (Embedding, "embedding"), (Stack, "stack"), (Norm, "norm"))
Adapter = _struct(
    "Adapter",
    (Embedding, "embedding"),
    (Projection, "context token cue readout extra"),
    (Stack, "body head"),
    (Address, "slots matches bias vocabulary classes taps"),
    (Size, "slot_count"),
)
Guess = _struct("Guess", (Size, "token parent depth open"), (Real, "chance promise"))
Tree = _struct(
    "Tree",
    (Address, "text"),
    (Size, "length limit"),
    (Size * DENOISED, "rows"),
    (Address, "guesses"),
    (Size, "capacity count steps"),
)
Pace = _struct("Pace", (Real, "floor step_price fresh carried"))
Probe = ctypes.CFUNCTYPE(None, Size, Size, Address)

_to = ctypes.POINTER
# All but the first take `Resources` before these.
FUNCTIONS = {
    "packed_bytes": (_to(Projection),),
    "checksum": (Address, Size, _to(ctypes.c_uint64)),
    "pack": (_to(Projection), Size, Size, Size, Address, Address),
    "count_strays": (_to(Projection), _to(Size)),
    "squeeze": (_to(Projection), _to(Projection)),
    "quantize": (Size, Address, Address, Size, Size, Address),
    "project": (_to(Projection), Address, Size, Address),
    "find_best": (Address, Size, Size, Size, Address),
    "run_stack": (_to(Stack), _to(Batch), Address),
    "forward": (_to(Backbone), _to(Batch), Address),
    "denoise": (_to(Adapter), _to(Batch), Address, Address),
    "adapter_logits": (_to(Adapter), Address, Address, Size, Address),
    "grow_trees": (_to(Adapter), Address, _to(Pace), _to(Tree), Size),
}


def declare(library: ctypes.CDLL) -> None:
    library.instruction_set.restype = ctypes.c_char_p
    for name, arguments in FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes = arguments if name == "packed_bytes" else (_to(Resources), *arguments)
        function.restype = Size
