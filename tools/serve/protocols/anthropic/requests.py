"""The body of a request in Anthropic's protocol, and its translation to a `Request`."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...calls.base import ToolCall
from ...errors import ApiError, blaming
from ...request import Conversation, Function, Image, PastCall, Request, ToolChoice, Turn
from ..bodies import MAX_TOOLS, Length, Name, Object, SamplingFields, ScopeFields, Stops, Thinking, Unsupported
from ..openai.requests import ResponseFormat
from ..turns import Part, content_of, ends_in_open_answer, join_assistant_turns, lift_result_images
from .answers import NO_THREADS

_PARAM_NAMES = {"response_format": "output_config.format"}
_MODES: dict[str, Literal["none", "auto", "required"]] = {
    "none": "none",
    "auto": "auto",
    "any": "required",
    "tool": "required",
}


class Text(Object):
    type: Literal["text"]
    text: str

    def translate(self) -> Part:
        return self.text


class Source(Object):
    type: str
    data: str = ""


class Attachment(Object):
    type: Literal["image", "document"]
    source: Source

    def translate(self) -> Part:
        match self.type, self.source.type:
            case "image", "base64":
                return Image(self.source.data)
            case "document", "text":
                return self.source.data
        raise ValueError('Files are not fetched or converted. Send an image as "base64", and a document as "text".')


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[list[Annotated[Text | Attachment, Field(discriminator="type")]], BeforeValidator(_as_blocks)]


class Thought(Object):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # A redacted one has none that this model could read.


class ToolUse(Object):
    type: Literal["tool_use"]
    id: str | None = None
    name: str
    input: dict[str, Any] = {}

    def translate(self) -> PastCall:
        return PastCall(self.id, ToolCall(self.name, self.input))


class ToolResult(Object):
    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: Parts = []
    is_error: bool = False

    def translate(self) -> Turn:
        parts = [block.translate() for block in self.content]
        if self.is_error:  # No chat template has a place for the flag.
            parts.insert(0, "Error:")
        return Turn("tool", content_of(parts), call_id=self.tool_use_id)


Block = Annotated[Text | Attachment | Thought | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Object):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], BeforeValidator(_as_blocks)]

    def translate(self) -> list[Turn]:
        """Each tool's result is a turn of its own, and comes before the rest of the message."""
        blocks = self.content
        results = [block.translate() for block in blocks if isinstance(block, ToolResult)]
        if results and len(results) == len(blocks):
            return results
        parts = [block.translate() for block in blocks if isinstance(block, Text | Attachment)]
        thoughts = [block.thinking for block in blocks if isinstance(block, Thought) and block.thinking]
        calls = [block.translate() for block in blocks if isinstance(block, ToolUse)]
        return [*results, Turn(self.role, content_of(parts), reasoning="\n".join(thoughts) or None, calls=calls)]


class Tool(Object):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def translate(self) -> Function:
        return Function(self.name, self.description, self.input_schema, self.strict)


class Choice(Object):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def translate(self) -> ToolChoice:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('A name goes with the type "tool", and only with that.')
        return ToolChoice(_MODES[self.type], self.name, parallel=not (self.name or self.disable_parallel_tool_use))


class OutputConfig(Object, extra="forbid"):
    hints = frozenset({"effort"})
    format: ResponseFormat | None = None


class Metadata(Object):
    user_id: str | None = None


class MessagesBody(SamplingFields, ScopeFields):
    # A prompt is never edited to fit: one that is too long is refused.
    hints = frozenset(
        {"model", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "context_management"}
        | {"billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"}
    )
    messages: Annotated[list[Message], Field(min_length=1)]
    system: Annotated[list[Text], BeforeValidator(_as_blocks)] = []
    stream: bool = False
    max_tokens: Length | Literal[0] | None = None
    stop_sequences: Stops = []
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat = ResponseFormat()  # Clients of the beta version give the format here.
    metadata: Metadata = Metadata()
    chat_template_kwargs: dict[str, Any] = {}
    mcp_servers: Unsupported = None
    thread: Any = None

    def translate(self) -> Request:
        if self.thread:
            message = "thread: this server stores nothing. Leave it out, and send the whole conversation."
            raise ApiError(message, "thread", code=NO_THREADS)
        with blaming("output_config.format"):
            schema = (self.output_config.format or self.output_format).translate()
        user_ids = self.user_ids()
        if self.metadata.user_id is not None:
            user_ids["metadata.user_id"] = self.metadata.user_id
        return Request(
            self._conversation(),
            stream=self.stream,
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            schema=schema,
            user_ids=user_ids,
            param_names=_PARAM_NAMES,
            **self.sampling_fields(),
        )

    def _conversation(self) -> Conversation:
        system = "\n".join(block.text for block in self.system)
        turns = [Turn("system", system)] if system else []
        with blaming("messages"):
            pieces = [turn for message in self.messages for turn in message.translate()]
            turns += lift_result_images(join_assistant_turns(pieces))
        with blaming("tool_choice"):
            tool_choice = self.tool_choice.translate()
        return Conversation(
            turns,
            [tool.translate() for tool in self.tools],
            tool_choice,
            self.chat_template_kwargs,
            thinking=self.thinking.is_on if self.thinking else None,
            continues=ends_in_open_answer(turns),
        )
