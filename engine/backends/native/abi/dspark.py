"""The mirror of `csrc/dspark.h`."""

from ctypes import POINTER

from .calls import Address, Real, Resources, Size, struct
from .drafting import CANDIDATES, Noise
from .engine import Batch, Embedding, Norm, Stack
from .weights import Projection

BlockDrafter = struct(
    "BlockDrafter",
    features=Projection,
    feature_indices=Address,
    states_per_row=Size,
    keys_and_values=Address,
    embedding=Embedding,
    body=Stack,
    norm=Norm,
    block_size=Size,
    first_position=Size,
    head=Projection,
    tokens=Address,
    markov_vectors=Projection,
    markov_head=Projection,
    confidence_weights=Address,
    confidence_bias=Real,
    max_odds=Real,
)
BlockPick = struct("BlockPick", tokens=Size * CANDIDATES, confidences=Real * CANDIDATES)
Block = struct("Block", floor=Real, noise=Noise, picks=Address, count=Size)

DSPARK_FUNCTIONS = {
    "store_context": (POINTER(Resources), POINTER(BlockDrafter), POINTER(Batch), Address),
    "draft_blocks": (POINTER(Resources), POINTER(BlockDrafter), POINTER(Batch), POINTER(Block)),
}
