"""The native backend: a whole pass is one call into C, and a token gets the same bits whatever else is in it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...disk_cache import Entry, digest
from ...model.backbone import Backbone
from ...model.batch import Batch, CanvasNoise, ForwardOutput
from ...model.conditioning import find_modulation
from ...model.description import Description, Projection, describe, obstacle
from ...model.memory import MappedFiles, trim_heap
from ..base import Backend, PassCosts
from ..layers import Probe
from ..ops import Function, Ops
from . import abi
from .beliefs import NativeBeliefs
from .build import NO_COMPILER, compiler, kernels
from .builder import Builder, expect
from .kernels import Kernels, address, own_the_cores, rows_for_c
from .packer import Packer
from .sampler import NativeSampler
from .stack import NativeStack

MIN_BF12_PARAMETERS = {"avx512": 1e9}
"""For an instruction set, the active parameters from which bf16 is held in 12 bits. docs/native.md says why."""


class NativeProjection:
    """An `abi.Projection` as a function of rows. It keeps alive the builder that owns its weights."""

    def __init__(self, builder: Builder, struct: Any) -> None:
        self.builder = builder
        self.struct = struct

    def __call__(self, x: Tensor) -> Tensor:
        x = rows_for_c(x, self.struct.inputs)
        y = x.new_empty(x.shape[0], self.struct.outputs)
        self.builder.kernels.call("project", self.struct, x.data_ptr(), x.shape[0], y.data_ptr())
        return y


class NativeOps(Ops):
    """The operations for drafters, whose matrix products run in the native engine."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.builder = builder

    def projection(self, projection: Projection) -> Function:
        return NativeProjection(self.builder, self.builder.projection(projection))


class NativeBackend(Backend):
    """Runs a backbone in the native engine. `squares` is for calibration, as `Builder` explains."""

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
        self.kernels = kernels()
        super().__init__(backbone, NativeOps(Builder(Packer(self.kernels), rounding=backbone.quantized)))
        self.kv_dtype = torch.float16 if backbone.quantized else torch.float32
        self.costs = PassCosts.estimate(near=0.01, sweep=0.14, far=0.12, experts=self.costs.experts)
        description = describe(backbone)
        use_bf12 = backbone.active_parameters >= MIN_BF12_PARAMETERS.get(self.kernels.instruction_set, math.inf)
        with own_the_cores():
            entry = None
            if backbone.label:
                self.identity = digest(self.kernels.build, use_bf12, identify(backbone.model, self.kernels))
                entry = Entry("packed", backbone.label, self.identity)
            with Packer(self.kernels, entry, backbone.large, use_bf12) as packer:
                self.builder = Builder(packer, squares=squares)
                self._build(description)

    def _build(self, description: Description) -> None:
        """Pack the layers, the head and the embeddings, in the order in which a pass reads them."""
        backbone = self.backbone
        builder = self.builder
        hidden = backbone.config.hidden_size
        vocabulary = backbone.config.vocab_size
        feature_layers = backbone.feature_layers
        in_order = tuple(depth for depth in range(len(description.layers)) if depth in feature_layers)
        expect("the list of feature layers", feature_layers, in_order)
        self._states_shape = (len(feature_layers) + 1, hidden)
        self._stack = NativeStack(builder, description.layers, backbone.rotary, self.kv_dtype, feature_layers)

        head = builder.projection(description.head, hidden, vocabulary)
        self._head = NativeProjection(builder, head)
        table = head
        if description.embedding is not None:
            table = builder.projection(Projection((description.embedding,)), hidden, vocabulary)
        expect("the embeddings' scaling", table.gain, None)
        self._modulation = find_modulation(backbone)
        if self._modulation:
            offsets = builder.keep_copy(self._modulation.layer_offsets, len(description.layers), 3 * hidden)
            self._stack.struct.layer_offsets = offsets
        if backbone.uniform_diffusion:
            self.beliefs = NativeBeliefs(backbone, builder)
        self.struct = abi.Backbone(
            embedding=abi.Embedding(table=table, mask=builder.keep_copy(backbone.mask_embedding, hidden)),
            stack=self._stack.struct,
            norm=builder.norm(description.norm, hidden),
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), own_the_cores():
            yield

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        stack = self._stack
        described = stack.describe(batch)
        states = torch.empty(described.rows, *self._states_shape, dtype=torch.float32, device="cpu")

        # `described` only has the addresses of the tensors below, so their variables must outlast the call.
        embedding_rows = batch.embeddings()
        if embedding_rows:
            embeddings = rows_for_c(torch.stack(embedding_rows).to("cpu", torch.float32), stack.hidden)
            described.embeddings = embeddings.data_ptr()
            described.embedding_count = len(embeddings)
        tails = batch.tails()
        conv_inputs = tails
        if stack.convolutions:
            tail_rows = described.segment_count * stack.tail_rows
            wanted = (stack.convolutions, tail_rows, stack.hidden, torch.float32)
            expect("the convolutions' tails", (*tails.shape, tails.dtype), wanted)
            tails = tails.contiguous()
            conv_inputs = tails.new_empty(stack.convolutions, tail_rows + described.rows, stack.hidden)
            described.conv_tails = tails.data_ptr()
            described.conv_inputs = conv_inputs.data_ptr()
        if self.beliefs:
            feedback, modulations = self._conditioning(batch)
            described.feedback = address(feedback)
            described.modulations = address(modulations)

        with self._probing(described, probe):
            self.kernels.call("forward", self.struct, described, states.data_ptr())
        return ForwardOutput(batch, states, conv_inputs)

    def _conditioning(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The `feedback` and the `modulations` of an `abi.Batch`."""
        hidden = self._stack.hidden
        feedback = []
        sigmas = [0.0]
        for segment in batch.segments:
            noise = segment.noise or CanvasNoise(0.0)
            rows = torch.zeros(segment.canvas, hidden, device="cpu") if noise.feedback is None else noise.feedback
            expect("the shape of a canvas's feedback", tuple(rows.shape), (segment.canvas, hidden))
            feedback.append(rows.to("cpu", torch.float32))
            sigmas.append(noise.sigma)
        if self._modulation is None:
            return torch.cat(feedback), None
        modulations = torch.stack([self._modulation.at(sigma) for sigma in sigmas])
        return torch.cat(feedback), rows_for_c(modulations, 3 * hidden)

    def _probing(self, described: Any, probe: Probe | None) -> AbstractContextManager[None]:
        if probe is None:
            return nullcontext()
        names = self.backbone.probe_names
        return self._stack.probing(described, lambda layer, place, value: probe(names(layer)[place], value))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def best(self, logits: Tensor, count: int = 1) -> list[Sequence[float]]:
        rows, width = logits.shape
        logits = rows_for_c(logits, width)
        row_size = 1 + 2 * count
        results = (abi.Real * (rows * row_size))()
        self.kernels.call("find_best", logits.data_ptr(), rows, width, count, results)
        return [results[start : start + row_size] for start in range(0, len(results), row_size)]

    def sampler(self, key: int, temperature: float, cutoffs: Mapping[str, float]) -> NativeSampler | None:
        return NativeSampler(self.kernels, key, temperature, cutoffs) if NativeSampler.supports(cutoffs) else None

    def settle_in(self, model: Any) -> None:
        if self.backbone.large:
            MappedFiles().release(model.state_dict().values())
            trim_heap()

    def weight_bytes(self) -> int:
        return self.builder.bytes


def identify(model: Any, kernels: Kernels) -> list[Any]:
    """Facts that change whenever a model's weights do. Weights that still lie in their files need not be read."""
    files = MappedFiles()
    return [
        (name, tensor.dtype, tensor.shape, files.identity(tensor) or kernels.checksum(tensor))
        for name, tensor in model.state_dict().items()
    ]
