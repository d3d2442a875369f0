"""From logits to tokens, on the device, with one read by the host for any number of them.

Sampling is the Gumbel-max trick: add noise to the scores, and take the largest. The noise belongs to a position in the
text, so a draft and its verification share it. "The draft is what the backbone picks" then verifies sampled and greedy
decoding alike, and a seed gives the same text whatever was drafted.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.ops import argmax
from ..model.noise import gumbel_rows, noise_key
from .params import SamplingParams
from .processors import apply_cutoffs

LEAST_TEMPERATURE = 1e-30
"""A smaller one could round to zero in fp32."""


def not_finite() -> RuntimeError:
    return RuntimeError(
        "The model gave non-finite logits (NaN or infinity). Its weights are damaged, or they overflow in "
        "this dtype: try dtype=torch.bfloat16 or torch.float32."
    )


def confidence(scores: Tensor, tokens: Tensor, measure: str) -> Tensor:
    """How sure the scores [n, vocabulary] are of the picked tokens [n, 1], before the temperature and the cut-offs."""
    probabilities = scores.softmax(dim=1)
    if measure == "entropy":
        return -torch.special.entr(probabilities).sum(dim=1, keepdim=True)
    if measure == "margin":
        first, second = probabilities.topk(2).values.split(1, dim=1)
        return first - second
    return probabilities.gather(1, tokens)


class Pick(NamedTuple):
    """One row of a table of picks, as the host reads it."""

    choice: float  # the token, which fp32 holds exactly for any id under 2**24
    checksum: float  # the sum of the logits, which is finite only if they all are
    score: float  # the token's, after penalties and bans
    logprob: float  # the token's under the logits, if that was asked for
    confidence: float  # if that was asked for

    @property
    def token(self) -> int:
        """Raises if the pick is no good. One that is never used, as after a rejected draft, does no harm."""
        if not math.isfinite(self.checksum):
            raise not_finite()
        if not math.isfinite(self.score):
            raise ValueError(
                "No token has a finite score after suppress_tokens, min_new_tokens, the repetition limits, the "
                "structure and logits_processor. Relax one of them."
            )
        return int(self.choice)


def read_picks(tables: Sequence[Tensor]) -> list[list[Pick]]:
    """Bring tables from `Sampler.picks` to the host, in one read."""
    if not tables:
        return []
    joined = tables[0] if len(tables) == 1 else torch.cat(list(tables))
    picks = map(Pick._make, joined.tolist())
    return [list(islice(picks, len(table))) for table in tables]


class Sampler:
    """One sequence's way of picking tokens. A temperature of 0 is greedy.

    Its randomness depends only on `seed` and `stream`, which tells apart the sequences that share a seed. Each pick
    names the position whose noise it uses: for the exact methods that is the token's position in the answer.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        params: SamplingParams | None = None,
        seed: int = 0,
        stream: int = 0,
    ) -> None:
        self.params = params or SamplingParams()
        self.temperature = 0.0 if self.params.top_k == 1 else temperature
        self._asked_temperature = temperature
        self.key = noise_key(seed, stream)

    def forget(self) -> None:
        """The noise is no longer stored, so there is nothing to free."""

    def _add_noise(self, scores: Tensor, positions: Sequence[int]) -> Tensor:
        scaled = (scores - scores.amax(dim=1, keepdim=True)) / max(self.temperature, LEAST_TEMPERATURE)
        apply_cutoffs(scaled, self.params)
        return scaled + gumbel_rows(self.key, positions, scores.shape[1], scores.device)

    def reported_scores(self, scores: Tensor) -> Tensor:
        """The scores [n, vocabulary] as transformers reports them: when sampling, scaled and cut off."""
        if not self._asked_temperature:
            return scores
        scaled = scores / self._asked_temperature
        apply_cutoffs(scaled, self.params)
        return scaled

    def picks(
        self,
        logits: Tensor,
        scores: Tensor,
        positions: Sequence[int],
        logprobs: bool = False,
        measure: str | None = None,
    ) -> Tensor:
        """A table [n, 5] of `Pick`s. `scores` are the logits [n, vocabulary] after bans, at `positions`."""
        tokens = argmax(self._add_noise(scores, positions) if self.temperature else scores)
        score = scores.gather(1, tokens)
        logprob = logits.gather(1, tokens) - logits.logsumexp(dim=1, keepdim=True) if logprobs else score
        sureness = confidence(scores, tokens, measure) if measure else score
        return torch.cat([tokens.float(), logits.sum(dim=1, keepdim=True), score, logprob, sureness], dim=1)
