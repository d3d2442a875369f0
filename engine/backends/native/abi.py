"""The interface in `csrc/engine.h`, as ctypes sees it. That header explains each field.

A test checks every constant, structure and function here against the compiler. A pointer is a plain address, so whoever
fills one in must keep its tensor alive.
"""

import ctypes
from ctypes import POINTER
from enum import IntEnum
from typing import Any

from ...model.weight_formats import FORMATS

Size = ctypes.c_int64
Real = ctypes.c_double
Address = ctypes.c_void_p

MATCH_KINDS = 16
CANDIDATES = 7
DENOISED = 3

Format: Any = IntEnum("Format", {name.upper(): format.native_id for name, format in FORMATS.items()})  # type: ignore[misc]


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


class MixerKind(IntEnum):
    MIXER_NONE = 0
    MIXER_ATTENTION = 1
    MIXER_CONVOLUTION = 2


class FeedForwardKind(IntEnum):
    FEED_FORWARD_DENSE = 0
    FEED_FORWARD_EXPERTS = 1


class ProbePlace(IntEnum):
    """These are in the order of `Backbone.probe_names`."""

    PROBE_MIXER = 0
    PROBE_FEED_FORWARD = 1
    PROBE_LAYER = 2


def _struct(name: str, **fields: Any) -> Any:
    """Define a structure. Its empty `__slots__` makes it an error to set a field that it lacks."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__slots__": ()})


Resources = _struct("Resources", scratch=Address, bytes=Size, threads=Size)
Projection = _struct(
    "Projection",
    panels=Address,
    gain=Address,
    bias=Address,
    input_squares=Address,
    format=Size,
    inputs=Size,
    outputs=Size,
    gated=Size,
    matrices=Size,
    max_outliers=Size,
    normed=Size,
    eps=Real,
)
Norm = _struct("Norm", enabled=Size, weight=Address, eps=Real)
Attention = _struct(
    "Attention",
    heads=Size,
    kv_heads=Size,
    head_dim=Size,
    window=Size,
    rotary=Size,
    gated=Size,
    store_index=Size,
    angles_index=Size,
    head_norm=Norm,
)
Convolution = _struct("Convolution", kernel=Address, bias=Address, size=Size)
Routing = _struct("Routing", bias=Address, chosen=Size, normalised=Size, scale=Real)
Layer = _struct(
    "Layer",
    mixer=Size,
    feed_forward=Size,
    into=Projection,
    gate=Projection,
    out=Projection,
    router=Projection,
    up=Projection,
    down=Projection,
    attention=Attention,
    convolution=Convolution,
    routing=Routing,
    after_mixer=Norm,
    after_feed_forward=Norm,
    is_feature_layer=Size,
)
Stack = _struct("Stack", layers=Address, depth=Size, hidden=Size)
Embedding = _struct("Embedding", table=Projection, mask=Address)
Backbone = _struct("Backbone", embedding=Embedding, stack=Stack, norm=Norm)

Segment = _struct("Segment", rows=Size, cached=Size, canvas=Size, silent=Size, kv_slots=Address)
Angles = _struct("Angles", table=Address, length=Size, pairs=Size, by_row=Size)
Batch = _struct(
    "Batch",
    segments=Address,
    tokens=Address,
    parents=Address,
    segment_count=Size,
    rows=Size,
    embeddings=Address,
    embedding_count=Size,
    stores=Address,
    capacity=Size,
    kv_in_fp16=Size,
    angles=Address,
    conv_tails=Address,
    conv_inputs=Address,
    probe=Address,
)
Probe = ctypes.CFUNCTYPE(None, Size, Size, Address)

Cue = _struct("Cue", previous=Size, before_previous=Size, copy=Size, match=Size)
Adapter = _struct(
    "Adapter",
    embedding=Embedding,
    context=Projection,
    token=Projection,
    cue=Projection,
    readout=Projection,
    extra=Projection,
    body=Stack,
    head=Stack,
    canvas_embeddings=Address,
    matches=Address,
    bias=Address,
    vocabulary=Address,
    classes=Address,
    feature_indices=Address,
    canvas_length=Size,
)
Guess = _struct("Guess", token=Size, parent=Size, depth=Size, open=Size, reach_probability=Real, child_confidence=Real)
Tree = _struct(
    "Tree",
    text=Address,
    length=Size,
    limit=Size,
    rows=Size * DENOISED,
    guesses=Address,
    capacity=Size,
    count=Size,
    steps=Size,
)
Pace = _struct("Pace", floor=Real, step_price=Real, fresh=Real, carried=Real)

FUNCTIONS = {
    "packed_bytes": (POINTER(Projection),),
    "checksum": (POINTER(Resources), Address, Size, POINTER(ctypes.c_uint64)),
    "pack": (POINTER(Resources), POINTER(Projection), Size, Size, Size, Address, Address),
    "count_outliers": (POINTER(Resources), POINTER(Projection), POINTER(Size)),
    "encode_bf12": (POINTER(Resources), POINTER(Projection), POINTER(Projection)),
    "quantize": (POINTER(Resources), Size, Address, Address, Size, Size, Address),
    "project": (POINTER(Resources), POINTER(Projection), Address, Size, Address),
    "find_best": (POINTER(Resources), Address, Size, Size, Size, Address),
    "run_stack": (POINTER(Resources), POINTER(Stack), POINTER(Batch), Address),
    "forward": (POINTER(Resources), POINTER(Backbone), POINTER(Batch), Address),
    "denoise": (POINTER(Resources), POINTER(Adapter), POINTER(Batch), Address, Address),
    "adapter_logits": (POINTER(Resources), POINTER(Adapter), Address, Address, Size, Address),
    "grow_trees": (POINTER(Resources), POINTER(Adapter), Address, POINTER(Pace), POINTER(Tree), Size),
}
"""The parameters of each function that returns a `Size`."""


def declare(library: ctypes.CDLL) -> None:
    """Tell ctypes the types of the library's functions."""
    library.instruction_set.restype = ctypes.c_char_p
    for name, parameters in FUNCTIONS.items():
        function = getattr(library, name)
        function.argtypes = parameters
        function.restype = Size
