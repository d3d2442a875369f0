"""Measuring how well a denoiser drafts answers that it is not trained on."""

from functools import lru_cache
from itertools import islice

import torch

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
    tokens = sum(len(example.answer) - 1 for example in examples)
    return {"loss": round(total_loss / passes, 4), "tokens_per_pass": round(tokens / passes, 3)}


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
