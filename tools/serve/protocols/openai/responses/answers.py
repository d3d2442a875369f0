"""The bodies and events that answer a request to /v1/responses.

An answer is a list of items: its reasoning, its message, and its calls. A stream opens, fills and closes each in turn.
"""

import json
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from ....calls.base import ToolCall
from ....errors import ApiError
from ....events import Delta, Finish, Usage
from ...base import Json, Writer, logprob_entries, named_event, new_id
from ..answers import error_body

_REPEATED_PARAMETERS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
"""A response repeats these parameters of its request, or else their defaults."""

TextKind = Literal["reasoning_text", "output_text"]


@dataclass
class _TextItem:
    """An item that holds one text: the reasoning, or the message."""

    kind: TextKind
    id: str
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part: Json = {"type": self.kind, "text": "".join(self.pieces)}
        if self.kind == "output_text":
            part |= {"annotations": [], "logprobs": self.logprobs}
        return part

    def item(self, status: str) -> Json:
        item = {"id": self.id, "status": status, "content": [] if status == "in_progress" else [self.part()]}
        if self.kind == "reasoning_text":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


class ResponseWriter(Writer):
    """A whole response is the one that its stream would end with."""

    def __init__(self, model: str, parameters: Json) -> None:
        self.header = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        for name, default in _REPEATED_PARAMETERS.items():
            self.header[name] = default if parameters.get(name) is None else parameters[name]
        self.repeated_bytes = len(json.dumps(self.header))
        self.output: list[Json] = []  # These items are closed.
        self.open_item: _TextItem | None = None
        self.logprobs: list[Json] = []  # These wait for the text of their tokens, which may be kept back.
        self.finish: Finish | None = None
        self.events = 0

    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        self.chunk(answers[0])
        return self._final_response(usage)

    def first_chunk(self, usage: Usage) -> str:
        response = self._response("in_progress")
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def chunk(self, delta: Delta) -> str:
        events = ""
        if delta.reasoning:
            events += self._add_text("reasoning_text", delta.reasoning, [])
        self.logprobs += logprob_entries(delta.logprobs)
        if delta.content:
            events += self._add_text("output_text", delta.content, self.logprobs)
            self.logprobs = []
        if delta.finish:
            events += self._end_answer(delta)
        return events

    def last_chunk(self, usage: Usage) -> str:
        response = self._final_response(usage)
        return self._event(f"response.{response['status']}", response=response)

    def error_chunk(self, error: ApiError) -> str:
        """Some clients read the error's fields beside its type, some inside `error`, and some only the response."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        events = self._event("error", code=error.code, message=str(error), param=error.param, **error_body(error))
        return events + self._event("response.failed", response=failed)

    def _end_answer(self, delta: Delta) -> str:
        self.finish = delta.finish
        events = ""
        if not (self.open_item or delta.calls):  # Clients expect a message even of an answer that is empty.
            events += self._open("output_text")
        if self.open_item:
            self.open_item.logprobs += self.logprobs
        events += self._close("incomplete" if delta.finish == "length" else "completed")
        return events + "".join(self._add_call(call) for call in delta.calls)

    def _add_text(self, kind: TextKind, text: str, logprobs: list[Json]) -> str:
        events = ""
        if not self.open_item or self.open_item.kind != kind:
            events = self._close("completed") + self._open(kind)
        assert self.open_item
        self.open_item.pieces.append(text)
        self.open_item.logprobs += logprobs
        return events + self._text_event(f"response.{kind}.delta", delta=text, logprobs=logprobs)

    def _open(self, kind: TextKind) -> str:
        item = self.open_item = _TextItem(kind, new_id("msg_" if kind == "output_text" else "rs_"))
        events = self._item_event("response.output_item.added", item=item.item("in_progress"))
        return events + self._text_event("response.content_part.added", part=item.part())

    def _close(self, status: str) -> str:
        item = self.open_item
        if not item:
            return ""
        part = item.part()
        events = self._text_event(f"response.{item.kind}.done", text=part["text"], logprobs=item.logprobs)
        events += self._text_event("response.content_part.done", part=part)
        self.open_item = None
        return events + self._item_done(item.item(status))

    def _add_call(self, call: ToolCall) -> str:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        item_id = new_id("fc_")
        item = {"type": "function_call", "id": item_id, "call_id": new_id("call_"), "name": call.name}
        events = self._item_event("response.output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        events += self._item_event("response.function_call_arguments.delta", item_id=item_id, delta=arguments)
        events += self._item_event(
            "response.function_call_arguments.done", item_id=item_id, name=call.name, arguments=arguments
        )
        return events + self._item_done(item | {"arguments": arguments, "status": "completed"})

    def _item_done(self, item: Json) -> str:
        event = self._item_event("response.output_item.done", item=item)
        self.output.append(item)
        return event

    def _text_event(self, kind: str, **fields: Any) -> str:
        assert self.open_item
        return self._item_event(kind, item_id=self.open_item.id, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, output_index=len(self.output), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        event = named_event(kind, sequence_number=self.events, **fields)
        self.events += 1
        return event

    def _response(self, status: str) -> Json:
        return self.header | {"status": status, "output": self.output, "error": None, "incomplete_details": None}

    def _final_response(self, usage: Usage) -> Json:
        response = self._response("completed") | {"usage": _usage(usage)}
        if self.finish == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
