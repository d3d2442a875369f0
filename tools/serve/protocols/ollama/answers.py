"""The bodies, lines and errors that answer a request in Ollama's protocol. A stream has one JSON object a line."""

import time
from abc import abstractmethod

from ...calls.base import ToolCall
from ...errors import ApiError
from ...events import Delta, Finish, Usage
from ..base import Json, Writer, json_line, logprob_entries, new_id, timestamp

_NANOSECONDS = 10**9
_DONE_REASONS = {"stop": "stop", "tool_calls": "stop", "length": "length", None: "load"}


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


class _LinesWriter(Writer):
    """The two endpoints differ only in how a line holds its text."""

    stream_type = "application/x-ndjson"

    def __init__(self, model: str) -> None:
        self.model = model
        self.finish: Finish | None = None  # It stays None if the request only asked to load the model.

    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        answer = answers[0] if answers else Delta(0)
        self.finish = answer.finish
        return self._line(answer) | self._ending(usage)

    def chunk(self, delta: Delta) -> str:
        self.finish = delta.finish
        return json_line(self._line(delta))

    def last_chunk(self, usage: Usage) -> str:
        return json_line(self._line(Delta(0)) | self._ending(usage))

    def error_chunk(self, error: ApiError) -> str:
        return json_line(error_body(error))

    def _line(self, delta: Delta) -> Json:
        line = {"model": self.model, "created_at": timestamp(time.time()), **self._text(delta), "done": False}
        if delta.logprobs:
            line["logprobs"] = logprob_entries(delta.logprobs)
        return line

    def _ending(self, usage: Usage) -> Json:
        prompt_duration = round(usage.prompt_seconds * _NANOSECONDS)
        answer_duration = round(usage.answer_seconds * _NANOSECONDS)
        return {
            "done": True,
            "done_reason": _DONE_REASONS[self.finish],
            "total_duration": prompt_duration + answer_duration,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": prompt_duration,
            "eval_count": usage.completion_tokens,
            "eval_duration": answer_duration,
        }

    @abstractmethod
    def _text(self, delta: Delta) -> Json: ...


class ChatWriter(_LinesWriter):
    def _text(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": delta.content, **_thinking(delta)}
        if delta.calls:
            message["tool_calls"] = [_tool_call(index, call) for index, call in enumerate(delta.calls)]
        return {"message": message}


class GenerateWriter(_LinesWriter):
    def _text(self, delta: Delta) -> Json:
        return {"response": delta.content, **_thinking(delta)}


def _thinking(delta: Delta) -> Json:
    return {"thinking": delta.reasoning} if delta.reasoning else {}


def _tool_call(index: int, call: ToolCall) -> Json:
    return {"id": new_id("call_"), "function": {"index": index, "name": call.name, "arguments": call.arguments}}
