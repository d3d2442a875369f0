"""A plain forward through a backend, so that evaluating a quantised model sees the logits that decoding sees."""

import torch
from torch import Tensor

from .backends.base import Backend


def all_logits(backend: Backend, ids: Tensor, mask: Tensor | None) -> Tensor:
    """The logits [batch, length, vocabulary] after the ids. A row is read without its padding, whose logits are 0."""
    logits = torch.zeros(*ids.shape, backend.backbone.config.vocab_size, dtype=torch.float32)
    is_text = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
    pool = backend.kv_pool()
    with pool.lock, backend.running():
        for row_ids, row_is_text, row_logits in zip(ids, is_text, logits, strict=True):
            tokens = row_ids[row_is_text].tolist()
            chunks = row_is_text.nonzero().flatten().split(backend.chunk)
            cache = pool.open(tokens, provenance=backend.provenance(len(tokens)), expected=len(tokens))
            for columns, states in zip(chunks, backend.read(cache, tokens), strict=False):
                row_logits[columns] = backend.logits(states[:, -1])
    return logits
