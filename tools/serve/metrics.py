"""What /metrics reports. Every figure is a total over all clients."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from .events import Usage
from .memory import RequestMemory
from .worker import Worker

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics:
    def __init__(self, worker: Worker, memory: RequestMemory) -> None:
        self.worker = worker
        self.memory = memory
        self.registry = CollectorRegistry()
        common: Any = {"namespace": "diffusion_lfm", "registry": self.registry}
        self.requests = Counter("requests", "Requests by status. 499 means that the client left.", ["status"], **common)
        self.tokens = Counter("tokens", "Tokens of answered requests: prompt, cached, completion.", ["kind"], **common)
        self.first_token = Histogram(
            "first_token_seconds", "Time to a request's first token.", buckets=_BUCKET_SECONDS, **common
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def count_answer(self, usage: Usage) -> None:
        self.first_token.observe(usage.prompt_seconds)
        self.tokens.labels("prompt").inc(usage.prompt_tokens)
        self.tokens.labels("cached").inc(usage.cached_tokens)
        self.tokens.labels("completion").inc(usage.completion_tokens)

    def collect(self) -> Iterator[Any]:
        """The registry calls this for the scheduler's figures. They are read only then, and so cost a round nothing."""
        scheduler = self.worker.scheduler
        running = scheduler.running
        waiting = max(self.worker.load - running, 0)
        prefix_bytes = scheduler.prefixes.bytes if scheduler.prefixes else 0
        yield GaugeMetricFamily("diffusion_lfm_running", "Answers that are being written.", running)
        yield GaugeMetricFamily("diffusion_lfm_waiting", "Answers that wait.", waiting)
        yield GaugeMetricFamily("diffusion_lfm_kv_cache_bytes", "Memory of the KV cache.", scheduler.pool.nbytes)
        yield GaugeMetricFamily("diffusion_lfm_prefix_cache_bytes", "Memory of the kept prefixes.", prefix_bytes)
        yield GaugeMetricFamily("diffusion_lfm_request_bytes", "Memory that requests reserve.", self.memory.reserved)
        counts = scheduler.counts
        yield CounterMetricFamily("diffusion_lfm_passes", "Passes of the backbone.", counts.forward_passes)
        yield CounterMetricFamily("diffusion_lfm_preemptions", "Answers put back for memory.", scheduler.preemptions)
        yield CounterMetricFamily("diffusion_lfm_drafted", "Drafted tokens that were verified.", counts.drafted)
        yield CounterMetricFamily("diffusion_lfm_accepted", "Drafted tokens that were right.", counts.accepted)
