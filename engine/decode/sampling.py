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

from ..backends.base import Backend, RowSampler
from ..backends.ops import argmax
from ..model.batch import upload
from ..model.noise import gumbel_rows, noise_key
from ..spelling import keyword
from .params import SamplingParams
from .processors import apply_cutoffs

LEAST_TEMPERATURE = 1e-30
GREATEST_TEMPERATURE = 1e30
"""Beyond these, a temperature could round to zero or to infinity in fp32."""


def not_finite() -> RuntimeError:
    return RuntimeError(
        "The model gave non-finite logits (NaN or infinity). Its weights are damaged, or they overflow in "
        f"this dtype: try {keyword('dtype', torch.bfloat16)} or torch.float32."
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
        self.temperature = 0.0
        if temperature and self.params.top_k != 1:
            self.temperature = min(max(temperature, LEAST_TEMPERATURE), GREATEST_TEMPERATURE)
        self._asked_temperature = temperature
        self.key = noise_key(seed, stream)
        self._sample_rows: RowSampler | None = None

    def run_on(self, backend: Backend | None) -> None:
        """Sample in the backend's own way from now on, if it has one, and otherwise in torch."""
        self._sample_rows = None
        if backend and self.temperature:
            self._sample_rows = backend.sampler(self.key, self.temperature, self.params.cutoffs)

    def _choose(self, scores: Tensor, positions: Sequence[int]) -> Tensor:
        """Return the tokens [n, 1]."""
        if not self.temperature:
            return argmax(scores)
        scaled = (scores - scores.amax(dim=1, keepdim=True)) / self.temperature
        apply_cutoffs(scaled, self.params)
        return argmax(scaled + gumbel_rows(self.key, positions, scores.shape[1], scores.device))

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
        if self._sample_rows:
            _, choices, score = upload(self._sample_rows(scores, positions), scores.device, "float32").split(1, dim=1)
            tokens = choices.long()
        else:
            tokens = self._choose(scores, positions)
            score = scores.gather(1, tokens)
        logprob = logits.gather(1, tokens) - logits.logsumexp(dim=1, keepdim=True) if logprobs else score
        sureness = confidence(scores, tokens, measure) if measure else score
        return torch.cat([tokens.float(), logits.sum(dim=1, keepdim=True), score, logprob, sureness], dim=1)

    def pick(self, logits: Tensor, scores: Tensor, position: int, logprobs: bool = False) -> Pick:
        """Pick from a single row, and read the result. That takes no torch operation if the scores are the logits."""
        if self._sample_rows and scores is logits and not logprobs:
            ((checksum, token, score),) = self._sample_rows(scores, [position])
            return Pick(token, checksum, score, score, score)
        return read_picks([self.picks(logits, scores, [position], logprobs)])[0][0]
