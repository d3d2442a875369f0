"""The former home of `BlockWeights`, until the benchmarks import it from its new one."""

from .drafters.dspark import BlockWeights

__all__ = ["BlockWeights"]
