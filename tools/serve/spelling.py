"""Tokens as the bytes that they add to an answer."""

from typing import Any

from ...engine.structure.vocabulary import Vocabulary
from .calls.json_syntax import JsonSyntax, ListedJsonSyntax
from .calls.python_syntax import PythonSyntax

THINK = "<think>"
END_THINK = "</think>"
_MARKERS = (
    *(THINK, END_THINK, JsonSyntax.opening, JsonSyntax.closing),
    *(PythonSyntax.opening, PythonSyntax.closing, ListedJsonSyntax.opening),
)


class Spelling:
    """A marker is a text that opens or closes reasoning or a call. Any other special token is hidden from answers."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos: tuple[int, ...]) -> None:
        self.tokenizer = tokenizer
        self.eos = eos
        self.vocabulary = Vocabulary.of(tokenizer, vocab_size, eos)
        self.markers: dict[str, int] = {}  # The markers that have a token of their own.
        self.hidden: dict[int, str] = {}  # The texts of the hidden tokens, which stop strings may name.
        # The backbone's vocabulary may be padded beyond the tokenizer's.
        self.bytes = [b""] * vocab_size
        for token in range(min(len(tokenizer), vocab_size)):
            self.bytes[token] = self._bytes_of(token)
        for token, added in tokenizer.added_tokens_decoder.items():
            if token < vocab_size:
                self._spell_added_token(token, added.content, added.special)

    def _bytes_of(self, token: int) -> bytes:
        """llguidance keeps the byte 0xFF for a use of its own, and spells the token of that byte as nothing."""
        spelt = self.vocabulary.tokens.decode_bytes([token])
        if not spelt and self.tokenizer.decode([token]) == "\N{REPLACEMENT CHARACTER}":
            return b"\xff"
        return spelt

    def _spell_added_token(self, token: int, text: str, special: bool) -> None:
        self.bytes[token] = text.encode()
        if text in _MARKERS:
            self.markers[text] = token
        elif special:
            self.hidden[token] = text
            self.bytes[token] = b""

    def encode(self, text: str) -> list[int]:
        """The tokens of a marker, or of a part of one."""
        return [self.markers[text]] if text in self.markers else self.vocabulary.encode(text.encode())

    def at_start(self, token: int) -> bytes:
        """A token's bytes at the start of a text, where some tokenizers drop the space that marks a word."""
        text = self.bytes[token]
        drops_space = text.startswith(b" ") and not self.tokenizer.decode([token]).startswith(" ")
        return text[1:] if drops_space else text
