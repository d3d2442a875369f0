"""The requests. A parameter that is not listed here, or not at a listed value, is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from .....engine.structure.matchers import brief
from ...errors import ApiError

Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Tokens = Annotated[list[int], Field(min_length=1)]


def _listed(value: Any) -> Any:
    """One string, or one list of token ids, stands for a list of one."""
    alone = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if alone else value


def _part(part: Any) -> dict[str, str]:
    match part:
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return {"type": "image", "url": url}
    raise ValueError("only text and image_url parts are supported, and no sound or file")


def _joined(content: Any) -> Any:
    """One text, unless there are images in it."""
    if not isinstance(content, list):
        return "" if content is None else content
    parts = [_part(part) for part in content]
    return parts if any("url" in part for part in parts) else "\n".join(part["text"] for part in parts)


class _Part(BaseModel):
    """Clients send an answer's message back with all its fields, so a part may have more than we read."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class PastFunction(_Part):
    name: Name
    arguments: str


class PastCall(_Part):
    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[dict[str, str]], BeforeValidator(_joined)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


class Function(_Part):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Part):
    type: Literal["function"]
    function: Function


class JsonSchema(_Part):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(_Part, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Request(_Part, extra="forbid"):
    model: Annotated[str, Field(max_length=1024)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Count | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), BeforeValidator(_listed)
    ] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: str | None = None

    @property
    def answers(self) -> int:
        return self.n


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    # These ask for nothing that we don't do anyway.
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def image_urls(self) -> list[str]:
        listed = (message.content for message in self.messages if isinstance(message.content, list))
        return [part["url"] for parts in listed for part in parts if "url" in part]


class CompletionRequest(Request):
    prompt: Annotated[list[str] | list[Tokens], Field(min_length=1), BeforeValidator(_listed)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)


R = TypeVar("R", bound=Request)


def read_request(kind: type[R], body: bytes) -> R:
    try:
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from error
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    try:
        return kind.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        param, place = brief(str(fault["loc"][0])), brief(".".join(map(str, fault["loc"])))
        if fault["type"] == "extra_forbidden":
            raise ApiError(f"{place} is not supported. Leave it out.", param, code="unsupported_parameter") from error
        raise ApiError(f"{place}: {fault['msg']}.", param) from error
