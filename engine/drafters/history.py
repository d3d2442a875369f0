"""The context drafter's guesses for one sequence, and how far each can be trusted.

A text is a string with one character for each token. A *branch* is the text of some drafted tokens.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ..model.cues import as_text
from .judging import Noise
from .memory import ENDING_LENGTHS, SHORT_LENGTHS, Memory, Probabilities, likeliest, weighted_sum

TOP_TOKENS = 6
"""This many of the backbone's best tokens are remembered from each row of a pass."""
SETTLED_WEIGHT = 0.3
"""The weight of the token that did follow, beside the backbone's probabilities."""
COMMON_TOKENS = 12
"""This many of the answer's commonest tokens are guessed after a token that the memory does not know."""
COUNTED_TOKENS = 128
"""Whenever twice this many tokens have been counted, only the commoner half is kept."""
LEARNING_RATE = 0.04
MIN_SOURCE_WEIGHT = 0.01
MAX_TOTAL_CONFIDENCE = 0.99

Situation = tuple[bool, bool, int, int]
"""Whether the text is sampled, whether a trained drafter has guessed, and how many of ENDING_LENGTHS matched in the
text and in the memory. It is a plain tuple because one is made for every node of every draft."""


class _Hints(NamedTuple):
    """What the last pass suggests for the token after the settled ones, though it had no row for that token."""

    after_rejected: Probabilities
    runners_up: Probabilities


_NO_HINTS = _Hints({}, {})


def _probabilities_of(best: Sequence[float], settled_token: int | None = None) -> Probabilities:
    """Turn a row of `Backend.best` into probabilities, and mix in the token that was settled after it, if any."""
    count = len(best) // 2
    top_logit = best[1 + count]
    odds = [math.exp(logit - top_logit) for logit in best[1 + count :]]
    scale = (1 if settled_token is None else 1 - SETTLED_WEIGHT) / sum(odds)
    probabilities = {int(token): token_odds * scale for token, token_odds in zip(best[1:], odds, strict=False)}
    if settled_token is not None:
        probabilities[settled_token] = probabilities.get(settled_token, 0) + SETTLED_WEIGHT
    return probabilities


@cache
def _initial_weights(situation: Situation) -> tuple[float, ...]:
    """Weigh the sources before any fitting: the longer match counts for more, and a trained drafter for most.

    The constants are about where the fitting ends up on SmolLM2-360M's chat. An answer is too short to get there.
    """
    _, has_trained_guesses, text_matches, memory_matches = situation
    text_strength = text_matches**2
    memory_strength = memory_matches**2
    scale = 0.3 if has_trained_guesses else 1
    copy = 0.85 * text_strength / (text_strength + 8 * memory_strength + 1) * scale
    longest_ending = 0.7 * memory_strength / (max(text_strength, memory_strength) + 0.3) * scale
    last_token = 0.15 * scale
    after_rejected = (0.2 if memory_matches else 0.33) * scale
    runners_up = 0.08 * scale
    common = 0.3
    trained = 0.95 - copy - longest_ending
    return copy, longest_ending, last_token, after_rejected, runners_up, common, trained


class History:
    """One sequence's text, and the memory that it draws on.

    A token's confidence is a weighted sum over these sources:

    1. the token that followed the longest match in this text;
    2. the memory of the longest known ending;
    3. the memory of the last token alone;
    4. what the backbone ranked first after a rejected guess for the last token, which often fits the right one too;
    5. the runners-up for the last token, which often come one token later, as a noun does after an adjective;
    6. where the memory and a trained drafter have nothing, the tokens that the backbone has favoured in this answer;
    7. a trained drafter's confidences.

    The weights are fitted to the settled tokens by least squares, for each situation, so that the sum is a probability.
    When sampling, the sum is then judged by the noise.
    """

    def __init__(self, memory: Memory, sampled: bool = False) -> None:
        self.memory = memory
        self.sampled = sampled
        self.trained_guesses: dict[str, Probabilities] = {}  # for each branch of the current draft
        self._ending = ""
        self._length = 0
        self._followers: dict[str, int] = {}  # the token that last followed each ending in this text
        self._hints = _NO_HINTS
        self._counts: dict[int, float] = {}  # for each token, the sum of its probabilities in all rows so far
        self._common: Probabilities | None = None  # found from the counts, at most once in a round

    def catch_up(self, context: list[int]) -> None:
        """Take in the tokens of `context` that came without the backbone's ranking, such as the prompt's."""
        for token in context[self._length :]:
            self._append(token)

    def guess(self, branch: str, noise: Noise | None = None) -> Probabilities:
        """Return the confidences for the token that follows the text and `branch`."""
        confidences = self._mix(*self._sources(branch, noise))
        return noise.judge(confidences, len(branch)) if noise else confidences

    def learn(self, rows: Mapping[str, Sequence[float]], settled: list[int], noise: Noise | None = None) -> None:
        """Learn from a verified draft. `rows` has `Backend.best` for each branch, and under "" for the root."""
        text = as_text(settled)
        # A guide may have forced further tokens, which have no rows.
        verified = [(text[:length], token) for length, token in enumerate(settled) if text[:length] in rows]
        for branch, token in verified:
            self._fit_weights(branch, token, noise)
        near_misses = self._remember_rejected(rows, text)
        probabilities: Probabilities = {}
        for branch, token in verified:
            probabilities = _probabilities_of(rows[branch], token)
            self.memory.remember(self._ending, probabilities)
            self._count(probabilities)
            self._append(token)
        after_rejected = weighted_sum(near_misses, [1 / len(near_misses) for _ in near_misses])
        after_rejected.pop(settled[-1], None)
        runners_up = {token: 1 / TOP_TOKENS for token in probabilities if token != settled[-1]}
        self._hints = _Hints(after_rejected, runners_up)

    def _remember_rejected(self, rows: Mapping[str, Sequence[float]], settled_text: str) -> list[Probabilities]:
        """Remember what follows the last tokens of each rejected branch, which its row tells all the same.

        Returns the rows of the branches that went wrong only at the last settled token.
        """
        near_misses = []
        for branch, best in rows.items():
            if not settled_text.startswith(branch):
                probabilities = _probabilities_of(best)
                self.memory.remember(self._ending + branch, probabilities, SHORT_LENGTHS)
                self._count(probabilities)
                if branch[:-1] == settled_text[:-1]:
                    near_misses.append(probabilities)
        return near_misses

    def _count(self, probabilities: Probabilities) -> None:
        counts = self._counts
        for token, probability in probabilities.items():
            counts[token] = counts.get(token, 0) + probability
        if len(counts) > 2 * COUNTED_TOKENS:
            self._counts = likeliest(counts, COUNTED_TOKENS)
        self._common = None

    def _common_tokens(self) -> Probabilities:
        if self._common is None:
            counts = likeliest(self._counts, COMMON_TOKENS)
            total = sum(counts.values())
            self._common = {token: count / total for token, count in counts.items()}
        return self._common

    def _fit_weights(self, branch: str, settled_token: int, noise: Noise | None) -> None:
        """Take one gradient step on the squared error of the guess after `branch`."""
        situation, sources = self._sources(branch, noise)
        confidences = self._mix(situation, sources)
        if noise:
            confidences = noise.judge(confidences, len(branch))
        weights = []
        for source, weight in zip(sources, self._weights(situation), strict=True):
            expected = sum(probability * confidences[token] for token, probability in source.items())
            error = source.get(settled_token, 0) - expected
            weights.append(max(weight + LEARNING_RATE * error, MIN_SOURCE_WEIGHT))
        # If two threads do this at once, one small step is lost, which does no harm.
        self.memory.source_weights[situation] = tuple(weights)

    def _append(self, token: int) -> None:
        for length in ENDING_LENGTHS:
            self._followers[self._ending[-length:]] = token
        self._ending = self._ending[1 - ENDING_LENGTHS[-1] :] + chr(token)
        self._length += 1
        self._hints = _NO_HINTS
        self.trained_guesses = {}

    def _sources(self, branch: str, noise: Noise | None) -> tuple[Situation, tuple[Probabilities, ...]]:
        text = self._ending + branch
        text_matches = 0
        copy = {}
        for length in ENDING_LENGTHS:
            follower = self._followers.get(text[-length:])
            if follower is None:
                break
            text_matches += 1
            copy = {follower: 1.0}
        recalled = self.memory.recall(text)
        longest_ending = recalled[-1] if recalled else {}
        last_token = recalled[0] if len(recalled) > 1 else {}
        hints = _NO_HINTS if branch else self._hints
        trained = self.trained_guesses.get(branch, {})
        if noise:  # a trained drafter has judged its guesses already, and the noise must count only once
            trained = noise.undo(trained, len(branch))
        # Deeper in a tree, so vague a guess would not pay for its row.
        common = {} if branch or recalled or trained else self._common_tokens()
        situation = self.sampled, bool(trained), text_matches, len(recalled)
        return situation, (copy, longest_ending, last_token, *hints, common, trained)

    def _weights(self, situation: Situation) -> tuple[float, ...]:
        return self.memory.source_weights.get(situation) or _initial_weights(situation)

    def _mix(self, situation: Situation, sources: tuple[Probabilities, ...]) -> Probabilities:
        confidences = weighted_sum(sources, self._weights(situation))
        total = sum(confidences.values())
        if total <= MAX_TOTAL_CONFIDENCE:
            return confidences
        return {token: confidence * MAX_TOTAL_CONFIDENCE / total for token, confidence in confidences.items()}
