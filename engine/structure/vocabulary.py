"""A tokenizer as llguidance sees it."""

import threading
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..extras import require
from .callbacks import call_guarded
from .matchers import make_tokenizer

_vocabularies: WeakKeyDictionary[Any, dict[Any, "Vocabulary"]] = WeakKeyDictionary()
_lock = threading.Lock()


class Vocabulary:
    """The bytes of each token, for a model with `size` logits. It takes a second to build, so get it from `of`."""

    def __init__(self, tokenizer: Any, size: int, eos: tuple[int, ...]) -> None:
        from_tokenizer = require("llguidance.hf", "structured").from_tokenizer
        stock = from_tokenizer(tokenizer, n_vocab=max(size, len(tokenizer)), eos_token=list(eos), slices=[])
        spellings = [stock.decode_bytes([token]) for token in range(stock.vocab_size)]
        special = [token for token in range(stock.vocab_size) if stock.is_special_token(token)]
        self.size = size
        self.tokens = make_tokenizer(spellings, special, eos, partial(_encode_as_text, stock))
        self.lengths = [len(spelling) for spelling in spellings[:size]]
        self.longest = max(self.lengths)

        reserved = {*special, *eos}
        self.single_bytes: dict[int, int] = {}  # maps a byte to the token that spells only it
        for token, spelling in enumerate(spellings[:size]):
            if len(spelling) == 1 and token not in reserved:
                self.single_bytes[spelling[0]] = token

    @classmethod
    def of(cls, tokenizer: Any, size: int, eos: tuple[int, ...]) -> "Vocabulary":
        """Return the vocabulary, which is remembered for as long as the tokenizer lives."""
        key = (size, eos, len(tokenizer))
        with _lock:
            remembered = _vocabularies.setdefault(tokenizer, {})
            if key not in remembered:
                remembered[key] = cls(tokenizer, size, eos)
            return remembered[key]

    def encode(self, text: bytes) -> list[int]:
        """Return tokens that spell exactly this text. None of them is special."""
        return call_guarded(self.tokens.tokenize_bytes, text)


def _encode_as_text(stock: Any, text: bytes) -> list[int]:
    """Use the tokenizer's usual tokens, unless it reads a special token into the text or normalises it."""
    tokens = stock.tokenize_bytes(text)
    if any(map(stock.is_special_token, tokens)) or stock.decode_bytes(tokens) != text:
        return stock.greedy_tokenize(text.decode())
    return tokens
