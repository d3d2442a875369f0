"""How far contenders stray from the backbone in fp32 arithmetic, when they read its own greedy answers.

A GGUF file's backbone is the file's stored weights. Its contenders are also compared with the first llama.cpp.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...engine.model.quantized import Blocks
from ..chat import answer_batch
from ..console import progress
from .contenders import Case, parse
from .judge import answer_logits
from .llamacpp import LlamaCpp, Settings
from .models import Loader, source_file

BATCH_SIZE = 16
"""How many of the reference's answers are written at once."""

Logits = Callable[[list[int], list[int]], Tensor]
"""A function from a prompt and its answer to the logits [len(answer), vocabulary] that predict the answer."""


@dataclass(frozen=True)
class Scorer:
    """A contender as this suite sees it."""

    logits: Logits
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
    """Return the report's entry for each contender, with a run for each prompt. `model` is what `load()` gives."""
    reference_logits = _reference(model, load)

    def load_scorer(spec: str) -> Scorer:
        name, options = parse(spec)
        if name == "llama.cpp":
            settings = Settings.of(options)
            rival = LlamaCpp.builder(model, settings, cases, folder, threads)()
            return Scorer(rival.decoded_logits if settings.token_by_token else rival.logits, rival.weight_bytes)
        ours = load(quantize=options["quantize"]) if "quantize" in options else model
        return Scorer(partial(answer_logits, ours), ours.get_memory_footprint())

    scorers = [load_scorer(spec) for spec in progress(specs, desc="Loading")]
    rivals_on_same_file = [index for index, spec in enumerate(specs) if source_file(model) and _is_llama_cpp(spec)]
    prompts = [prompt for case in cases for prompt in case.prompts]
    answers = _greedy_answers(model, prompts, cases[0].max_new_tokens)
    entries: list[dict[str, Any]] = [
        {"spec": spec, "weight_bytes": scorer.weight_bytes, "runs": []}
        for spec, scorer in zip(specs, scorers, strict=True)
    ]
    for prompt, answer in zip(progress(prompts, desc="Scoring", unit="prompt"), answers, strict=True):
        reference = reference_logits(prompt, answer)
        all_logits = [scorer.logits(prompt, answer) for scorer in scorers]
        for entry, logits in zip(entries, all_logits, strict=True):
            run = compare(reference, logits)
            if rivals_on_same_file:
                run["kl_from_rival"] = compare(all_logits[rivals_on_same_file[0]], logits)["kl"]
            entry["runs"].append(run)
    return entries


def _is_llama_cpp(spec: str) -> bool:
    return parse(spec)[0] == "llama.cpp"


def _reference(model: Any, load: Loader) -> Logits:
    """A GGUF file's reference does not round its inputs to 8 bits, as both we and llama.cpp do."""
    if source_file(model):
        backbone = load().backbone  # This copy is changed, and shares the mapped file with the others.
        for module in backbone.modules():
            if isinstance(module, Blocks):
                module.forward = module.multiply  # type: ignore[method-assign]
        return partial(_forward, backbone)
    is_native = model.device.type == "cpu" and model.engine().backend.name == "compiled"
    if model.dtype != torch.float32 and not is_native:
        raise ValueError(f"The fidelity suite needs a reference in fp32, not {model.dtype}. Pass --dtype float32.")
    return partial(answer_logits, model)


def _greedy_answers(model: Any, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
    answers = []
    for start in progress(range(0, len(prompts), BATCH_SIZE), desc="Answering", unit="batch"):
        batch = prompts[start : start + BATCH_SIZE]
        tokens, _ = answer_batch(model, batch, method="autoregressive", do_sample=False, max_new_tokens=max_new_tokens)
        answers += tokens
    return answers


@torch.no_grad()
def _forward(backbone: Any, prompt: list[int], answer: list[int]) -> Tensor:
    ids = torch.tensor([prompt + answer[:-1]])
    return backbone(ids, use_cache=False, logits_to_keep=len(answer)).logits[0]
