"""Rotary angles that do not depend on how a text was cut into passes.

LongRoPE and dynamic RoPE choose their frequencies by the longest position in a pass. transformers reads a prompt in one
pass and then one token at a time. So a token gets the frequencies for the prompt's length or for the length up to
itself, whichever is more. This module gives each token those frequencies in a pass of any shape.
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
    """Wraps one of transformers' rotary modules.

    The frequencies are constant for texts of up to `limit` tokens, and for all texts if `limit` is None.
    """

    def __init__(self, module: Any, config: Any) -> None:
        self.module = module
        self.limit: int | None = None
        self._last_horizon = sys.maxsize
        self._takes_layer_type = "layer_type" in inspect.signature(module.forward).parameters

        ropes = rope_settings(config)
        is_dynamic = any(rope.get("rope_type") == "dynamic" for rope in ropes)
        # LongRoPE has one set of frequencies up to its original length, and one other set beyond it.
        switches = [rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"]
        if is_dynamic or switches:
            self.limit = min([*switches, config.max_position_embeddings])
        if switches and not is_dynamic:
            self._last_horizon = max(switches) + 1

    def horizon(self, length: int) -> int:
        """The least length that has the same frequencies as `length`, or 0 for the constant frequencies."""
        if self.limit is None or length <= self.limit:
            return 0
        return min(length, self._last_horizon)

    def of(self, layout: Layout, kind: str) -> tuple[Tensor, Tensor]:
        """The cosines and sines for a pass's rows, in a layer of this kind."""
        if self.limit is None or layout.batch is None:
            return self.angles(layout.positions, kind)
        by_segment = [segment.cache.provenance.horizon for segment in layout.batch.segments]
        prompt_lengths = upload(by_segment, layout.owners.device)[layout.owners]
        return self.angles(layout.positions, kind, prompt_lengths)

    def angles(self, positions: Tensor, kind: str, prompt_lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The cosines and sines for these positions, each as [rows, rotary_dim] in fp32."""
        if self.limit is None:
            return self._call(self.module, positions, kind)
        lengths = positions + 1
        if prompt_lengths is not None:
            lengths = torch.maximum(lengths, prompt_lengths)
        rows_by_horizon: dict[int, list[int]] = {}
        for row, length in enumerate(lengths.tolist()):
            rows_by_horizon.setdefault(self.horizon(length), []).append(row)

        # The module remembers the longest length so far, until it sees a short one. So we reset a copy of it with
        # a call at position 0, and then ask for the horizons in rising order.
        module = copy.deepcopy(self.module)
        cos, sin = self._call(module, torch.zeros_like(positions), kind)
        for horizon in sorted(rows_by_horizon):
            rows = upload(rows_by_horizon[horizon], positions.device)
            # One more position, whose angles are dropped, makes the module choose this horizon's frequencies.
            last_position = positions.new_tensor([max(horizon - 1, 0)])
            group_cos, group_sin = self._call(module, torch.cat([positions[rows], last_position]), kind)
            cos[rows] = group_cos[:-1]
            sin[rows] = group_sin[:-1]
        return cos, sin

    def _call(self, module: Any, positions: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        arguments: list[Any] = [positions.new_empty(0, dtype=torch.float32), positions[None]]  # the first sets a dtype
        if self._takes_layer_type:
            arguments.append(kind)
        cos, sin = module.forward(*arguments)
        return cos[0].to(positions.device), sin[0].to(positions.device)
