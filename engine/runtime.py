"""Choosing a model's backend by the self-test, and keeping the choice for as long as the weights stay the same."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .backends.base import Backend
from .backends.graphs import GraphBackend
from .backends.native.backend import NativeBackend
from .backends.native.build import NO_COMPILER
from .backends.public import CachedBackend, ReferenceBackend
from .backends.selftest import TEXT, Check, SelfTest, SelfTestReport
from .backends.torch_backend import TorchBackend
from .decode.method import Engine
from .decode.options import DEFAULT_UNIFORM_STEPS, ModelLimits
from .hub.drafters.adapter import build_adapter
from .hub.drafters.base import LoadedDrafter
from .model.architecture import context_length, uniform_diffusion
from .model.backbone import Backbone
from .model.denoiser import Denoiser
from .model.vision import Vision, is_vision_model, no_vision_encoder
from .model.watch import WeightWatch
from .spelling import keyword

logger = logging.getLogger("diffusion_lfm")

COMPILED: dict[str, type[Backend]] = {"cpu": NativeBackend, "cuda": GraphBackend}
"""The fastest backend for each type of device."""


@dataclass(frozen=True)
class Parts:
    """A model's weights, from which an engine is built for any backend.

    The approximate methods, `steps` and `threshold`, need the `denoiser` or the `mask_embedding`.
    """

    causal_model: Any
    drafter: LoadedDrafter
    denoiser: Denoiser | None = None  # of an adapter that was trained for this backbone
    mask_embedding: Tensor | None = None  # of a merged checkpoint
    shift_logits: bool = False  # of a merged checkpoint

    def backbone(self, feature_layers: Sequence[int] = (), label: str | None = None) -> Backbone:
        depths = {*feature_layers, *self.drafter.feature_layers}
        if self.denoiser:
            depths.update(self.denoiser.shape.taps)
        return Backbone(self.causal_model, self.mask_embedding, sorted(depths), label)

    @torch.no_grad()
    def engine(self, backend: Backend) -> Engine:
        denoiser = build_adapter(backend, self.denoiser) if self.denoiser else None
        engine = Engine(backend, None, denoiser, self.shift_logits)
        return replace(engine, drafter=self.drafter.build(engine))

    def limits(self, config: Any) -> ModelLimits:
        """Collect what the options of `generate()` depend on. `config` is the Diffusion LFM model's."""
        kind = "foreign"
        if self.denoiser:
            kind = "adapter"
        elif self.mask_embedding is not None:
            kind = "merged"
        text_config = self.causal_model.config.get_text_config()
        limits = ModelLimits(
            kind=kind,
            vocab_size=text_config.vocab_size,
            hidden_size=text_config.hidden_size,
            context=context_length(text_config),
            block_size=config.block_size,
            steps=config.steps,
            prefix_window=config.prefix_window,
            trained_block_size=self.denoiser.shape.max_block_size if self.denoiser else None,
            draft_length=self.drafter.length,
        )
        plan = uniform_diffusion(text_config)
        if plan is None:
            return limits
        return replace(
            limits, kind="uniform", block_size=plan.block_size, steps=DEFAULT_UNIFORM_STEPS, prefix_window=None
        )


class Runtime:
    """Tests a backend when it is first wanted, once however many threads ask, and forgets it when the weights change.

    Every pass returns the hidden states at `feature_layers`, beside those that the drafter needs. `label` names weights
    that came from files, and will again, so that what is made from them is worth keeping on disk.

    The methods take the `model`, which has `parts()`. Holding it would make a cycle, and delay freeing the weights.
    """

    def __init__(self, feature_layers: Sequence[int] = (), label: str | None = None) -> None:
        self.feature_layers = tuple(feature_layers)
        self.label = label
        self._lock = threading.RLock()
        self._labelled_signature: int | None = None  # of the weights that the label stands for
        self._reported_obstacles: set[str] = set()
        self.reset()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Runtime, (self.feature_layers, self.label)  # a copy of a model starts untested

    def reset(self) -> None:
        with self._lock:
            self._engines: dict[tuple[bool, bool | None], Engine] = {}  # by `use_cache` and `compile`
            self._tested: dict[type[Backend], tuple[Check, Engine | None]] = {}
            self._weight_watch = WeightWatch()
            self._signature: int | None = None
            self._vision: Vision | None = None
            self.report: SelfTestReport | None = None

    def engine(self, model: Any, use_cache: bool = True, compiled: bool | None = None) -> Engine:
        with self._lock:
            self._reset_if_changed(model)
            if (use_cache, compiled) not in self._engines:
                backbone = self._backbone(model)
                if use_cache:
                    self._choose(model, SelfTest(backbone, trusting=True), compiled)
                else:
                    self._engines[use_cache, compiled] = model.parts().engine(ReferenceBackend(backbone))
            return self._engines[use_cache, compiled]

    def vision(self, model: Any) -> Vision:
        causal_model = model.parts().causal_model
        if not is_vision_model(causal_model.config):
            raise no_vision_encoder()
        with self._lock:
            self._reset_if_changed(model)
            self._vision = self._vision or Vision(causal_model)
            return self._vision

    def self_test(self, model: Any, tokenizer: Any = None, compiled: bool | None = None) -> SelfTestReport:
        with self._lock:
            self.reset()
            self._signature = self._weight_watch.signature(model)
            text_ids = None if tokenizer is None else tokenizer.encode(TEXT)
            return self._choose(model, SelfTest(self._backbone(model), text_ids), compiled, test_all=True)

    def _reset_if_changed(self, model: Any) -> None:
        signature = self._weight_watch.signature(model)
        if signature != self._signature:
            self.reset()
            self._signature = signature

    def _backbone(self, model: Any) -> Backbone:
        """Only the first weights get the label. Those that change while a program runs would fill the disk."""
        if self._labelled_signature is None:
            self._labelled_signature = self._signature
        label = self.label if self._signature == self._labelled_signature else None
        return model.parts().backbone(self.feature_layers, label)

    def _choose(self, model: Any, test: SelfTest, compiled: bool | None, test_all: bool = False) -> SelfTestReport:
        """Test the backends from the fastest down, and keep the first that passes."""
        started = time.perf_counter()
        device_type = test.backbone.device.type
        candidates: list[type[Backend]] = [TorchBackend, CachedBackend]
        wants_compiled = device_type == "cpu" if compiled is None else compiled
        if wants_compiled:
            candidates.insert(0, COMPILED.get(device_type, NativeBackend))
        checks = []
        chosen = None
        for backend_class in candidates:
            if chosen is None or test_all:
                check, engine = self._test(model, test, backend_class)
                checks.append(check)
                chosen = chosen or engine
        if wants_compiled and not checks[0].passed:
            self._report_slower_path(checks[0], asked=bool(compiled))
        chosen = chosen or model.parts().engine(ReferenceBackend(test.backbone))
        self._engines[True, compiled] = chosen
        chosen.backend.settle_in(model)
        self.report = SelfTestReport(tuple(checks), time.perf_counter() - started)
        return self.report

    def _test(self, model: Any, test: SelfTest, backend_class: type[Backend]) -> tuple[Check, Engine | None]:
        if backend_class not in self._tested:
            check, backend = test.check(backend_class)
            engine = model.parts().engine(backend) if backend else None
            self._tested[backend_class] = check, engine
        return self._tested[backend_class]

    def _report_slower_path(self, check: Check, asked: bool) -> None:
        """Say why the compiled backend is not used. If it ran and failed, the self-test has said so already."""
        reason = check.reason
        if asked:
            logger.warning(
                "%s has no effect, because the compiled path can't be used: %s.", keyword("compile", True), reason
            )
        elif reason == NO_COMPILER:
            _miss_compiler()
        elif check.error is None and reason not in self._reported_obstacles:
            self._reported_obstacles.add(reason)
            logger.warning("This backbone decodes more slowly, as the native engine can't run it: %s.", reason)


@cache
def _miss_compiler() -> None:
    """Warn once in a process, since the cause is the machine's and not a model's."""
    logger.warning("Decoding is several times slower without the native engine: %s.", NO_COMPILER)
