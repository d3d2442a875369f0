"""Printing an answer as it comes, with a thinking model's reasoning on stderr, apart from the answer on stdout."""

import sys
from typing import Any

from torch import Tensor

from ...engine.prompts.conversation import END_THINK, THINK
from ..serve.reader import Reader

_DIM = "\033[2m"
_RESET = "\033[0m"
_TOKENS_OF_A_MARKER = 16  # A marker and the whitespace after it take no more.


def opens_reasoning(tokenizer: Any, prompt: list[int]) -> bool | None:
    """True if the prompt leaves the reasoning open, False if it has closed it, and None if it does neither."""
    ending = tokenizer.decode(prompt[-_TOKENS_OF_A_MARKER:]).rstrip()
    if ending.endswith(THINK):
        return True
    return False if ending.endswith(END_THINK) else None


class _Decoder:
    """Turns tokens into text as they come. Each is decoded after those before it, which may decide its first space."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._earlier: list[int] = []
        self._pending: list[int] = []

    def feed(self, tokens: list[int], last: bool) -> str:
        """Return the text that these tokens add. A part of a character waits for the rest, unless they are `last`."""
        self._pending += tokens
        text = self._decode(self._earlier + self._pending)
        if not self._pending or (text.endswith("\N{REPLACEMENT CHARACTER}") and not last):
            return ""
        new_text = text[len(self._decode(self._earlier)) :]
        self._earlier = self._pending
        self._pending = []
        return new_text

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


class AnswerPrinter:
    """A streamer. `thinking` is what `opens_reasoning` says, and `answer` is the text so far, without the reasoning."""

    def __init__(self, tokenizer: Any, thinking: bool | None) -> None:
        self.answer = ""
        self._decoder = _Decoder(tokenizer)
        self._reader = Reader((), thinking)
        self._has_seen_prompt = False
        self._is_printing_reasoning = False
        # The markers of reasoning may be special tokens themselves, so the tokenizer can't be left to skip those.
        added_tokens = tokenizer.added_tokens_decoder.items()
        special_ids = {token for token, added in added_tokens if added.special} | set(tokenizer.all_special_ids)
        self._hidden_ids = special_ids - {token for token, added in added_tokens if added.content in (THINK, END_THINK)}

    @property
    def is_thinking(self) -> bool:
        return bool(self._reader.thinking)

    def put(self, value: Tensor) -> None:
        if self._has_seen_prompt:
            self.print_tokens(value.tolist())
        self._has_seen_prompt = True

    def end(self) -> None:
        self.print_tokens([], last=True)

    def print_tokens(self, tokens: list[int], last: bool = False) -> None:
        text = self._decoder.feed([token for token in tokens if token not in self._hidden_ids], last)
        released = self._reader.feed(text.encode(), last)
        if released.reasoning:
            self._print_reasoning(released.reasoning)
        if self._is_printing_reasoning and (last or not self.is_thinking):
            self._is_printing_reasoning = False
            print(f"\n{END_THINK}", file=sys.stderr, flush=True)
        self.answer += released.content
        print(released.content, end="\n" if last else "", flush=True)

    def _print_reasoning(self, text: str) -> None:
        if not self._is_printing_reasoning:
            self._is_printing_reasoning = True
            print(THINK, file=sys.stderr)
        print(f"{_DIM}{text}{_RESET}" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
