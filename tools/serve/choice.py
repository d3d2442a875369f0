"""One of a request's answers: its sequence, and the events that the sequence's tokens come to."""

from dataclasses import dataclass

from torch import Tensor

from ...engine.decode.sequence import Sequence
from .errors import ApiError
from .events import Delta, Finish, Logprob, Usage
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
    tokens: int = 0  # These have been read. The sequence may have gone on beyond a stop string.
    reasoning_tokens: int = 0
    characters: int = 0  # The content has so many.

    def read(self, tokens: list[int]) -> Delta:
        """Read a round's tokens one by one, so that nothing depends on how many the round has settled."""
        delta = Delta(self.index)
        records = self.sequence.records
        self.sequence.records = []
        for position, token in enumerate(tokens):
            self.tokens += 1
            if token in self.spelling.eos:
                self._read_eos(delta, token)
                break
            logits = records[position].logits if records else None
            if logits is not None:
                delta.logprobs.append(self._logprob(logits, token))
            self._read_token(delta, token)
            if self.reader.stopped:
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
        logprobs = logits.log_softmax(dim=0)
        best = logprobs.topk(self.top_logprobs)
        texts = [self.spelling.bytes[alternative] for alternative in best.indices.tolist()]
        top = tuple(map(Logprob, texts, best.values.tolist()))
        return Logprob(self.spelling.bytes[token], float(logprobs[token]), top, self.characters)

    def _finish(self, delta: Delta) -> None:
        self._raise_failure()
        self._add(delta, self.reader.feed(b"", last=True))
        if isinstance(self.sequence.guide, ReplyGuide):
            delta.calls = self.sequence.guide.calls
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


def count_usage(choices: list[Choice], answers_per_prompt: int) -> Usage:
    first_answers = [choice.sequence for choice in choices[::answers_per_prompt]]
    return Usage(
        prompt_tokens=sum(len(sequence.prompt) for sequence in first_answers),
        cached_tokens=sum(min(sequence.reused, len(sequence.prompt)) for sequence in first_answers),
        completion_tokens=sum(choice.tokens for choice in choices),
        reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
    )
