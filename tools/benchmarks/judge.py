"""What is measured about an answer, beside its time."""

from typing import Any

import torch
from torch import Tensor

from ...engine.decode.repetition import is_healthy
from ...engine.structure.schemas import satisfies
from ..chat import eos_ids
from .contenders import Case, Result, tower_weights


def pass_bytes(backbone: Any, weight_bytes: float) -> float:
    """The weights that a pass reads for one token, at `weight_bytes` each. Only the chosen experts count."""
    config, total, tower = backbone.config, 0.0, tower_weights(backbone)
    for name, weight in backbone.named_parameters():
        if weight in tower:
            continue
        if ".experts." in name:
            total += weight.numel() * weight_bytes * config.num_experts_per_tok / config.num_experts
        elif config.tie_word_embeddings or weight is not backbone.get_input_embeddings().weight:
            total += weight.numel() * weight_bytes
    return total


def answer_logits(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    """[len(answer), vocabulary]: what predicts each token of the answer, on the backend that `generate` uses."""
    ids, backend = prompt + answer[:-1], model.engine().backend
    with backend.running():
        states = torch.cat(list(backend.read(backend.kv_pool().open(ids, expected=len(ids)), ids)))
        return backend.logits(states[len(prompt) - 1 :, -1])


class Judge:
    def __init__(self, model: Any, scores: bool) -> None:
        self.model, self.scores = model, scores
        self._known: dict[tuple[int, ...], float] = {}

    def logprob(self, prompt: list[int], answer: list[int]) -> float:
        """The answer's total log-probability under the backbone."""
        ids = prompt + answer
        if tuple(ids) not in self._known:
            logprobs = answer_logits(self.model, prompt, answer).log_softmax(dim=-1)
            self._known[tuple(ids)] = float(logprobs[range(len(answer)), answer].sum())
        return self._known[tuple(ids)]

    def _valid(self, answer: list[int], schema: dict[str, Any]) -> bool:
        text = self.model.default_tokenizer().decode(answer[:-1], clean_up_tokenization_spaces=False)
        return satisfies(text.encode(), schema)

    def __call__(self, case: Case, result: Result, baseline: Result) -> dict[str, Any]:
        """Counts over the case's answers, so that they add up over cases."""
        answers, backbone = result.tokens, self.model.backbone
        parameters = backbone.num_parameters() - sum(weight.numel() for weight in tower_weights(backbone))
        finished = [answer for answer in answers if answer[-1] in eos_ids(self.model)]
        found = {
            "category": case.category,
            "answers": len(answers),
            "prompt_tokens": sum(map(len, case.prompts)),
            "tokens": sum(map(len, answers)),
            "seconds": result.seconds,
            "first_token": result.first_token,
            "seconds_in_c": result.in_c,
            "passes": result.passes,
            "denoising": result.denoising,
            "bytes_read": result.passes * pass_bytes(backbone, result.weight_bytes / parameters),
            "same": sum(a == b for a, b in zip(answers, baseline.tokens, strict=True)),
            "healthy": sum(map(is_healthy, answers)),
        }
        if case.pixels:
            found["tower"] = result.tower
        if self.scores:
            found["logprob"] = sum(map(self.logprob, case.prompts, answers))
        if case.schema is not None:
            valid = sum(self._valid(answer, case.schema) for answer in finished)
            found |= {"finished": len(finished), "valid": valid, "steered": result.steered}
        return found
