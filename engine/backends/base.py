"""The interface of a backend: a whole pass of the backbone, and what it costs."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from ..model.backbone import Backbone
from ..model.batch import Batch, ForwardOutput, Segment
from ..model.cache import KVPool, Provenance, SequenceCache
from ..model.description import Layer
from ..model.rotary import Rotary
from .layers import Probe, Stack
from .ops import Ops, argmax

TILE = 6
"""Where nothing is measured: a CPU multiplies this many rows while it waits for the weights."""


@dataclass(frozen=True)
class PassCosts:
    """In units of one pass over a single token."""

    curve: tuple[tuple[int, float], ...]  # rows and their cost; straight between the points, and on from the last two
    experts: float = 0.0  # on top, for each row: it wakes experts of its own
    seconds: float | None = None  # of the unit, where the curve was measured

    @classmethod
    def estimate(cls, near: float = 0.01, sweep: float = 0.0, far: float = 0.01, experts: float = 0.0) -> "PassCosts":
        """A row costs `near` within a tile and `far` beyond, and going beyond costs `sweep`."""
        full = 1 + near * (TILE - 1)
        return cls(
            ((1, 1.0), (TILE, full), (TILE + 1, full + sweep + far), (TILE + 2, full + sweep + 2 * far)), experts
        )

    def products(self, rows: int) -> float:
        at = bisect_left(self.curve, (rows,), 1, len(self.curve) - 1)
        (few, cheap), (many, dear) = self.curve[at - 1], self.curve[at]
        return cheap + (dear - cheap) * (rows - few) / (many - few)

    @cached_property
    def full_pass(self) -> Callable[[int], float]:
        """From rows to their cost. A round asks dozens of times."""
        same = replace(self)  # or this would refer to itself
        return cache(lambda rows: same.products(rows) + same.experts * (rows - 1))


class Backend(ABC):
    """A way to run the backbone. What a pass remembers is in its batch's cache, so threads can share a backend."""

    name: str
    reuses_prefix = True
    reads_trees = True
    shortcuts = False  # a pass without a probe may go another way, such as a recording of an earlier one
    invariant = False  # a token's logits are the same bits whatever else is in its pass
    identity: str | None = None  # of its build and its weights, if what is found out about it is worth keeping

    @classmethod
    def obstacle(cls, backbone: Backbone) -> str | None:
        """Why it can't run this backbone here, if that is known without trying."""
        return None

    def __init__(self, backbone: Backbone, ops: Ops) -> None:
        self.backbone, self.ops, self.device = backbone, ops, backbone.device
        # On an accelerator, reading a value stalls the host until all queued work is done.
        self.reads_are_free = self.device.type == "cpu"
        self.chunk = 512 if self.device.type == "cpu" else 2048  # prompt tokens in a pass
        experts = 0.45 * sum(backbone.sparse) / len(backbone.layers)
        self.costs = PassCosts.estimate(experts=0 if backbone.dispatched else experts)  # rows hardly count
        if self.device.type == "cpu" and not backbone.dispatched:
            self.costs = PassCosts.estimate(0.05, 0.14, 0.08, experts)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Where passes run: without gradients, and in the weights' own precision, whatever the caller has set."""
        cast = torch.amp.is_autocast_available(self.device.type) and torch.is_autocast_enabled(self.device.type)
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False) if cast else nullcontext():
            yield

    def kv_pool(self) -> KVPool:
        """For a scheduler that brings none."""
        return KVPool(self.backbone.blank_tail(self.ops.dtype))

    def batch(self, segments: Sequence[Segment]) -> Batch:
        """The segments, laid out as suits this backend."""
        return Batch(segments)

    @abstractmethod
    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        """Read the batch. Only scratch cells change."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[n, hidden] -> [n, vocabulary] in fp32."""
        return self.backbone.logits(hidden)

    def best(self, logits: Tensor, count: int = 1) -> list[Sequence[float]]:
        """For each row, in one read: the sum of all, the `count` best tokens, and their values.

        The first token is the earliest of the largest.
        """
        tokens = argmax(logits)
        if count > 1:
            tokens = torch.cat([tokens, logits.scatter(1, tokens, -math.inf).topk(count - 1).indices], dim=1)
        return torch.cat([logits.sum(dim=1, keepdim=True), tokens.float(), logits.gather(1, tokens)], dim=1).tolist()

    def drafting_ops(self, weights: int) -> Ops:
        """For a drafter that reads so many weights. They may be less exact, since no text depends on them."""
        return self.ops.unlimited()

    def stack(self, layers: Sequence[Layer], rotary: Rotary, ops: Any) -> Callable[[Tensor, Any], tuple[Any, ...]]:
        """A drafter's layers: from [rows, hidden] and a layout to results, of which the first is the output."""
        return Stack(layers, rotary, ops)

    def settle_in(self, model: Any) -> None:  # noqa: B027
        """From now on, nothing but this backend needs the model's weights."""

    def weight_bytes(self) -> int:
        """Of the backbone, as a pass reads it."""
        return self.backbone.model.get_memory_footprint()

    def provenance(self, prompt: int, observed: bool = False) -> Provenance:
        """Of a slot whose prompt has this length."""
        return Provenance(self.backbone.rotary.horizon(prompt), observed)

    def read(self, cache: SequenceCache, tokens: list[int]) -> Iterator[Tensor]:
        """Bring `slot` up to `tokens`. Yields the states of what it lacked, a chunk at a time."""
        for at in range(len(cache.tokens), len(tokens), self.chunk):
            chunk = tokens[at : at + self.chunk]
            output = self.forward(self.batch([Segment(cache, chunk)]))
            output.commit([range(len(chunk))])
            yield output.states[: len(chunk)]

    def run(self, function: Callable[..., tuple[Tensor, ...]], batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        """`function(layout, *inputs)`. It may be replayed, so all that varies must be among those arguments."""
        return function(batch.layout(self.device), *inputs)
