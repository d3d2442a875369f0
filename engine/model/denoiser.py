"""An adapter's denoiser: a few layers of our own that read a frozen backbone's keys, values and hidden states.

The canvas passes through the layers once, with attention in both directions. A small head then turns each slot's
state and its cue into logits over a draft vocabulary. `Denoiser` holds the weights, and `Network` computes with them.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import AttentionShape, attention_layers
from .backbone import Backbone
from .batch import MASK
from .cues import MATCH_LENGTHS
from .description import Norm, Projection

Function = Callable[[Tensor], Tensor]
Attend = Callable[[Tensor, AttentionShape], Tensor]
"""[rows, heads + 2 * kv_heads, head_dim] -> [rows, heads * head_dim], over the prefix and the canvas."""

DENOISED = 3
"""Open slots on a draft's canvas. Further on the cues decide, and the last slot's state serves as well."""
TARGET_TEMPERATURE = 0.5
"""The denoiser learns the backbone's distribution at this temperature, between greedy and sampled decoding."""
UNCHECKED_SCALE = 0.75
"""Softens the logits where no check follows. As trained they are too sure, above all on unfamiliar text."""


@dataclass(frozen=True)
class DenoiserShape:
    """The `denoiser` entry of an adapter's config."""

    layers: list[int]  # the backbone's attention layers whose keys it reads, one for each layer of its own
    taps: list[int]  # the depths whose hidden states it starts from, beside the final one
    width: int
    head_depth: int
    vocabulary_size: int
    max_block_size: int  # the longest canvas that it was trained on
    shift_logits: bool  # slot i is read from row i - 1
    hidden_size: int | None = None  # its own, if it is narrower than the backbone

    def facts(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class _Matrix(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: bool = False, gated: bool = False) -> None:
        super().__init__()
        self.norm, self.gated = Norm() if norm else None, gated
        self.weight = nn.Parameter(torch.empty(outputs * (2 if gated else 1), inputs))


class _FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.up, self.down = _Matrix(hidden, width, norm=True, gated=True), _Matrix(width, hidden)


class _Layer(nn.Module):
    def __init__(self, hidden: int, width: int, shape: AttentionShape) -> None:
        super().__init__()
        self.shape = shape
        self.qkv = _Matrix(hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, norm=True)
        self.out = _Matrix(shape.heads * shape.head_dim, hidden)
        self.feed_forward = _FeedForward(hidden, width)


class Denoiser(nn.Module):
    """The weights, as they are trained and stored. A narrow one has a `bridge` from the backbone's embeddings, and a
    `lift` back to its head."""

    vocabulary: Tensor

    def __init__(self, shape: DenoiserShape, base_config: Any) -> None:
        super().__init__()
        wide, attentions = base_config.hidden_size, attention_layers(base_config)
        hidden = wide if shape.hidden_size is None else shape.hidden_size
        if not 0 < hidden <= wide:
            raise ValueError(f"hidden_size={hidden} must be from 1 to the backbone's {wide}")
        self.shape, self.shift = shape, int(shape.shift_logits)
        self.mask_embedding = nn.Parameter(torch.empty(wide))
        self.context = _Matrix((len(shape.taps) + 1) * wide, hidden)
        self.token = _Matrix(hidden, hidden)
        self.slot = nn.Parameter(torch.empty(shape.max_block_size, hidden))
        self.layers = nn.ModuleList(_Layer(hidden, shape.width, attentions[i]) for i in shape.layers)
        self.cue = _Matrix(3 * hidden, hidden)
        self.match = nn.Parameter(torch.empty(2 * len(MATCH_LENGTHS) + 2, hidden))
        self.head = nn.ModuleList(_FeedForward(hidden, shape.width) for _ in range(shape.head_depth))
        self.gain = nn.Parameter(torch.empty(hidden))
        self.extra = _Matrix(hidden, 3)  # the two last classes, and the copy's bonus inside the vocabulary
        self.bias = nn.Parameter(torch.empty(shape.vocabulary_size + 2))
        self.bridge = _Matrix(wide, hidden) if shape.hidden_size else None
        self.lift = _Matrix(hidden, wide) if shape.hidden_size else None
        self.register_buffer("vocabulary", torch.empty(shape.vocabulary_size, dtype=torch.long))

    def inputs(self, canvas: list[int]) -> list[int]:
        """The slots that need a row. With shifted logits, an open last slot has nothing to predict or to show."""
        return canvas[:-1] if self.shift and canvas[-1:] == [MASK] else canvas


class DraftVocabulary:
    """A denoiser's logits have a class for each token of its vocabulary, then `rare_copy`, the cue's copy when that is
    outside the vocabulary, and `other`, for all the rest."""

    def __init__(self, denoiser: Denoiser, backbone: Backbone) -> None:
        self.vocabulary = denoiser.vocabulary.to(backbone.device)
        self.rare_copy, self.other = len(self.vocabulary), len(self.vocabulary) + 1
        # Token id -> class. The last entry serves MASK, so that "no copy" is like any other token.
        self.classes = torch.full((backbone.config.vocab_size + 1,), self.other, device=backbone.device)
        self.classes[self.vocabulary] = torch.arange(len(self.vocabulary), device=backbone.device)

    def tokens(self, cues: Tensor) -> Tensor:
        """The token of each class but the last, [n, classes - 1]."""
        return torch.cat([self.vocabulary.expand(len(cues), -1), cues[:, 2:3].clamp_min(0)], dim=1)

    def spread(self, logits: Tensor, cues: Tensor) -> Tensor:
        """[n, classes] -> [n, the backbone's vocabulary], with the last class shared evenly by its tokens."""
        size, logits = len(self.classes) - 1, logits * UNCHECKED_SCALE
        rest = logits[:, -1:] - math.log(max(size - len(self.vocabulary), 1))
        full = rest.repeat(1, size).index_copy_(1, self.vocabulary, logits[:, :-2])
        copied = cues[:, 2:3].clamp_min(0)
        return full.scatter_(1, copied, torch.maximum(full.gather(1, copied), logits[:, -2:-1]))


class Network(DraftVocabulary):
    """A denoiser's computation, in `dtype`. Decoding gives it a backend's `project`, and training its own."""

    def __init__(
        self,
        denoiser: Denoiser,
        backbone: Backbone,
        dtype: torch.dtype,
        project: Callable[[Projection], Function],
        unit: Function,
    ) -> None:
        def own(weight: Tensor) -> Tensor:
            return weight.to(backbone.device, dtype)

        def build(matrix: Any) -> Function:
            if matrix is None:
                return nn.Identity()
            return project(Projection((own(matrix.weight),), None, matrix.norm, matrix.gated))

        def residual(block: Any) -> Function:
            up, down = build(block.up), build(block.down)
            return lambda x: x + down(up(x))

        super().__init__(denoiser, backbone)
        self.backbone, self.unit = backbone, unit
        self.mask_embedding, self.slot, self.match = map(own, (denoiser.mask_embedding, denoiser.slot, denoiser.match))
        self.gain, self.bias = own(denoiser.gain), own(denoiser.bias)
        self.context, self.token = build(denoiser.context), build(denoiser.token)
        self.cue, self.extra = build(denoiser.cue), build(denoiser.extra)
        self.bridge, self.lift = build(denoiser.bridge), build(denoiser.lift)
        layers: list[Any] = list(denoiser.layers)
        self.layers = [(one.shape, build(one.qkv), build(one.out), residual(one.feed_forward)) for one in layers]
        self.head = [residual(block) for block in denoiser.head]
        rows = backbone.head_rows(self.vocabulary)
        # Embeddings share a large offset that means nothing, and would take most of a 16-bit logit's precision.
        self.readout = project(Projection((own(rows - rows.mean(dim=0)),)))

    def words(self, tokens: Tensor) -> Tensor:
        """[...] -> [size, hidden]."""
        return self.bridge(self.unit(self.backbone.embed(tokens.flatten(), self.mask_embedding)))

    def states(self, taps: Tensor, tokens: Tensor, canvases: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        """One denoising pass. Returns [rows, hidden]; slot i is read from row i - shift.

        taps: [canvases, taps + 1, the backbone's width], its states at each prefix's last token.
        tokens, canvases, slots: [rows], each row's token, the canvas that it is in, and its place there.
        """
        x = self.context(self.unit(taps).flatten(1))[canvases]
        x = x + self.token(self.words(tokens))
        x = x + self.slot[slots.clamp_max(len(self.slot) - 1)]
        for shape, qkv, out, feed_forward in self.layers:
            x = feed_forward(x + out(attend(qkv(x).view(x.shape[0], -1, shape.head_dim), shape)))
        return x

    def logits(self, states: Tensor, cues: Tensor) -> Tensor:
        """states: [n, hidden], cues: [n, 4] -> [n, classes]."""
        x = states + self.cue(self.words(cues[:, :3]).view(len(cues), -1)) + self.match[cues[:, 3]]
        for block in self.head:
            x = block(x)
        x = self.unit(x)
        named = self.readout(self.lift(x * self.gain))
        rare, other, bonus = self.extra(x).chunk(3, dim=1)
        copied = cues[:, 2:3]
        at = self.classes[copied]
        outside = at == self.other
        rare = rare.masked_fill(~outside | (copied == MASK), -1e4)
        logits = torch.cat([named, rare, other], dim=1).add_(self.bias)
        return logits.scatter_add_(1, at, bonus.masked_fill(outside, 0)).float()
