"""How many bytes an engine's sequences take, which a memory budget must know before it admits any."""

from typing import NamedTuple

import torch

from ..backends.base import Backend
from ..drafters.base import Drafter
from ..model.batch import Segment


class Footprint(NamedTuple):
    """Sizes in bytes."""

    kv_slot: int  # one token's keys and values in all layers, a drafter's included
    largest_layer: int  # the largest single layer's part of that
    conv_checkpoint: int
    last_states: int
    logits: int  # one row of them


def measure_footprint(backend: Backend, drafter: Drafter | None) -> Footprint:
    """Read one token, and see what that has stored. So no backend or drafter has a formula that could go stale."""
    pool = backend.kv_pool()
    with pool.lock, backend.running():
        cache = pool.open([], expected=1)
        output = backend.forward(backend.batch([Segment(cache, [0])]))
        if drafter and drafter.observes:
            drafter.observe(output)
        cache.release()
        return Footprint(
            kv_slot=pool.bytes_per_token(),
            largest_layer=max((store[:, 0].nbytes for store in pool.stores.values()), default=0),
            conv_checkpoint=pool.blank.nbytes,
            last_states=output.states[0].nbytes,
            logits=backend.backbone.config.vocab_size * torch.float32.itemsize,
        )
