"""The mirror of `csrc/engine.h`."""

import ctypes
from ctypes import POINTER
from enum import IntEnum

from .calls import Address, Real, Resources, Size, struct
from .weights import Projection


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


Norm = struct("Norm", enabled=Size, weight=Address, eps=Real)
Attention = struct(
    "Attention",
    heads=Size,
    kv_heads=Size,
    head_dim=Size,
    window=Size,
    forward_window=Size,
    rotary=Size,
    gated=Size,
    store_index=Size,
    angles_index=Size,
    head_norm=Norm,
)
Convolution = struct("Convolution", kernel=Address, bias=Address, size=Size)
Routing = struct("Routing", bias=Address, chosen=Size, normalised=Size, scale=Real)
Layer = struct(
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
Stack = struct("Stack", layers=Address, depth=Size, hidden=Size, layer_offsets=Address)
Embedding = struct("Embedding", table=Projection, mask=Address)
Backbone = struct("Backbone", embedding=Embedding, stack=Stack, norm=Norm)

Segment = struct("Segment", rows=Size, cached=Size, canvas=Size, silent=Size, kv_slots=Address)
Angles = struct("Angles", table=Address, length=Size, pairs=Size, by_row=Size)
Batch = struct(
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
    feedback=Address,
    modulations=Address,
    probe=Address,
)
Probe = ctypes.CFUNCTYPE(None, Size, Size, Address)

PASS_FUNCTIONS = {
    "forward": (POINTER(Resources), POINTER(Backbone), POINTER(Batch), Address),
}
