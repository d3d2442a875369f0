"""The torch backend for CUDA, where a small model's time goes to launching kernels.

Batches are padded to a few fixed shapes over one long-lived cache. The kernels of each shape are recorded once, as a
CUDA graph, and then replayed. The short chains between the matrix products are fused by `torch.compile`.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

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
from .experts import STATIC_ROWS
from .ops import Ops, Step, convolve, swiglu
from .torch_backend import TorchBackend

WIDTHS = (1, 16, 64, 256, 512, 1024)
"""The rows that a segment is padded to. Its keys are padded to a power of two."""
FEWEST_KEYS = 256
FIRST_CELLS = 4096
MOST_RECORDINGS = 256

Pass = Callable[..., tuple[Tensor, ...]]


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor, turning: int, weight: Tensor | None, eps: float) -> Tensor:
    """[rows, heads, head_dim], with the first `turning` heads normed, if there is a `weight`, and rotated."""
    x = qkv[:, :turning].float()
    if weight is not None:
        x = F.rms_norm(x, x.shape[-1:], None, eps) * weight
    low, high = x.chunk(2, dim=-1)
    x = x * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]
    return torch.cat([x.to(qkv.dtype), qkv[:, turning:]], dim=1)


@cache
def _fused(function: Callable[..., Any]) -> Any:
    return torch.compile(function)


class FusedOps(Ops):
    """Compiling a few small functions takes seconds, where the whole model would take minutes for each shape."""

    def __init__(self, device: torch.device, dtype: torch.dtype, budget: float = 0) -> None:
        super().__init__(device, dtype, budget)
        self.rotate = rotate
        if not self.on_cpu:
            self.swiglu, self.convolve, self.rotate = _fused(swiglu), _fused(convolve), _fused(rotate)

    def placement(self, shape: AttentionShape, rotary: Rotary, head_norm: Norm | None = None) -> Step:
        if not shape.rotary:
            return super().placement(shape, rotary, head_norm)
        norm, turn = head_norm or Norm(), self.rotate
        weight = self.own(norm.weight)

        def place(qkv: Tensor, layout: Layout) -> Tensor:
            angles = layout.shared(("angles", shape.kind), lambda: rotary.of(layout, shape.kind))
            qkv = turn(qkv, *angles, shape.heads + shape.kv_heads, weight, norm.eps)
            layout.pool.write(shape.layer, layout.kv_slots, qkv[:, shape.heads :])
            return qkv[:, : shape.heads]

        return place


class Recording:
    """A function's kernels as a CUDA graph. Calling it has the function's effect, for inputs of the same shapes."""

    def __init__(self, function: Pass, inputs: Sequence[Tensor], stream: Any, pool: Any) -> None:
        self.inputs = [tensor.to(stream.device, copy=True) for tensor in inputs]
        self.graph = torch.cuda.CUDAGraph()
        function(*self.inputs)  # compiles kernels and allocates the cache, which a recording must not do
        with torch.cuda.stream(stream):  # nothing runs on it: the default stream can't be recorded
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.outputs = function(*self.inputs)
            finally:
                self.graph.capture_end()

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for held, tensor in zip(self.inputs, inputs, strict=True):
            held.copy_(tensor, non_blocking=True)
        self.graph.replay()
        return tuple(output.clone() for output in self.outputs)  # all recordings share their working memory


class GraphBackend(TorchBackend):
    name = "compiled"
    ops_class = FusedOps
    shortcuts = True

    @classmethod
    def obstacle(cls, backbone: Backbone) -> str | None:
        varying = "the rotary frequencies depend on the length, which a recording can't follow"
        return super().obstacle(backbone) or (None if backbone.rotary.limit is None else varying)

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.chunk = STATIC_ROWS
        with self.running():  # or the first tail would differ from all later ones, and cost a compilation
            self._pool = KVPool(backbone.blank_tail(self.ops.dtype), FIRST_CELLS)
        self._recordings: OrderedDict[Hashable, Pass] = OrderedDict()
        self._generation = self._pool.generation
        self._studio: Any = None  # the stream and the memory that recordings share
        self.costs = PassCosts.estimate(0.002, 0, 0.002, self.costs.experts)  # padding makes the first rows free

    def kv_pool(self) -> KVPool:
        """Always the same one: the recordings hold its addresses."""
        return self._pool

    def batch(self, segments: Sequence[Segment]) -> Batch:
        longest = max(len(segment.tokens) for segment in segments)
        width = next((width for width in WIDTHS if width >= longest), longest)
        named = any(min(segment.tokens) < MASK for segment in segments if segment.cache.embeddings)
        if named or width * len(segments) > STATIC_ROWS:
            return Batch(segments)
        for segment in segments:
            segment.cache.lend(len(segment.cache.tokens) + len(segment.tokens))
        # By the cells in reserve, not by the tokens so far, so that a growing sequence keeps its shape.
        keys = max(FEWEST_KEYS, *(len(segment.cache.kv_slots) for segment in segments))
        return Batch(segments, (width, 1 << (keys - 1).bit_length()))

    def run(self, function: Pass, batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not batch.padded or batch.pool is not self._pool:
            return super().run(function, batch, *inputs)
        if self._generation != batch.pool.generation:  # the stores have moved, or are about to
            self._recordings.clear()
            self._generation, self._studio = batch.pool.generation, None
        dimensions, held, table = batch.dimensions, batch.pool, torch.from_numpy(batch.table)
        key = function.__qualname__, dimensions, *(tensor.shape for tensor in inputs)
        if key not in self._recordings:
            self._recordings[key] = self.record(
                lambda table, *rest: function(Layout(table, dimensions, held, None), *rest), (table, *inputs)
            )
            if len(self._recordings) > MOST_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        return self._recordings[key](table, *inputs)

    def record(self, function: Pass, inputs: Sequence[Tensor]) -> Pass:
        self._studio = self._studio or (torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle())
        return Recording(function, inputs, *self._studio)
