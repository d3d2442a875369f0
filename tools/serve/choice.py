"""One of a request's answers: its sequence, and the events that the sequence's tokens come to."""

import time
from dataclasses import dataclass

from torch import Tensor

from ...engine.decode.sequence import Sequence
from .errors import ApiError
from .events import Delta, Finish, Logprob
from .guide import ReplyGuide
from .reader import Reader, Released
from .spelling import Spelling


@dataclass(eq=False)
class Choice:
    index: int
    sequence: Sequence
    reader: Reader
    spelling: Spelling
    top_logprobs: int = 0
    starts_text: bool = False  # The answer is a text of its own, and does not continue its prompt's.
    echoes: bool = False  # Its log-probabilities follow the prompt's, and include special tokens and the EOS.
    first_token_time: float | None = None
    tokens: int = 0  # These have been read. The sequence may have gone on beyond a stop string.
    reasoning_tokens: int = 0
    characters: int = 0  # The content has so many.

    def read(self, tokens: list[int]) -> Delta:
        """Read a round's tokens one by one, so that nothing depends on how many the round has settled."""
        if self.first_token_time is None:
            self.first_token_time = time.perf_counter()
        delta = Delta(self.index)
        records = self.sequence.records
        self.sequence.records = []
        for position, token in enumerate(tokens):
            self.tokens += 1
            is_eos = token in self.spelling.eos
            logits = records[position].logits if records else None
            if logits is not None and (self.echoes or not is_eos):  # Scorers count on one entry after the prompt's.
                delta.logprobs.append(self._logprob(logits, token))
            if is_eos:
                self._read_eos(delta, token)
                break
            self._read_token(delta, token)
            if self.reader.stopped:
                delta.stop_string = self.reader.stop_string
                delta.finish = "length" if self.reader.bound else "stop"  # JSON that is cut must not pass as whole.
                return delta
        if self.sequence.finish:
            self._finish(delta)
        return delta

    def _read_token(self, delta: Delta, token: int) -> None:
        was_thinking = self.reader.thinking
        if token in self.spelling.hidden:
            released = self.reader.feed_hidden(self.spelling.hidden[token])
        elif self.starts_text and self.tokens == 1:
            released = self.reader.feed(self.spelling.at_start(token))
        else:
            released = self.reader.feed(self.spelling.bytes[token])
        self._add(delta, released)
        if was_thinking or self.reader.thinking:
            self.reasoning_tokens += 1

    def _read_eos(self, delta: Delta, token: int) -> None:
        """A stop string may begin before the EOS and reach into it. JSON that has come to its end stays whole."""
        if token in self.spelling.hidden and not self.reader.bound:
            self._add(delta, self.reader.feed_hidden(self.spelling.hidden[token]))

    def _add(self, delta: Delta, released: Released) -> None:
        delta.reasoning += released.reasoning
        delta.content += released.content
        self.characters += len(released.content)

    def _logprob(self, logits: Tensor, token: int) -> Logprob:
        logprob = logprob_of(token, logits, self.top_logprobs, self.characters, self.spelling)
        return logprob if self.echoes else logprob._replace(text=self.spelling.bytes[token])

    def _finish(self, delta: Delta) -> None:
        self._raise_failure()
        self._add(delta, self.reader.feed(b"", last=True))
        if isinstance(self.sequence.guide, ReplyGuide):
            delta.calls = self.sequence.guide.calls or self.reader.unguided_calls
        delta.stop_string = self.reader.stop_string
        delta.finish = self._finish_reason(bool(delta.calls))

    def _finish_reason(self, has_calls: bool) -> Finish:
        if self.sequence.finish != "stop" or self.sequence.steered:
            return "length"
        return "tool_calls" if has_calls else "stop"

    def _raise_failure(self) -> None:
        error = self.sequence.error
        if isinstance(error, ValueError):  # No token is left to pick, or the grammar has met its limits.
            raise ApiError(str(error)) from error
        if error:
            raise error
        if self.sequence.finish == "invalid":
            message = "The answer broke a rule of the schema that no grammar can enforce. Sample, or simplify it."
            raise ApiError(message, status=422, code="invalid_output")


def logprob_of(token: int, logits: Tensor, alternatives: int, offset: int, spelling: Spelling) -> Logprob:
    """A token's log-probability by the logits before it, with those of so many of the likeliest tokens."""
    logprobs = logits.log_softmax(dim=0)
    best = logprobs.topk(alternatives)
    texts = [spelt_out(alternative, spelling) for alternative in best.indices.tolist()]
    top = tuple(map(Logprob, texts, best.values.tolist()))
    return Logprob(spelt_out(token, spelling), float(logprobs[token]), top, offset)


def spelt_out(token: int, spelling: Spelling) -> bytes:
    """A token's bytes, also if it is a special token that answers hide."""
    return spelling.hidden[token].encode() if token in spelling.hidden else spelling.bytes[token]
