"""What a client asks for, in the terms of no protocol. Every protocol translates its bodies to a `Request`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .calls.base import ToolCall


@dataclass(frozen=True)
class Image:
    base64: str  # The content of an image file.


@dataclass(frozen=True)
class PastCall:
    """A tool call that the assistant made earlier in the conversation."""

    id: str | None
    call: ToolCall
    raw_arguments: str | None = None  # Arguments that are no JSON object stay this text, and `call` then has none.


@dataclass(frozen=True)
class Turn:
    """One message of a conversation. Its content is a list only if it has images."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[str | Image]
    name: str | None = None
    reasoning: str | None = None
    calls: Sequence[PastCall] = ()
    call_id: str | None = None  # A tool's turn holds the result of this call.


@dataclass(frozen=True)
class Function:
    """A tool that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None  # If true, a schema that can't be enforced is refused. Otherwise it is loosened.


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call a tool. With a `name`, it calls that function once."""

    mode: Literal["none", "auto", "required"] = "auto"
    name: str | None = None
    parallel: bool = True  # An answer may make several calls.


@dataclass(frozen=True)
class Conversation:
    """A prompt that goes through the chat template, which also gets the `variables`."""

    turns: Sequence[Turn]
    functions: Sequence[Function] = ()
    tool_choice: ToolChoice = ToolChoice()
    variables: Mapping[str, Any] = field(default_factory=dict)
    thinking: bool | None = None  # It turns the model's reasoning on or off. None leaves that to the template.
    continues: bool = False  # The last turn is the assistant's, and the answer continues it.

    @property
    def forbids_calls(self) -> bool:
        """Agents also ask for a last answer in words by leaving the tools out, after turns that have called them."""
        has_called = any(turn.calls for turn in self.turns)
        return self.tool_choice.mode == "none" if self.functions else has_called

    @property
    def images(self) -> list[Image]:
        contents = [turn.content for turn in self.turns if isinstance(turn.content, list)]
        return [part for content in contents for part in content if isinstance(part, Image)]


RawPrompt = str | list[int]
"""Text or token ids that the model continues as they are. Such text may spell special tokens."""


@dataclass(frozen=True)
class Sampling:
    """Options of generate(), under its names. None means that the request does not give the option."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    repetition_window: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None


@dataclass(frozen=True)
class Request:
    """A request for `n` answers to a conversation, or to each of several raw prompts."""

    prompt: Conversation | Sequence[RawPrompt]
    n: int = 1
    stream: bool = False
    max_tokens: int | None = None  # An answer gets no more than fit. With 0, the prompt is only counted or echoed.
    stops: list[str] = field(default_factory=list)
    sampling: Sampling = Sampling()
    seed: int | None = None
    schema: dict[str, Any] | None = None  # The answer is JSON that satisfies it.
    logprobs: int | None = None  # Each token's log-probability is reported, with so many of the likeliest tokens'.
    echo: bool = False  # Each answer begins with its raw prompt, whose tokens then have log-probabilities too.
    user_ids: Mapping[str, str] = field(default_factory=dict)  # With the API key, they make up the request's scope.
    # Errors name parameters as OpenAI's chat does. These are the names that the client's protocol has instead.
    param_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def answers(self) -> int:
        return self.n if isinstance(self.prompt, Conversation) else self.n * len(self.prompt)

    @property
    def images(self) -> list[Image]:
        return self.prompt.images if isinstance(self.prompt, Conversation) else []

    @property
    def needs_grammar(self) -> bool:
        has_tools = isinstance(self.prompt, Conversation) and bool(self.prompt.functions)
        return has_tools or self.schema is not None
