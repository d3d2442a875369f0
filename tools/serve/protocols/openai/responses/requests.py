"""The body of a request to /v1/responses, and its translation to a `Request`."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ....errors import blaming
from ....request import Conversation, Function, Request, ToolChoice, Turn
from ...bodies import (
    MAX_TOOLS,
    Alternatives,
    FunctionFields,
    Length,
    Object,
    SamplingFields,
    ScopeFields,
    Unsupported,
    refused,
)
from ...turns import Part, content_of, join_assistant_turns, lift_result_images, past_call, read_data_url
from ..requests import HINTS, Reasoning, ResponseFormat, only_allowed

Stateful = Annotated[Any, refused("this server stores nothing. Send the whole conversation as input")]

_PARAM_NAMES = {"messages": "input", "response_format": "text.format"}


def _read_content(content: str | list[Any]) -> str | list[Part]:
    return content if isinstance(content, str) else content_of([_read_part(part) for part in content])


def _read_part(part: Any) -> Part:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return read_data_url(url)
    raise ValueError("Of an item's parts, only text and an input_image with an image_url are supported.")


class MessageItem(Object):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any] = ""

    def translate(self) -> Turn:
        return Turn("system" if self.role == "developer" else self.role, _read_content(self.content))


class ReasoningText(Object):
    text: str


class ReasoningItem(Object):
    type: Literal["reasoning"]
    content: list[ReasoningText] = []
    summary: list[ReasoningText] = []

    def translate(self) -> Turn:
        return Turn("assistant", "", reasoning="\n".join(part.text for part in self.content or self.summary))


class CallItem(Object):
    type: Literal["function_call"]
    call_id: str | None = None
    name: str
    arguments: str | dict[str, Any] = ""

    def translate(self) -> Turn:
        return Turn("assistant", "", calls=[past_call(self.call_id, self.name, self.arguments)])


class ResultItem(Object):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: str | list[Any] = ""

    def translate(self) -> Turn:
        return Turn("tool", _read_content(self.output), call_id=self.call_id)


def _as_items(items: Any) -> Any:
    """A text stands for one message by the user, and an item without a type is a message."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]


class FunctionTool(FunctionFields):
    type: Literal["function"]


Tool = Annotated[FunctionTool, Field(discriminator="type")]  # Another type is then refused as such.


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]


class Text(Object, extra="forbid"):
    hints = frozenset({"verbosity"})
    format: ResponseFormat = ResponseFormat()


class ResponseBody(SamplingFields, ScopeFields):
    # A prompt is never truncated or compacted: one that is too long is refused. max_tool_calls is for hosted tools.
    hints = HINTS | {"stream_options", "client_metadata", "truncation", "context_management", "max_tool_calls"}
    previous_response_id: Stateful = None
    conversation: Stateful = None
    prompt: Stateful = None
    background: Unsupported = None
    input: Annotated[list[Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str = ""
    stream: bool = False
    max_output_tokens: Length | None = None
    text: Text = Text()
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    include: list[str] = []
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}

    def translate(self) -> Request:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        with blaming("input"):
            turns += lift_result_images(join_assistant_turns(item.translate() for item in self.input))
        with blaming("text.format"):
            schema = self.text.format.translate()
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        conversation = Conversation(
            turns, self._functions(), self._tool_choice(), self.chat_template_kwargs, thinking=self.reasoning.thinking
        )
        return Request(
            conversation,
            stream=self.stream,
            max_tokens=self.max_output_tokens,
            schema=schema,
            logprobs=self.top_logprobs if wants_logprobs else None,
            user_ids=self.user_ids(),
            param_names=_PARAM_NAMES,
            **self.sampling_fields(),
        )

    def _functions(self) -> list[Function]:
        functions = [tool.translate() for tool in self.tools]
        if isinstance(self.tool_choice, AllowedTools):
            return only_allowed(functions, {tool.name for tool in self.tool_choice.tools})
        return functions

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, FunctionTool):
            return ToolChoice("required", choice.name, parallel=False)
        mode = choice.mode if isinstance(choice, AllowedTools) else choice
        return ToolChoice(mode, parallel=self.parallel_tool_calls)
