"""The bodies, events and errors that answer a request in Anthropic's protocol.

An answer is a list of content blocks: its thinking, its text, and its calls. A stream opens, fills and closes each.
"""

import json

from ...calls.base import ToolCall
from ...errors import ApiError
from ...events import Delta, Usage
from ..base import Json, Writer, named_event, new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

NO_THREADS = "thread_unsupported_request"
"""Anthropic's tool runner asks the server to store its conversation. Given this code, it sends it whole instead."""

_SIGNATURE = "unsigned"
"""Nothing checks a thinking block's signature, but clients drop a block that has none."""


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": str(error), **details}}


class MessageWriter(Writer):
    def __init__(self, model: str) -> None:
        self.header = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self.open_block: str | None = None  # This is the type of the block that is being streamed.
        self.closed_blocks = 0
        self.ending: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        (answer,) = answers
        blocks: list[Json] = []
        if answer.reasoning:
            blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": _SIGNATURE})
        if answer.content:
            blocks.append({"type": "text", "text": answer.content})
        blocks += [_tool_use(call) for call in answer.calls]
        return self.header | {"content": blocks, **_ending(answer), "usage": _usage(usage)}

    def first_chunk(self, usage: Usage) -> str:
        message: Json = self.header | {"content": [], **self.ending, "usage": _usage(usage) | {"output_tokens": 0}}
        return named_event("message_start", message=message)

    def chunk(self, delta: Delta) -> str:
        events = ""
        if delta.reasoning:
            if self.open_block != "thinking":
                events += self._begin({"type": "thinking", "thinking": "", "signature": ""})
            events += self._fill("thinking_delta", thinking=delta.reasoning)
        if delta.content:
            if self.open_block != "text":
                events += self._begin({"type": "text", "text": ""})
            events += self._fill("text_delta", text=delta.content)
        for call in delta.calls:
            events += self._begin(_tool_use(call) | {"input": {}})
            events += self._fill("input_json_delta", partial_json=json.dumps(call.arguments, ensure_ascii=False))
        if delta.finish:
            events += self._close()
            self.ending = _ending(delta)
        return events

    def last_chunk(self, usage: Usage) -> str:
        return named_event("message_delta", delta=self.ending, usage=_usage(usage)) + named_event("message_stop")

    def error_chunk(self, error: ApiError) -> str:
        return named_event("error", error=error_body(error)["error"])

    def _begin(self, block: Json) -> str:
        events = self._close()
        self.open_block = block["type"]
        return events + named_event("content_block_start", index=self.closed_blocks, content_block=block)

    def _fill(self, kind: str, **fields: str) -> str:
        return named_event("content_block_delta", index=self.closed_blocks, delta={"type": kind, **fields})

    def _close(self) -> str:
        if self.open_block is None:
            return ""
        events = self._fill("signature_delta", signature=_SIGNATURE) if self.open_block == "thinking" else ""
        events += named_event("content_block_stop", index=self.closed_blocks)
        self.open_block = None
        self.closed_blocks += 1
        return events


class CountWriter(MessageWriter):
    """Answers a request that only has its prompt counted."""

    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        return {"input_tokens": usage.prompt_tokens}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": call.arguments}


def _ending(delta: Delta) -> Json:
    assert delta.finish
    if delta.finish == "stop" and delta.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_string}
    return {"stop_reason": _STOP_REASONS[delta.finish], "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """In this protocol, the cached tokens are not among the input tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
