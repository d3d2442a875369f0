"""The sampling options. Each is one field of `SamplingParams`, which says how it is checked and at which stage it acts.

The rest is derived from those fields: the keywords of generate(), the command line's flags, the order in which the
options apply, and whether a pick can take the fast path. To add an option, add a field here, and a function of the same
name in processors.py. A cut-off then runs in torch, unless the native engine's `sample.c` has one of that name too.
This module does not import torch, so that the command line can show its help at once.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from ..checks import integer, number, token_ids

MAX_PENALTY = 2.0
"""The range of `frequency_penalty` and `presence_penalty` in OpenAI's API, in both directions."""

MAX_BIAS = 100.0
"""The range of a `logit_bias` in OpenAI's API, in both directions."""

TOP_P_POWER = 1.4
MIN_P_POWER = 2.3
"""These were fitted together with the constants in `drafters/judging.py`."""


class Stage(Enum):
    """When an option acts, and how its function in processors.py is called. The stages apply in this order."""

    PENALTY = auto()  # function(scores, params, text) changes the scores in place
    BIAS = auto()  # function(scores, value) changes them in place, in the same way at every position
    BAN = auto()  # function(params, text, canvas position) returns the tokens that may not stand there
    CUTOFF = auto()  # function(scores, value) narrows them in place, after the temperature, and only when sampling
    SETTING = auto()  # it has no function, since another option's reads it


Check = Callable[[str, Any, int], Any]
"""From an option's name, a caller's value and the vocabulary's size to the value in its plain form. It may raise."""


class SamplingOption(NamedTuple):
    """An option's declaration. At its `default` it does nothing."""

    default: Any
    kind: type  # of the value that a caller gives
    help: str
    check: Check
    stage: Stage

    @property
    def is_cutoff(self) -> bool:
        return self.stage is Stage.CUTOFF


def _option(default: Any, kind: type, help: str, check: Check, stage: Stage) -> Any:
    return field(default=default, metadata={"option": SamplingOption(default, kind, help, check, stage)})


def _integer_from(low: int) -> Check:
    return lambda name, value, vocab_size: integer(name, value, low)


def _number_in(low: float, high: float, *, above: bool = False, below: bool = False) -> Check:
    return lambda name, value, vocab_size: number(name, value, low, high, above, below)


def _check_suppressed(name: str, value: Any, vocab_size: int) -> tuple[int, ...]:
    tokens = token_ids(name, value, vocab_size)
    if len(set(tokens)) == vocab_size:
        raise ValueError(f"{name} covers the whole vocabulary. Leave some out.")
    return tokens


def _check_biases(name: str, value: Any, vocab_size: int) -> tuple[tuple[int, float], ...]:
    """JSON has only strings as keys, so an id may be written as one."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict from token ids to numbers, not {value!r}.")
    pairs = []
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else key
        pairs.append((integer(f"{name}'s ids", token, 0, vocab_size - 1), number(name, bias, -MAX_BIAS, MAX_BIAS)))
    return tuple(pairs)


@dataclass(frozen=True)
class SamplingParams:
    """What shapes the choice of a token, beside the temperature. Within a stage, options apply in the fields' order."""

    repetition_penalty: float = _option(
        1.0,
        float,
        "Divides the positive logits of tokens that the prompt or the answer has, and multiplies their negative ones.",
        _number_in(0, math.inf, above=True),
        Stage.PENALTY,
    )
    repetition_penalty_cap: int = _option(
        1,
        int,
        "The repetition penalty is raised to the power of a token's count, up to this.",
        _integer_from(1),
        Stage.SETTING,
    )
    repetition_window: int | None = _option(
        None,
        int,
        "How many tokens the repetition penalty and the two limits on repeats look back.",
        _integer_from(0),
        Stage.SETTING,
    )
    frequency_penalty: float = _option(
        0.0,
        float,
        "Subtracted from a token's logit for each time that the answer has it.",
        _number_in(-MAX_PENALTY, MAX_PENALTY),
        Stage.PENALTY,
    )
    presence_penalty: float = _option(
        0.0,
        float,
        "Subtracted once from the logit of each token that the answer has.",
        _number_in(-MAX_PENALTY, MAX_PENALTY),
        Stage.PENALTY,
    )
    logit_bias: tuple[tuple[int, float], ...] = _option(
        (), dict, "For token ids, what to add to their logits.", _check_biases, Stage.BIAS
    )
    suppress_tokens: tuple[int, ...] = _option(
        (), tuple, "Token ids that are never picked.", _check_suppressed, Stage.BIAS
    )
    no_repeat_ngram_size: int = _option(0, int, "No run of this many tokens occurs twice.", _integer_from(0), Stage.BAN)
    max_repeat: int | None = _option(
        None, int, "The most times that the answer may use one token.", _integer_from(1), Stage.BAN
    )
    top_k: int = _option(0, int, "Sample from this many of the likeliest tokens.", _integer_from(0), Stage.CUTOFF)
    top_p: float = _option(
        1.0,
        float,
        "Sample from the likeliest tokens whose probabilities add up to this.",
        _number_in(0, 1, above=True),
        Stage.CUTOFF,
    )
    min_p: float = _option(
        0.0,
        float,
        "Sample from the tokens that have at least this share of the best one's probability.",
        _number_in(0, 1),
        Stage.CUTOFF,
    )
    typical_p: float = _option(
        1.0,
        float,
        "Sample from the most typical tokens whose probabilities add up to this.",
        _number_in(0, 1, above=True),
        Stage.CUTOFF,
    )
    epsilon_cutoff: float = _option(
        0.0,
        float,
        "Sample from the tokens that have at least this probability.",
        _number_in(0, 1, below=True),
        Stage.CUTOFF,
    )
    eta_cutoff: float = _option(
        0.0,
        float,
        "Sample from the tokens that have at least this probability, or a lower one where the entropy is high.",
        _number_in(0, 1, below=True),
        Stage.CUTOFF,
    )

    def _active(self, stage: Stage) -> dict[str, Any]:
        """The names and values of a stage's options that are not at their defaults."""
        return {
            name: getattr(self, name)
            for name, option in SAMPLING_OPTIONS.items()
            if option.stage is stage and getattr(self, name) != option.default
        }

    @cached_property
    def penalties(self) -> dict[str, Any]:
        return self._active(Stage.PENALTY)

    @cached_property
    def biases(self) -> dict[str, Any]:
        return self._active(Stage.BIAS)

    @cached_property
    def bans(self) -> dict[str, Any]:
        return self._active(Stage.BAN)

    @cached_property
    def cutoffs(self) -> dict[str, Any]:
        return self._active(Stage.CUTOFF)

    @cached_property
    def randomness(self) -> float:
        """Roughly the share of the temperature's effect that the cut-offs leave. Only drafters go by it."""
        by_top_k = 1 - 1 / self.top_k if self.top_k else 1.0
        return min(by_top_k, self.top_p**TOP_P_POWER, (1 - self.min_p) ** MIN_P_POWER)

    @cached_property
    def depends_on_text(self) -> bool:
        """Whether the options change the scores differently from one position to the next."""
        return bool(self.penalties or self.bans)

    @cached_property
    def keeps_the_best(self) -> bool:
        """Whether a greedy pick is simply the largest logit, which is the fast path."""
        return not (self.depends_on_text or self.biases)


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    declared.name: declared.metadata["option"] for declared in fields(SamplingParams)
}
"""Each option's declaration, by its name in generate()."""
