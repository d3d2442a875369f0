"""Drafts from a published block-diffusion drafter: DFlash, DSpark, or Liquid's for LFM2.5.

A few Qwen3 layers read a canvas that has the last settled token and a block of masks. Their context is not the text
but the backbone's hidden states, which each layer turns into keys and values. DSpark adds two heads: a Markov head
biases each canvas position's logits by the token before it, and a confidence head says how likely the guess is to hold.

When sampling, the known noise ranks each position's likeliest tokens anew, as `judging.py` explains. That decides which
token the Markov head reads next. `csrc/dspark.c` does all this in C.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.base import Backend
from ..backends.layers import Stack
from ..backends.ops import Function, Ops, Step
from ..model.batch import Batch, ForwardOutput, Layout, Segment, upload
from ..model.description import Attention, Layer, Norm, Projection
from ..model.noise import gumbel_tensor
from ..model.rotary import Rotary
from .base import Drafter
from .draft import ALTERNATIVES, Draft
from .judging import LISTED_POWER, NOISE_WEIGHT, SHORTLIST, UNLISTED_POWER
from .pacing import DraftCosts, Pacer

MAX_ODDS = 19
"""The noise changes a confidence only while the drafter's own odds are within this factor of even. Beyond that, the
risk lies in what the drafter does not know, and not in the noise."""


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
    keys_and_values: list[Projection]  # from the features, for each layer
    layers: list[Layer]
    norm: Norm
    rotary: Rotary
    embedding: Tensor | None  # None where the backbone's serves
    head: Projection | None  # None where the first rows of the backbone's serve
    tokens: Tensor  # the token that each row of the head scores
    markov: MarkovHead | None
    confidence: Projection | None  # from a position's state, and perhaps its Markov vector
    weights: int  # how many a draft reads


class BlockDrafter(Drafter):
    """Its keys and values lie in the same KV slots as the backbone's, and so are shared with a cached prefix."""

    observes = True

    def __init__(self, backend: Backend, description: BlockDescription) -> None:
        self.backend = backend
        self.kind = description.kind
        self.weights = description.weights
        self.costs = DraftCosts(self.weights / backend.backbone.active_parameters, description.block_size)
        self.positions = description.block_size - description.first_position
        self.state_indices = [backend.backbone.feature_layers.index(depth) for depth in description.feature_layers]
        self._masks = [description.mask_token] * (description.block_size - 1)

    def can_draft(self, draft: Draft) -> bool:
        """It needs the backbone's hidden states for all tokens but the last."""
        return len(draft.cache.tokens) == len(draft.context) - 1

    def canvases(self, drafts: Sequence[Draft]) -> Batch:
        size = 1 + len(self._masks)
        segments = [Segment(draft.cache, [draft.context[-1], *self._masks], canvas=size) for draft in drafts]
        return self.backend.batch(segments)


class TorchBlockDrafter(BlockDrafter):
    """A published drafter in torch operations. It drafts whole blocks, with a single read of the device."""

    def __init__(self, backend: Backend, description: BlockDescription) -> None:
        super().__init__(backend, description)
        self.description = description
        ops = backend.ops.unlimited()
        self._state_indices = upload(self.state_indices, backend.device)
        self._features = ops.projection(description.features)
        self._keys_and_values = ops.projection(_side_by_side(description.keys_and_values))
        self._placements = [_key_placement(layer, description.rotary, ops) for layer in description.layers]
        attention = description.layers[0].mixer
        assert isinstance(attention, Attention)
        self._entries_shape = -1, len(description.layers), 2 * attention.shape.kv_heads, attention.shape.head_dim
        self._stack = Stack(description.layers, description.rotary, ops)
        self._norm = ops.norm(description.norm)
        self._head = self._build_head(ops)
        self._markov_logits = ops.projection(description.markov.to_logits) if description.markov else None
        self._confidence = ops.projection(description.confidence) if description.confidence else None

    def _build_head(self, ops: Ops) -> Function:
        backbone = self.backend.backbone
        tokens = self.description.tokens
        if self.description.head:
            return ops.projection(self.description.head)
        if len(tokens) == backbone.config.vocab_size:
            return self.backend.logits
        return ops.projection(Projection((backbone.head_rows(tokens).to(backbone.dtype),)))

    def observe(self, output: ForwardOutput) -> None:
        self.backend.run(self._store_context, output.batch, output.states)

    def _store_context(self, layout: Layout, states: Tensor) -> tuple[()]:
        features = self._features(states[:, self._state_indices].flatten(1))
        entries = self._keys_and_values(features).view(self._entries_shape)
        for place, layer_entries in zip(self._placements, entries.unbind(1), strict=True):
            place(layer_entries, layout)
        return ()

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        (blocks,) = self.backend.run(self._draft_blocks, self.canvases(drafts), *self._sampling_inputs(drafts))
        for draft, block in zip(drafts, blocks.tolist(), strict=True):
            draft.follow(block)

    def _sampling_inputs(self, drafts: Sequence[Draft]) -> tuple[Tensor, ...]:
        """Return the noise's levels [drafts, 1] and the draws [drafts, positions], or nothing if all are greedy."""
        if not any(draft.noise for draft in drafts):
            return ()
        device = self.backend.device
        levels = upload([[draft.noise.level if draft.noise else 0.0] for draft in drafts], device, "float32")
        draws = upload([[draft.draw(depth) for depth in range(self.positions)] for draft in drafts], device)
        return levels, draws

    def _draft_blocks(self, layout: Layout, levels: Tensor | None = None, draws: Tensor | None = None) -> tuple[Tensor]:
        """Pick from left to right. Returns the candidates, as [drafts, positions, 2, k]."""
        markov = self.description.markov
        states = self._denoise(layout)
        all_logits = self._head(states.flatten(0, 1)).float().unflatten(0, states.shape[:2])
        previous = layout.tokens.view(len(states), -1)[:, 0]
        block = []
        for position in range(self.positions):
            state = states[:, position]
            logits = all_logits[:, position]
            if markov and self._markov_logits:
                vector = markov.vectors.index_select(0, previous).to(state.dtype)
                logits = logits + self._markov_logits(vector)
                state = torch.cat([state, vector], dim=1)
            shortlist = logits.softmax(dim=1).topk(min(SHORTLIST, logits.shape[1]))
            tokens = self.description.tokens[shortlist.indices]
            probabilities = shortlist.values
            if levels is not None and draws is not None:
                probabilities = _judge(probabilities, gumbel_tensor(draws[:, position, None], tokens), levels)
            best = probabilities.topk(min(1 + ALTERNATIVES, probabilities.shape[1]))
            tokens = tokens.gather(1, best.indices)
            confidences = self._confidences(state, best.values, shortlist.values[:, :1])
            block.append(torch.stack([tokens.float(), confidences], dim=1))
            previous = tokens[:, 0]
        return (torch.stack(block, dim=1),)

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

    def _confidences(self, state: Tensor, probabilities: Tensor, best_without_noise: Tensor) -> Tensor:
        """Correct the candidates' probabilities [drafts, k] by the confidence head, if there is one."""
        if not (self.description.confidence and self._confidence):
            return probabilities
        input_width = self.description.confidence.weights[0].shape[1]  # it may leave out the Markov vector
        head_log_odds = self._confidence(state[:, :input_width]).float()
        best, runners_up = probabilities.tensor_split([1], dim=1)
        # The head does not know the noise, so it is told how far that has moved the odds.
        confidence = (head_log_odds + _log_odds(best) - _log_odds(best_without_noise)).sigmoid()
        # The runners-up share the head's doubt of the drafter, and have at most what it leaves for them.
        scale = torch.fmin(confidence / best, (1 - confidence) / (1 - best))
        return torch.cat([confidence, runners_up * scale], dim=1)


def _side_by_side(projections: Sequence[Projection]) -> Projection:
    """Join projections that read the same input through the same norm."""
    weights = tuple(weight for projection in projections for weight in projection.weights)
    biases = [projection.bias for projection in projections if projection.bias is not None]
    return Projection(weights, torch.cat(biases) if biases else None, projections[0].norm)


def _key_placement(layer: Layer, rotary: Rotary, ops: Ops) -> Step:
    """Make the step that norms, rotates and stores a layer's keys and values, where there are no queries."""
    attention = layer.mixer
    assert isinstance(attention, Attention) and attention.head_norm and attention.head_norm.weight is not None
    key_norm = replace(attention.head_norm, weight=attention.head_norm.weight[attention.shape.heads :])
    return ops.placement(replace(attention.shape, heads=0), rotary, key_norm)


def _judge(probabilities: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
    """Do on the device what `Noise.judge_shortlist` does, for shortlists [drafts, n] whose level is above 0."""
    odds = probabilities**LISTED_POWER * (NOISE_WEIGHT * levels * noise).exp()
    unlisted = (1 - probabilities.sum(dim=1, keepdim=True)).clamp_min(0)
    total = odds.sum(dim=1, keepdim=True) + unlisted**UNLISTED_POWER * levels.square().exp()
    return torch.where(levels > 0, odds / total, probabilities)


def _log_odds(probability: Tensor) -> Tensor:
    return (probability / (1 - probability)).clamp(1 / MAX_ODDS, MAX_ODDS).log()
