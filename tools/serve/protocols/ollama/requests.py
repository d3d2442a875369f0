"""The bodies of Ollama's requests, and their translation to a `Request`.

A request without a prompt asks Ollama to load the model. It becomes a request with no prompts, and so no answers.
"""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import Field

from ...errors import ApiError
from ...request import Conversation, Image, RawPrompt, Request, Turn
from ..bodies import MAX_TOOLS, Alternatives, Object, SamplingFields, ScopeFields, Stops, Unsupported, refused
from ..openai.requests import Effort, MessageCall, Tool
from ..turns import Part, ends_in_open_answer, lift_result_images


def _with_images(text: str, images: list[str]) -> str | list[Part]:
    return [*map(Image, images), text] if images else text


class Message(Object):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str | None = None
    images: list[str] = []
    tool_calls: list[MessageCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None

    def translate(self) -> Turn:
        return Turn(
            self.role,
            _with_images(self.content, self.images),
            name=self.tool_name,
            reasoning=self.thinking or None,
            calls=[call.translate() for call in self.tool_calls],
            call_id=self.tool_call_id,
        )


class Options(SamplingFields):
    hints = frozenset(
        {"num_ctx", "num_batch", "num_gpu", "num_thread", "num_keep", "main_gpu", "numa", "low_vram", "f16_kv"}
        | {"use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only"}
        | {"mirostat_tau", "mirostat_eta", "penalize_newline"}  # Ollama itself ignores these.
    )
    num_predict: Annotated[int, Field(ge=-2)] = -1  # Any value below 1 sets no limit.
    stop: Stops = []
    mirostat: Unsupported = None
    tfs_z: Annotated[float, Field(ge=1)] = 1


class CommonBody(ScopeFields):
    """The parameters that both endpoints have."""

    # A prompt is never truncated or shifted: one that is too long is refused.
    hints = frozenset({"model", "keep_alive", "truncate", "shift"})
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: Options = Options()
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def _thinking(self) -> bool | None:
        return None if self.think is None else self.think not in (False, "none")

    @property
    def _schema(self) -> dict[str, Any] | None:
        if isinstance(self.format, dict):
            return self.format or None
        return {"type": "object"} if self.format else None

    def _request(self, prompt: Conversation | list[RawPrompt], prompt_name: str) -> Request:
        return Request(
            prompt,
            stream=self.stream,
            max_tokens=self.options.num_predict if self.options.num_predict > 0 else None,
            stops=self.options.stop,
            schema=self._schema,
            logprobs=self.top_logprobs if self.logprobs else None,
            user_ids=self.user_ids(),
            param_names={"messages": prompt_name, "response_format": "format"},
            **self.options.sampling_fields(),
        )


class ChatBody(CommonBody):
    messages: list[Message] = []
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []

    def translate(self) -> Request:
        if not self.messages:
            return self._request([], "messages")
        turns = lift_result_images(message.translate() for message in self.messages)
        functions = [tool.function.translate() for tool in self.tools]
        conversation = Conversation(turns, functions, thinking=self._thinking, continues=ends_in_open_answer(turns))
        return self._request(conversation, "messages")


class GenerateBody(CommonBody):
    prompt: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False
    suffix: Unsupported = None
    template: Annotated[Any, refused("only the model's own is used. Fill yours in, and send it with raw=true")] = None
    context: Annotated[Any, refused("it is not supported. Send the conversation to /api/chat")] = None

    def translate(self) -> Request:
        if not (self.prompt or self.images):
            return self._request([], "prompt")
        if self.raw and (self.system or self.images):
            raise ApiError("A raw prompt has no place for system or images. Leave raw out.", "raw")
        if self.raw:
            return self._request([self.prompt], "prompt")
        turns = [Turn("system", self.system)] if self.system else []
        turns.append(Turn("user", _with_images(self.prompt, self.images)))
        return self._request(Conversation(turns, thinking=self._thinking), "prompt")
