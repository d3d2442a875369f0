"""The mirror of `csrc/drafting.h`."""

from ctypes import POINTER
from enum import IntEnum

from .calls import Address, Real, Resources, Size, struct
from .engine import Batch, Embedding, Stack
from .weights import Projection

MATCH_KINDS = 16
CANDIDATES = 7
DENOISED = 3


class CutoffKind(IntEnum):
    TOP_K = 0
    TOP_P = 1
    MIN_P = 2
    TYPICAL_P = 3
    EPSILON_CUTOFF = 4
    ETA_CUTOFF = 5


Cutoff = struct("Cutoff", kind=Size, value=Real)
Sampling = struct("Sampling", key=Size, temperature=Real, cutoffs=Address, cutoff_count=Size)
Cue = struct("Cue", previous=Size, before_previous=Size, copy=Size, match=Size)
Adapter = struct(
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
Guess = struct("Guess", token=Size, parent=Size, depth=Size, open=Size, reach_probability=Real, child_confidence=Real)
Noise = struct("Noise", key=Size, position=Size, level=Real)
Tree = struct(
    "Tree",
    text=Address,
    length=Size,
    limit=Size,
    rows=Size * DENOISED,
    is_sampled=Size,
    noise=Noise,
    guesses=Address,
    capacity=Size,
    count=Size,
    steps=Size,
)
Pace = struct("Pace", floor=Real, step_price=Real, fresh=Real, carried=Real)

DRAFTING_FUNCTIONS = {
    "find_best": (POINTER(Resources), Address, Size, Size, Size, Address),
    "sample": (POINTER(Resources), POINTER(Sampling), Address, Size, Size, Address, Address),
    "denoise": (POINTER(Resources), POINTER(Adapter), POINTER(Batch), Address, Address),
    "adapter_logits": (POINTER(Resources), POINTER(Adapter), Address, Address, Size, Address),
    "grow_trees": (POINTER(Resources), POINTER(Adapter), Address, POINTER(Pace), POINTER(Tree), Size),
}
