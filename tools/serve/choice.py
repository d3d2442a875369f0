"""One of a request's answers: a sequence, and what its tokens have come to so far."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ...engine.decode.sequence import Sequence
from .calls.syntax import ToolCall
from .errors import ApiError
from .guide import ReplyGuide
from .reader import Reader
from .spelling import Spelling


class Logprob(NamedTuple):
    text: bytes
    value: float
    top: tuple["Logprob", ...] = ()
    offset: int = 0  # in characters of the content


@dataclass
class Piece:
    """What a round adds to an answer. Calls come whole, with the last piece."""

    index: int
    content: str = ""
    reasoning: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    finish: str | None = None


@dataclass(eq=False)
class Choice:
    index: int
    sequence: Sequence
    reader: Reader
    spelling: Spelling
    top_logprobs: int = 0
    starts_text: bool = False  # it does not continue its prompt's
    tokens: int = 0  # up to a stop string, which the sequence itself may have passed
    reasoning_tokens: int = 0
    characters: int = 0

    def read(self, tokens: list[int]) -> Piece:
        """Token by token, so that nothing depends on how many a round has settled."""
        piece, sequence = Piece(self.index), self.sequence
        records, sequence.records = sequence.records, []
        for i, token in enumerate(tokens):
            text = self.spelling.first(token) if self.starts_text and not self.tokens else self.spelling.bytes[token]
            self.tokens += 1
            if token in self.spelling.eos:
                break
            if records and (logits := records[i].logits) is not None:
                piece.logprobs.append(self._logprob(logits, token))
            was_thinking = self.reader.thinking
            self._add(piece, text)
            self.reasoning_tokens += bool(was_thinking or self.reader.thinking)
            if self.reader.stopped:
                piece.finish = "length" if self.reader.bound else "stop"  # JSON that is cut must not pass as whole
                return piece
        if sequence.finish:
            self._finish(piece)
        return piece

    def _add(self, piece: Piece, text: bytes, last: bool = False) -> None:
        reasoning, content = self.reader.feed(text, last)
        piece.reasoning += reasoning
        piece.content += content
        self.characters += len(content)

    def _logprob(self, logits: Tensor, token: int) -> Logprob:
        logprobs, spelt = logits.log_softmax(dim=0), self.spelling.bytes
        values, others = (column.tolist() for column in logprobs.topk(self.top_logprobs))
        top = tuple(Logprob(spelt[other], value) for other, value in zip(others, values, strict=True))
        return Logprob(spelt[token], float(logprobs[token]), top, self.characters)

    def _finish(self, piece: Piece) -> None:
        sequence = self.sequence
        if isinstance(sequence.error, ValueError):  # no token is left, or the grammar has met its limits
            raise ApiError(str(sequence.error)) from sequence.error
        if sequence.error:
            raise sequence.error
        if sequence.finish == "invalid":
            message = "The answer broke a rule of the schema that no grammar can enforce. Sample, or simplify it."
            raise ApiError(message, status=422, code="invalid_output")
        self._add(piece, b"", last=True)
        piece.calls = sequence.guide.calls if isinstance(sequence.guide, ReplyGuide) else []
        whole = sequence.finish == "stop" and not sequence.steered
        piece.finish = "length" if not whole else "tool_calls" if piece.calls else "stop"
