"""The contenders that run on a loaded model: our methods, and the backbone's own generate() in transformers."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ...engine.structure.answers import answer_grammar
from ...engine.structure.grammar import Grammar
from ...engine.structure.vocabulary import Vocabulary
from ..chat import answer_batch, eos_ids, pad_left
from .contenders import LOAD_OPTIONS, Case, Contender, Result, parse
from .models import forget_answers
from .passes import passes_contender
from .sizes import decoder_bytes

STATIC_CACHE_TOKENS = 768
"""The size of the cache that transformers compiles for."""


def torch_contender(model: Any, spec: str) -> Contender:
    name, options = parse(spec)
    for key in LOAD_OPTIONS:  # They have already chosen the model.
        options.pop(key, None)
    if name == "transformers":
        return Transformers(model, options)
    if name == "passes":
        return passes_contender(model, options)
    return Ours(model, name, options)


class Ours:
    """One of generate()'s methods, or rollouts()."""

    def __init__(self, model: Any, method: str, options: dict[str, Any]) -> None:
        self.model = model
        self.method = method
        self.options = options

    def __call__(self, case: Case) -> Result:
        model = self.model
        options: dict[str, Any] = {"max_new_tokens": case.max_new_tokens, "json_schema": case.schema}
        options |= {**case.pixels, **case.sampling, **self.options}
        if case.sampling:  # It repeats a greedy case's prompt.
            forget_answers(self.model, self.options.get("compile"), self.options.get("use_cache", True))
        result = Result()
        if self.method == "rollouts":
            output = model.rollouts(**pad_left(case.prompts), fork_at=case.fork_at, **options)
            result.end()
            result.tokens = _cut_after_eos(output.sequences[:1, len(case.prompts[0]) :], model)
        else:
            result.tokens, output = answer_batch(model, case.prompts, method=self.method, streamer=result, **options)
        stats = output.stats
        result.passes = stats["forward_passes"]
        result.denoising_passes = stats["denoising_steps"]
        result.steered = stats["steered"]
        result.vision_seconds = stats.get("tower_seconds", 0.0)
        # Only the native engine has a copy of its own. Any other path multiplies the backbone's tensors.
        is_packed = stats["path"] == "compiled"
        result.weight_bytes = model.get_memory_footprint() if is_packed else decoder_bytes(model.backbone)
        return result


class Transformers:
    """The backbone's own generate(). Under a schema it has the same grammar as ours, as a logits processor."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model = model
        self.options = dict(options)
        compiled = self.options.pop("compile", False)
        if compiled:
            self.options |= {"cache_implementation": "static", "max_cache_len": STATIC_CACHE_TOKENS}
        # On a GPU, generate() compiles the one-token step by itself. Elsewhere we do the same for it.
        self.compiles_itself = compiled and model.device.type == "cuda"
        self.forward = model.backbone.forward
        self.step = self.forward
        if compiled and not self.compiles_itself:
            self.step = torch.compile(self.forward, dynamic=False)

    def __call__(self, case: Case) -> Result:
        backbone = self.model.backbone
        device = self.model.device
        result = Result(weight_bytes=decoder_bytes(backbone))
        inputs = {name: torch.tensor(rows, device=device) for name, rows in pad_left(case.prompts).items()}
        inputs |= {name: tensor.to(device) for name, tensor in case.pixels.items()}
        options = case.sampling | self.options
        options.pop("seed", None)
        options["do_sample"] = bool(options.get("temperature"))
        processors = []
        if case.schema is not None:
            processors.append(_grammar_processor(self.model, case.schema))
        with ExitStack() as patches:
            if self.compiles_itself:  # It would trace a counter inside the forward, so a processor counts.
                processors.append(lambda ids, logits: _count_pass(result, logits))
            else:
                patches.enter_context(patch.object(backbone, "forward", self._counted_forward(result)))
            if case.pixels:
                patches.enter_context(_timing_vision(backbone, result))
            output = backbone.generate(
                **inputs, max_new_tokens=case.max_new_tokens, logits_processor=processors, **options
            ).cpu()
        result.end()
        result.tokens = _cut_after_eos(output[:, inputs["input_ids"].shape[1] :], self.model)
        return result

    def _counted_forward(self, result: Result) -> Callable[..., Any]:
        @wraps(self.forward)
        def forward(**inputs: Any) -> Any:
            is_step = inputs["input_ids"].shape[1] == 1
            output = self.step(**inputs) if is_step else self.forward(**inputs)
            _count_pass(result, output.logits)
            return output

        return forward


def _wait_for(tensor: Tensor) -> None:
    """Reading a value makes the host wait until an accelerator has computed it."""
    tensor.flatten()[0].item()


def _count_pass(result: Result, logits: Tensor) -> Tensor:
    if result.passes == 0:
        _wait_for(logits)
        result.saw_token()
    result.passes += 1
    return logits


def _timing_vision(backbone: Any, result: Result) -> Any:
    """Return a context in which the vision encoder's time is added to `result`."""
    encode = backbone.base_model.get_image_features

    @wraps(encode)
    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        output = encode(*args, **kwargs)
        _wait_for(output.pooler_output[0])
        result.vision_seconds += time.perf_counter() - started
        return output

    return patch.object(backbone.base_model, "get_image_features", timed)


def _cut_after_eos(new_tokens: Tensor, model: Any) -> list[list[int]]:
    eos = eos_ids(model)
    rows = []
    for row in new_tokens.tolist():
        ends = [position + 1 for position, token in enumerate(row) if token in eos]
        rows.append(row[: ends[0]] if ends else row)
    return rows


def _grammar_processor(model: Any, schema: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor]:
    vocabulary = Vocabulary.of(model.default_tokenizer(), model.limits.vocab_size, tuple(eos_ids(model)))
    grammar = Grammar(vocabulary, answer_grammar(schema), is_json=True)
    has_picked = False

    def process(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal has_picked
        if has_picked:
            grammar.matcher.consume_token(int(ids[0, -1]))
        has_picked = True
        return scores.masked_fill(grammar.forbidden().to(scores.device), -math.inf)

    return process
