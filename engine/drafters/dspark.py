"""Drafts from a published block-diffusion drafter: DFlash, DSpark, or Liquid's for LFM2.5.

A few Qwen3 layers read the last settled token and a block of masks. Their context is not the text but the backbone's
hidden states, which each layer turns into keys and values. DSpark adds a bias from the token before each slot, and a
confidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backends.base import Backend
from ..model.batch import ForwardOutput, Layout, Segment, upload
from ..model.description import Attention, Layer, Norm, Projection
from ..model.rotary import Rotary
from .base import Drafter
from .draft import Draft, sampling
from .pacing import DraftCosts, Pacer


@dataclass(frozen=True)
class BlockDescription:
    kind: str
    block_size: int
    first: int  # the slot that predicts the next token
    mask_token: int
    feature_layers: list[int]  # the backbone's depths
    features: Projection  # from the taps side by side
    entries: Projection  # from the features to every layer's keys and values
    layers: list[Layer]
    norm: Norm
    rotary: Rotary
    embedding: Tensor | None  # None, as `head`, where the backbone's serves
    head: Projection | None
    markov: tuple[Tensor, Projection] | None  # a vector for each previous token, and from that to logits
    confidence: Projection | None  # from a slot's state, and perhaps that vector
    weights: int  # that a draft reads


class BlockDrafter(Drafter):
    observes = True

    def __init__(self, backend: Backend, description: BlockDescription) -> None:
        ops = backend.drafting_ops(description.weights)
        self.backend, self.description, self.kind = backend, description, description.kind
        self.weights = description.weights
        self.costs = DraftCosts(self.weights / backend.backbone.active_parameters, description.block_size)
        self._feature_layers = upload(
            [backend.backbone.feature_layers.index(depth) for depth in description.feature_layers], backend.device
        )
        self._features, self._entries = ops.projection(description.features), ops.projection(description.entries)
        self._placements = []
        for layer in description.layers:
            assert isinstance(layer.mixer, Attention) and layer.mixer.head_norm
            shape, norm = layer.mixer.shape, layer.mixer.head_norm
            keys_only = replace(norm, weight=None if norm.weight is None else norm.weight[shape.heads :])
            self._placements.append(ops.placement(replace(shape, heads=0), description.rotary, keys_only))
        self._entry_shape = -1, len(description.layers), 2 * shape.kv_heads, shape.head_dim
        self._stack, self._norm = backend.stack(description.layers, description.rotary, ops), ops.norm(description.norm)
        self._head = ops.projection(description.head) if description.head else backend.logits
        self._markov = ops.projection(description.markov[1]) if description.markov else None
        self._confidence = ops.projection(description.confidence) if description.confidence else None

    def observe(self, output: ForwardOutput) -> None:
        self.backend.run(self._remember, output.batch, output.states)

    def _remember(self, layout: Layout, states: Tensor) -> tuple[()]:
        entries = self._entries(self._features(states[:, self._feature_layers].flatten(1))).view(self._entry_shape)
        for place, own in zip(self._placements, entries.unbind(1), strict=True):
            place(own, layout)
        return ()

    def can_draft(self, draft: Draft) -> bool:
        """It needs the backbone's states for all tokens but the last."""
        return len(draft.cache.tokens) == len(draft.context) - 1

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        size, first, backend = self.description.block_size, self.description.first, self.backend
        masks = [self.description.mask_token] * (size - 1)
        batch = backend.batch([Segment(draft.cache, [draft.context[-1], *masks], canvas=size) for draft in drafts])
        (blocks,) = backend.run(self._block, batch, *sampling(drafts, size - first, backend.device))
        for draft, block in zip(drafts, blocks.tolist(), strict=True):
            draft.follow(block)

    def _block(self, layout: Layout, *noisy: Tensor) -> tuple[Tensor]:
        """Candidates [drafts, slots, 2, 1]."""
        description, count, dtype = self.description, len(layout.sizes), self.backend.ops.dtype
        own, tokens = description.embedding, layout.tokens
        x = self._stack((self.backend.backbone.embed(tokens) if own is None else own[tokens]).to(dtype), layout)[0]
        states = self._norm(x).unflatten(0, (count, -1))[:, description.first : description.block_size]
        logits = self._head(states.flatten(0, 1)).float().unflatten(0, (count, -1))
        if noisy:
            logits = logits * noisy[0][..., None] + noisy[1][..., : logits.shape[-1]]
        if description.markov and self._markov:
            picks, vectors = [tokens.view(count, -1)[:, 0]], []
            for slot in logits.unbind(1):
                vectors.append(description.markov[0].index_select(0, picks[-1]).to(dtype))
                bias = self._markov(vectors[-1])
                picks.append(slot.add_(bias * noisy[0] if noisy else bias).argmax(dim=1))
            picked, states = torch.stack(picks[1:], dim=1), torch.cat([states, torch.stack(vectors, dim=1)], dim=2)
        else:
            picked = logits.argmax(dim=2)
        if description.confidence and self._confidence:
            seen = states[..., : description.confidence.weights[0].shape[1]]
            confidence = self._confidence(seen.flatten(0, 1)).view_as(picked).float().sigmoid()
        else:
            confidence = logits.softmax(dim=2).amax(dim=2)
        return (torch.stack([picked.float(), confidence], dim=2)[..., None],)
