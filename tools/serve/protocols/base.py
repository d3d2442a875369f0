"""What a protocol gives the server: its routes, and translations of requests, answers and errors."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ....engine.structure.matchers import brief
from ..errors import ApiError
from ..events import Delta, Usage
from ..request import Request

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


@dataclass(frozen=True)
class ModelCard:
    """What the server says about its model. `created` is the Unix time at which it started."""

    name: str
    created: int


class Writer(ABC):
    """Translates the events of one request to a body, or to the chunks of a stream."""

    stream_type = "text/event-stream; charset=utf-8"

    @abstractmethod
    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        """The body of a response that is not streamed."""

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

    describing: Mapping[str, Callable[..., Json]]
    """The GET routes. Each function takes the `ModelCard`, and the parameters of its path."""

    error_body: Callable[[ApiError], Json]


def server_sent_event(data: Json) -> str:
    """The JSON is in ASCII, since some readers of lines also break them at characters such as U+2028."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def validate(kind: type[Body], body: Json) -> Body:
    """Check a body against a pydantic class, and name the first parameter at fault. A null counts as left out."""
    try:
        return kind.model_validate({name: value for name, value in body.items() if value is not None})
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        param = brief(str(fault["loc"][0]))
        path = brief(".".join(map(str, fault["loc"])))
        if fault["type"] == "extra_forbidden":
            raise ApiError(f"{path} is not supported. Leave it out.", param, code="unsupported_parameter") from error
        raise ApiError(f"{path}: {fault['msg']}.", param) from error
