"""The torch backend, which runs the described layers in as few torch calls as we can."""

import torch
from torch import Tensor

from ..model.backbone import Backbone
from ..model.batch import Batch, ForwardOutput, Layout
from ..model.conditioning import feedback_by_row, find_modulation
from ..model.description import describe, obstacle
from .base import Backend
from .beliefs import Beliefs
from .layers import Probe, Stack
from .ops import Ops

FUSING_SHARE = 0.25
"""On CUDA, fused copies of weights may take this share of the free memory. Each saves a kernel launch."""


class TorchBackend(Backend):
    name = "tuned"
    ops_class = Ops

    @classmethod
    def obstacle(cls, backbone: Backbone) -> str | None:
        reason = obstacle(backbone)
        if reason is None and backbone.narrowed:
            return "the backbone is quantised, or a GGUF file"
        return reason

    def __init__(self, backbone: Backbone) -> None:
        budget = 0.0
        if backbone.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(backbone.device)
            budget = FUSING_SHARE * free_bytes
        ops = self.ops_class(backbone.device, backbone.dtype, budget)
        super().__init__(backbone, ops)
        description = describe(backbone)
        probe_names = [backbone.probe_names(index) for index in range(len(description.layers))]
        self._stack = Stack(description.layers, backbone.rotary, ops, backbone.feature_layers, probe_names)
        self._norm = ops.norm(description.norm)
        self._head = ops.projection(description.head)
        self._modulation = find_modulation(backbone)
        self.beliefs = Beliefs(backbone) if backbone.uniform_diffusion else None

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        tails = batch.tails()
        inputs = [tails]
        if self.backbone.uniform_diffusion:
            inputs.append(feedback_by_row(batch, tails))
        if self._modulation:
            inputs.append(self._modulation.by_row(batch))
        if probe:  # a recording could not call it
            return ForwardOutput(batch, *self._whole_pass(batch.layout(self.device), *inputs, probe=probe))
        return ForwardOutput(batch, *self.run(self._whole_pass, batch, *inputs))

    def _whole_pass(
        self,
        layout: Layout,
        tails: Tensor,
        feedback: Tensor | None = None,
        modulation: Tensor | None = None,
        *,
        probe: Probe | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the states and the convolutions' inputs of a `ForwardOutput`."""

        def modulation_at(depth: int) -> Tensor:
            assert self._modulation and modulation is not None
            return (self._modulation.layer_offsets[depth] + modulation).to(self.ops.dtype)

        x = self.backbone.inputs(layout).to(self.ops.dtype)
        if feedback is not None:
            x = x + feedback
        x, features, conv_inputs = self._stack(x, layout, tails, probe, None if modulation is None else modulation_at)
        states = torch.stack([*features, self._norm(x)], dim=1)
        return states, tails if conv_inputs is None else conv_inputs

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()
