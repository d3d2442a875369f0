"""Scanners follow a call as it is written, so that one which runs out of tokens can be given a short, valid end."""

import re
from collections.abc import Iterable, Mapping

from ....engine.structure.scanner import JsonScanner

DELIMITERS = ",:)]}"
"""A quote ends its string only before one of these, since some templates teach a model to escape no quote."""

_BEFORE_DELIMITER = rf"(?=[{re.escape(DELIMITERS)}]|\Z)"
QUOTED = "|".join(
    rf"{quote}{{3}}(?:[^\\]|\\[\s\S])*?{quote}{{3}}{_BEFORE_DELIMITER}"
    rf"|{quote}(?!{quote}{{2}})(?:[^\\]|\\[\s\S])*?{quote}{_BEFORE_DELIMITER}"
    for quote in "'\""
)
"""A regex for a string of JSON or Python, with its quotes."""

_WHOLE_PIECES = re.compile(rf"""(?:[^'"]+|(?:{QUOTED})(?!\Z))*""".encode())
_WHOLE_STRING = re.compile(QUOTED.encode())
_OPENING_QUOTES = re.compile(b"'''|\"\"\"|['\"]")
_CLOSERS = [b")", b"}", b"]", b",", b":"]


class CallScanner(JsonScanner):
    """Follows calls in JSON or in Python's syntax. A closing writes the required keys, and no other if it can.

    `required_keys` maps the text that starts each function's call to the spellings of the keys that it requires.
    """

    def __init__(self, required_keys: Mapping[str, Iterable[str]]) -> None:
        super().__init__()
        self._required_keys = {head.encode(): sorted(map(str.encode, keys)) for head, keys in required_keys.items()}
        self._quotes = b'"'
        self._settled = 0  # No string is open at this position in the text, and none has just been closed.

    @property
    def terminator(self) -> bytes:
        return self._quotes

    def feed(self, text: bytes) -> None:
        self.text += text
        self._scan_from(self._settled)

    def shortcuts(self) -> list[bytes]:
        if self.escaped:
            return []
        if self.in_string:
            return [*self._completions(self.text[self._settled :]), self._quotes]
        word = self.text[max(map(self.text.rfind, b" ({")) + 1 :]
        return [*_CLOSERS, *self._completions(word), b"="]

    def _scan_from(self, start: int) -> None:
        pieces = _WHOLE_PIECES.match(self.text, start)
        self._settled = pieces.end() if pieces else start
        quotes = _OPENING_QUOTES.match(self.text, self._settled)
        self._quotes = quotes[0] if quotes else b'"'
        self.in_string = bool(quotes) and not _WHOLE_STRING.match(self.text, self._settled)
        backslashes = len(self.text) - len(self.text.rstrip(b"\\"))
        self.escaped = self.in_string and backslashes % 2 == 1

    def _completions(self, start: bytes) -> list[bytes]:
        """What is left to write of each required key that begins so.

        The least used come first, since an object that takes any key would take the same one for ever.
        """
        head = max(self._required_keys, key=self._end_of_latest)
        keys = [key for key in self._required_keys[head] if key.startswith(start) and key != start]
        return [key.removeprefix(start) for key in sorted(keys, key=self.text.count)]

    def _end_of_latest(self, head: bytes) -> tuple[int, int]:
        """Where the head last ends. If one name ends in another, the longer one wins."""
        start = self.text.rfind(head)
        return (-1 if start < 0 else start + len(head)), len(head)
