"""The bodies of OpenAI's chat completions and completions, and their translation to a `Request`."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ...errors import ApiError, blaming
from ...request import Conversation, Function, PastCall, Request, ToolChoice, Turn
from ..bodies import (
    MAX_TOOLS,
    Alternatives,
    FunctionFields,
    Length,
    Object,
    SamplingFields,
    ScopeFields,
    Stops,
    Thinking,
    Unsupported,
    as_list,
    refuse_misplaced_schema,
)
from ..turns import Part, content_of, ends_in_open_answer, lift_result_images, past_call, read_data_url

COMPLETION_TOKENS = 16
"""The protocol's default length for /v1/completions."""

HINTS = frozenset(
    {"model", "metadata", "store", "service_tier", "verbosity", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    | {"cache_prompt", "id_slot", "timings_per_token", "return_progress"}  # These are llama.cpp's.
    | {"keep_alive", "num_ctx", "request_id", "priority", "usage"}  # These are Ollama's, vLLM's and OpenRouter's.
)

TokenIds = Annotated[list[int], Field(min_length=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class PastFunction(Object):
    name: str  # A model may have made it up.
    arguments: str | dict[str, Any] = ""


class MessageCall(Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction

    def translate(self) -> PastCall:
        return past_call(self.id, self.function.name, self.function.arguments)


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] = ""
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[MessageCall] = []
    tool_call_id: str | None = None
    # Other servers take either of these as asking to continue the turn.
    prefix: bool = False
    partial: bool = False
    # Here or in other servers, these add to the turn.
    function_call: Unsupported = None
    audio: Unsupported = None
    images: Unsupported = None

    def translate(self) -> Turn:
        parts = [self.content] if isinstance(self.content, str) else [_read_part(part) for part in self.content]
        if self.refusal:
            parts = [*filter(None, parts), self.refusal]
        return Turn(
            role="system" if self.role == "developer" else self.role,
            content=content_of(parts),
            name=self.name,
            reasoning=self.reasoning_content or self.reasoning,
            calls=[call.translate() for call in self.tool_calls],
            call_id=self.tool_call_id,
        )


def _read_part(part: Any) -> Part:
    if isinstance(part, dict):
        others = [name for name in ("image_url", "input_audio", "file") if part.get(name)]
        if isinstance(part.get("text"), str) and not others:
            return part["text"]
        if part.get("text") and others:
            raise ValueError(f"A part has both text and {others[0]}. Give each a part of its own.")
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:  # LangChain passes bare strings on.
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return read_data_url(url)
    raise ValueError("Of a message's parts, only text and image_url are supported, and no sound or file.")


class Tool(Object):
    type: Literal["function"] = "function"
    function: FunctionFields

    @model_validator(mode="before")
    @classmethod
    def _check_schema_place(cls, tool: Any) -> Any:
        function = tool.get("function") if isinstance(tool, dict) else None
        if isinstance(function, dict) and not function.get("parameters"):
            refuse_misplaced_schema(tool, "the function's parameters")
        return tool


class AllowedTools(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]


class AllowedToolsChoice(Object):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def only_allowed(functions: Sequence[Function], names: Collection[str]) -> list[Function]:
    """The functions that a tool_choice of the type `allowed_tools` leaves."""
    return [function for function in functions if function.name in names]


class JsonSchema(Object, extra="forbid"):
    hints = frozenset({"name", "description", "strict"})
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Object, extra="forbid"):
    """Servers differ on where a schema goes, so both places count, under either JSON type."""

    hints = JsonSchema.hints
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    value: dict[str, Any] | None = Field(default=None, alias="schema")

    def translate(self) -> dict[str, Any] | None:
        """The schema that the answer must satisfy, if any."""
        schema = self.json_schema.value if self.json_schema else self.value
        if self.value is not None and self.value != schema:
            raise ValueError("Its schema and its json_schema differ. Give only one.")
        if self.type == "text" and schema is not None:
            raise ValueError('The type "text" follows no schema. Use the type "json_schema".')
        if self.type == "json_schema" and schema is None:
            raise ValueError("Its schema is missing.")
        if self.type == "json_object" and (not schema or "properties" in schema or "required" in schema):
            return {"type": "object"} | (schema or {})
        return schema


class Reasoning(Object):
    """A chat template knows only whether to think, so all efforts but "none" are alike."""

    effort: Effort | None = None
    enabled: bool | None = None

    @property
    def thinking(self) -> bool | None:
        return self.enabled if self.effort is None else self.effort != "none"


class StreamOptions(Object):
    include_usage: bool = False


class CommonBody(SamplingFields, ScopeFields):
    """The parameters that both endpoints have."""

    hints = HINTS
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Stops = []
    response_format: ResponseFormat = ResponseFormat()
    # Clients of other servers send these with the values that change nothing.
    best_of: Literal[1] = 1
    ignore_eos: Unsupported = None
    min_tokens: Unsupported = None

    def _common_fields(self) -> dict[str, Any]:
        """The fields of a `Request` that these parameters give."""
        with blaming("response_format"):
            schema = self.response_format.translate()
        fields = {"n": self.n, "stream": self.stream, "stops": self.stop, "schema": schema, "user_ids": self.user_ids()}
        return fields | self.sampling_fields()


class ChatBody(CommonBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    think: bool | None = None
    enable_thinking: bool | None = None
    echo: Unsupported = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = []

    def translate(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs=true.", "top_logprobs")
        with blaming("messages"):
            turns = lift_result_images(message.translate() for message in self.messages)
        conversation = Conversation(
            turns,
            self._functions(),
            self._tool_choice(),
            self.chat_template_kwargs,
            thinking=self._thinking(),
            continues=self._continues(turns),
        )
        return Request(
            conversation,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            **self._common_fields(),
        )

    def _thinking(self) -> bool | None:
        """Each provider has its own switch for reasoning. The first one that is set counts."""
        switches = (
            self.enable_thinking,
            self.think,
            self.thinking.is_on if self.thinking else None,
            Reasoning(effort=self.reasoning_effort).thinking,
            self.reasoning.thinking,
        )
        return next((is_on for is_on in switches if is_on is not None), None)

    def _continues(self, turns: list[Turn]) -> bool:
        last = self.messages[-1]
        continues = self.continue_final_message or last.prefix or last.partial
        if continues and not ends_in_open_answer(turns):
            message = "continue_final_message needs a last message by the assistant, without tool calls. Add one."
            raise ApiError(message, "continue_final_message")
        if self.add_generation_prompt == continues:
            message = "add_generation_prompt must be the opposite of continue_final_message. Leave it out."
            raise ApiError(message, "add_generation_prompt")
        return continues

    def _functions(self) -> list[Function]:
        functions = [tool.function.translate() for tool in self.tools]
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return only_allowed(functions, {tool.function.name for tool in self.tool_choice.allowed_tools.tools})
        return functions

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, Tool):
            return ToolChoice("required", choice.function.name, parallel=False)
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedToolsChoice) else choice
        return ToolChoice(mode, parallel=self.parallel_tool_calls)


class CompletionBody(CommonBody):
    prompt: Annotated[list[str] | list[TokenIds], Field(min_length=1), BeforeValidator(as_list)]
    max_tokens: Length | Literal[0] = COMPLETION_TOKENS
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    def translate(self) -> Request:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens=0 leaves no answer. Raise it, or ask for echo.", "max_tokens")
        return Request(
            self.prompt, max_tokens=self.max_tokens, logprobs=self.logprobs, echo=self.echo, **self._common_fields()
        )
