"""Finding and discouraging repetition, in texts that may have open canvas positions."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby

import torch
from torch import Tensor

from ..model.batch import MASK, upload

LONGEST_HEALTHY_RUN = 8
HEALTH_NGRAM = 4
LEAST_DISTINCT_SHARE = 0.8


def count_tokens(tokens: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids that occur, and how often each does, in fp32. Open positions and embeddings are left out."""
    counts = Counter(token for token in tokens if token >= 0)
    return upload(list(counts), device), upload(list(counts.values()), device, "float32")


def penalise(logits: Tensor, history: Sequence[int], penalty: float, cap: int) -> None:
    """In place, divide positive and multiply negative logits by `penalty ** min(the token's count, cap)`."""
    ids, counts = count_tokens(history, logits.device)
    factors = torch.pow(penalty, counts.clamp_max_(min(cap, len(history))))
    seen = logits[:, ids]
    logits[:, ids] = torch.where(seen < 0, seen * factors, seen / factors)


def repeated_ngrams(text: list[int], position: int, size: int, window: int | None) -> set[int]:
    """The tokens that, at the open `position`, would make two whole n-grams equal.

    The position may be anywhere in its n-gram, and both n-grams may contain it.
    """
    low = 0 if window is None else max(0, position - window)
    high = len(text) if window is None else min(len(text), position + window + 1)
    banned = set()
    for start in range(max(0, position - size + 1), min(position, len(text) - size) + 1):
        gram = text[start : start + size]
        if gram.count(MASK) > 1:
            continue
        gap = position - start
        # One known token of the n-gram dismisses most rivals in a single comparison.
        anchor = 1 if gap == 0 else 0
        for rival_start in range(low, high - size + 1):
            token = text[rival_start + gap]
            if token == MASK or (size > 1 and text[rival_start + anchor] not in (gram[anchor], MASK)):
                continue
            rival = [token if index == position else text[index] for index in range(rival_start, rival_start + size)]
            if rival == [*gram[:gap], token, *gram[gap + 1 :]]:
                banned.add(token)
    return banned


def overused(tokens: list[int], position: int, limit: int, window: int | None, exempt: Collection[int]) -> set[int]:
    """The tokens already used `limit` times within `window` of `position`. The `exempt` positions don't count."""
    reach = len(tokens) if window is None else window
    nearby = range(max(0, position - reach), min(len(tokens), position + reach + 1))
    counts = Counter(tokens[index] for index in nearby if index not in exempt)
    return {token for token, count in counts.items() if count >= limit and token != MASK}


def is_healthy(tokens: Sequence[int]) -> bool:
    """Whether a text is free of long runs of one token, and most of its n-grams are distinct."""
    if any(len(list(run)) > LONGEST_HEALTHY_RUN for _, run in groupby(tokens)):
        return False
    grams = [tuple(tokens[start : start + HEALTH_NGRAM]) for start in range(len(tokens) - HEALTH_NGRAM + 1)]
    return len(set(grams)) >= LEAST_DISTINCT_SHARE * len(grams)
