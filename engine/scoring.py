"""A plain forward through a backend, so that evaluating a quantised model sees the logits that decoding sees."""

import torch
from torch import Tensor

from .backends.base import Backend


def all_logits(backend: Backend, ids: Tensor, mask: Tensor | None) -> Tensor:
    """[batch, length] -> [batch, length, vocabulary]. Each row is read without its padding, whose logits are 0."""
    logits = torch.zeros(*ids.shape, backend.backbone.config.vocab_size, dtype=torch.float32)
    real, pool = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool(), backend.kv_pool()
    with pool.lock, backend.running():
        for row, own, out in zip(ids, real, logits, strict=True):
            tokens, places = row[own].tolist(), own.nonzero().flatten().split(backend.chunk)
            cache = pool.open(tokens, provenance=backend.provenance(len(tokens)), expected=len(tokens))
            for at, states in zip(places, backend.read(cache, tokens), strict=False):
                out[at] = backend.logits(states[:, -1])
    return logits
