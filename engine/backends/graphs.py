"""The torch backend for CUDA, where a small model's time goes to launching kernels.

Batches are padded to a few fixed shapes over one long-lived KV pool. The kernels of each shape are recorded once, as a
CUDA graph, and then replayed. The short chains between the matrix products are fused by `torch.compile`.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.architecture import AttentionShape
from ..model.backbone import Backbone
from ..model.batch import MASK, Batch, Layout, Segment
from ..model.cache import KVPool
from ..model.description import Norm
from ..model.rotary import Rotary
from .base import PassCosts
from .experts import MAX_RECORDED_ROWS
from .ops import Ops, Step, convolve, swiglu
from .torch_backend import TorchBackend

WIDTHS = (1, 16, 64, 256, 512, 1024)
"""A segment's rows are padded to one of these, and its keys to a power of two."""
MIN_KEYS = 256
FIRST_KV_SLOTS = 4096
MAX_RECORDINGS = 256

Pass = Callable[..., tuple[Tensor, ...]]


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, rotated_heads: int, weight: Tensor | None, eps: float) -> Tensor:
    """Rotate the first heads of [rows, heads, head_dim]. If there is a `weight`, they are normed first."""
    x = qkv[:, :rotated_heads].float()
    if weight is not None:
        x = F.rms_norm(x, x.shape[-1:], None, eps) * weight
    low, high = x.chunk(2, dim=-1)
    x = x * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]
    return torch.cat([x.to(qkv.dtype), qkv[:, rotated_heads:]], dim=1)


@cache
def _fused(function: Callable[..., Any]) -> Any:
    return torch.compile(function)


class FusedOps(Ops):
    """Compiling a few small functions takes seconds, where the whole model would take minutes for each shape."""

    def __init__(self, device: torch.device, dtype: torch.dtype, budget: float = 0) -> None:
        super().__init__(device, dtype, budget)
        self.rotate = rotate
        if not self.on_cpu:
            self.swiglu = _fused(swiglu)
            self.convolve = _fused(convolve)
            self.rotate = _fused(rotate)

    def placement(self, shape: AttentionShape, rotary: Rotary, head_norm: Norm | None = None) -> Step:
        if not shape.rotary:  # there is no chain to fuse
            return super().placement(shape, rotary, head_norm)
        norm = head_norm or Norm()
        weight = self.cast(norm.weight)
        fused_rotate = self.rotate

        def place(qkv: Tensor, layout: Layout) -> Tensor:
            cos, sin = layout.shared(("angles", shape.kind), lambda: rotary.of(layout, shape.kind))
            qkv = fused_rotate(qkv, cos, sin, shape.heads + shape.kv_heads, weight, norm.eps)
            layout.pool.write(shape.layer, layout.kv_slots, qkv[:, shape.heads :])
            return qkv[:, : shape.heads]

        return place


class CaptureBuffers(NamedTuple):
    """What all recordings share: a stream, since the default one can't be recorded, and their working memory."""

    stream: Any
    memory_pool: Any


class Recording:
    """A function's kernels as a CUDA graph. Calling it has the function's effect, for inputs of the same shapes."""

    def __init__(self, function: Pass, inputs: Sequence[Tensor], buffers: CaptureBuffers) -> None:
        self.inputs = [tensor.to(buffers.stream.device, copy=True) for tensor in inputs]
        self.graph = torch.cuda.CUDAGraph()
        function(*self.inputs)  # this compiles kernels and allocates the stores, which a recording must not do
        with torch.cuda.stream(buffers.stream):
            self.graph.capture_begin(buffers.memory_pool, capture_error_mode="thread_local")
            try:
                self.outputs = function(*self.inputs)
            finally:
                self.graph.capture_end()

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for recorded_input, tensor in zip(self.inputs, inputs, strict=True):
            recorded_input.copy_(tensor, non_blocking=True)
        self.graph.replay()
        return tuple(output.clone() for output in self.outputs)  # the next recording may overwrite them


class GraphBackend(TorchBackend):
    name = "compiled"
    ops_class = FusedOps
    shortcuts = True

    @classmethod
    def obstacle(cls, backbone: Backbone) -> str | None:
        reason = super().obstacle(backbone)
        if reason is None and backbone.rotary.limit is not None:
            return "the rotary frequencies depend on the length, which a recording can't follow"
        return reason

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.chunk = MAX_RECORDED_ROWS
        self.costs = PassCosts.estimate(near=0.002, far=0.002, experts=self.costs.experts)  # padding makes rows free
        with self.running():  # otherwise the first convolution tail would differ from later ones, and be compiled for
            self._pool = KVPool(backbone.blank_tail(self.ops.dtype), FIRST_KV_SLOTS)
        self._recordings: OrderedDict[Hashable, Pass] = OrderedDict()
        self._recorded_generation = self._pool.generation
        self._capture_buffers: CaptureBuffers | None = None

    def kv_pool(self) -> KVPool:
        """Return the same pool every time, since the recordings hold its addresses."""
        return self._pool

    def batch(self, segments: Sequence[Segment]) -> Batch:
        """Pad the segments to a fixed shape, unless the pass is too large to record or reads embeddings."""
        longest = max(len(segment.tokens) for segment in segments)
        width = next((width for width in WIDTHS if width >= longest), longest)
        reads_embeddings = any(min(segment.tokens) < MASK for segment in segments if segment.cache.embeddings)
        if reads_embeddings or width * len(segments) > MAX_RECORDED_ROWS:
            return Batch(segments)
        for segment in segments:
            segment.cache.lend(len(segment.cache.tokens) + len(segment.tokens))
        # Go by the reserved KV slots, and not by the tokens so far, so that a growing sequence keeps its shape.
        keys = max(MIN_KEYS, *(len(segment.cache.kv_slots) for segment in segments))
        padded_keys = 1 << (keys - 1).bit_length()
        return Batch(segments, (width, padded_keys))

    def run(self, function: Pass, batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        pool = self._pool
        if not batch.padded or batch.pool is not pool:
            return super().run(function, batch, *inputs)
        if self._recorded_generation != pool.generation:  # the stores have moved, or are about to
            self._recordings.clear()
            self._capture_buffers = None
            self._recorded_generation = pool.generation
        dimensions = batch.dimensions
        table = torch.from_numpy(batch.table)

        def from_table(table: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
            return function(Layout(table, dimensions, pool, None), *inputs)

        key = function.__qualname__, dimensions, *(tensor.shape for tensor in inputs)
        if key not in self._recordings:
            self._recordings[key] = self.record(from_table, (table, *inputs))
            if len(self._recordings) > MAX_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key](table, *inputs)

    def record(self, function: Pass, inputs: Sequence[Tensor]) -> Pass:
        if self._capture_buffers is None:
            self._capture_buffers = CaptureBuffers(torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle())
        return Recording(function, inputs, self._capture_buffers)
