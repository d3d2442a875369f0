"""The bodies, chunks and errors of OpenAI's chat completions and completions."""

import json
import time
from abc import abstractmethod

from ...calls.base import ToolCall
from ...errors import ApiError
from ...events import Delta, Logprob, Usage
from ..base import Json, Writer, logprob_entries, new_id, server_sent_event, token_text

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_DONE = "data: [DONE]\n\n"


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class _ChoicesWriter(Writer):
    """Both endpoints answer with a list of choices. They differ in how a choice holds its text and its logprobs."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, with_logprobs: bool, streams_usage: bool) -> None:
        self.with_logprobs = with_logprobs
        self.streams_usage = streams_usage
        self.header = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}

    def whole(self, answers: list[Delta], usage: Usage) -> Json:
        choices = [self._choice(answer, streamed=False) for answer in answers]
        return self.header | {"object": self.whole_object, "choices": choices, "usage": _usage(usage)}

    def chunk(self, delta: Delta) -> str:
        choices = [self._choice(delta, streamed=True)]
        return server_sent_event(self.header | {"object": self.chunk_object, "choices": choices})

    def last_chunk(self, usage: Usage) -> str:
        if not self.streams_usage:
            return _DONE
        usage_chunk = self.header | {"object": self.chunk_object, "choices": [], "usage": _usage(usage)}
        return server_sent_event(usage_chunk) + _DONE

    def error_chunk(self, error: ApiError) -> str:
        return server_sent_event(error_body(error))

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        return {
            "index": delta.index,
            **self._text(delta, streamed),
            "logprobs": self._logprobs(delta.logprobs) if self.with_logprobs else None,
            "finish_reason": delta.finish,
        }

    @abstractmethod
    def _text(self, delta: Delta, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: list[Logprob]) -> Json: ...


class ChatWriter(_ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, with_logprobs: bool, streams_usage: bool) -> None:
        super().__init__(model, with_logprobs, streams_usage)
        self.begun: set[int] = set()  # Only an answer's first chunk has the role.

    def _text(self, delta: Delta, streamed: bool) -> Json:
        message: Json = {} if delta.index in self.begun else {"role": "assistant"}
        self.begun.add(delta.index)
        message["content"] = delta.content
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            calls = [_tool_call(call) for call in delta.calls]
            if streamed:
                calls = [call | {"index": index} for index, call in enumerate(calls)]
            message["tool_calls"] = calls
            message["content"] = delta.content or None
        return {"delta" if streamed else "message": message}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        return {"content": logprob_entries(logprobs)}


class CompletionWriter(_ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _text(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.content}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        return {
            "tokens": [token_text(logprob) for logprob in logprobs],
            "token_logprobs": [logprob.value for logprob in logprobs],
            "top_logprobs": [_values_by_token(logprob) for logprob in logprobs],
            "text_offset": [logprob.offset for logprob in logprobs],
        }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _values_by_token(logprob: Logprob) -> Json | None:
    """The likeliest tokens and the chosen one. Of two tokens with the same text, the likelier counts."""
    if logprob.value is None:
        return None
    values: Json = {}
    for candidate in (*logprob.top, logprob):
        values.setdefault(token_text(candidate), candidate.value)
    return values
