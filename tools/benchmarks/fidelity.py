"""How far quantised models stray from the fp32 backbone, when they read its own greedy answers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..chat import answer_batch
from ..console import progress
from .contenders import Case, parse
from .judge import answer_logits
from .llamacpp import LlamaCpp, Settings
from .models import Loader

BATCH_SIZE = 16
"""How many of the reference's answers are written at once."""


@dataclass(frozen=True)
class Scorer:
    """A contender as this suite sees it. `logits(prompt, answer)` has the shape [len(answer), vocabulary]."""

    logits: Callable[[list[int], list[int]], Tensor]
    weight_bytes: int


def compare(reference: Tensor, logits: Tensor) -> dict[str, Any]:
    """Return sums over the positions of two sets of logits [positions, vocabulary]. `kl` is KL(reference || logits)."""
    expected = reference.cpu().double().log_softmax(dim=-1)
    actual = logits.cpu().double().log_softmax(dim=-1)
    return {
        "tokens": len(expected),
        "kl": float((expected.exp() * (expected - actual)).sum()),
        "same_top": int((expected.argmax(dim=-1) == actual.argmax(dim=-1)).sum()),
    }


def fidelity(
    model: Any, load: Loader, specs: list[str], cases: list[Case], folder: Path, threads: int
) -> list[dict[str, Any]]:
    """Return the report's entry for each contender, with a run for each prompt. `model` is the unquantised one."""
    is_native = model.device.type == "cpu" and model.engine().backend.name == "compiled"
    if model.dtype != torch.float32 and not is_native:
        raise ValueError(f"The fidelity suite needs a reference in fp32, not {model.dtype}. Pass --dtype float32.")

    def load_scorer(spec: str) -> Scorer:
        name, options = parse(spec)
        if name == "llama.cpp":
            rival = LlamaCpp.builder(model, Settings.of(options), cases, folder, threads)()
            return Scorer(rival.logits, rival.weight_bytes)
        quantised = load(options.get("quantize"))
        return Scorer(partial(_forward, quantised), quantised.get_memory_footprint())

    scorers = [load_scorer(spec) for spec in progress(specs, desc="Loading")]
    prompts = [prompt for case in cases for prompt in case.prompts]
    answers = _greedy_answers(model, prompts, cases[0].max_new_tokens)
    entries: list[dict[str, Any]] = [
        {"spec": spec, "weight_bytes": scorer.weight_bytes, "runs": []}
        for spec, scorer in zip(specs, scorers, strict=True)
    ]
    for prompt, answer in zip(progress(prompts, desc="Scoring", unit="prompt"), answers, strict=True):
        reference = answer_logits(model, prompt, answer)
        for entry, scorer in zip(entries, scorers, strict=True):
            entry["runs"].append(compare(reference, scorer.logits(prompt, answer)))
    return entries


def _greedy_answers(model: Any, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
    answers = []
    for start in progress(range(0, len(prompts), BATCH_SIZE), desc="Answering", unit="batch"):
        batch = prompts[start : start + BATCH_SIZE]
        tokens, _ = answer_batch(model, batch, method="autoregressive", do_sample=False, max_new_tokens=max_new_tokens)
        answers += tokens
    return answers


@torch.no_grad()
def _forward(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    ids = torch.tensor([prompt + answer[:-1]], device=model.device)
    return model(ids).logits[0, len(prompt) - 1 :]
