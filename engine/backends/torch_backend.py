"""The torch backend: the described layers, in as few torch calls as we can."""

import torch
from torch import Tensor

from ..model.backbone import Backbone
from ..model.batch import Batch, ForwardOutput, Layout
from ..model.description import describe, obstacle
from .base import Backend
from .layers import Probe, Stack
from .ops import Ops


class TorchBackend(Backend):
    name = "tuned"
    ops_class = Ops

    @classmethod
    def obstacle(cls, backbone: Backbone) -> str | None:
        return obstacle(backbone) or ("the backbone is quantised, or a GGUF file" if backbone.narrowed else None)

    def __init__(self, backbone: Backbone) -> None:
        # On CUDA a fused copy saves a launch, and there is room for it or there is not.
        budget = torch.cuda.mem_get_info(backbone.device)[0] // 4 if backbone.device.type == "cuda" else 0
        ops = self.ops_class(backbone.device, backbone.dtype, budget)
        super().__init__(backbone, ops)
        description = describe(backbone)
        self.head = ops.projection(description.head)
        names = [backbone.probe_names(i) for i in range(len(description.layers))]
        self._stack = Stack(description.layers, backbone.rotary, ops, backbone.feature_layers, names)
        self.norm = ops.norm(description.norm)

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        if probe:
            return ForwardOutput(batch, *self.whole_pass(batch.layout(self.device), batch.tails(), probe))
        return ForwardOutput(batch, *self.run(self.whole_pass, batch, batch.tails()))

    def whole_pass(self, layout: Layout, tails: Tensor, probe: Probe | None = None) -> tuple[Tensor, Tensor]:
        x, taps, conv_inputs = self._stack(self.backbone.inputs(layout).to(self.ops.dtype), layout, tails, probe)
        return torch.stack([*taps, self.norm(x)], dim=1), tails if conv_inputs is None else conv_inputs

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden).float()
