"""What the report records about an answer: its counts and times, and how good it is."""

from typing import Any

import torch
from torch import Tensor

from ...engine.decode.repetition import is_healthy
from ...engine.structure.schemas import satisfies
from ..chat import eos_ids
from .contenders import Case, Result
from .sizes import decoder_parameters, pass_bytes


def answer_logits(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    """Return the logits [len(answer), vocabulary] that predict each token of the answer, on generate()'s backend."""
    ids = prompt + answer[:-1]
    backend = model.engine().backend
    with backend.running():
        cache = backend.kv_pool().open(ids, expected=len(ids))
        states = torch.cat(list(backend.read(cache, ids)))
        return backend.logits(states[len(prompt) - 1 :, -1])


class Judge:
    """Turns a result into a run of the report. A run holds counts and sums, so that runs can be added up."""

    def __init__(self, model: Any, with_logprobs: bool) -> None:
        self.model = model
        self.with_logprobs = with_logprobs
        self._logprobs: dict[tuple[int, ...], float] = {}  # Contenders often write the same answer.

    def __call__(self, case: Case, result: Result, baseline: Result) -> dict[str, Any]:
        answers = result.tokens
        backbone = self.model.backbone
        bytes_per_weight = result.weight_bytes / decoder_parameters(backbone)
        run = {
            "category": case.category,
            "answers": len(answers),
            "prompt_tokens": sum(map(len, case.prompts)),
            "tokens": sum(map(len, answers)),
            "seconds": result.seconds,
            "first_token": result.first_token,
            "seconds_in_c": result.seconds_in_c,
            "passes": result.passes,
            "denoising": result.denoising_passes,
            "bytes_read": result.passes * pass_bytes(backbone, bytes_per_weight),
            "same": self._count_same(result, baseline),
            "healthy": sum(map(is_healthy, answers)),
        }
        if case.pixels:
            run["tower"] = result.vision_seconds
        if self.with_logprobs:
            run["logprob"] = sum(map(self._logprob, case.prompts, answers))
        if case.schema is not None:
            finished = [answer for answer in answers if answer[-1] in eos_ids(self.model)]
            run["finished"] = len(finished)
            run["valid"] = sum(self._is_valid(answer, case.schema) for answer in finished)
            run["steered"] = result.steered
        return run

    def _count_same(self, result: Result, baseline: Result) -> int:
        """Count the answers that equal the baseline's: by their ids, or by their text where either lacks ids."""
        if result.text is None and baseline.text is None:
            return sum(answer == other for answer, other in zip(result.tokens, baseline.tokens, strict=True))
        return int(self._text(result) == self._text(baseline))

    def _text(self, result: Result) -> str:
        if result.text is not None:
            return result.text
        tokenizer = self.model.default_tokenizer()
        return tokenizer.decode(result.tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _logprob(self, prompt: list[int], answer: list[int]) -> float:
        """Return the answer's total log-probability under the backbone."""
        key = (*prompt, *answer)
        if key not in self._logprobs:
            logprobs = answer_logits(self.model, prompt, answer).log_softmax(dim=-1)
            self._logprobs[key] = float(logprobs[range(len(answer)), answer].sum())
        return self._logprobs[key]

    def _is_valid(self, answer: list[int], schema: dict[str, Any]) -> bool:
        text = self.model.default_tokenizer().decode(answer[:-1], clean_up_tokenization_spaces=False)
        return satisfies(text.encode(), schema)
