"""llguidance, set up the same way for every grammar. A matcher is its object for a position in a grammar."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..extras import require
from .callbacks import call_guarded, run_callback

# Fixed separators double the forced tokens.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A row of the parser holds several items for each key or branch that may come next. The limits also cap a step's time.
_LIMITS = {"max_items_in_row": 200_000, "step_max_items": 500_000, "verbose_errors": False}
_MAX_QUOTED_CHARACTERS = 300


def llguidance() -> Any:
    return require("llguidance", "structured")


@dataclass(frozen=True)
class _Tokenizer:
    """A tokenizer with the attributes that llguidance's `TokenizerWrapper` reads."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    encode: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return run_callback(self.encode, text)


def make_tokenizer(
    spellings: Sequence[bytes], special: Sequence[int], eos: Sequence[int], encode: Callable[[bytes], list[int]]
) -> Any:
    """Make llguidance's tokenizer. It calls `encode` back for masks and forced tokens: see `call_guarded`."""

    def make() -> Any:
        wrapper = llguidance().TokenizerWrapper(_Tokenizer(spellings, special, eos[0], encode))
        return llguidance().LLTokenizer(wrapper, eos_token=list(eos))

    return call_guarded(make)


@cache
def byte_tokenizer() -> Any:
    """Return a tokenizer in which each byte is the token of its own number, and the token after those is the EOS."""
    spellings = [bytes([byte]) for byte in range(256)]
    eos = [len(spellings)]
    return make_tokenizer([*spellings, b"<end>"], special=eos, eos=eos, encode=list)


def make_matcher(tokenizer: Any, grammar: str) -> Any:
    return llguidance().LLMatcher(tokenizer, grammar, log_level=0, limits=llguidance().LLParserLimits(**_LIMITS))


def json_grammar(schema: Any) -> str:
    return llguidance().LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_STYLE)


def complaint(matcher: Any) -> str:
    """Return in one line why a matcher has failed, or "" if it has not."""
    lines = matcher.get_error().splitlines() or [""]
    # A regex's error quotes the regex over several lines, and ends with the reason.
    reasons = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return brief((reasons or lines)[0]).rstrip(".")


def brief(text: str) -> str:
    """Shorten the caller's input for quoting in a message. It may be a megabyte long."""
    if len(text) <= _MAX_QUOTED_CHARACTERS:
        return text
    half = _MAX_QUOTED_CHARACTERS // 2
    return f"{text[:half]} ... {text[-half:]}"
