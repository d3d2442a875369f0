"""Drafts from an adapter: one denoising pass, and then its small head from left to right."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.base import Backend
from ..model.architecture import AttentionShape
from ..model.batch import MASK, Batch, Layout, Segment, upload
from ..model.cache import SequenceCache
from ..model.cues import MATCH_LENGTHS, Cue, as_text, copy_cues, next_cues
from ..model.denoiser import DENOISED, TARGET_TEMPERATURE, Denoiser, Network
from ..model.description import Norm
from .base import Drafter
from .draft import Draft, noise_for, rank, sampling_draws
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
            self._run_head(self._denoise_batch(batch), rows, pacer)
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
        """Step the head for as long as that pays.

        Its weights cost more to read than to use, so each step also looks ahead along a likely copy.
        """
        device = self.backend.device
        texts = {draft: as_text(draft.context) for draft in rows}  # of the drafts that are still growing
        while texts:
            lookahead = {draft: copy_cues(text, draft.limit - len(draft.line)) for draft, text in texts.items()}
            state_rows = []
            for draft, cues in lookahead.items():
                depths = range(len(draft.line), len(draft.line) + len(cues))
                state_rows += [rows[draft][min(depth, DENOISED - 1)] for depth in depths]
            all_cues = upload([cue for cues in lookahead.values() for cue in cues], device)
            logits = self.network.logits(states[upload(state_rows, device)], all_cues)
            ids = self.network.tokens(all_cues)
            first_row = 0
            for draft, cues in lookahead.items():
                draft.steps += 1
                texts[draft] += _extend_along_copy(draft, cues, logits, ids, first_row)
                first_row += len(cues)
            step_pays = pacer.should_step(list(rows))
            texts = {draft: text for draft, text in texts.items() if draft.growing and (step_pays or not draft.paced)}

    def _grow_on_device(self, batch: Batch, rows: dict[Draft, list[int]]) -> None:
        """Make whole drafts with a single read of the device."""
        drafts = list(rows)
        device = self.backend.device
        texts = np.full((len(drafts), DEVICE_SEARCH_LENGTH), MASK)
        for text, draft in zip(texts, drafts, strict=True):
            recent = draft.context[MATCH_LENGTHS[-1] - DEVICE_SEARCH_LENGTH :]  # `next_cues` needs masks in front
            text[-len(recent) :] = recent
        inputs = _last_states(batch), upload(list(rows.values()), device), upload(texts, device)
        sampling = sampling_draws(drafts, DEVICE_STEPS, device, TARGET_TEMPERATURE)
        (blocks,) = self.backend.run(self._draft_blocks, batch, *inputs, *sampling)
        for draft, block in zip(drafts, blocks.tolist(), strict=True):
            draft.steps = DEVICE_STEPS
            draft.follow(block)

    def _draft_blocks(
        self,
        layout: Layout,
        last_states: Tensor,
        rows: Tensor,
        texts: Tensor,
        scales: Tensor | None = None,
        draws: Tensor | None = None,
    ) -> tuple[Tensor]:
        """Denoise, and step the head along its best tokens. Returns candidates [drafts, DEVICE_STEPS, 2, k]."""
        states = self._denoising_pass(layout, last_states)[0][rows]
        block = []
        for step in range(DEVICE_STEPS):
            cues = next_cues(texts)
            logits = self.network.logits(states[:, min(step, DENOISED - 1)], cues)
            ids = self.network.tokens(cues)
            if scales is not None and draws is not None:
                logits *= scales
                logits[:, :-1] += noise_for(draws[:, step], ids)
            candidates = rank(logits, ids)
            block.append(candidates)
            best_tokens = candidates[:, 0, :1].long()
            texts = torch.cat([texts[:, 1:], best_tokens], dim=1)
        return (torch.stack(block, dim=1),)


def _extend_along_copy(draft: Draft, cues: list[Cue], logits: Tensor, ids: Tensor, first_row: int) -> str:
    """Extend the draft by the head's rows for `cues`, each of which assumes that the one before took its copy.

    Returns the text that the line gained.
    """
    gained = ""
    for row, cue in enumerate(cues, first_row):
        row_ids = ids[row]
        row_logits = draft.perturb(logits[row], row_ids, TARGET_TEMPERATURE)
        added = draft.extend(rank(row_logits, row_ids).tolist())
        gained += as_text(added)
        if added != [cue.copy] or not draft.growing:
            break
    return gained
