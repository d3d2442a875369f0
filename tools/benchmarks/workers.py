"""A process for each contender, so that its memory and start-up are its own, and no thread pool is shared."""

import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from typing import Any

import torch

from ..console import tell
from ..summary import describe_model
from .contenders import LOAD_OPTIONS, RIVALS, Case, Contender, Result, parse
from .in_torch import torch_contender
from .models import Loader
from .rival_server import RivalServer
from .startup import import_libraries, peak_bytes

_contender: Contender
"""In a worker's process, the contender that it holds."""


def load_contender(load: Loader, spec: str) -> Contender:
    name, options = parse(spec)
    model = load(**{key: options[key] for key in LOAD_OPTIONS if key in options})
    # Describing a model starts its fastest backend, which the reference path and transformers never need.
    if model.source and name not in RIVALS and options.get("use_cache", True):
        tell(describe_model(model, options.get("compile")))
    return torch_contender(model, spec)


def _build(build: Callable[[], Contender], threads: int) -> None:
    global _contender
    torch.set_num_threads(threads)
    _contender = build()


def _run(case: Case) -> Result:
    return _contender(case)


class Worker:
    """Holds a contender: in a new process if `isolated`, or else in this one, which a model only in memory needs.

    For each stage of an isolated worker's start, `usage` has the seconds so far and the peak resident bytes.
    """

    def __init__(self, isolated: bool) -> None:
        self.started = time.perf_counter()
        self.process = ProcessPoolExecutor(1, get_context("spawn")) if isolated else None
        self.contender: Contender | None = None
        self.usage: dict[str, Any] = {}

    def start(self, build: Callable[[], Contender], warm_up: Case, threads: int) -> None:
        """Build the contender, and run it as far as its first token."""
        if self.process:
            self.process.submit(import_libraries).result()
            self._record_usage("import")
            self.process.submit(_build, build, threads).result()
        else:
            self.contender = build()
        if warm_up.fork_at is None:  # Rollouts can't stop before their fork.
            warm_up = replace(warm_up, max_new_tokens=1, schema=None)
        self.run(warm_up)
        self._record_usage("startup")

    def run(self, case: Case) -> Result:
        if self.process:
            return self.process.submit(_run, case).result()
        assert self.contender
        return self.contender(case)

    def peak_bytes(self) -> int | None:
        return self.process.submit(peak_bytes).result() if self.process else None

    def close(self) -> None:
        if isinstance(self.contender, RivalServer):
            self.contender.close()
        self.contender = None
        if self.process:
            self.process.shutdown()

    def _record_usage(self, stage: str) -> None:
        if self.process:
            self.usage[f"{stage}_seconds"] = time.perf_counter() - self.started
            self.usage[f"{stage}_peak_bytes"] = self.peak_bytes()
