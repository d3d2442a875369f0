"""Drafts from an adapter: one denoising pass, and then its small head from left to right."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.base import Backend
from ..model.architecture import AttentionShape
from ..model.batch import MASK, Batch, Layout, Segment, upload
from ..model.cache import SequenceCache
from ..model.cues import MATCH_LENGTHS, next_cues
from ..model.denoiser import DENOISED, Denoiser, Network
from ..model.description import Norm
from ..model.noise import gumbel_tensor
from .base import Drafter
from .draft import Draft, rank
from .growth import Growth
from .judging import LISTED_POWER, NOISE_WEIGHT
from .pacing import DraftCosts, Pacer

DEVICE_STEPS = 6
"""On an accelerator the head takes this many steps. The host does not look in between, and so can't stop it early."""
DEVICE_SEARCH_LENGTH = 2048
"""On an accelerator the head looks this many tokens back for text to copy."""


def _last_states(batch: Batch) -> Tensor:
    """Return the backbone's states at the last token of each segment's prefix."""
    return torch.stack([segment.cache.last for segment in batch.segments])


class AdapterDrafter(Drafter):
    """An adapter in torch operations. It also denoises whole canvases, for the methods `steps` and `threshold`."""

    kind = "adapter"
    costs = DraftCosts(denoise=0.1, rows=DENOISED, head=0.075)

    def __init__(self, backend: Backend, denoiser: Denoiser) -> None:
        self.backend = backend
        self.weights = sum(weight.numel() for weight in denoiser.parameters())
        self._denoiser = denoiser
        self._build(denoiser)

    def _build(self, denoiser: Denoiser) -> None:
        backbone = self.backend.backbone
        ops = self.backend.ops.unlimited()
        self.network = Network(denoiser, backbone, ops.dtype, ops.projection, ops.norm(Norm()))
        self._attentions = {layer.shape: ops.attention(layer.shape, backbone.rotary) for layer in self.network.layers}
        self._state_indices = upload(denoiser.state_indices(backbone), backbone.device)

    def can_draft(self, draft: Draft) -> bool:
        """It needs a prefix in the cache, and a settled token beyond that to start the canvas with."""
        return 0 < len(draft.cache.tokens) < len(draft.context)

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        canvases = [draft.unread + [MASK] * min(draft.limit, DENOISED) for draft in drafts]
        batch = self._batch([draft.cache for draft in drafts], canvases)
        rows = {draft: self._rows_by_depth(draft, offset) for draft, offset in zip(drafts, batch.offsets, strict=False)}
        needs_host = any(draft.guide or not draft.paced for draft in drafts)
        if self.backend.reads_are_free or needs_host:
            states = self._denoise_batch(batch)
            with pacer.stepping(drafts):
                self._run_head(states, rows, pacer)
        else:
            self._grow_on_device(batch, rows)

    def denoise(
        self, caches: Sequence[SequenceCache], canvases: Sequence[list[int]], wanted: Sequence[list[int]]
    ) -> Tensor:
        """Return the states [positions, hidden] at each canvas's `wanted` positions. Its first must hold a token."""
        batch = self._batch(caches, canvases)
        rows = []
        for offset, positions in zip(batch.offsets, wanted, strict=False):
            rows += [offset + position - self._denoiser.shift for position in positions]
        return self._denoise_batch(batch)[upload(rows, self.backend.device)]

    def _batch(self, caches: Sequence[SequenceCache], canvases: Sequence[list[int]]) -> Batch:
        segments = []
        for cache, canvas in zip(caches, canvases, strict=True):
            tokens = self._denoiser.inputs(canvas)
            segments.append(Segment(cache, tokens, canvas=len(tokens)))
        return self.backend.batch(segments)

    def _rows_by_depth(self, draft: Draft, offset: int) -> list[int]:
        """Return the row of the denoising pass that predicts each depth. Beyond the canvas, its last row serves."""
        first_row = offset + len(draft.unread) - self._denoiser.shift
        return [first_row + min(depth, draft.limit - 1) for depth in range(DENOISED)]

    def _denoise_batch(self, batch: Batch) -> Tensor:
        (states,) = self.backend.run(self._denoising_pass, batch, _last_states(batch))
        return states

    def _denoising_pass(self, layout: Layout, last_states: Tensor) -> tuple[Tensor]:
        def attend(qkv: Tensor, shape: AttentionShape) -> Tensor:
            return self._attentions[shape](qkv, layout)

        features = last_states[:, self._state_indices]
        return (self.network.states(features, layout.tokens, layout.owners, layout.ranks, attend),)

    def _run_head(self, states: Tensor, rows: dict[Draft, list[int]], pacer: Pacer) -> None:
        """Step the head for as long as that pays."""
        growths = [Growth(draft) for draft in rows]
        while self._step_head(states, rows, growths):
            if sum(growth.expected_gain() for growth in growths) <= pacer.step_price(len(rows)):
                growths = [growth for growth in growths if not growth.draft.paced]

    def _step_head(self, states: Tensor, rows: dict[Draft, list[int]], growths: list[Growth]) -> bool:
        """Find the children of each draft's most promising nodes. Returns whether there were any such nodes."""
        device = self.backend.device
        planned = [(growth, row) for growth in growths for row in growth.plan_rows()]
        if not planned:
            return False
        state_rows = [rows[growth.draft][min(len(row.branch), DENOISED - 1)] for growth, row in planned]
        cues = upload([row.cue for _, row in planned], device)
        all_logits = self.network.logits(states[upload(state_rows, device)], cues)
        for (growth, row), logits, ids in zip(planned, all_logits, self.network.tokens(cues), strict=True):
            if growth.is_open(row.branch):
                forbidden = growth.draft.forbidden(row.branch)
                if forbidden is not None:
                    logits[:-1].masked_fill_(forbidden.to(device)[ids], -math.inf)
                growth.add_children(row.branch, growth.draft.judge(rank(logits, ids).tolist(), len(row.branch)))
        for draft in {growth.draft for growth, _ in planned}:
            draft.steps += 1
        return True

    def _grow_on_device(self, batch: Batch, rows: dict[Draft, list[int]]) -> None:
        """Make whole drafts with a single read of the device."""
        drafts = list(rows)
        device = self.backend.device
        texts = np.full((len(drafts), DEVICE_SEARCH_LENGTH), MASK)
        for text, draft in zip(texts, drafts, strict=True):
            recent = draft.context[MATCH_LENGTHS[-1] - DEVICE_SEARCH_LENGTH :]  # `next_cues` needs masks in front
            text[-len(recent) :] = recent
        inputs = _last_states(batch), upload(list(rows.values()), device), upload(texts, device)
        (blocks,) = self.backend.run(self._draft_blocks, batch, *inputs, *_noise_inputs(drafts, device))
        for draft, block in zip(drafts, blocks.tolist(), strict=True):
            draft.steps = DEVICE_STEPS
            draft.follow([draft.judge(shortlist, depth) for depth, shortlist in enumerate(block)])

    def _draft_blocks(
        self,
        layout: Layout,
        last_states: Tensor,
        rows: Tensor,
        texts: Tensor,
        noise_weights: Tensor | None = None,
        draws: Tensor | None = None,
    ) -> tuple[Tensor]:
        """Denoise, and step the head along its best tokens. Returns shortlists [drafts, DEVICE_STEPS, 2, k]."""
        states = self._denoising_pass(layout, last_states)[0][rows]
        block = []
        for step in range(DEVICE_STEPS):
            cues = next_cues(texts)
            logits = self.network.logits(states[:, min(step, DENOISED - 1)], cues)
            shortlists = rank(logits, self.network.tokens(cues))
            block.append(shortlists)
            tokens = shortlists[:, 0].long()
            best_tokens = tokens[:, :1]
            if noise_weights is not None and draws is not None:
                noise = noise_weights * gumbel_tensor(draws[:, step, None], tokens)
                log_odds = LISTED_POWER * shortlists[:, 1].log() + noise
                best_tokens = tokens.gather(1, log_odds.argmax(dim=1, keepdim=True))
            texts = torch.cat([texts[:, 1:], best_tokens], dim=1)
        return (torch.stack(block, dim=1),)


def _noise_inputs(drafts: Sequence[Draft], device: torch.device) -> tuple[Tensor, ...]:
    """Return the noise's weights [drafts, 1] and draws [drafts, DEVICE_STEPS], or nothing if all are greedy."""
    if not any(draft.noise for draft in drafts):
        return ()
    weights = [[NOISE_WEIGHT * draft.noise.level if draft.noise else 0.0] for draft in drafts]
    draws = [[draft.draw(depth) for depth in range(DEVICE_STEPS)] for draft in drafts]
    return upload(weights, device, "float32"), upload(draws, device)
