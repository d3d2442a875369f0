"""Choosing a model's backend by the self-test, and keeping the choice for as long as the weights stay."""

import logging
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .backends.base import Backend
from .backends.graphs import GraphBackend
from .backends.native.backend import NativeBackend
from .backends.native.build import NO_COMPILER
from .backends.public import CachedBackend, ReferenceBackend
from .backends.selftest import TEXT, Check, SelfTest, SelfTestReport
from .backends.torch_backend import TorchBackend
from .decode.method import Engine
from .drafters.adapter import AdapterDrafter
from .drafters.base import Drafter
from .drafters.context import ContextDrafter
from .drafters.dspark import BlockDrafter
from .drafters.merged import MergedDrafter
from .drafters.native_adapter import NativeAdapterDrafter
from .drafters.timing import calibrate
from .hub.dspark import BlockWeights
from .model.backbone import Backbone
from .model.denoiser import Denoiser
from .model.vision import NO_VISION_ENCODER, Vision, is_vision_model

logger = logging.getLogger("diffusion_lfm")

COMPILED: dict[str, type[Backend]] = {"cpu": NativeBackend, "cuda": GraphBackend}
WORTH_RECALLING = 250e6
"""An adapter weighs copies itself, and the context's memory adds a few percent of tokens to its drafts. That repays the
Python only where a pass reads more weights than this, and where the memory outlives a request."""


@dataclass(frozen=True)
class Parts:
    """A model's weights. This is the one place that asks what was added to the backbone."""

    causal_model: Any
    mask_embedding: Tensor | None = None  # of a merged checkpoint
    shift: bool = False
    denoiser: Denoiser | None = None
    drafter: BlockWeights | None = None
    only_context: bool = False  # drafter="context": nothing trained drafts

    def backbone(self, feature_layers: Sequence[int] = (), label: str | None = None) -> Backbone:
        feature_layers = [
            *feature_layers,
            *(self.denoiser.shape.taps if self.denoiser else ()),
            *(self.drafter.feature_layers if self.drafter else ()),
        ]
        return Backbone(self.causal_model, self.mask_embedding, sorted(set(feature_layers)), label)

    @torch.no_grad()
    def engine(self, backend: Backend) -> Engine:
        adapter = NativeAdapterDrafter if isinstance(backend, NativeBackend) else AdapterDrafter
        denoiser = adapter(backend, self.denoiser) if self.denoiser else None
        drafter: Drafter
        if self.only_context:
            drafter = ContextDrafter(backend)
        elif self.drafter:
            drafter = ContextDrafter(backend, BlockDrafter(backend, self.drafter.describe(backend.backbone)))
        elif self.mask_embedding is not None:  # it takes a whole pass, and the pacer must see whether that alone pays
            drafter = MergedDrafter(backend, self.shift)
        elif denoiser and not (backend.invariant and backend.backbone.active_parameters > WORTH_RECALLING):
            drafter = denoiser
        else:
            drafter = ContextDrafter(backend, denoiser)
        return Engine(backend, drafter, denoiser, self.shift)


class Runtime:
    """Tests a backend when it is first wanted, once however many threads ask, and forgets it when the weights change.

    Its methods take the `model`, which has `parts()`. Keeping it would make a cycle, and delay freeing the weights.
    `taps` are depths whose states every pass returns, beside those that the drafters need. `label` names weights that
    came from files, and will again: what is made from them is kept on disk.
    """

    def __init__(self, feature_layers: Sequence[int] = (), label: str | None = None) -> None:
        self.feature_layers, self.label, self._lock = tuple(feature_layers), label, threading.RLock()
        self._first: Hashable = None  # the weights that the label is for
        self._reported: set[str] = set()
        self.reset()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Runtime, (self.feature_layers, self.label)  # a copy of a model starts untested

    def reset(self) -> None:
        with self._lock:
            self._engines: dict[tuple[bool, bool | None], Engine] = {}  # by `use_cache` and `compile`
            self._tested: dict[type[Backend], tuple[Check, Engine | None]] = {}
            self._weights: Hashable = None
            self._vision: Vision | None = None
            self.report: SelfTestReport | None = None

    def _backbone(self, model: Any) -> Backbone:
        """Weights that change while a program runs, as in training, would fill the disk."""
        self._first = self._first or self._weights
        return model.parts().backbone(self.feature_layers, self.label if self._weights == self._first else None)

    def _follow(self, model: Any) -> None:
        if self._weights != (signature := _signature(model)):
            self.reset()
            self._weights = signature

    def vision(self, model: Any) -> Vision:
        backbone = model.parts().causal_model
        if not is_vision_model(backbone.config):
            raise ValueError(NO_VISION_ENCODER)
        with self._lock:
            self._follow(model)
            self._vision = self._vision or Vision(backbone)
            return self._vision

    def engine(self, model: Any, use_cache: bool = True, compiled: bool | None = None) -> Engine:
        with self._lock:
            self._follow(model)
            if (use_cache, compiled) not in self._engines:
                backbone = self._backbone(model)
                if use_cache:
                    self._choose(model, SelfTest(backbone, trusting=True), compiled)
                else:
                    self._engines[use_cache, compiled] = model.parts().engine(ReferenceBackend(backbone))
            return self._engines[use_cache, compiled]

    def self_test(self, model: Any, tokenizer: Any = None, compiled: bool | None = None) -> SelfTestReport:
        with self._lock:
            self.reset()
            self._weights = _signature(model)
            test = SelfTest(self._backbone(model), None if tokenizer is None else tokenizer.encode(TEXT))
            return self._choose(model, test, compiled, thorough=True)

    def _choose(self, model: Any, test: SelfTest, compiled: bool | None, thorough: bool = False) -> SelfTestReport:
        """Test from the fastest backend down: until one passes, or if `thorough` all of them."""
        started, device, checks, chosen = time.perf_counter(), test.backbone.device.type, [], None
        kinds: list[type[Backend]] = [TorchBackend, CachedBackend]
        if compiled or (compiled is None and device == "cpu"):
            kinds.insert(0, COMPILED.get(device, NativeBackend))
        for kind in kinds:
            if chosen is None or thorough:
                check, engine = self._test(model, test, kind)
                checks.append(check)
                chosen = chosen or engine
        first = checks[0]
        if compiled and not first.passed:
            logger.warning("compile=True has no effect, because the compiled path can't be used: %s.", first.reason)
        elif first.reason == NO_COMPILER:
            _miss_compiler()
        elif kinds[0] is NativeBackend and first.error is None and first.reason not in self._reported:
            self._reported.add(first.reason)  # a backend that ran and failed has been reported by the self-test
            logger.warning("This backbone decodes more slowly, as the native engine can't run it: %s.", first.reason)
        self._engines[True, compiled] = chosen = chosen or model.parts().engine(ReferenceBackend(test.backbone))
        chosen.backend.settle_in(model)
        self.report = SelfTestReport(tuple(checks), time.perf_counter() - started)
        return self.report

    def _test(self, model: Any, test: SelfTest, kind: type[Backend]) -> tuple[Check, Engine | None]:
        if kind not in self._tested:
            check, backend = test.check(kind)
            engine = model.parts().engine(backend) if backend else None
            if engine and engine.drafter and engine.backend.invariant and test.backbone.large:
                calibrate(engine.backend, engine.drafter, test.trusting)
            self._tested[kind] = check, engine
        return self._tested[kind]


@cache
def _miss_compiler() -> None:
    logger.warning("Decoding is several times slower without the native engine: %s.", NO_COMPILER)


def _signature(model: nn.Module) -> Hashable:
    """Changes when a weight is replaced, moved or written to, also behind our back through `model.backbone`."""

    def describe(weight: Tensor) -> Hashable:
        return weight.data_ptr(), weight.dtype, weight.is_inference() or weight._version

    modules = list(model.modules())
    if any("_hf_hook" in vars(module) for module in modules):  # offloaded weights come and go by design
        return len(modules)
    weights = chain.from_iterable(module._parameters.values() for module in modules)
    return hash((*map(id, modules), *(describe(weight) for weight in weights if weight is not None)))
