"""What a protocol gives the server: its routes, and translations of requests, answers and errors."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..card import ModelCard
from ..errors import ApiError
from ..events import Delta, Logprob, Usage
from ..request import Request

Json = dict[str, Any]


class Writer(ABC):
    """Translates the events of one request to a body, or to the chunks of a stream."""

    stream_type = "text/event-stream; charset=utf-8"
    repeated_bytes = 0  # It keeps so much of the request's JSON, in order to repeat it.

    @abstractmethod
    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        """The body of a response that is not streamed."""

    def first_chunk(self, usage: Usage) -> str:
        """What begins a stream. Only the prompt's part of the usage is final by then."""
        return ""

    @abstractmethod
    def chunk(self, delta: Delta) -> str: ...

    @abstractmethod
    def last_chunk(self, usage: Usage) -> str: ...

    @abstractmethod
    def error_chunk(self, error: ApiError) -> str:
        """What ends a stream that fails after it has begun."""


Translate = Callable[[Json, ModelCard], tuple[Request, Writer]]


@dataclass(frozen=True)
class Protocol:
    answering: Mapping[str, Translate]
    """The POST routes that run the model."""

    describing: Mapping[tuple[str, str], Callable[[ModelCard], Json]]
    """The routes that only describe the model, by their method and path."""

    error_body: Callable[[ApiError], Json]

    @property
    def routes(self) -> list[str]:
        return [*self.answering, *(path for _, path in self.describing)]


def json_line(data: Json) -> str:
    """The JSON is in ASCII, since some readers of lines also break them at characters such as U+2028."""
    return json.dumps(data, separators=(",", ":")) + "\n"


def server_sent_event(data: Json) -> str:
    return f"data: {json_line(data)}\n"


def named_event(kind: str, **fields: Any) -> str:
    """A server-sent event that has its kind both as its name and as its data's `type`."""
    return f"event: {kind}\n" + server_sent_event({"type": kind, **fields})


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def timestamp(unix_time: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(unix_time))


def token_text(logprob: Logprob) -> str:
    """A token may hold only a part of a character, which is then shown as escaped bytes."""
    return logprob.text.decode(errors="backslashreplace")


def logprob_entries(logprobs: list[Logprob]) -> list[Json]:
    """Log-probabilities as OpenAI's chat and Responses give them, and Ollama too."""
    return [_logprob_entry(logprob) | {"top_logprobs": list(map(_logprob_entry, logprob.top))} for logprob in logprobs]


def _logprob_entry(logprob: Logprob) -> Json:
    return {"token": token_text(logprob), "logprob": logprob.value, "bytes": list(logprob.text)}
