"""Measuring how well a denoiser drafts answers that it is not trained on, and how well the context drafts them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

import torch

from ...engine.drafters.history import TOP_TOKENS, History
from ...engine.drafters.memory import Memory
from ...engine.model.batch import MASK
from .batches import Canvas, collate
from .example import Example
from .objective import Objective
from .traces import Trace, Traces

DRAFT = 6  # tokens
GROUP = 32  # So many examples have their traces in memory together.


@torch.no_grad()
def evaluate(objective: Objective, examples: list[Example], traces: Traces) -> dict[str, float]:
    """Go through the answers as decoding would, with one line of DRAFT guesses in each pass.

    Returns the mean loss and the tokens per pass, or nothing if there are no examples.
    """
    if not examples:
        return {}
    by_key = {example.key: example for example in examples}

    @lru_cache(GROUP)
    def load(key: str) -> Trace:
        return traces.load(by_key[key])

    anchors = {example.key: example.start for example in examples}  # how far each unfinished answer has got
    total_loss = 0.0
    passes = 0
    while anchors:
        group = [by_key[key] for key in islice(anchors, GROUP)]
        items = [(example, [_draft_after(example, anchors[example.key])]) for example in group]
        batch = collate(items, lambda example: load(example.key), objective.denoiser)
        loss, hits = objective(batch)
        total_loss += float(loss) * len(group)
        passes += len(group)
        for example, accepted in zip(group, _accepted_lengths(batch.depths.tolist(), hits.tolist()), strict=True):
            anchors[example.key] += 1 + accepted
            if anchors[example.key] >= len(example.ids) - 2:
                del anchors[example.key]
    return {"loss": round(total_loss / passes, 4), "tokens_per_pass": _tokens_per_pass(examples, passes)}


def context_tokens_per_pass(examples: list[Example], traces: Traces) -> float:
    """Count passes as `evaluate` does, for the context drafter. Its memory starts empty, and lasts for all answers."""
    memory = Memory()
    passes = sum(_context_passes(example, traces.load(example), History(memory)) for example in examples)
    return _tokens_per_pass(examples, passes)


def comparison(scores: dict[str, float]) -> str:
    """Say how the adapter compares with the context drafter, which needs no training."""
    if not scores:
        return "There were too few answers to hold any out, so the adapter was not compared with the context drafter."
    adapter = scores["tokens_per_pass"]
    context = scores["context_tokens_per_pass"]
    figures = (
        f"On the held-out answers, with one line of {DRAFT} guesses in each pass, the adapter makes {adapter:.2f} "
        f"tokens per pass, and the context drafter {context:.2f}."
    )
    if adapter > context:
        return figures
    # Beside a large backbone the two share a tree, so only a timing can tell whether the adapter pays.
    return f"{figures} Alone, the adapter is no gain so far. Time it against --drafter context, or train for longer."


def _tokens_per_pass(examples: list[Example], passes: int) -> float:
    return round(sum(len(example.answer) - 1 for example in examples) / passes, 3)


def _context_passes(example: Example, trace: Trace, history: History) -> int:
    """Go through one answer. The trace stands in for the passes, as it has the backbone's best tokens throughout."""
    top_ids = trace["top_ids"][:, :TOP_TOKENS].tolist()
    top_logprobs = trace["top_logprobs"][:, :TOP_TOKENS].tolist()
    answer = example.answer
    answer_text = example.text[example.start + 1 :]
    history.catch_up(example.ids[: example.start + 2])
    settled = 1  # The prompt's own pass gives the first token.
    passes = 0
    while settled < len(answer):
        rows: dict[str, Sequence[float]] = {}  # as `Backend.best` has them, for each branch that the pass gets to
        for index in range(settled, min(settled + DRAFT + 1, len(answer))):
            branch = answer_text[settled:index]
            rows[branch] = [0.0, *top_ids[index], *top_logprobs[index]]
            confidences = history.guess(branch)
            if not confidences or max(confidences, key=confidences.__getitem__) != top_ids[index][0]:
                break
        history.learn(rows, answer[settled : settled + len(rows)])
        settled += len(rows)
        passes += 1
    return passes


def _draft_after(example: Example, anchor: int) -> Canvas:
    return Canvas(anchor, [example.ids[anchor + 1]] + [MASK] * DRAFT, is_draft=True)


def _accepted_lengths(depths: list[int], hits: list[bool]) -> list[int]:
    """Count each draft's guesses up to its first miss. A draft starts wherever the depth is 0."""
    lengths = []
    for depth, hit in zip(depths, hits, strict=True):
        if depth == 0:
            lengths.append(0)
        if hit and lengths[-1] == depth:
            lengths[-1] += 1
    return lengths
