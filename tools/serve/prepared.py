"""All that is kept of a request once its answers can be scheduled. Its body, messages and images are gone by then."""

import time
from dataclasses import dataclass, field

from .choice import Choice
from .echo import Scorer
from .events import Delta, Usage


@dataclass
class Prepared:
    answers_per_prompt: int
    stream: bool
    prompt_lengths: list[int]
    choices: list[Choice] = field(default_factory=list)  # There are none if the request asks for no new token.
    echoes: list[Delta] = field(default_factory=list)  # Each prompt has one, if the request asks for them.
    scorers: list[Scorer] = field(default_factory=list)  # They add the log-probabilities to the echoes.

    @property
    def answers(self) -> int:
        return self.answers_per_prompt * len(self.prompt_lengths)

    def begin_answers(self) -> list[Delta]:
        """Return the deltas that come before the model's: the echoes, and the ends of answers that get no token."""
        deltas = []
        for index in range(self.answers):
            if self.echoes:
                echo = self.echoes[index // self.answers_per_prompt]
                deltas.append(Delta(index, echo.content, logprobs=echo.logprobs))
                if self.choices:
                    self.choices[index].characters = len(echo.content)
            if not self.choices:
                deltas.append(Delta(index, finish="length"))
        return deltas

    def usage(self, arrived: float) -> Usage:
        """The usage until now, of a request that arrived at this time of `time.perf_counter`."""
        now = time.perf_counter()
        first_token_time = min((choice.first_token_time or now for choice in self.choices), default=now)
        first_answers = [choice.sequence for choice in self.choices[:: self.answers_per_prompt]]
        return Usage(
            prompt_tokens=sum(self.prompt_lengths),
            cached_tokens=sum(min(sequence.reused, len(sequence.prompt)) for sequence in first_answers),
            completion_tokens=sum(choice.tokens for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
            prompt_seconds=first_token_time - arrived,
            answer_seconds=now - first_token_time,
        )
