"""Cut-offs narrow the tokens that sampling may draw. They keep the same tokens as transformers' do.

Each takes scores [rows, vocabulary] that the temperature has scaled, and sets those that it drops to minus infinity, in
place. None of them makes the host wait for an accelerator.
"""

import math

import numpy as np
import torch
from torch import Tensor


def top_k(scores: Tensor, count: int) -> None:
    if count < scores.shape[1]:
        scores.masked_fill_(scores < scores.topk(count).values[:, -1:], -math.inf)


def top_p(scores: Tensor, mass: float) -> None:
    """Drop the unlikeliest tokens for as long as their probabilities add up to at most `1 - mass`. The best stays."""
    rising = torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values
    dropped = (rising.softmax(dim=1).cumsum(dim=1)[:, :-1] <= 1 - mass).sum(dim=1, keepdim=True)
    scores.masked_fill_(scores < rising.gather(1, dropped), -math.inf)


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


def epsilon(scores: Tensor, least: float | Tensor) -> None:
    """Drop the tokens whose probability is below `least`. The best stays."""
    unlikely = scores.softmax(dim=1) < least
    scores.masked_fill_(unlikely & (scores < scores.amax(dim=1, keepdim=True)), -math.inf)


def eta(scores: Tensor, least: float) -> None:
    """Cut off as `epsilon` does, but lower where the entropy is high."""
    entropy = torch.special.entr(scores.softmax(dim=1)).sum(dim=1, keepdim=True)
    epsilon(scores, (math.sqrt(least) * (-entropy).exp()).clamp_max(least))
