"""The native backend: a whole pass is one call into C, and gives the same bits whatever else is in it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...disk_cache import MIN_CACHED_PARAMETERS, Entry, digest
from ...model.backbone import Backbone
from ...model.batch import Batch, ForwardOutput
from ...model.description import Layer, Projection, describe, obstacle
from ...model.memory import MappedFiles, trim_heap
from ...model.rotary import Rotary
from ..base import Backend, PassCosts
from ..layers import Probe
from ..ops import Function, Ops
from . import abi
from .build import NO_COMPILER, compiler, kernels
from .builder import Builder, expect
from .kernels import own_the_cores, rows_for_c
from .packer import Packer
from .stack import NativeStack

SQUEEZED_FROM = {"avx512": 1e9}
"""For an instruction set, the active parameters from which bf16 is held in 12 bits. docs/native.md says why."""


class NativeProjection:
    def __init__(self, builder: Builder, struct: Any) -> None:
        self.builder, self.struct = builder, struct

    def __call__(self, x: Tensor) -> Tensor:
        x = rows_for_c(x, self.struct.inputs)
        y = x.new_empty(x.shape[0], self.struct.outputs)
        self.builder.kernels.call("project", self.struct, x.data_ptr(), x.shape[0], y.data_ptr())
        return y


class NativeOps(Ops):
    """For drafters: the products are the engine's."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.builder = builder

    def projection(self, projection: Projection) -> Function:
        return NativeProjection(self.builder, self.builder.projection(projection))


class NativeBackend(Backend):
    name = "compiled"
    invariant = True
    shortcuts = True
    ops: NativeOps

    @classmethod
    def obstacle(cls, backbone: Backbone) -> str | None:
        if backbone.device.type != "cpu" or backbone.dtype == torch.float64:
            return f"it has no kernels for {backbone.dtype} on {backbone.device.type}"
        return obstacle(backbone) or (None if compiler() else NO_COMPILER)

    def __init__(self, backbone: Backbone, squares: dict[Any, Tensor] | None = None) -> None:
        """`squares` is for calibration: see `Builder`."""
        self.kernels, hidden, size = kernels(), backbone.config.hidden_size, backbone.config.vocab_size
        super().__init__(backbone, NativeOps(Builder(Packer(self.kernels), rounding=backbone.quantized)))
        description, entry = describe(backbone), None
        self.kv_dtype = torch.float16 if backbone.quantized else torch.float32
        squeezing = backbone.active_parameters >= SQUEEZED_FROM.get(self.kernels.instruction_set, math.inf)
        with own_the_cores():
            if backbone.label:
                self.identity = digest(self.kernels.build, squeezing, identify(backbone.model, self.kernels))
                entry = Entry("packed", backbone.label, self.identity)
            with Packer(self.kernels, entry, backbone.large, squeezing) as packer:
                self.builder = builder = Builder(packer, squares=squares)
                self._stack = NativeStack(
                    builder, description.layers, backbone.rotary, self.kv_dtype, backbone.feature_layers
                )
                table = head = builder.projection(description.head, hidden, size)
                if description.embedding is not None:
                    table = builder.projection(Projection((description.embedding,)), hidden, size)
        expect("the embeddings' scaling", table.gain, None)
        self._head, self._states = NativeProjection(builder, head), (len(backbone.feature_layers) + 1, hidden)
        embedding = abi.Embedding(table, builder.own(backbone.mask_embedding, hidden))
        self.struct = abi.Backbone(embedding, self._stack.struct, builder.norm(description.norm, hidden))
        expect(
            "the taps",
            backbone.feature_layers,
            tuple(sorted(set(backbone.feature_layers) & set(range(len(description.layers))))),
        )
        self.costs = PassCosts.estimate(near=0.01, sweep=0.14, far=0.12, experts=self.costs.experts)

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), own_the_cores():
            yield

    def drafting_ops(self, weights: int) -> NativeOps:
        return NativeOps(Builder(Packer(self.kernels), rounding=True)) if weights >= MIN_CACHED_PARAMETERS else self.ops

    def stack(self, layers: Sequence[Layer], rotary: Rotary, ops: NativeOps) -> NativeStack:
        return NativeStack(ops.builder, layers, rotary)

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        stack, described, tails = self._stack, self._stack.describe(batch), batch.tails()
        states, conv_inputs = torch.empty(described.rows, *self._states, dtype=torch.float32, device="cpu"), tails
        if embeddings := batch.embeddings():
            given = rows_for_c(torch.stack(embeddings).to("cpu", torch.float32), stack.hidden)
            described.given, described.given_rows = given.data_ptr(), len(given)
        if stack.tails:
            shape = len(stack.tails), described.count * stack.tails[0], stack.hidden
            expect("the convolutions' tails", (*tails.shape, tails.dtype), (*shape, torch.float32))
            tails, conv_inputs = tails.contiguous(), tails.new_empty(shape[0], shape[1] + described.rows, shape[2])
            described.tails, described.conv_inputs = tails.data_ptr(), conv_inputs.data_ptr()
        names = self.backbone.probe_names
        with stack.probing(described, lambda i, at, x: probe(names(i)[at], x)) if probe else nullcontext():
            self.kernels.call("forward", self.struct, described, states.data_ptr())
        return ForwardOutput(batch, states, conv_inputs)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def best(self, logits: Tensor, count: int = 1) -> list[Sequence[float]]:
        (rows, width), size = logits.shape, 1 + 2 * count
        logits, found = rows_for_c(logits, width), (abi.Real * (rows * size))()
        self.kernels.call("find_best", logits.data_ptr(), rows, width, count, found)
        return [found[at : at + size] for at in range(0, len(found), size)]

    def settle_in(self, model: Any) -> None:
        if self.backbone.large:
            MappedFiles().release(model.state_dict().values())
            trim_heap()

    def weight_bytes(self) -> int:
        return self.builder.bytes


def identify(model: Any, kernels: Any) -> list[Any]:
    """What a model's weights are now. Those that still lie in their files need not be read for that."""
    files = MappedFiles()
    return [
        (name, tensor.dtype, tensor.shape, files.identity(tensor) or kernels.checksum(tensor))
        for name, tensor in model.state_dict().items()
    ]
