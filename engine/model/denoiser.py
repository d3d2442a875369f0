"""An adapter's denoiser: a few layers of our own that read a frozen backbone's keys, values and hidden states.

The canvas passes through the layers once, with attention in both directions. A small head then turns the state and the
cue of each canvas position into logits over a draft vocabulary. `Denoiser` holds the weights, and `Network` computes.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..spelling import keyword
from .architecture import AttentionShape, attention_layers
from .backbone import Backbone
from .batch import MASK
from .cues import GUESSED_MATCH
from .description import Norm, Projection

Function = Callable[[Tensor], Tensor]
Attend = Callable[[Tensor, AttentionShape], Tensor]
"""Attention over the prefix and the canvas, from [rows, heads + 2 * kv_heads, head_dim] to [rows, heads * head_dim]."""

DENOISED = 3
"""A draft's canvas has this many open positions. Further on the cues decide, and the last state serves as well."""
TARGET_TEMPERATURE = 0.5
"""The denoiser learns the backbone's distribution at this temperature, between greedy and sampled decoding."""
UNVERIFIED_SCALE = 0.75
"""This softens logits whose picks nothing verifies. As trained they are too sure, above all on unfamiliar text."""
_IMPOSSIBLE_LOGIT = -1e4
_COPY = slice(2, 3)  # the column of a tensor of cues that has the token to copy


@dataclass(frozen=True)
class DenoiserShape:
    """The `denoiser` entry of an adapter's config.json."""

    layers: list[int]  # for each layer of the denoiser, the backbone's attention layer whose keys it reads
    taps: list[int]  # the feature layers: the depths whose hidden states it starts from, beside the final one
    width: int  # of its feed-forward blocks
    head_depth: int
    vocabulary_size: int
    max_block_size: int  # the longest canvas that it was trained on
    shift_logits: bool  # whether the token at a canvas position is predicted by the row before it
    hidden_size: int | None = None  # set if it is narrower than the backbone

    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class _Matrix(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: bool = False, gated: bool = False) -> None:
        super().__init__()
        self.norm = Norm() if norm else None
        self.gated = gated
        self.weight = nn.Parameter(torch.empty(2 * outputs if gated else outputs, inputs))


class _FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.up = _Matrix(hidden, width, norm=True, gated=True)
        self.down = _Matrix(width, hidden)


class _Layer(nn.Module):
    def __init__(self, hidden: int, width: int, shape: AttentionShape) -> None:
        super().__init__()
        self.shape = shape
        self.qkv = _Matrix(hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, norm=True)
        self.out = _Matrix(shape.heads * shape.head_dim, hidden)
        self.feed_forward = _FeedForward(hidden, width)


class Denoiser(nn.Module):
    """The weights, under the names that they are stored with.

    A denoiser that is narrower than its backbone has a `bridge` from the backbone's embeddings, and a `lift` back to
    its head.
    """

    vocabulary: Tensor

    def __init__(self, shape: DenoiserShape, base_config: Any) -> None:
        super().__init__()
        base_hidden = base_config.hidden_size
        hidden = base_hidden if shape.hidden_size is None else shape.hidden_size
        if not 0 < hidden <= base_hidden:
            raise ValueError(f"{keyword('hidden_size', hidden)} must be from 1 to the backbone's {base_hidden}")
        attentions = attention_layers(base_config)
        self.shape = shape
        self.shift = int(shape.shift_logits)
        # The denoising pass.
        self.mask_embedding = nn.Parameter(torch.empty(base_hidden))
        self.context = _Matrix((len(shape.taps) + 1) * base_hidden, hidden)
        self.token = _Matrix(hidden, hidden)
        self.slot = nn.Parameter(torch.empty(shape.max_block_size, hidden))  # an embedding for each canvas position
        self.layers = nn.ModuleList(_Layer(hidden, shape.width, attentions[index]) for index in shape.layers)
        # The head.
        self.cue = _Matrix(3 * hidden, hidden)
        self.match = nn.Parameter(torch.empty(2 * GUESSED_MATCH, hidden))
        self.head = nn.ModuleList(_FeedForward(hidden, shape.width) for _ in range(shape.head_depth))
        self.gain = nn.Parameter(torch.empty(hidden))
        self.extra = _Matrix(hidden, 3)  # the logits of the last two classes, and a bonus for a common token's copy
        self.bias = nn.Parameter(torch.empty(shape.vocabulary_size + 2))
        self.bridge = _Matrix(base_hidden, hidden) if shape.hidden_size else None
        self.lift = _Matrix(hidden, base_hidden) if shape.hidden_size else None
        self.register_buffer("vocabulary", torch.empty(shape.vocabulary_size, dtype=torch.long))

    def inputs(self, canvas: list[int]) -> list[int]:
        """Return the positions that need a row. With shifted logits, an open last one has nothing to predict."""
        return canvas[:-1] if self.shift and canvas[-1:] == [MASK] else canvas

    def state_indices(self, backbone: Backbone) -> list[int]:
        """Return where its feature layers, and the final state, lie among the states that a pass returns."""
        indices = [backbone.feature_layers.index(depth) for depth in self.shape.taps]
        return [*indices, len(backbone.feature_layers)]


class DraftVocabulary:
    """The classes that a denoiser's logits are for.

    There is one for each token of its vocabulary. Then comes `rare_copy`, for the cue's copy when that is outside the
    vocabulary, and `other`, for all remaining tokens.
    """

    def __init__(self, denoiser: Denoiser, backbone: Backbone) -> None:
        self.vocabulary = denoiser.vocabulary.to(backbone.device)
        self.rare_copy = len(self.vocabulary)
        self.other = self.rare_copy + 1
        # Each token id's class. The last entry serves MASK, so that "no copy" is like any other rare token.
        self.classes = torch.full((backbone.config.vocab_size + 1,), self.other, device=backbone.device)
        self.classes[self.vocabulary] = torch.arange(len(self.vocabulary), device=backbone.device)

    def tokens(self, cues: Tensor) -> Tensor:
        """Return the token of each class but the last, [n, classes - 1]."""
        return torch.cat([self.vocabulary.expand(len(cues), -1), cues[:, _COPY].clamp_min(0)], dim=1)

    def spread(self, logits: Tensor, cues: Tensor) -> Tensor:
        """Widen logits [n, classes] to the backbone's vocabulary. The tokens of `other` share that class evenly."""
        vocab_size = len(self.classes) - 1
        common, rare_copy, other = (logits * UNVERIFIED_SCALE).split_with_sizes((len(self.vocabulary), 1, 1), dim=1)
        each_other = other - math.log(max(vocab_size - len(self.vocabulary), 1))
        full = each_other.repeat(1, vocab_size).index_copy_(1, self.vocabulary, common)
        copy = cues[:, _COPY].clamp_min(0)
        return full.scatter_(1, copy, torch.maximum(full.gather(1, copy), rare_copy))


class NetworkLayer(NamedTuple):
    shape: AttentionShape
    qkv: Function
    out: Function
    feed_forward: Function  # with its residual connection


class Network(DraftVocabulary):
    """A denoiser's computation, in `dtype`.

    `project` builds a matrix product, and `unit` is an RMS norm without weights. Decoding passes a backend's, and
    training differentiable ones.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        backbone: Backbone,
        dtype: torch.dtype,
        project: Callable[[Projection], Function],
        unit: Function,
    ) -> None:
        def cast(weight: Tensor) -> Tensor:
            return weight.to(backbone.device, dtype)

        def linear(matrix: Any) -> Function:
            if matrix is None:
                return nn.Identity()
            return project(Projection((cast(matrix.weight),), None, matrix.norm, matrix.gated))

        def residual(block: Any) -> Function:
            up = linear(block.up)
            down = linear(block.down)
            return lambda x: x + down(up(x))

        def network_layer(layer: Any) -> NetworkLayer:
            return NetworkLayer(layer.shape, linear(layer.qkv), linear(layer.out), residual(layer.feed_forward))

        super().__init__(denoiser, backbone)
        self.backbone = backbone
        self.unit = unit
        self.mask_embedding = cast(denoiser.mask_embedding)
        self.bridge = linear(denoiser.bridge)
        self.context = linear(denoiser.context)
        self.token = linear(denoiser.token)
        self.position_embeddings = cast(denoiser.slot)
        self.layers = [network_layer(layer) for layer in denoiser.layers]
        self.cue = linear(denoiser.cue)
        self.match = cast(denoiser.match)
        self.head = [residual(block) for block in denoiser.head]
        self.gain = cast(denoiser.gain)
        self.lift = linear(denoiser.lift)
        self.extra = linear(denoiser.extra)
        self.bias = cast(denoiser.bias)
        # Embeddings share a large offset that means nothing, and would take most of a 16-bit logit's precision.
        head_rows = backbone.head_rows(self.vocabulary)
        self.readout = project(Projection((cast(head_rows - head_rows.mean(dim=0)),)))

    def words(self, tokens: Tensor) -> Tensor:
        """Embed tokens of any shape, as [tokens, hidden]."""
        return self.bridge(self.unit(self.backbone.embed(tokens.flatten(), self.mask_embedding)))

    def states(self, features: Tensor, tokens: Tensor, canvases: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run one denoising pass, and return each row's state, [rows, hidden].

        features: [canvases, feature layers + 1, the backbone's width], the backbone's states at each prefix's end.
        tokens, canvases, positions: [rows], each row's token, the canvas that it is in, and its position there.
        """
        x = self.context(self.unit(features).flatten(1))[canvases]
        x = x + self.token(self.words(tokens))
        x = x + self.position_embeddings[positions.clamp_max(len(self.position_embeddings) - 1)]
        for shape, qkv, out, feed_forward in self.layers:
            heads = qkv(x).view(x.shape[0], -1, shape.head_dim)
            x = feed_forward(x + out(attend(heads, shape)))
        return x

    def logits(self, states: Tensor, cues: Tensor) -> Tensor:
        """Run the head on states [n, hidden] and their cues [n, 4], and return logits [n, classes]."""
        cue_words = self.words(cues[:, :3]).view(len(cues), -1)
        x = states + self.cue(cue_words) + self.match[cues[:, 3]]
        for block in self.head:
            x = block(x)
        x = self.unit(x)
        common = self.readout(self.lift(x * self.gain))
        rare_copy, other, copy_bonus = self.extra(x).chunk(3, dim=1)
        copy = cues[:, _COPY]
        copy_class = self.classes[copy]
        copy_is_rare = copy_class == self.other
        rare_copy = rare_copy.masked_fill(~copy_is_rare | (copy == MASK), _IMPOSSIBLE_LOGIT)
        logits = torch.cat([common, rare_copy, other], dim=1).add_(self.bias)
        return logits.scatter_add_(1, copy_class, copy_bonus.masked_fill(copy_is_rare, 0)).float()
