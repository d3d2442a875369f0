"""What a call returns of its finished sequences: their ids, their texts, and any recorded logits."""

import math

import torch
from torch import Tensor

from ..model.batch import upload
from ..structure.scaffold_guide import ScaffoldGuide
from .monitor import answers
from .options import Options
from .sequence import Sequence


def with_prompts(rows: list[Sequence], device: torch.device) -> Tensor:
    """The ids [rows, prompt + new] that a call returns."""
    return torch.cat([upload([row.shown for row in rows], device), answers(rows, device)], dim=1)


def recorded_steps(
    rows: list[Sequence], options: Options, vocab_size: int, device: torch.device
) -> dict[str, tuple[Tensor, ...]]:
    """The output's `logits` and `scores`, where they were asked for."""
    steps = {}
    if options.output_logits:
        steps["logits"] = _stack_records(rows, "logits", vocab_size, device)
    if options.output_scores:
        steps["scores"] = _stack_records(rows, "scores", vocab_size, device)
        if options.renormalize_logits:
            steps["scores"] = tuple(step.log_softmax(dim=1) for step in steps["scores"])
    return steps


def _stack_records(rows: list[Sequence], field: str, vocab_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """One field of the records, as [rows, vocabulary] for each step. Without a record, the token there is certain."""
    tokens = answers(rows, device).T  # [steps, rows]
    table = torch.full((*tokens.shape, vocab_size), -math.inf, dtype=torch.float32, device=device)
    table.scatter_(2, tokens[..., None], 0.0)
    for index, row in enumerate(rows):
        for step, record in enumerate(row.records):
            values = getattr(record, field)
            if values is not None:
                table[step, index] = values
    return table.unbind()


def answer_text(row: Sequence) -> str:
    """The answer, without its EOS."""
    tokens = row.tokens[:-1] if row.tokens and row.tokens[-1] in row.options.eos_token_id else row.tokens
    return row.options.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def slot_texts(row: Sequence) -> dict[str, str]:
    return row.guide.slots(len(row.tokens)) if isinstance(row.guide, ScaffoldGuide) else {}


def best_rows(candidates: list[Sequence], scores: list[float], options: Options) -> list[Sequence]:
    """The `num_return_sequences` best of each prompt's candidates."""
    rows = []
    for start in range(0, len(candidates), options.copies):
        best_first = sorted(range(start, start + options.copies), key=lambda index: -scores[index])
        rows += [candidates[index] for index in best_first[: options.num_return_sequences]]
    return rows
