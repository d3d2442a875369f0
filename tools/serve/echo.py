"""Repeats a prompt before its answers, for a completion that asks for `echo`, and scores the prompt's own tokens."""

import codecs
from dataclasses import dataclass, replace
from typing import Any

from ...engine.conventions import request_options
from ...engine.decode.options import LONGEST_DRAFT
from ...engine.decode.sequence import Sequence
from .choice import logprob_of, spelt_out
from .events import Delta
from .spelling import Spelling


@dataclass(eq=False)
class Scorer:
    """Reads the log-probabilities of prompt number `index`, from its second token on."""

    index: int
    sequence: Sequence
    spelling: Spelling
    top_logprobs: int
    offsets: list[int]  # Each token of the prompt begins after so many characters of its text.
    tokens: int = 1  # These have been read.

    def read(self, tokens: list[int]) -> Delta:
        if self.sequence.error:
            raise self.sequence.error
        delta = Delta(self.index, finish="length" if self.sequence.finish else None)
        records = self.sequence.records
        self.sequence.records = []
        for token, record in zip(tokens, records, strict=True):
            assert record.logits is not None
            offset = self.offsets[self.tokens]
            delta.logprobs.append(logprob_of(token, record.logits, self.top_logprobs, offset, self.spelling))
            self.tokens += 1
        return delta


def scoring_sequence(model: Any, ids: list[int], scope: bytes) -> Sequence:
    """A sequence that has the first token as its prompt, and all the others forced as its answer.

    So it reuses no other request's prefix, and holds the logits of only one round at a time.
    """
    options = request_options(
        model,
        1,
        method="autoregressive",
        block_size=LONGEST_DRAFT,
        temperature=0,
        max_new_tokens=len(ids) - 1,
        min_new_tokens=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    without_ends = replace(options, eos_token_id=(), stop_strings=())
    return Sequence(ids[:1], without_ends, scope=scope, forced_tokens=ids[1:])


def token_offsets(ids: list[int], text: str, spelling: Spelling) -> list[int]:
    """How many characters of `text` come before each of its tokens. A BOS that the tokenizer has added takes none."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    starts = []
    length = 0
    for token in ids:
        starts.append(length)
        length += len(decoder.decode(spelt_out(token, spelling)))
    added = max(0, length - len(text))
    return [max(0, start - added) for start in starts]
