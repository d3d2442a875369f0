"""What a run will take, from a few seconds of trying it."""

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

from ...engine.model.denoiser import DenoiserShape
from ..chat import answer_batch
from ..workspace import processes
from .batches import TOKENS_PER_EXAMPLE, collate, sample_canvases
from .corpus import BATCH, Corpus
from .example import Example
from .objective import Objective, half_products, quick_products
from .start import random_denoiser

TRIED_PROMPT, TRIED_ANSWER, TRIED_EXAMPLES = 16, 32, 12
TRIES = 3  # one alone can take several times as long, above all the first
LONGER_TEXTS = 1.2  # a pass's time on real examples, over that on the short one that is tried
OPTIMISER = 1.5
"""Its step takes as long as the passes over so many canvas tokens, for each unit of the denoiser's hidden size. Trying
it would take a decomposition of every matrix."""
CHECKPOINT = 40  # bytes for a weight: it, its moments and its bases in fp32, twice while the file is replaced
EPOCHS = 4
"""Canvas tokens to train on for each answer token, where time is shared out. With more, it is learnt by heart."""


@dataclass(frozen=True)
class Estimate:
    """Times are for all processes together."""

    answer_tokens: float  # of one example, as are the next two
    answer_seconds: float
    trace_bytes: float
    token_seconds: float  # of training on one canvas token
    checkpoint_bytes: int

    @property
    def example_seconds(self) -> float:
        """Of writing one, and of the training that it is worth."""
        return self.answer_seconds + EPOCHS * self.answer_tokens * self.token_seconds

    def text(self, examples: int, tokens: float) -> str:
        """For so many examples, and canvas tokens."""
        answers, steps = examples * self.answer_seconds, tokens * self.token_seconds
        disk = examples * self.trace_bytes + self.checkpoint_bytes
        return (
            f"Estimate: {_duration(answers + steps)}, of which {_duration(answers)} for {examples:,} answers and "
            f"{_duration(steps)} for training, and {_size(disk)} of disk."
        )

    def check_disk(self, examples: int, work: Path, traces: Path) -> None:
        """What an earlier start has written counts as done."""
        traces.mkdir(parents=True, exist_ok=True)
        lacking = max(examples * self.trace_bytes - sum(file.stat().st_size for file in traces.glob("[!.]*")), 0)
        together = work.stat().st_dev == traces.stat().st_dev
        for folder, needed in ((traces, lacking), (work, self.checkpoint_bytes + lacking * together)):
            if needed > (free := shutil.disk_usage(folder).free):
                raise OSError(
                    f"The run needs about {_size(needed)} in {folder}, and {_size(free)} are free. Make room, give "
                    "--trace-dir on another disk, or ask for less with --minutes or --write-prompts."
                )


def _duration(seconds: float) -> str:
    return (
        f"{seconds / 3600:.1f} h"
        if seconds > 5400
        else f"{seconds / 60:.0f} min"
        if seconds > 90
        else f"{seconds:.0f} s"
    )


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size > 1e9 else f"{size / 1e6:.0f} MB"


def _seconds(work: Callable[[], object]) -> float:
    return median(repeat(work, number=1, repeat=TRIES))


def estimate(model: Any, corpus: Corpus, shape: DenoiserShape) -> Estimate:
    """Times a few passes over random tokens, and the denoiser's on a part of a batch."""
    rng, tracer, workers = Random(0), corpus.traces.tracer, processes().num_processes
    backbone = tracer.backend.backbone
    ids = [rng.randrange(backbone.config.vocab_size) for _ in range(max(BATCH, TRIED_PROMPT + TRIED_ANSWER))]
    ids = [0 if model.reads_images and token == model.vision().placeholder else token for token in ids]
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "compile": corpus.compiled}
    write = partial(answer_batch, model, [[token] for token in ids[:BATCH]], **options)
    per_token = _seconds(write) / (2 * BATCH)

    example = Example(ids, TRIED_PROMPT - 1)
    trace = {name: tensor.clone() for name, tensor in tracer.read(example).items()}
    denoiser = random_denoiser(shape, backbone, [example], 0).to(backbone.device, torch.float32)
    objective = Objective(denoiser, backbone)
    items = [(example, sample_canvases(example, shape.max_block_size, rng)) for _ in range(TRIED_EXAMPLES)]

    @quick_products()
    def passes() -> None:
        batch = collate(items, lambda _: trace, denoiser)
        with half_products():
            loss, _ = objective(batch)
        loss.backward()
        denoiser.gain.grad.sum().item()  # type: ignore[union-attr]  # waits for an accelerator

    per_canvas_token = _seconds(passes) / (TRIED_EXAMPLES * TOKENS_PER_EXAMPLE)
    optimiser = OPTIMISER * len(denoiser.gain) / corpus.recipe.batch_tokens  # every process repeats its step

    prompt, answer = corpus.lengths()
    keys = 2 * trace["keys"][:, :, 0].nbytes
    states = sum(trace[name][0].nbytes for name in ("taps", "top_ids", "top_logprobs"))
    return Estimate(
        answer_tokens=answer,
        answer_seconds=(prompt + answer) * per_token / workers,
        trace_bytes=(prompt + answer) * keys + answer * states,
        token_seconds=per_canvas_token * (LONGER_TEXTS / workers + optimiser),
        checkpoint_bytes=CHECKPOINT * sum(weight.numel() for weight in denoiser.parameters()),
    )
