"""Printing an answer as it comes, with a thinking model's reasoning on stderr, apart from the answer on stdout."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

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


class AnswerPrinter(TextStreamer):  # type: ignore[misc]
    """A streamer. `thinking` is what `opens_reasoning` says, and `answer` is the text so far, without the reasoning."""

    def __init__(self, tokenizer: Any, thinking: bool | None) -> None:
        super().__init__(tokenizer, clean_up_tokenization_spaces=False)
        self.answer = ""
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
            self._put_visible(value.tolist())
        self._has_seen_prompt = True

    def print_whole(self, tokens: list[int]) -> None:
        """Print an answer that was not streamed."""
        self._put_visible(tokens)
        self.end()

    def _put_visible(self, tokens: list[int]) -> None:
        visible = [token for token in tokens if token not in self._hidden_ids]
        if visible:
            super().put(torch.tensor(visible))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        released = self._reader.feed(text.encode(), stream_end)
        if released.reasoning:
            self._print_reasoning(released.reasoning)
        if self._is_printing_reasoning and (stream_end or not self.is_thinking):
            self._is_printing_reasoning = False
            print(f"\n{END_THINK}", file=sys.stderr, flush=True)
        self.answer += released.content
        print(released.content, end="\n" if stream_end else "", flush=True)

    def _print_reasoning(self, text: str) -> None:
        if not self._is_printing_reasoning:
            self._is_printing_reasoning = True
            print(THINK, file=sys.stderr)
        print(f"{_DIM}{text}{_RESET}" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
