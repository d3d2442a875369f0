"""How the sampling noise, which is known before a draft is made, changes the confidence in a guess.

Verifying picks the token whose logit plus noise is largest. A drafter that knew the logits would know the winner. It
knows them only roughly, so the noise counts for less than it does in the pick, and the tokens that the drafter has not
listed may win too. The constants were fitted by likelihood to SmolLM2-135M's chat, at temperatures from 0.3 to 1.3.
`csrc/judging.h` does the same.
"""

import math
from typing import NamedTuple

from ..model.noise import draw_at, gumbel
from .memory import Probabilities

NOISE_WEIGHT = 0.66
"""A guess's log-odds gain its noise times this, times the level."""
MAX_LEVEL = 3.0
"""A higher level would only risk an overflow, since no guess holds there anyway."""

SHORTLIST = 16
"""So many of a denoiser's likeliest tokens are judged by their noise."""
LISTED_POWER = 0.87
UNLISTED_POWER = 0.66
"""A denoiser is too sure of sampled text. So its probabilities, and their remainder, are raised to these powers."""


class Noise(NamedTuple):
    """The noise that will decide a draft's tokens."""

    key: int
    position: int  # of the first drafted token
    level: float  # the temperature, less what the cut-offs take from its effect

    def judge(self, probabilities: Probabilities, depth: int) -> Probabilities:
        """Turn probabilities for the token after `depth` drafted ones into confidences that know its noise."""
        return self._shift_odds(probabilities, depth, 1)

    def undo(self, confidences: Probabilities, depth: int) -> Probabilities:
        """Return the probabilities that `judge` would turn into these confidences."""
        return self._shift_odds(confidences, depth, -1)

    def judge_shortlist(self, probabilities: Probabilities, depth: int) -> Probabilities:
        """Judge a denoiser's likeliest tokens."""
        odds = {token: probability**LISTED_POWER for token, probability in probabilities.items()}
        return self.judge(_normalise(odds, _remainder(probabilities) ** UNLISTED_POWER), depth)

    def _shift_odds(self, probabilities: Probabilities, depth: int, direction: int) -> Probabilities:
        if not probabilities:
            return probabilities
        draw = draw_at(self.key, self.position + depth)
        weight = direction * NOISE_WEIGHT * self.level
        odds = {
            token: probability * math.exp(weight * gumbel(draw, token)) for token, probability in probabilities.items()
        }
        # The unlisted tokens are many, so one of them is likely to have large noise.
        return _normalise(odds, _remainder(probabilities) * math.exp(direction * self.level**2))


def _remainder(probabilities: Probabilities) -> float:
    return max(1 - sum(probabilities.values()), 0.0)


def _normalise(odds: Probabilities, unlisted_odds: float) -> Probabilities:
    total = sum(odds.values()) + unlisted_odds
    return {token: token_odds / total for token, token_odds in odds.items()}
