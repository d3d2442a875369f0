"""Rotary angles that do not depend on how a text was cut into passes.

LongRoPE and dynamic RoPE choose their frequencies by the longest position in a pass. transformers reads a prompt in one
pass and then a token at a time, so a token's frequencies are those of the prompt's length or of its own,
whichever is more.
"""

import copy
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from .architecture import rope_settings
from .batch import Layout, upload


class Rotary:
    """Wraps one of transformers' rotary modules. Up to `limit` positions, the frequencies are constant."""

    def __init__(self, module: Any, config: Any) -> None:
        self.module, self.limit, self._ceiling = module, None, sys.maxsize
        self._by_kind = "layer_type" in inspect.signature(module.forward).parameters
        varying = [rope for rope in rope_settings(config) if rope.get("rope_type") in ("dynamic", "longrope")]
        if varying:
            switches = [rope["original_max_position_embeddings"] for rope in varying if rope["rope_type"] == "longrope"]
            self.limit = min([*switches, config.max_position_embeddings])
            if len(switches) == len(varying):  # LongRoPE has only two sets
                self._ceiling = max(switches) + 1

    def horizon(self, length: int) -> int:
        """The least length with the frequencies of `length`; 0 for the constant ones."""
        return 0 if self.limit is None or length <= self.limit else min(length, self._ceiling)

    def of(self, layout: Layout, kind: str) -> tuple[Tensor, Tensor]:
        """The cosines and sines for a pass's rows and a kind of layer."""
        if self.limit is None or layout.batch is None:
            return self.angles(layout.positions, kind)
        prompts = [segment.cache.provenance.horizon for segment in layout.batch.segments]
        return self.angles(layout.positions, kind, upload(prompts, layout.owners.device)[layout.owners])

    def angles(self, positions: Tensor, kind: str, prompts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [rows, rotary_dim] in fp32. `prompts` has the length of each row's prompt."""
        if self.limit is None:
            return self._call(self.module, positions, kind)
        lengths = positions + 1 if prompts is None else torch.maximum(positions + 1, prompts)
        horizons = [self.horizon(length) for length in lengths.tolist()]
        module = copy.deepcopy(self.module)  # it remembers the longest length so far, until it sees a short one
        both = self._call(module, torch.zeros_like(positions), kind)
        for horizon in sorted(set(horizons)):
            rows = upload([i for i, own in enumerate(horizons) if own == horizon], positions.device)
            asked = torch.cat([positions[rows], positions.new_tensor([max(horizon - 1, 0)])])
            for whole, part in zip(both, self._call(module, asked, kind), strict=True):
                whole[rows] = part[:-1]
        return both

    def _call(self, module: Any, positions: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        like = positions.new_empty(0, dtype=torch.float32)
        cos, sin = module.forward(like, positions[None], *([kind] if self._by_kind else []))
        return cos[0].to(positions.device), sin[0].to(positions.device)
