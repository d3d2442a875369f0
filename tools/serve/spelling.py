"""Tokens as the bytes that they add to an answer."""

from typing import Any

from ...engine.structure.vocabulary import Vocabulary
from .calls.syntax import JsonSyntax, PythonSyntax

THINK, END_THINK = "<think>", "</think>"
_MARKERS = (THINK, END_THINK, JsonSyntax.opening, JsonSyntax.closing, PythonSyntax.opening, PythonSyntax.closing)


class Spelling:
    """A special token adds nothing, unless it marks reasoning or a call."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos: tuple[int, ...]) -> None:
        self.tokenizer, self.eos = tokenizer, eos
        self.vocabulary = Vocabulary.of(tokenizer, vocab_size, eos)
        known = min(len(tokenizer), vocab_size)
        self.bytes = [self.vocabulary.tokens.decode_bytes([token]) for token in range(known)]
        self.bytes += [b""] * (vocab_size - known)
        self.markers: dict[str, int] = {}  # those that have a token of their own
        for token, added in tokenizer.added_tokens_decoder.items():
            if token < vocab_size:
                self.bytes[token] = b"" if added.special and added.content not in _MARKERS else added.content.encode()
                self.markers |= {added.content: token} if added.content in _MARKERS else {}

    def encode(self, text: str) -> list[int]:
        """For a marker, or a part of one."""
        return [self.markers[text]] if text in self.markers else self.vocabulary.tokens.tokenize_str(text)

    def first(self, token: int) -> bytes:
        """At the start of a text, some tokenizers drop the space that marks a word."""
        text = self.bytes[token]
        dropped = text.startswith(b" ") and not self.tokenizer.decode([token]).startswith(" ")
        return text[1:] if dropped else text
