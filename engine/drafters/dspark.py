"""Drafts from a published block-diffusion drafter: DFlash, DSpark, or Liquid's for LFM2.5.

A few Qwen3 layers read a canvas that has the last settled token and a block of masks. Their context is not the text
but the backbone's hidden states, which each layer turns into keys and values. DSpark adds two heads: a Markov head
biases each canvas position's logits by the token before it, and a confidence head says how likely the guess is to hold.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.ops import Ops, Step
from ..model.batch import ForwardOutput, Layout, Segment, upload
from ..model.description import Attention, Layer, Norm, Projection
from ..model.rotary import Rotary
from .base import Drafter
from .draft import Draft, sampling_inputs
from .pacing import DraftCosts, Pacer


class MarkovHead(NamedTuple):
    vectors: Tensor  # [vocabulary, rank], one for each previous token
    to_logits: Projection


@dataclass(frozen=True)
class BlockDescription:
    """A published drafter's weights, in the form that backends are built from."""

    kind: str
    block_size: int
    first_position: int  # the canvas position that predicts the next token
    mask_token: int
    feature_layers: Sequence[int]
    features: Projection  # from the feature layers' hidden states, side by side
    keys_and_values: Projection  # from the features, for all layers at once
    layers: list[Layer]
    norm: Norm
    rotary: Rotary
    embedding: Tensor | None  # None where the backbone's serves
    head: Projection | None  # None where the backbone's serves
    markov: MarkovHead | None
    confidence: Projection | None  # from a position's state, and perhaps its Markov vector
    weights: int  # how many a draft reads


def _key_placement(layer: Layer, rotary: Rotary, ops: Ops) -> Step:
    """Make the step that norms, rotates and stores a layer's keys and values, where there are no queries."""
    attention = layer.mixer
    assert isinstance(attention, Attention) and attention.head_norm and attention.head_norm.weight is not None
    key_norm = replace(attention.head_norm, weight=attention.head_norm.weight[attention.shape.heads :])
    return ops.placement(replace(attention.shape, heads=0), rotary, key_norm)


class BlockDrafter(Drafter):
    """Its keys and values lie in the same KV slots as the backbone's, and so are shared with a cached prefix."""

    observes = True

    def __init__(self, backend: Backend, description: BlockDescription) -> None:
        self.backend = backend
        self.description = description
        self.kind = description.kind
        self.weights = description.weights
        self.costs = DraftCosts(self.weights / backend.backbone.active_parameters, description.block_size)

        ops = backend.drafting_ops(description.weights)
        state_indices = [backend.backbone.feature_layers.index(depth) for depth in description.feature_layers]
        self._state_indices = upload(state_indices, backend.device)
        self._features = ops.projection(description.features)
        self._keys_and_values = ops.projection(description.keys_and_values)
        self._placements = [_key_placement(layer, description.rotary, ops) for layer in description.layers]
        attention = description.layers[0].mixer
        assert isinstance(attention, Attention)
        self._entries_shape = -1, len(description.layers), 2 * attention.shape.kv_heads, attention.shape.head_dim
        self._stack = backend.stack(description.layers, description.rotary, ops)
        self._norm = ops.norm(description.norm)
        self._head = ops.projection(description.head) if description.head else backend.logits
        self._markov_logits = ops.projection(description.markov.to_logits) if description.markov else None
        self._confidence = ops.projection(description.confidence) if description.confidence else None

    def observe(self, output: ForwardOutput) -> None:
        self.backend.run(self._store_context, output.batch, output.states)

    def _store_context(self, layout: Layout, states: Tensor) -> tuple[()]:
        features = self._features(states[:, self._state_indices].flatten(1))
        entries = self._keys_and_values(features).view(self._entries_shape)
        for place, layer_entries in zip(self._placements, entries.unbind(1), strict=True):
            place(layer_entries, layout)
        return ()

    def can_draft(self, draft: Draft) -> bool:
        """It needs the backbone's hidden states for all tokens but the last."""
        return len(draft.cache.tokens) == len(draft.context) - 1

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        backend = self.backend
        size = self.description.block_size
        masks = [self.description.mask_token] * (size - 1)
        batch = backend.batch([Segment(draft.cache, [draft.context[-1], *masks], canvas=size) for draft in drafts])
        sampling = sampling_inputs(drafts, size - self.description.first_position, backend.device)
        (blocks,) = backend.run(self._draft_blocks, batch, *sampling)
        for draft, block in zip(drafts, blocks.tolist(), strict=True):
            draft.follow(block)

    def _draft_blocks(self, layout: Layout, scales: Tensor | None = None, noise: Tensor | None = None) -> tuple[Tensor]:
        """Return one candidate for each position, as [drafts, positions, 2, 1]: its token and its confidence."""
        draft_count = len(layout.sizes)
        states = self._denoise(layout)
        logits = self._head(states.flatten(0, 1)).float().unflatten(0, (draft_count, -1))
        if scales is not None and noise is not None:
            logits = logits * scales[..., None] + noise[..., : logits.shape[-1]]
        if self._markov_logits:
            last_settled = layout.tokens.view(draft_count, -1)[:, 0]
            tokens, markov_vectors = self._pick_in_order(logits, last_settled, scales)
            states = torch.cat([states, markov_vectors], dim=2)
        else:
            tokens = logits.argmax(dim=2)
        return (torch.stack([tokens.float(), self._confidences(states, logits)], dim=2)[..., None],)

    def _denoise(self, layout: Layout) -> Tensor:
        """Return the final states of the positions that predict a token, [drafts, positions, hidden]."""
        description = self.description
        if description.embedding is None:
            x = self.backend.backbone.embed(layout.tokens)
        else:
            x = description.embedding[layout.tokens]
        x = self._stack(x.to(self.backend.ops.dtype), layout)[0]
        canvases = self._norm(x).unflatten(0, (len(layout.sizes), -1))
        return canvases[:, description.first_position : description.block_size]

    def _pick_in_order(self, logits: Tensor, previous: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
        """Pick from left to right, adding the Markov head's bias to `logits` in place.

        Returns the tokens [drafts, positions], and the Markov vectors that biased them.
        """
        assert self.description.markov and self._markov_logits
        tokens = []
        vectors = []
        for position_logits in logits.unbind(1):
            vector = self.description.markov.vectors.index_select(0, previous).to(self.backend.ops.dtype)
            bias = self._markov_logits(vector)
            position_logits.add_(bias if scales is None else bias * scales)
            previous = position_logits.argmax(dim=1)
            tokens.append(previous)
            vectors.append(vector)
        return torch.stack(tokens, dim=1), torch.stack(vectors, dim=1)

    def _confidences(self, states: Tensor, logits: Tensor) -> Tensor:
        if not (self.description.confidence and self._confidence):
            return logits.softmax(dim=2).amax(dim=2)
        input_width = self.description.confidence.weights[0].shape[1]  # it may leave out the Markov vectors
        scores = self._confidence(states[..., :input_width].flatten(0, 1))
        return scores.view(logits.shape[:2]).float().sigmoid()
