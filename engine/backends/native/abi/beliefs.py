"""The mirror of `csrc/beliefs.h`."""

from ctypes import POINTER

from .calls import Address, Real, Resources, Size, struct
from .weights import Projection

NO_TOKEN = -1

Beliefs = struct("Beliefs", scores=Address, rows=Size, stride=Size, vocabulary=Size, temperature=Real)
Transition = struct("Transition", alpha=Real, next_alpha=Real)
Feedback = struct("Feedback", pieces=Address, piece_count=Size, up=Projection, down=Projection)

BELIEF_FUNCTIONS = {
    "redraw": (POINTER(Resources), POINTER(Beliefs), POINTER(Transition), Address, Size, Address, Address),
    "feed_back": (POINTER(Resources), POINTER(Feedback), POINTER(Beliefs), Address),
}
