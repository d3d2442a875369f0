"""The interface of a backend, which runs a whole pass of the backbone and knows what a pass costs."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from ..model.backbone import Backbone
from ..model.batch import Batch, ForwardOutput, Segment
from ..model.cache import KVPool, Provenance, SequenceCache
from .beliefs import Beliefs
from .layers import Probe
from .ops import Ops, argmax

TILE = 6
"""The estimates assume that a CPU multiplies this many rows while it waits for the weights."""
EXPERTS_ROW_COST = 0.45
"""What each further row adds if all layers are mixtures of experts, because it needs other experts than the rest."""
CPU_CHUNK = 512
ACCELERATOR_CHUNK = 2048
"""A pass reads this many tokens of a prompt."""

RowSampler = Callable[[Tensor, Sequence[int]], list[Sequence[float]]]
"""From scores [n, vocabulary] and their positions to each row's sum, its sampled token, and that token's score."""


@dataclass(frozen=True)
class PassCosts:
    """What a pass costs by its number of rows, in units of one pass over a single token."""

    curve: tuple[tuple[int, float], ...]  # (rows, cost) points, joined by straight lines, of which the last goes on
    experts: float = 0.0  # what each further row adds to the curve, by needing experts of its own

    @classmethod
    def estimate(cls, near: float = 0.01, sweep: float = 0.0, far: float = 0.01, experts: float = 0.0) -> "PassCosts":
        """A row costs `near` within the first tile and `far` beyond it, and starting the second tile costs `sweep`."""
        full_tile = 1 + near * (TILE - 1)
        beyond = full_tile + sweep
        return cls(((1, 1.0), (TILE, full_tile), (TILE + 1, beyond + far), (TILE + 2, beyond + 2 * far)), experts)

    def products(self, rows: int) -> float:
        """Return the cost of the dense matrix products for this many rows."""
        index = bisect_left(self.curve, (rows,), 1, len(self.curve) - 1)
        low_rows, low_cost = self.curve[index - 1]
        high_rows, high_cost = self.curve[index]
        return low_cost + (high_cost - low_cost) * (rows - low_rows) / (high_rows - low_rows)

    @cached_property
    def full_pass(self) -> Callable[[int], float]:
        """A function from rows to the cost of a whole pass. It is memoised, as a round asks dozens of times."""
        costs = replace(self)  # a copy, since a closure over `self` would be a reference cycle
        return cache(lambda rows: costs.products(rows) + costs.experts * (rows - 1))


def _estimate_costs(backbone: Backbone) -> PassCosts:
    if backbone.dispatched:  # moving the weights takes the time, and the rows hardly count
        return PassCosts.estimate()
    experts = EXPERTS_ROW_COST * sum(backbone.sparse) / len(backbone.layers)
    if backbone.device.type == "cpu":
        return PassCosts.estimate(near=0.05, sweep=0.14, far=0.08, experts=experts)
    return PassCosts.estimate(experts=experts)


class Backend(ABC):
    """A way to run the backbone. What a pass remembers lies in its batch's caches, so threads can share a backend."""

    name: str
    """The name that `stats["path"]` shows."""
    reuses_prefix = True
    reads_trees = True
    shortcuts = False
    """Whether a pass without a probe may take another way, such as replaying a recording."""
    invariant = False
    """Whether a token's logits are the same bits whatever else is in its pass."""
    identity: str | None = None
    """A digest of its build and its weights, if its verdict is worth keeping on disk."""
    beliefs: Beliefs | None = None
    """What a step does after its pass, if the backbone denoises uniformly random tokens."""

    @classmethod
    def obstacle(cls, backbone: Backbone) -> str | None:
        """Say why it can't run this backbone here, if that is known without trying."""
        return None

    def __init__(self, backbone: Backbone, ops: Ops) -> None:
        self.backbone = backbone
        self.ops = ops
        self.device = backbone.device
        on_cpu = self.device.type == "cpu"
        self.reads_are_free = on_cpu  # on an accelerator, reading a value stalls the host until all its work is done
        self.chunk = CPU_CHUNK if on_cpu else ACCELERATOR_CHUNK
        self.costs = _estimate_costs(backbone)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run passes without gradients and in the weights' own precision, whatever the caller has set."""
        device_type = self.device.type
        is_casting = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        with torch.inference_mode(), torch.autocast(device_type, enabled=False) if is_casting else nullcontext():
            yield

    def kv_pool(self) -> KVPool:
        """Return a pool for a scheduler that brings none."""
        return KVPool(self.backbone.blank_tail(self.ops.dtype))

    def provenance(self, prompt: int, observed: bool = False) -> Provenance:
        """Return the provenance of a sequence cache whose prompt has this many tokens."""
        return Provenance(self.backbone.rotary.horizon(prompt), observed)

    def batch(self, segments: Sequence[Segment]) -> Batch:
        """Lay the segments out as suits this backend."""
        return Batch(segments)

    @abstractmethod
    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        """Read the batch. Only scratch KV slots change, until the output is committed."""

    def read(self, cache: SequenceCache, tokens: list[int]) -> Iterator[Tensor]:
        """Bring `cache` up to `tokens`, and yield the states of those that it lacked, a chunk at a time."""
        for start in range(len(cache.tokens), len(tokens), self.chunk):
            chunk = tokens[start : start + self.chunk]
            output = self.forward(self.batch([Segment(cache, chunk)]))
            output.commit([range(len(chunk))])
            yield output.states[: len(chunk)]

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn final states [n, hidden] into logits [n, vocabulary] in fp32."""
        return self.backbone.logits(hidden)

    def best(self, logits: Tensor, count: int = 1) -> list[Sequence[float]]:
        """Read for each row, all at once: the sum of its logits, its `count` best tokens, and their logits.

        Of several tokens with the largest logit, the one with the lowest id comes first.
        """
        tokens = argmax(logits)
        if count > 1:
            runners_up = logits.scatter(1, tokens, -math.inf).topk(count - 1).indices
            tokens = torch.cat([tokens, runners_up], dim=1)
        return torch.cat([logits.sum(dim=1, keepdim=True), tokens.float(), logits.gather(1, tokens)], dim=1).tolist()

    def sampler(self, key: int, temperature: float, cutoffs: Mapping[str, float]) -> RowSampler | None:
        """Return a faster way to sample with these settings than torch's, if it has one."""
        return None

    def settle_in(self, model: Any) -> None:  # noqa: B027
        """Free what only the self-test needed, now that this backend has been chosen."""

    def weight_bytes(self) -> int:
        """Count the bytes of the backbone's weights, as a pass reads them."""
        return self.backbone.model.get_memory_footprint()

    def run(self, function: Callable[..., tuple[Tensor, ...]], batch: Batch, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Call `function(layout, *inputs)`. It may be recorded and replayed, so all that varies must be an argument."""
        return function(batch.layout(self.device), *inputs)
