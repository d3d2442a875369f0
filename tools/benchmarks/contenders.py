"""What every contender has in common: it is named by a spec, takes a `Case`, and returns a timed `Result`."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...engine.backends.native.kernels import seconds_in_c
from ...engine.decode.options import METHODS
from ...engine.model.weight_formats import PRECISIONS

RIVALS = ("transformers", "llama.cpp")
LOAD_OPTIONS = ("quantize", "drafter")
"""These options of a spec go to `from_pretrained`, and the others to `generate()`."""


@dataclass(frozen=True)
class Case:
    """One batch of prompts, which every contender answers."""

    category: str
    prompts: list[list[int]]
    max_new_tokens: int
    schema: dict[str, Any] | None = None
    fork_at: str | None = None
    pixels: dict[str, Tensor] = field(default_factory=dict)  # These are the processor's, if the prompt has an image.
    sampling: dict[str, Any] = field(default_factory=dict)  # It has temperature, top_p and seed, unless greedy.


def longest_text(cases: list[Case]) -> int:
    """Return the most tokens that a prompt and its answer can come to."""
    return max(len(prompt) + case.max_new_tokens for case in cases for prompt in case.prompts)


@dataclass
class Result:
    """A contender's answers to a case. Its clock starts when it is made, and stops at `end`.

    A result is also a streamer, which is how it sees the first token arrive.
    """

    tokens: list[list[int]] = field(default_factory=list)
    text: str | None = None  # A contender that does not tell its ids gives this.
    passes: int = 0  # It stays 0 where the contender does not tell.
    denoising_passes: int = 0
    steered: int = 0
    weight_bytes: int = 0
    started: float = field(default_factory=time.perf_counter)
    first_token: float = math.nan  # The seconds until the first token.
    vision_seconds: float = 0.0  # The part of those that the vision encoder took.
    seconds: float = math.nan
    seconds_in_c: float = 0.0  # The seconds in the native engine, after the first token.
    _in_c_at_first_token: float = 0.0

    def put(self, value: Tensor) -> None:
        is_prompt = value.ndim > 1
        if not is_prompt:
            self.saw_token()

    def saw_token(self) -> None:
        if math.isnan(self.first_token):
            self.first_token = time.perf_counter() - self.started
            self._in_c_at_first_token = seconds_in_c()

    def end(self) -> None:
        self.saw_token()
        self.seconds = time.perf_counter() - self.started
        self.seconds_in_c = seconds_in_c() - self._in_c_at_first_token


Contender = Callable[[Case], Result]


def parse(spec: str) -> tuple[str, dict[str, Any]]:
    """Split a spec such as "steps,steps=4" into the contender's name and its options."""
    name, *pairs = spec.split(",")
    if name not in (*METHODS, *RIVALS, "rollouts", "passes") or not all("=" in pair for pair in pairs):
        raise ValueError(f"The contender {spec!r} must be transformers, llama.cpp or a method, then ,option=value.")
    options = {}
    for pair in pairs:
        key, text = pair.split("=", 1)
        is_json = text in ("true", "false", "null") or text[:1] in "-0123456789"
        options[key] = json.loads(text) if is_json and key not in LOAD_OPTIONS else text
    if "quantize" in options and (name in RIVALS or options["quantize"] not in PRECISIONS):
        raise ValueError(f"In {spec!r}: only our methods take quantize, which is int8 or int4. llama.cpp takes type.")
    if "drafter" in options and name in RIVALS:
        raise ValueError(f"In {spec!r}: only our methods take drafter. Give a rival's with --rival.")
    return name, options
