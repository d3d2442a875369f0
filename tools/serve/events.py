"""What answers a request, in the terms of no protocol: a stream of `Delta`s, and then the `Usage`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .calls.base import ToolCall

Finish = Literal["stop", "length", "tool_calls"]


class Logprob(NamedTuple):
    """A token's text and its log-probability, with those of the likeliest tokens in its place."""

    text: bytes
    value: float | None  # The first token of an echoed prompt has none.
    top: tuple["Logprob", ...] = ()
    offset: int = 0  # The token begins after so many characters of the content.


@dataclass(slots=True)
class Delta:
    """What a round adds to answer number `index`. Its last delta has the `finish`, and all its calls."""

    index: int
    content: str = ""
    reasoning: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    calls: Sequence[ToolCall] = ()
    finish: Finish | None = None
    stop_string: str | None = None  # It has ended the answer.

    @property
    def is_empty(self) -> bool:
        return not (self.finish or self.content or self.reasoning or self.logprobs)


@dataclass(frozen=True)
class Usage:
    """A request's counts of tokens, and their times. A prompt counts once, however many answers it has."""

    prompt_tokens: int
    cached_tokens: int  # These are among the prompt's.
    completion_tokens: int
    reasoning_tokens: int  # These are among the completion's.
    prompt_seconds: float  # They run from the request's arrival to its first token, with any wait in the queue.
    answer_seconds: float  # They run from there to its last token.


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """A whole answer, from all its deltas."""
    last = deltas[-1]
    return Delta(
        index=last.index,
        content="".join(delta.content for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
        calls=last.calls,
        finish=last.finish,
        stop_string=last.stop_string,
    )
