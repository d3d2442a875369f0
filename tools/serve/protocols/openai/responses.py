"""The bodies and chunks of the two endpoints."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

from ...choice import Choice, Logprob, Piece
from .requests import Request

Json = dict[str, Any]


def usage(choices: list[Choice], n: int) -> Json:
    """A prompt counts once, however many answers it has."""
    firsts = [choice.sequence for choice in choices[::n]]
    prompt, answer = sum(len(one.prompt) for one in firsts), sum(choice.tokens for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": answer,
        "total_tokens": prompt + answer,
        "prompt_tokens_details": {"cached_tokens": sum(min(one.reused, len(one.prompt)) for one in firsts)},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)},
    }


def _join(pieces: list[Piece]) -> Piece:
    content, reasoning = "".join(piece.content for piece in pieces), "".join(piece.reasoning for piece in pieces)
    logprobs, last = [one for piece in pieces for one in piece.logprobs], pieces[-1]
    return Piece(last.index, content, reasoning, logprobs, last.calls, last.finish)


class Writer(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: Request, model: str, logprobs: bool) -> None:
        self.request, self.logprobs = request, logprobs
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, pieces: list[Piece], used: Json) -> Json:
        groups: list[list[Piece]] = [[] for _ in range(self.request.answers)]
        for piece in pieces:
            groups[piece.index].append(piece)
        choices = [self._choice(_join(group), streamed=False) for group in groups]
        return self.head | {"object": self.whole_object, "choices": choices, "usage": used}

    def chunk(self, piece: Piece) -> Json:
        return self.head | {"object": self.chunk_object, "choices": [self._choice(piece, streamed=True)]}

    def usage_chunk(self, used: Json) -> Json:
        return self.head | {"object": self.chunk_object, "choices": [], "usage": used}

    def _choice(self, piece: Piece, streamed: bool) -> Json:
        logprobs = self._logprobs(piece.logprobs) if self.logprobs else None
        return {
            "index": piece.index,
            **self._text(piece, streamed),
            "logprobs": logprobs,
            "finish_reason": piece.finish,
        }

    @abstractmethod
    def _text(self, piece: Piece, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: list[Logprob]) -> Json: ...


class ChatWriter(Writer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: Request, model: str, logprobs: bool) -> None:
        super().__init__(request, model, logprobs)
        self.begun: set[int] = set()

    def _text(self, piece: Piece, streamed: bool) -> Json:
        message: Json = {} if piece.index in self.begun else {"role": "assistant"}
        self.begun.add(piece.index)
        message["content"] = piece.content or (None if piece.calls else "")
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        for i, call in enumerate(piece.calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            entry = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry | {"index": i} if streamed else entry)
        return {"delta" if streamed else "message": message}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        def entry(one: Logprob) -> Json:
            return {"token": _token(one), "logprob": one.value, "bytes": list(one.text)}

        return {"content": [entry(one) | {"top_logprobs": list(map(entry, one.top))} for one in logprobs]}


class CompletionWriter(Writer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _text(self, piece: Piece, streamed: bool) -> Json:
        return {"text": piece.content}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        return {
            "tokens": list(map(_token, logprobs)),
            "token_logprobs": [one.value for one in logprobs],
            "top_logprobs": [{_token(other): other.value for other in (*one.top, one)} for one in logprobs],
            "text_offset": [one.offset for one in logprobs],
        }


def _token(logprob: Logprob) -> str:
    return logprob.text.decode(errors="backslashreplace")
