"""What the sampling options do to scores [rows, vocabulary]. Each option has a function of its name.

`params.Stage` says how a function is called. None of them makes the host wait for an accelerator.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.batch import upload
from .params import SAMPLING_OPTIONS, SamplingParams, Stage
from .repetition import count_tokens, overused, penalise, repeated_ngrams


class Text(NamedTuple):
    """The text around a pick, which penalties and bans look at."""

    prompt: list[int]  # ids, and the names of embeddings
    prompt_ids: list[int]  # with the padding token for each embedding
    answer: list[int]
    canvas: list[int]  # follows the answer, with MASK at its open positions
    forced_positions: Collection[int]  # where in the answer a structure left no choice
    block_start: int  # the length of the answer when the canvas's block began
    prefix_window: int | None


def apply_penalties(scores: Tensor, params: SamplingParams, text: Text) -> None:
    for name in params.penalties:
        _FUNCTIONS[name](scores, params, text)


def apply_biases(scores: Tensor, params: SamplingParams) -> None:
    for name, value in params.biases.items():
        _FUNCTIONS[name](scores, value)


def banned_tokens(params: SamplingParams, text: Text, canvas_position: int) -> set[int]:
    banned: set[int] = set()
    for name in params.bans:
        banned |= _FUNCTIONS[name](params, text, canvas_position)
    return banned


def apply_cutoffs(scores: Tensor, params: SamplingParams) -> None:
    for name, value in params.cutoffs.items():
        _FUNCTIONS[name](scores, value)


def last(tokens: list[int], count: int | None) -> list[int]:
    """The last `count` tokens: none for 0, and all for None."""
    return tokens if count is None else tokens[max(0, len(tokens) - count) :]


# Penalties


def repetition_penalty(scores: Tensor, params: SamplingParams, text: Text) -> None:
    """As in the published sampler, `prefix_window` also limits how much of the text before the block counts."""
    context = text.prompt + last(text.answer[: text.block_start], text.prefix_window)
    history = last(context, text.prefix_window) + text.answer[text.block_start :]
    counted = last(history, params.repetition_window) + text.canvas
    penalise(scores, counted, params.repetition_penalty, params.repetition_penalty_cap)


def frequency_penalty(scores: Tensor, params: SamplingParams, text: Text) -> None:
    ids, counts = count_tokens(text.answer + text.canvas, scores.device)
    scores[:, ids] -= params.frequency_penalty * counts


def presence_penalty(scores: Tensor, params: SamplingParams, text: Text) -> None:
    ids, _ = count_tokens(text.answer + text.canvas, scores.device)
    scores[:, ids] -= params.presence_penalty


# Biases


def logit_bias(scores: Tensor, pairs: tuple[tuple[int, float], ...]) -> None:
    tokens, biases = zip(*pairs, strict=True)
    rows = upload([biases], scores.device, "float32").expand(len(scores), -1)
    scores.index_add_(1, upload(tokens, scores.device), rows)


def suppress_tokens(scores: Tensor, tokens: Collection[int]) -> None:
    if tokens:
        scores.index_fill_(-1, upload(list(tokens), scores.device), -math.inf)


# Bans


def no_repeat_ngram_size(params: SamplingParams, text: Text, canvas_position: int) -> set[int]:
    before = text.prompt_ids + text.answer
    position = len(before) + canvas_position
    return repeated_ngrams(before + text.canvas, position, params.no_repeat_ngram_size, params.repetition_window)


def max_repeat(params: SamplingParams, text: Text, canvas_position: int) -> set[int]:
    assert params.max_repeat
    position = len(text.answer) + canvas_position
    tokens = text.answer + text.canvas
    return overused(tokens, position, params.max_repeat, params.repetition_window, text.forced_positions)


# Cut-offs, which keep the same tokens as transformers' do


def top_k(scores: Tensor, count: int) -> None:
    if count < scores.shape[1]:
        scores.masked_fill_(scores < scores.topk(count).values[:, -1:], -math.inf)


def top_p(scores: Tensor, mass: float) -> None:
    """Drop the unlikeliest tokens for as long as their probabilities add up to at most `1 - mass`. The best stays.

    Where the cut falls among equal scores, the tokens with the lowest ids go.
    """
    rising = torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values
    dropped = (rising.softmax(dim=1).cumsum(dim=1)[:, :-1] <= 1 - mass).sum(dim=1, keepdim=True)
    edge = rising.gather(1, dropped)
    is_below = scores < edge
    is_at_edge = scores == edge
    dropped_at_edge = dropped - is_below.sum(dim=1, keepdim=True)
    scores.masked_fill_(is_below | (is_at_edge & (is_at_edge.cumsum(dim=1) <= dropped_at_edge)), -math.inf)


def min_p(scores: Tensor, share: float) -> None:
    probabilities = scores.softmax(dim=1)
    scores.masked_fill_(probabilities < share * probabilities.amax(dim=1, keepdim=True), -math.inf)


def typical_p(scores: Tensor, mass: float) -> None:
    """Keep the tokens whose surprisal is nearest to the entropy, until their probabilities add up to `mass`."""
    logprobs = scores.log_softmax(dim=1)
    entropy = -(logprobs * logprobs.exp()).nansum(dim=1, keepdim=True)
    distances = (-logprobs - entropy).abs()
    rising, order = distances.sort(dim=1)
    last_kept = (scores.gather(1, order).softmax(dim=1).cumsum(dim=1)[:, :-1] < mass).sum(dim=1, keepdim=True)
    scores.masked_fill_(distances > rising.gather(1, last_kept), -math.inf)


def epsilon_cutoff(scores: Tensor, least: float | Tensor) -> None:
    """Drop the tokens whose probability is below `least`. The best stays."""
    unlikely = scores.softmax(dim=1) < least
    scores.masked_fill_(unlikely & (scores < scores.amax(dim=1, keepdim=True)), -math.inf)


def eta_cutoff(scores: Tensor, least: float) -> None:
    """Cut off as `epsilon_cutoff` does, but lower where the entropy is high."""
    entropy = torch.special.entr(scores.softmax(dim=1)).sum(dim=1, keepdim=True)
    epsilon_cutoff(scores, (math.sqrt(least) * (-entropy).exp()).clamp_max(least))


_FUNCTIONS = {name: globals()[name] for name, option in SAMPLING_OPTIONS.items() if option.stage is not Stage.SETTING}
"""An option without a function fails here, on import, so none can be skipped silently."""
