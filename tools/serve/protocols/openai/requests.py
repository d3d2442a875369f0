"""The bodies of OpenAI's requests, and their translation to a `Request`.

A parameter that is not listed here is refused by name. Inside a message or a tool, unknown fields pass, since clients
send back all that another server gave them. Those that are known to change the answer are refused there too.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ...calls.base import ToolCall
from ...errors import ApiError, blaming
from ...request import Conversation, Function, Image, PastCall, Request, Sampling, ToolChoice, Turn

COMPLETION_TOKENS = 16
"""The protocol's default length for /v1/completions."""

_SMALLEST_TOP_P = 1e-9  # The protocol allows 0, which keeps only the best token. So does this.


def _as_list(value: Any) -> Any:
    """One string, or one list of token ids, stands for a list of one."""
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_token_ids else value


def _must_be_empty(value: Any) -> Any:
    if value:
        raise ValueError("it would change the answer, and is not supported. Leave it out")
    return value


Count = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
TokenIds = Annotated[list[int], Field(min_length=1)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
Unsupported = Annotated[Any, AfterValidator(_must_be_empty)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class PastFunction(_Object):
    name: Name
    arguments: str


class MessageCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction

    def translate(self) -> PastCall:
        name = self.function.name
        try:
            arguments = json.loads(self.function.arguments or "{}")
        except ValueError as error:
            raise ValueError(f"The arguments of the call of {name} are not JSON: {error}.") from error
        if not isinstance(arguments, dict):
            raise ValueError(f"The arguments of the call of {name} must be a JSON object.")
        return PastCall(self.id, ToolCall(name, arguments))


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[MessageCall] | None = None
    tool_call_id: str | None = None
    # Here or in other servers, these add to the turn, or ask to continue it.
    function_call: Unsupported = None
    refusal: Unsupported = None
    audio: Unsupported = None
    images: Unsupported = None
    prefix: Unsupported = None
    partial: Unsupported = None

    def translate(self) -> Turn:
        return Turn(
            role="system" if self.role == "developer" else self.role,
            content=_read_content(self.content or ""),
            name=self.name,
            reasoning=self.reasoning_content,
            calls=[call.translate() for call in self.tool_calls or ()],
            call_id=self.tool_call_id,
        )


def _read_content(content: str | list[Any]) -> str | list[str | Image]:
    """A list of parts becomes one text, unless there are images in it."""
    if isinstance(content, str):
        return content
    parts = [_read_part(part) for part in content]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _read_part(part: Any) -> str | Image:
    if isinstance(part, dict):
        others = [name for name in ("image_url", "input_audio", "file") if part.get(name)]
        if isinstance(part.get("text"), str) and not others:
            return part["text"]
        if part.get("text") and others:
            raise ValueError(f"A part has both text and {others[0]}. Give each a part of its own.")
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return _read_data_url(url)
    raise ValueError("Of a message's parts, only text and image_url are supported, and no sound or file.")


def _read_data_url(url: str) -> Image:
    header, _, data = url.partition(",")
    header = header.lower()
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError("Images are not fetched. Send each as a URL of the form data:image/png;base64,...")
    return Image(data)


class ToolFunction(_Object):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Object):
    type: Literal["function"]
    function: ToolFunction

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced_schema(cls, tool: Any) -> Any:
        """A schema under another name, or beside the function, would leave the function without arguments."""
        function = tool.get("function") if isinstance(tool, dict) else None
        if isinstance(function, dict) and not function.get("parameters"):
            for name, value in [*function.items(), *tool.items()]:
                if isinstance(value, dict) and (name == "properties" or value.get("properties")):
                    raise ValueError(f"{name} is not read. Give the schema of the arguments as function.parameters")
        return tool


class JsonSchema(_Object, extra="forbid"):
    value: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Object, extra="forbid"):
    """Servers differ on where a schema goes, so both places count, under either JSON type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def translate(self) -> dict[str, Any] | None:
        """The schema that the answer must satisfy, if any."""
        schema = self.json_schema.value if self.json_schema else self.value
        if self.value is not None and self.value != schema:
            raise ValueError("Its schema and its json_schema differ. Give only one.")
        if self.type == "text" and schema is not None:
            raise ValueError('The type "text" follows no schema. Use the type "json_schema".')
        if self.type == "json_schema" and schema is None:
            raise ValueError("Its json_schema is missing.")
        if self.type == "json_object" and (not schema or "properties" in schema or "required" in schema):
            return {"type": "object"} | (schema or {})
        return schema


class StreamOptions(_Object, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class CommonBody(_Object, extra="forbid"):
    """The parameters that both endpoints have."""

    model: Annotated[str, Field(max_length=1024)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    max_tokens: Count | None = None
    stop: Annotated[list[StopString], Field(max_length=16), BeforeValidator(_as_list)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Fraction | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[TokenKey, Bias] = {}
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    def _common_fields(self) -> dict[str, Any]:
        """The fields of a `Request` that these parameters give."""
        with blaming("response_format"):
            schema = self.response_format.translate()
        return {
            "n": self.n,
            "stream": self.stream,
            "stops": self.stop,
            "sampling": self._sampling(),
            "seed": self.seed,
            "schema": schema,
            "user_ids": self.model_dump(include={"user", "safety_identifier", "cache_salt"}, exclude_none=True),
        }

    def _sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=None if self.top_p is None else max(self.top_p, _SMALLEST_TOP_P),
            top_k=None if self.top_k is None else max(self.top_k, 0),  # Both -1 and 0 turn it off.
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
        )


class ChatBody(CommonBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    # These ask for nothing that the server does not do anyway.
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None

    def translate(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs=true.", "top_logprobs")
        with blaming("messages"):
            turns = [message.translate() for message in self.messages]
        functions = [Function(**dict(tool.function)) for tool in self.tools]
        return Request(
            Conversation(turns, functions, self._tool_choice(), self.chat_template_kwargs),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            max_tokens_name="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
            logprobs=self.top_logprobs if self.logprobs else None,
            **self._common_fields(),
        )

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, Tool):
            return ToolChoice("required", self.tool_choice.function.name, parallel=False)
        return ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)


class CompletionBody(CommonBody):
    prompt: Annotated[list[str] | list[TokenIds], Field(min_length=1), BeforeValidator(_as_list)]
    logprobs: Alternatives | None = None
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    suffix: Literal[""] = ""

    def translate(self) -> Request:
        return Request(
            self.prompt,
            max_tokens=self.max_tokens,
            default_max_tokens=COMPLETION_TOKENS,
            logprobs=self.logprobs,
            **self._common_fields(),
        )
