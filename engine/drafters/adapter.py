"""Drafts from an adapter: one denoising pass, then its head from left to right."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.base import Backend
from ..model.batch import MASK, Batch, Layout, Segment, upload
from ..model.cache import SequenceCache
from ..model.cues import MATCH_LENGTHS, as_text, copy_cues, next_cues
from ..model.denoiser import DENOISED, TARGET_TEMPERATURE, Denoiser, Network
from ..model.description import Norm
from .base import Drafter
from .draft import Draft, rank, sampling_inputs
from .pacing import DraftCosts, Pacer

BLIND_STEPS = 6
"""Steps of the head where the host does not look in between, and so can't stop it early."""
SEARCHED = 2048
"""How far back an accelerator looks for text to copy."""


def _last(batch: Batch) -> Tensor:
    return torch.stack([segment.cache.last for segment in batch.segments])


class AdapterDrafter(Drafter):
    kind = "adapter"
    costs = DraftCosts(denoise=0.1, rows=DENOISED, head=0.075)

    def __init__(self, backend: Backend, denoiser: Denoiser) -> None:
        self.backend, self.inputs, self.shift = backend, denoiser.inputs, denoiser.shift
        self.weights = sum(weight.numel() for weight in denoiser.parameters())
        self._build(denoiser)

    def _build(self, denoiser: Denoiser) -> None:
        backbone, ops = self.backend.backbone, self.backend.ops.unlimited()
        self.network = Network(denoiser, backbone, ops.dtype, ops.projection, ops.norm(Norm()))
        self._attention = {shape: ops.attention(shape, backbone.rotary) for shape, *_ in self.network.layers}
        self._feature_layers = upload(
            [*map(backbone.feature_layers.index, denoiser.shape.taps), len(backbone.feature_layers)], backbone.device
        )

    def can_draft(self, draft: Draft) -> bool:
        """A canvas starts with the settled tokens that the backbone has yet to read."""
        return 0 < len(draft.cache.tokens) < len(draft.context)

    def _batch(self, caches: Sequence[SequenceCache], canvases: Sequence[list[int]]) -> Batch:
        inputs = map(self.inputs, canvases)
        segments = [Segment(cache, tokens, canvas=len(tokens)) for cache, tokens in zip(caches, inputs, strict=True)]
        return self.backend.batch(segments)

    def _denoised(self, batch: Batch) -> Tensor:
        return self.backend.run(self._states, batch, _last(batch))[0]

    def _states(self, layout: Layout, last: Tensor) -> tuple[Tensor]:
        def attend(qkv: Tensor, shape: object) -> Tensor:
            return self._attention[shape](qkv, layout)

        return (self.network.states(last[:, self._feature_layers], layout.tokens, layout.owners, layout.ranks, attend),)

    def denoise(
        self, caches: Sequence[SequenceCache], canvases: Sequence[list[int]], wanted: Sequence[list[int]]
    ) -> Tensor:
        """The states [slots, hidden] of each canvas's `wanted` slots. A canvas's first slot must hold a token."""
        batch = self._batch(caches, canvases)
        rows = [offset + slot - self.shift for offset, own in zip(batch.offsets, wanted, strict=False) for slot in own]
        return self._denoised(batch)[upload(rows, self.backend.device)]

    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        opened = [min(draft.limit, DENOISED) for draft in drafts]
        canvases = [draft.unread + [MASK] * count for draft, count in zip(drafts, opened, strict=True)]
        batch = self._batch([draft.cache for draft in drafts], canvases)
        # The row that each draft's slots are read from. Beyond the canvas, the last one serves.
        rows = [
            [batch.offsets[i] + len(draft.unread) + min(slot, opened[i] - 1) - self.shift for slot in range(DENOISED)]
            for i, draft in enumerate(drafts)
        ]
        if self.backend.reads_are_free or any(draft.guide or not draft.paced for draft in drafts):
            self._watch(self._denoised(batch), dict(zip(drafts, rows, strict=True)), pacer)
            return
        device, texts = self.backend.device, np.full((len(drafts), SEARCHED), MASK)
        for text, draft in zip(texts, drafts, strict=True):
            recent = draft.context[MATCH_LENGTHS[-1] - SEARCHED :]
            text[-len(recent) :] = recent
        noisy = sampling_inputs(drafts, BLIND_STEPS, device, TARGET_TEMPERATURE)
        (blocks,) = self.backend.run(
            self._blind, batch, _last(batch), upload(rows, device), upload(texts, device), *noisy
        )
        for draft, block in zip(drafts, blocks.tolist(), strict=True):
            draft.steps = BLIND_STEPS
            draft.follow(block)

    def _blind(self, layout: Layout, last: Tensor, rows: Tensor, texts: Tensor, *noisy: Tensor) -> tuple[Tensor]:
        """The whole draft on the device. Returns candidates [drafts, BLIND_STEPS, 2, k]."""
        network, states, ranked = self.network, self._states(layout, last)[0][rows], []
        for step in range(BLIND_STEPS):
            cues = next_cues(texts)
            logits, ids = network.logits(states[:, min(step, DENOISED - 1)], cues), network.tokens(cues)
            if noisy:
                logits *= noisy[0]
                logits[:, :-1] += noisy[1][:, step].gather(1, ids)
            ranked.append(rank(logits, ids))
            texts = torch.cat([texts[:, 1:], ranked[-1][:, 0, :1].long()], dim=1)
        return (torch.stack(ranked, dim=1),)

    def _watch(self, states: Tensor, rows: dict[Draft, list[int]], pacer: Pacer) -> None:
        """Step the head for as long as that pays. Its weights cost more to read than to use, so each step also looks
        ahead along a likely copy."""
        network, device = self.network, self.backend.device
        growing = {draft: as_text(draft.context) for draft in rows}
        while growing:
            plans = {draft: copy_cues(text, draft.limit - len(draft.line)) for draft, text in growing.items()}
            at = [rows[one][min(len(one.line) + i, DENOISED - 1)] for one in plans for i in range(len(plans[one]))]
            cues = upload([cue for plan in plans.values() for cue in plan], device)
            logits, ids, first = network.logits(states[upload(at, device)], cues), network.tokens(cues), 0
            for draft, plan in plans.items():
                draft.steps += 1
                for i, cue in enumerate(plan, first):
                    added = draft.extend(rank(draft.perturb(logits[i], ids[i], TARGET_TEMPERATURE), ids[i]).tolist())
                    growing[draft] += as_text(added)
                    if added != [cue.copy] or not draft.growing:
                        break
                first += len(plan)
            pays = pacer.should_step(list(rows))
            growing = {draft: text for draft, text in growing.items() if draft.growing and (pays or not draft.paced)}
