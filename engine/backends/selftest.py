"""The self-test: each faster backend must agree with the reference, layer by layer.

Comparing final logits fails on a deep mixture of experts in 16 bits, where rounding flips routes and the flips
compound. So each value that a backend computes is compared with the reference's and then replaced by it. An error can
then only come from the step that made it.
"""

import logging
import math
from collections import defaultdict
from dataclasses import astuple, dataclass
from random import Random

import torch
import transformers
from torch import Tensor, nn

from ..disk_cache import Entry, code_digest, remove
from ..model.backbone import Backbone
from ..model.batch import MASK, ROOT, Batch, CanvasNoise, Segment, upload
from ..model.memory import MappedFiles
from .base import Backend
from .public import ReferenceBackend

logger = logging.getLogger("diffusion_lfm")

# The test's tokens are a prefix and a canvas. The lengths are odd, as round ones can give identical bits by luck.
PROMPT_LENGTH = 29
ACCEPTED_LENGTH = 7
REJECTED_LENGTH = 4
PREFIX_LENGTH = PROMPT_LENGTH + ACCEPTED_LENGTH + 1
CANVAS_LENGTH = 11
LOGIT_ROWS = 3
"""The logits are compared for this many of the last tokens."""
SIGMA = 1.7
TEMPERATURE = 0.6
"""A uniform-diffusion backbone reads the canvas at this noise level, and its feedback is taken at this temperature."""
TEXT = (
    "A lighthouse keeper counts 17 ships by noon, writes each name in a green book, and wonders why the tide "
    "is late. Later that evening, she mends two nets, reads a letter from her brother, and lights the lamp."
)
TOLERATED_EPSILONS = 8
MIN_TOLERANCE = 2e-4


@dataclass(frozen=True)
class Check:
    """The verdict on one backend, whose name is `path`. If it ran, `error` is the worst relative error of a token."""

    path: str
    passed: bool
    reason: str
    error: float | None = None

    @property
    def outcome(self) -> str:
        if self.passed:
            return "passed"
        return "skipped" if self.error is None else "FAILED"


@dataclass(frozen=True)
class SelfTestReport:
    """The verdicts, from the fastest backend down. The report is truthy when prefix reuse is on."""

    checks: tuple[Check, ...]
    seconds: float

    @property
    def path(self) -> str:
        """The name of the fastest backend that agrees with the reference."""
        return next((check.path for check in self.checks if check.passed), ReferenceBackend.name)

    @property
    def prefix_reuse(self) -> bool:
        return any(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.prefix_reuse

    def __repr__(self) -> str:
        state = "on" if self else "off"
        lines = [f"Prefix reuse is {state}, on the {self.path} path (self-test: {self.seconds:.1f} s)."]
        lines += [f"  {check.path:<9}{check.outcome}: {check.reason}" for check in self.checks]
        return "\n".join(lines)


def tolerance(backbone: Backbone) -> float:
    """Return the largest relative error that a token may have.

    In 16 bits this is mostly the reference's own rounding, since on a CPU the torch backend computes in fp32. A
    quantised backbone may round its activations too, by scales that depend on what else is in the pass.
    """
    quantized = backbone.quantized or getattr(backbone.model, "is_quantized", False)
    dtype = torch.bfloat16 if quantized else backbone.dtype
    return max(TOLERATED_EPSILONS * torch.finfo(dtype).eps, MIN_TOLERANCE)


class SelfTest:
    """One recorded pass of the reference, to check other backends against. If `trusting`, a verdict on disk serves."""

    def __init__(self, backbone: Backbone, text_ids: list[int] | None = None, trusting: bool = False) -> None:
        self.backbone = backbone
        self.trusting = trusting
        self.ids = _test_tokens(backbone, text_ids or [])
        self.expected: dict[str, Tensor] = {}  # the reference's values, by their probe names

    def check(self, backend_class: type[Backend]) -> tuple[Check, Backend | None]:
        """Build a backend and replay the pass through it. The backend is returned only if it agrees."""
        obstacle = backend_class.obstacle(self.backbone)
        if obstacle:
            logger.debug("The %s path is skipped: %s.", backend_class.name, obstacle)
            return Check(backend_class.name, False, obstacle), None
        try:
            with torch.no_grad():
                backend = backend_class(self.backbone)  # type: ignore[call-arg]
        except Exception as error:  # fast backends lean on compilers, so a failure is a verdict, and is reported
            return _crashed(backend_class.name, error), None

        entry = self._cache_entry(backend)
        stored = entry.read() if entry and self.trusting else None
        if stored:
            return Check(*stored), backend
        if not self.expected:
            self._run_reference()
        check = self._judge(backend)
        if entry and check.passed:
            entry.write(astuple(check))
        elif entry:
            remove([entry.name])
        return check, backend if check.passed else None

    def _cache_entry(self, backend: Backend) -> Entry | None:
        """A backbone with hooks gets none, since nothing tells what they do from one start to the next."""
        backbone = self.backbone
        if not (backbone.label and backend.identity) or any(map(_is_hooked, backbone.model.modules())):
            return None
        versions = code_digest(), torch.__version__, transformers.__version__
        setup = backbone.config.to_json_string(), backbone.feature_layers, backbone.mask_embedding is None
        return Entry("verdict", backbone.label, backend.identity, versions, setup)

    def _run_reference(self) -> None:
        backbone = self.backbone
        if backbone.large:
            logger.info("Running the self-test.")
        reference = ReferenceBackend(backbone)
        files = MappedFiles() if backbone.large and backbone.device.type == "cpu" else None
        layers = {backbone.probe_names(index)[-1]: layer for index, layer in enumerate(backbone.layers)}

        def record(name: str, value: Tensor) -> Tensor:
            self.expected[name] = value.clone()
            if files and name in layers:  # otherwise all of the original would be resident beside a packed copy
                files.release(layers[name].state_dict().values())
            return value

        with reference.running():
            noise = _canvas_noise(backbone, self.ids)
            segment = Segment(reference.kv_pool().open([]), self.ids, canvas=CANVAS_LENGTH, noise=noise)
            states = reference.forward(reference.batch([segment]), record).states
            record("hidden states", states.flatten(1))
            logits = record("the logits", reference.logits(states[-LOGIT_ROWS:, -1]))
            if reference.beliefs and reference.beliefs.plan.feedback:
                record("the feedback", reference.beliefs.feedback(logits, TEMPERATURE))

    def _judge(self, backend: Backend) -> Check:
        try:
            with backend.running():
                errors = _Replay(backend, self.ids, self.expected).run()
        except Exception as error:
            return _crashed(backend.name, error)
        limit = tolerance(self.backbone)
        for name, relative_error in errors.items():
            if relative_error > limit:
                reason = f"{name} differs from the reference by {relative_error:.1e}, over the limit of {limit:.1e}"
                return _failed(backend.name, reason, relative_error)
        worst = max(errors.values())
        return Check(backend.name, True, f"worst error {worst:.1e}, limit {limit:.1e}", worst)


class _Replay:
    """Reads the reference's tokens through another backend, in each of the ways that decoding does."""

    def __init__(self, backend: Backend, ids: list[int], expected: dict[str, Tensor]) -> None:
        self.backend = backend
        self.ids = ids
        self.expected = expected
        self.cache = backend.kv_pool().open([], expected=len(ids) + ACCEPTED_LENGTH + REJECTED_LENGTH)
        self.errors: dict[str, list[Tensor]] = defaultdict(list)  # of each token, by probe name
        self.shortcut_errors: list[Tensor] = []

    def run(self) -> dict[str, float]:
        """Return the error of each probed value, in the order of the pass."""
        self._read(PROMPT_LENGTH)
        self._read(ACCEPTED_LENGTH, rejected=REJECTED_LENGTH)  # a draft
        self._read(1)
        hidden = self._read(CANVAS_LENGTH, canvas=CANVAS_LENGTH)
        logits = self.backend.logits(hidden[-LOGIT_ROWS:])
        self.errors["the logits"].append(_relative_errors(logits, self.expected["the logits"]))
        if self.backend.beliefs and "the feedback" in self.expected:
            feedback = self.backend.beliefs.feedback(self.expected["the logits"], TEMPERATURE)
            self.errors["the feedback"].append(_relative_errors(feedback, self.expected["the feedback"]))
        if self.shortcut_errors:
            self.errors["a pass without probes"] = self.shortcut_errors
        summary = {}
        for name, parts in self.errors.items():
            errors = torch.cat(parts)
            # Rounding may send a token to other experts. A real fault there would move most tokens.
            summary[name] = float(errors.median() if name.endswith("experts") else errors.max())
        return summary

    def _read(self, count: int, rejected: int = 0, canvas: int = 0) -> Tensor:
        """Read the next `count` tokens, and `rejected` wrong ones after them. Returns the final states."""
        start = len(self.cache.tokens)
        tokens = self.ids[start : start + count] + self.ids[:rejected]
        path = list(range(count))  # the rows of the right tokens
        parents = None
        if rejected and self.backend.reads_trees:  # the last right token becomes the sibling of the first wrong one
            tokens.append(tokens.pop(count - 1))
            path[-1] = len(tokens) - 1
            parents = [*range(ROOT, len(tokens) - 2), count - 2]
        noise = _canvas_noise(self.backend.backbone, self.ids) if canvas else None
        batch = self.backend.batch([Segment(self.cache, tokens, parents, canvas, noise=noise)])
        rows = torch.tensor(path, device=self.backend.device)

        def compare_and_replace(name: str, value: Tensor) -> Tensor:
            expected = self.expected[name][start : start + count]
            right_rows = rows.to(value.device)
            self.errors[name].append(_relative_errors(value[right_rows], expected))
            return value.index_copy(0, right_rows, expected.to(value))

        if self.backend.shortcuts:
            self._compare_shortcut(batch, rows)
        output = self.backend.forward(batch, compare_and_replace)
        compare_and_replace("hidden states", output.states.flatten(1))
        output.commit([[] if canvas else path])
        return output.hidden(0)

    def _compare_shortcut(self, batch: Batch, rows: Tensor) -> None:
        """A pass without a probe shows no layers, so its result is held to that of a pass whose probe only looks."""
        unprobed = self.backend.forward(batch).states[rows].flatten(1)
        probed = self.backend.forward(batch, lambda name, value: value).states[rows].flatten(1)
        self.shortcut_errors.append(_relative_errors(unprobed, probed))


def _test_tokens(backbone: Backbone, text_ids: list[int]) -> list[int]:
    """Fill the text up with random tokens. For a merged checkpoint, every other canvas position is a mask."""
    length = PREFIX_LENGTH + CANVAS_LENGTH
    vocab_size = backbone.config.vocab_size
    rng = Random(0)
    ids = [token % vocab_size for token in text_ids[:length]]
    ids += [rng.randrange(vocab_size) for _ in range(length - len(ids))]
    if backbone.mask_embedding is not None:
        for position in range(PREFIX_LENGTH, length, 2):
            ids[position] = MASK
    return ids


def _canvas_noise(backbone: Backbone, ids: list[int]) -> CanvasNoise | None:
    """Other tokens' embeddings stand in for the feedback, as they are large enough to be missed."""
    if not backbone.uniform_diffusion:
        return None
    return CanvasNoise(SIGMA, backbone.embed(upload(ids[:CANVAS_LENGTH], backbone.device)))


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _relative_errors(value: Tensor, expected: Tensor) -> Tensor:
    """Return the relative L2 error of each token, which is infinite where either side is not finite."""
    expected = expected.float()
    errors = (value.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).cpu()


def _crashed(path: str, error: Exception) -> Check:
    return _failed(path, f"it raised {type(error).__name__}: {error}", math.inf)


def _failed(path: str, reason: str, error: float) -> Check:
    logger.warning("The self-test switched the %s path off: %s.", path, reason)
    return Check(path, False, reason, error)
