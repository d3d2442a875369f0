"""The self-test: each faster backend must agree with the reference, layer by layer.

Comparing final logits fails on a deep mixture of experts in 16 bits, where rounding flips routes and the flips
compound. So each value that a path computes is compared with the reference's and then replaced by it. An error can
then only come from the step that made it.
"""

import logging
import math
from dataclasses import astuple, dataclass
from random import Random

import torch
import transformers
from torch import Tensor

from ..disk_cache import Entry, code_digest, remove
from ..model.backbone import Backbone
from ..model.batch import MASK, ROOT, Segment
from ..model.memory import MappedFiles
from .base import Backend
from .public import ReferenceBackend

logger = logging.getLogger("diffusion_lfm")

PREFIX, CANVAS = 37, 11  # odd, since round lengths can give bit-identical results by luck
FIRST_READ, DRAFT, ACCEPTED = 29, 11, 7
TEXT = (
    "A lighthouse keeper counts 17 ships by noon, writes each name in a green book, and wonders why the tide "
    "is late. Later that evening, she mends two nets, reads a letter from her brother, and lights the lamp."
)


@dataclass(frozen=True)
class Check:
    """The verdict on one path. `error` is the worst relative error of a token, if the path ran."""

    path: str
    passed: bool
    reason: str
    error: float | None = None


@dataclass(frozen=True)
class SelfTestReport:
    """Truthy when prefix reuse is on."""

    checks: tuple[Check, ...]
    seconds: float

    @property
    def path(self) -> str:
        """The fastest path that agrees with the reference."""
        return next((check.path for check in self.checks if check.passed), ReferenceBackend.name)

    @property
    def prefix_reuse(self) -> bool:
        return any(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.prefix_reuse

    def __repr__(self) -> str:
        state = "on" if self else "off"
        lines = [f"Prefix reuse is {state}, on the {self.path} path (self-test: {self.seconds:.1f} s)."]
        for check in self.checks:
            verdict = "passed" if check.passed else "skipped" if check.error is None else "FAILED"
            lines.append(f"  {check.path:<9}{verdict}: {check.reason}")
        return "\n".join(lines)


def tolerance(backbone: Backbone) -> float:
    """In 16 bits this is mostly the reference's own rounding, since on a CPU the torch backend computes in fp32.

    A quantised backbone may round its activations too, by scales that depend on what else is in the pass.
    """
    quantized = backbone.quantized or getattr(backbone.model, "is_quantized", False)
    dtype = torch.bfloat16 if quantized else backbone.dtype
    return max(8 * torch.finfo(dtype).eps, 2e-4)


class SelfTest:
    """One recorded pass of the reference, to check other backends against. If `trusting`, a verdict on disk serves."""

    def __init__(self, backbone: Backbone, text_ids: list[int] | None = None, trusting: bool = False) -> None:
        self.backbone, self.trusting = backbone, trusting
        size, rng = backbone.config.vocab_size, Random(0)
        filler = (rng.randrange(size) for _ in range(PREFIX + CANVAS))
        self.ids = [*(token % size for token in text_ids or ()), *filler][: PREFIX + CANVAS]
        if backbone.mask_embedding is not None:
            self.ids[PREFIX::2] = [MASK] * len(self.ids[PREFIX::2])
        self.expected: dict[str, Tensor] = {}

    def _run_reference(self) -> None:
        reference = ReferenceBackend(self.backbone)
        self._files = MappedFiles() if self.backbone.large and self.backbone.device.type == "cpu" else None
        with reference.running():
            batch = reference.batch([Segment(reference.kv_pool().open([]), self.ids, canvas=CANVAS)])
            states = reference.forward(batch, self._record).states
            self._record("hidden states", states.flatten(1))
            self.logits = reference.logits(states[-3:, -1])

    def _record(self, name: str, value: Tensor) -> Tensor:
        self.expected[name] = value.clone()
        if self._files and name.endswith("output"):  # or all of the original would be resident, beside a packed copy
            self._files.release(self.backbone.layers[int(name.split()[1])].state_dict().values())
        return value

    def check(self, kind: type[Backend]) -> tuple[Check, Backend | None]:
        """Build a backend and replay the pass through it. Returns the backend if it agrees."""
        if obstacle := kind.obstacle(self.backbone):
            logger.info("The %s path is skipped: %s.", kind.name, obstacle)
            return Check(kind.name, False, obstacle), None
        try:
            with torch.no_grad():
                backend = kind(self.backbone)  # type: ignore[call-arg]
        except Exception as error:  # fast backends lean on compilers; a failure is a verdict, and is reported
            return _failed(kind, f"it raised {type(error).__name__}: {error}", math.inf), None
        entry = self._entry(backend)
        if entry and self.trusting and (stored := entry.read()):
            return Check(*stored), backend
        if not self.expected:
            self._run_reference()
        check = self._judge(backend)
        if entry and check.passed:
            entry.write(astuple(check))
        elif entry:
            remove([entry.name])
        return check, backend if check.passed else None

    def _entry(self, backend: Backend) -> Entry | None:
        """None for a backbone with hooks, since nothing tells what they do from one start to the next."""
        backbone, modules = self.backbone, self.backbone.model.modules()
        hooked = any(one._forward_hooks or one._forward_pre_hooks or "forward" in vars(one) for one in modules)
        if hooked or not (backbone.label and backend.identity):
            return None
        versions = code_digest(), torch.__version__, transformers.__version__
        uses = backbone.config.to_json_string(), backbone.feature_layers, backbone.mask_embedding is None
        return Entry("verdict", backbone.label, backend.identity, versions, uses)

    def _judge(self, backend: Backend) -> Check:
        try:
            with backend.running():
                errors = self._replay(backend)
        except Exception as error:
            return _failed(type(backend), f"it raised {type(error).__name__}: {error}", math.inf)
        limit, worst = tolerance(self.backbone), max(errors.values())
        if (where := next((place for place, size in errors.items() if size > limit), None)) is None:
            return Check(backend.name, True, f"worst error {worst:.1e}, limit {limit:.1e}", worst)
        reason = f"{where} differs from the reference by {errors[where]:.1e}, over the limit of {limit:.1e}"
        return _failed(type(backend), reason, errors[where])

    def _replay(self, backend: Backend) -> dict[str, float]:
        """Read the same tokens in the ways that decoding does. Returns the error at each place."""
        found: dict[str, list[Tensor]] = {}
        replayed: list[Tensor] = []
        cache = backend.kv_pool().open([], expected=len(self.ids) + DRAFT)

        def read(count: int, wrong: int = 0, canvas: int = 0) -> Tensor:
            start = len(cache.tokens)
            tokens, path = self.ids[start : start + count] + self.ids[:wrong], list(range(count))
            parents = None
            if wrong and backend.reads_trees:  # the last right token comes as an alternative to a wrong one
                tokens.append(tokens.pop(count - 1))
                path[-1], parents = len(tokens) - 1, [*range(ROOT, len(tokens) - 2), count - 2]
            batch = backend.batch([Segment(cache, tokens, parents, canvas)])
            rows = torch.tensor(path, device=backend.device)

            def probe(name: str, value: Tensor) -> Tensor:
                expected, own = self.expected[name][start : start + count], rows.to(value.device)
                found.setdefault(name, []).append(_errors(value[own], expected))
                return value.index_copy(0, own, expected.to(value))

            if backend.shortcuts:  # that way has no layers to look into, so it is held to the way that has
                both = (backend.forward(batch, look).states[rows].flatten(1) for look in (None, lambda _, same: same))
                replayed.append(_errors(*both))
            output = backend.forward(batch, probe)
            probe("hidden states", output.states.flatten(1))
            output.commit([[] if canvas else path])
            return output.hidden(0)

        read(FIRST_READ)
        read(ACCEPTED, wrong=DRAFT - ACCEPTED)  # a draft, partly rejected
        read(PREFIX - FIRST_READ - ACCEPTED)  # one token
        hidden = read(CANVAS, canvas=CANVAS)
        found["the logits"] = [_errors(backend.logits(hidden[-3:]), self.logits)]
        if replayed:
            found["a pass without probes"] = replayed
        # Rounding may send a token to other experts. A real fault there would move most tokens.
        return {
            name: float(torch.cat(parts).median() if name.endswith("experts") else torch.cat(parts).max())
            for name, parts in found.items()
        }


def _failed(kind: type[Backend], reason: str, error: float) -> Check:
    logger.warning("The self-test switched the %s path off: %s.", kind.name, reason)
    return Check(kind.name, False, reason, error)


def _errors(value: Tensor, expected: Tensor) -> Tensor:
    """Relative L2 error of each token; infinite where either side is not finite."""
    value, expected = value.float(), expected.float()
    errors = (value - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).cpu()
