"""Cutting canvases from examples, and laying them out as the denoiser takes them at inference.

A canvas is a stretch of an answer with some of its tokens masked. In a *draft*, the first tokens are shown and the rest
are masked, as in speculative decoding. In a *block*, any tokens may be shown, as under `steps` and `threshold`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.model.batch import MASK
from ...engine.model.cues import Cue, canvas_cues, next_cue
from ...engine.model.denoiser import DENOISED, Denoiser
from .example import Example
from .traces import Trace

TOKENS_PER_EXAMPLE = 48  # the canvas tokens that one example adds to a step, on average
DRAFT_LENGTHS = (3, 3, 3, 3, 4, 6, 8)
BLOCK_SHARE = 0.06  # of the canvases; blocks are longer than drafts, so they have about a fifth of the tokens
SINGLE_LEAD_SHARE = 0.94  # of the drafts follow one new token; the rest follow several, as when a grammar forces them
ANCHOR_TRIES = 2
# A target's weight in the loss falls with its depth, since decoding seldom gets as far as the deep ones.
DEPTH_DECAY = 0.8
LEAST_WEIGHT = 0.3
BLOCK_WEIGHT = 0.6


@dataclass(frozen=True)
class Canvas:
    """The canvas that follows the prefix `example.ids[: anchor + 1]`."""

    anchor: int
    tokens: list[int]  # with MASK at the open positions
    is_draft: bool  # In a draft the head sees all tokens before a position, and in a block only the shown ones.

    @property
    def denoised(self) -> list[int]:
        """The tokens that pass through the layers. The rest of a draft shares the state of the last one."""
        return self.tokens[: self.tokens.index(MASK) + DENOISED] if self.is_draft else self.tokens


def sample_canvases(example: Example, max_block_size: int, rng: Random) -> list[Canvas]:
    """Draw the example's canvases for one step. A short answer gets fewer."""
    # The last canvas overshoots, by about the length of the shortest draft.
    remaining = min(TOKENS_PER_EXAMPLE - min(DRAFT_LENGTHS), 2 * len(example.answer))
    canvases = []
    while remaining > 0:
        canvas = _sample_canvas(example, max_block_size, rng)
        canvases.append(canvas)
        remaining -= len(canvas.tokens) - 1
    return canvases


def _sample_canvas(example: Example, max_block_size: int, rng: Random) -> Canvas:
    anchor = _sample_anchor(example, rng)
    is_draft = rng.random() >= BLOCK_SHARE
    shown = _shown_in_draft(rng) if is_draft else _shown_in_block(max_block_size, rng)
    truth = example.ids[anchor + 1 : anchor + 1 + len(shown)]
    shown[len(truth) - 1] = False  # There must be at least one position to learn from.
    tokens = [token if is_shown else MASK for token, is_shown in zip(truth, shown, strict=False)]
    # The canvas keeps its length past the answer's end, or the length would give the end away.
    tokens += [MASK] * (len(shown) - len(truth))
    return Canvas(anchor, tokens, is_draft)


def _sample_anchor(example: Example, rng: Random) -> int:
    """In decoding, most drafts start after a token that was not foreseen. So an anchor inside a copy is drawn again."""
    for _ in range(ANCHOR_TRIES):
        anchor = rng.randrange(example.start, len(example.ids) - 2)
        if next_cue(example.text[: anchor + 1]).copy != example.ids[anchor + 1]:
            break
    return anchor


def _shown_in_draft(rng: Random) -> list[bool]:
    lead = 1 if rng.random() < SINGLE_LEAD_SHARE else rng.randint(2, 5)
    return [True] * lead + [False] * rng.choice(DRAFT_LENGTHS)


def _shown_in_block(max_block_size: int, rng: Random) -> list[bool]:
    """A block is equally likely to be fresh, a little filled in, or up to mostly filled in."""
    shown_share = rng.choice((0.0, rng.random() * 0.3, rng.random() * 0.8))
    length = rng.randint(1, max_block_size - 1)
    return [True] + [rng.random() < shown_share for _ in range(length)]


@dataclass
class Batch:
    """The tensors of one training step. A row is a token that the denoiser reads, and a target one that it predicts."""

    features: Tensor  # [canvases, feature layers + 1, hidden]: the backbone's states at each anchor
    # These have one entry for each row:
    ids: Tensor
    canvas_numbers: Tensor
    canvas_positions: Tensor
    anchors: Tensor
    # These have one entry for each example:
    row_counts: list[int]
    keys: list[Tensor]  # [layers, kv_heads, length, head_dim]
    values: list[Tensor]
    # These have one entry for each target:
    target_rows: Tensor  # the row whose state predicts it
    cues: Tensor
    weights: Tensor
    depths: Tensor  # its place among a draft's open positions, or -1 in a block
    top_ids: Tensor  # the backbone's likeliest tokens there
    top_logprobs: Tensor


class _Row(NamedTuple):
    token: int
    canvas_number: int
    canvas_position: int
    anchor: int


class _Target(NamedTuple):
    row: int
    answer_index: int
    cue: Cue
    weight: float
    depth: int


def collate(
    items: Sequence[tuple[Example, list[Canvas]]], trace_of: Callable[[Example], Trace], denoiser: Denoiser
) -> Batch:
    """Lay out the examples' canvases one after another, with the parts of their traces that they need."""
    device = denoiser.gain.device
    rows: list[_Row] = []
    targets: list[_Target] = []
    row_counts = []
    traces = []
    canvas_number = 0
    for example, canvases in items:
        first_row = len(rows)
        first_target = len(targets)
        for canvas in canvases:
            targets += _targets(example, canvas, len(rows) - denoiser.shift)
            for position, token in enumerate(denoiser.inputs(canvas.denoised)):
                rows.append(_Row(token, canvas_number, position, canvas.anchor))
            canvas_number += 1
        row_counts.append(len(rows) - first_row)
        traces.append(_needed_part(trace_of(example), example, canvases, targets[first_target:]))

    def joined(name: str, dtype: torch.dtype) -> Tensor:
        return torch.cat([trace[name] for trace in traces]).to(device, dtype)

    ids, canvas_numbers, canvas_positions, anchors = torch.tensor(rows, device=device).T
    return Batch(
        features=joined("taps", torch.float32),
        ids=ids,
        canvas_numbers=canvas_numbers,
        canvas_positions=canvas_positions,
        anchors=anchors,
        row_counts=row_counts,
        keys=[trace["keys"].to(device, torch.float32) for trace in traces],
        values=[trace["values"].to(device, torch.float32) for trace in traces],
        target_rows=torch.tensor([target.row for target in targets], device=device),
        cues=torch.tensor([target.cue for target in targets], device=device),
        weights=torch.tensor([target.weight for target in targets], device=device),
        depths=torch.tensor([target.depth for target in targets], device=device),
        top_ids=joined("top_ids", torch.long),
        top_logprobs=joined("top_logprobs", torch.float32),
    )


def _targets(example: Example, canvas: Canvas, row_offset: int) -> list[_Target]:
    """List the canvas's open positions inside the answer. Position 0 would be predicted from row `row_offset`."""
    truth = example.ids[canvas.anchor + 1 : canvas.anchor + 1 + len(canvas.tokens)]
    seen_by_head = truth if canvas.is_draft else canvas.tokens[: len(truth)]
    last_denoised = len(canvas.denoised) - 1
    targets = []
    depth = 0
    for position, cue in enumerate(canvas_cues(example.text[: canvas.anchor + 1], seen_by_head)):
        if canvas.tokens[position] != MASK:
            depth = 0
            continue
        row = row_offset + min(position, last_denoised)
        answer_index = canvas.anchor + position - example.start
        weight = max(DEPTH_DECAY**depth, LEAST_WEIGHT)
        if canvas.is_draft:
            targets.append(_Target(row, answer_index, cue, weight, depth))
        else:
            targets.append(_Target(row, answer_index, cue, weight * BLOCK_WEIGHT, -1))
        depth += 1
    return targets


def _needed_part(trace: Trace, example: Example, canvases: list[Canvas], targets: list[_Target]) -> Trace:
    """Cut a trace down to the states at the anchors, the keys up to them, and the distributions at the targets."""
    prefix_length = max(canvas.anchor for canvas in canvases) + 1
    answer_indexes = [target.answer_index for target in targets]
    return {
        "taps": trace["taps"][[canvas.anchor - example.start for canvas in canvases]],
        "keys": trace["keys"][:, :, :prefix_length],
        "values": trace["values"][:, :, :prefix_length],
        "top_ids": trace["top_ids"][answer_indexes],
        "top_logprobs": trace["top_logprobs"][answer_indexes],
    }
