"""--show-steps draws the canvas on stderr, with one line for each pass."""

import shutil
import sys
from typing import Any

from torch import Tensor

OPEN_POSITION = "░"
_GREEN = "\033[32m"
_DIM = "\033[2m"
_RESET = "\033[0m"
_CONTEXT_TOKENS = 40  # of earlier text, shown at the start of a line


class CanvasPrinter:
    """A streamer. On a terminal, new text is green and an open position shows its guess, dimmed. Elsewhere it is ░."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._has_seen_prompt = False
        self._answer: list[int] = []
        self._drawn_count = 0  # of the answer's tokens
        self._pass_number = 0

    def put(self, value: Tensor) -> None:
        if self._has_seen_prompt:
            self._answer += value.tolist()
        self._has_seen_prompt = True

    def put_canvas(self, tokens: list[int], committed: list[bool]) -> None:
        self._pass_number += 1
        line = self._earlier_text() + self._paint(self._answer[self._drawn_count :], is_committed=True)
        for token, is_committed in zip(tokens, committed, strict=True):
            line += self._paint([token], is_committed)
        self._drawn_count = len(self._answer)
        print(f"{self._pass_number:4} {line}", file=sys.stderr)

    def end(self) -> None:
        if self._drawn_count < len(self._answer):
            self.put_canvas([], [])

    def _earlier_text(self) -> str:
        """Return the end of the text that earlier lines showed, in about a third of the terminal's width."""
        tokens = self._answer[max(0, self._drawn_count - _CONTEXT_TOKENS) : self._drawn_count]
        width = max(1, shutil.get_terminal_size().columns // 3)
        return self._printable(tokens)[-width:]

    def _paint(self, tokens: list[int], is_committed: bool) -> str:
        if not sys.stderr.isatty():
            return self._printable(tokens) if is_committed else OPEN_POSITION
        colour = _GREEN if is_committed else _DIM
        return f"{colour}{self._printable(tokens)}{_RESET}"

    def _printable(self, tokens: list[int]) -> str:
        """Return the tokens' text on one line, with nothing in it that a terminal would obey."""
        text = self._tokenizer.decode(tokens).replace("\n", "↵")
        return "".join(character if character.isprintable() else "\ufffd" for character in text)
