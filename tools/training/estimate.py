"""Estimating the time and the disk that a run will take, from a few seconds of trying it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from timeit import repeat
from typing import Any

import torch

from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import Denoiser, DenoiserShape
from ..chat import answer_batch
from ..console import processes
from ..private import make_private_folder
from .batches import TOKENS_PER_EXAMPLE, collate, sample_canvases
from .corpus import BATCH, Corpus
from .example import Example
from .objective import Objective, half_products, quick_products
from .start import random_denoiser
from .traces import Trace

# The trial's example has a prompt and an answer of so many tokens, and its training step has so many examples.
TRIED_PROMPT = 16
TRIED_ANSWER = 32
TRIED_EXAMPLES = 12
TRIED_NEW_TOKENS = 2
TRIES = 3  # A single try can take several times as long as usual, above all the first.
LONGER_TEXTS = 1.2
"""A pass over real examples takes so many times as long as one over the short example that is tried."""
OPTIMISER_TOKENS = 1.5
"""The optimiser's step takes as long as the passes over so many canvas tokens, for each unit of the denoiser's hidden
size. It is not tried, since that would take a decomposition of every matrix."""
CHECKPOINT_BYTES = 40
"""A weight takes so many bytes on disk, with its moments and bases in fp32, while the checkpoint is being replaced."""
EPOCHS = 4
"""Under a time budget, each answer token is to be trained on so many times. With more, it is learnt by heart."""


@dataclass(frozen=True)
class Estimate:
    """What a run's parts cost. The times are for all processes working together."""

    # These three are for one example:
    answer_tokens: float
    answer_seconds: float
    trace_bytes: float
    token_seconds: float  # for training on one canvas token
    checkpoint_bytes: int

    @property
    def training_seconds(self) -> float:
        """The time to train on one example for as long as it is worth."""
        return EPOCHS * self.answer_tokens * self.token_seconds

    @property
    def example_seconds(self) -> float:
        """The time to write one example, and to train on it."""
        return self.answer_seconds + self.training_seconds

    def text(self, examples: int, canvas_tokens: float) -> str:
        answering = examples * self.answer_seconds
        training = canvas_tokens * self.token_seconds
        disk = examples * self.trace_bytes + self.checkpoint_bytes
        return (
            f"Estimate: {_duration(answering + training)}, of which {_duration(answering)} for {examples:,} answers "
            f"and {_duration(training)} for training, and {_size(disk)} of disk."
        )

    def check_disk(self, examples: int, work: Path, traces: Path) -> None:
        """Refuse a run that would fill a disk. Traces that are there already need no more room."""
        make_private_folder(traces)
        written = sum(file.stat().st_size for file in traces.glob("[!.]*"))
        for_traces = max(examples * self.trace_bytes - written, 0)
        for_work: float = self.checkpoint_bytes
        if work.stat().st_dev == traces.stat().st_dev:
            for_work += for_traces
        for folder, needed in ((traces, for_traces), (work, for_work)):
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise OSError(
                    f"The run needs about {_size(needed)} in {folder}, and {_size(free)} are free. Make room, give "
                    "--trace-dir on another disk, or ask for less with --minutes or --write-prompts."
                )


def _duration(seconds: float) -> str:
    if seconds > 90 * 60:
        return f"{seconds / 3600:.1f} h"
    if seconds > 90:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s"


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size > 1e9 else f"{size / 1e6:.0f} MB"


def estimate(model: Any, corpus: Corpus, shape: DenoiserShape) -> Estimate:
    """Time a few of the backbone's passes over random tokens, and the denoiser's passes over a part of a batch."""
    rng = Random(0)
    tracer = corpus.traces.tracer
    backbone = tracer.backend.backbone
    ids = _random_ids(model, max(BATCH, TRIED_PROMPT + TRIED_ANSWER), rng)
    backbone_token_seconds = _time_backbone_token(model, ids[:BATCH], corpus.compiled)

    example = Example(ids, TRIED_PROMPT - 1)
    # A trace is made in inference mode, and only a copy of it can take part in a backward pass.
    trace = {name: tensor.clone() for name, tensor in tracer.read(example).items()}
    denoiser = random_denoiser(shape, backbone, [example], seed=0).to(backbone.device, torch.float32)
    canvas_token_seconds = _time_canvas_token(denoiser, backbone, example, trace, rng)
    # The processes share a step's passes, but each of them makes the optimiser's whole step.
    optimiser_share = OPTIMISER_TOKENS * len(denoiser.gain) / corpus.recipe.batch_tokens
    workers = processes().num_processes

    question_tokens, prompt_tokens, answer_tokens = corpus.mean_lengths()
    tokens = prompt_tokens + answer_tokens
    # A batch reads the template's system message only once.
    tokens_read = question_tokens + tokens - corpus.template_length
    key_and_value_bytes = 2 * trace["keys"][:, :, 0].nbytes
    answer_token_bytes = sum(trace[name][0].nbytes for name in ("taps", "top_ids", "top_logprobs"))
    return Estimate(
        answer_tokens=answer_tokens,
        answer_seconds=tokens_read * backbone_token_seconds / workers,
        trace_bytes=tokens * key_and_value_bytes + answer_tokens * answer_token_bytes,
        token_seconds=canvas_token_seconds * (LONGER_TEXTS / workers + optimiser_share),
        checkpoint_bytes=CHECKPOINT_BYTES * sum(weight.numel() for weight in denoiser.parameters()),
    )


def _random_ids(model: Any, count: int, rng: Random) -> list[int]:
    """Draw token ids, among which there is no placeholder for an image."""
    placeholder = model.vision().placeholder if model.reads_images else None
    ids = [rng.randrange(model.limits.vocab_size) for _ in range(count)]
    return [0 if token == placeholder else token for token in ids]


def _time_backbone_token(model: Any, ids: list[int], compiled: bool | None) -> float:
    """Return the seconds for each token, when a batch of one-token prompts is answered."""
    options = {"max_new_tokens": TRIED_NEW_TOKENS, "min_new_tokens": TRIED_NEW_TOKENS, "compile": compiled}
    answer = partial(answer_batch, model, [[token] for token in ids], **options)
    return _seconds(answer) / (TRIED_NEW_TOKENS * len(ids))


def _time_canvas_token(denoiser: Denoiser, backbone: Backbone, example: Example, trace: Trace, rng: Random) -> float:
    """Return the seconds for each canvas token of a forward and a backward pass."""
    objective = Objective(denoiser, backbone)
    items = [(example, sample_canvases(example, denoiser.shape.max_block_size, rng)) for _ in range(TRIED_EXAMPLES)]

    @quick_products()
    def forward_and_backward() -> None:
        batch = collate(items, lambda _: trace, denoiser)
        with half_products():
            loss, _ = objective(batch)
        loss.backward()
        denoiser.gain.grad.sum().item()  # type: ignore[union-attr]  # Reading a value waits for an accelerator.

    return _seconds(forward_and_backward) / (TRIED_EXAMPLES * TOKENS_PER_EXAMPLE)


def _seconds(work: Callable[[], object]) -> float:
    return median(repeat(work, number=1, repeat=TRIES))
