"""The search for a closing: a short text that leads from a position in a grammar to a valid end.

The search is greedy, and goes byte by byte. It takes the bytes that the grammar forces, and where there is a choice, it
takes the first allowed byte of an order that favours ending things.
"""

import copy
import time
from bisect import bisect_left
from collections import Counter
from typing import Any

from .formats import PLAIN_VALUES
from .scanner import BACKSLASH, JsonScanner
from .vocabulary import Vocabulary

MAX_CHOICES = 1024
BASE_CHOICES = 32
CHOICES_PER_TOKEN_OF_ROOM = 4
MAX_BYTES = 1 << 16
MAX_CPU_SECONDS = 0.5  # only a grammar with thousands of branches open at once is slow enough to meet this

# These orders are tried inside a string or a regex.
_COMMON = b"0a1A.@-_:/bcdefghijklmnopqrstuvwxyz23456789BCDEFGHIJKLMNOPQRSTUVWXYZ!#$%"
_TEXT = _COMMON + b"&'()*+,;<=>?[]^`{|}~\" "
_AWKWARD = bytes([BACKSLASH, *range(32), *range(127, 256)])
_PADDING = b"a0A"
# These orders are tried between JSON's strings.
_PUNCTUATION = b"}]),: "  # the parenthesis ends a tool call
_DIGITS = b"0123456789"
_VALUE_STARTS = b'"ntf.-[{' + _TEXT  # containers come last, or a recursive schema would never end

_PLAIN_VALUES = [value.encode() for value in PLAIN_VALUES]


def _plain_endings() -> list[bytes]:
    """Return all the endings of the plain values, the shortest first."""
    endings = [value[start:] for value in _PLAIN_VALUES for start in range(len(value))]
    return sorted(dict.fromkeys(endings), key=len)


_PLAIN_ENDINGS = _plain_endings()


def _family_of(byte: int) -> int:
    """Return the byte that stands for this one's family. The digits are one family, and so is each case of letters."""
    for first, last in (b"09", b"az", b"AZ"):
        if first <= byte <= last:
            return first
    return byte


_FAMILY = [_family_of(byte) for byte in range(256)]


class Search:
    """One attempt. Its cost is bounded by `room`, the tokens that the closing may have, and by the limits above."""

    def __init__(self, matcher: Any, vocabulary: Vocabulary, scanner: JsonScanner | None, room: int) -> None:
        self._matcher = matcher.deep_copy()  # a hard regex can use up a matcher's fuel, which breaks it for good
        self._vocabulary = vocabulary
        self._scanner = copy.copy(scanner)
        self._token_of_byte = vocabulary.single_bytes
        self._order = _TEXT
        self._bytes_left = min(MAX_BYTES, max(room, 1) * vocabulary.longest)
        self._max_choices = min(MAX_CHOICES, BASE_CHOICES + CHOICES_PER_TOKEN_OF_ROOM * room)
        self._chosen_in_value: Counter[int] = Counter()  # by family, since the present JSON value began
        self._chosen_in_all: Counter[int] = Counter()  # by byte
        self.choices = 0

    def run(self, order: bytes | None) -> list[int] | None:
        """Return the closing's tokens, if one is found. `order` replaces the usual order of bytes in a string."""
        self._order = order or _TEXT
        matcher = self._matcher
        text = b""
        deadline = time.thread_time() + MAX_CPU_SECONDS
        while self.choices < self._max_choices and not matcher.is_accepting() and time.thread_time() < deadline:
            self.choices += 1
            step = matcher.compute_ff_bytes() or self._choose()
            if matcher.is_error() or not self._can_write(step):
                break
            matcher.consume_tokens([self._token_of_byte[byte] for byte in step])
            text += step
            self._bytes_left -= len(step)
            if self._scanner:
                self._scanner.feed(step)
        return self._vocabulary.encode(text) if matcher.is_accepting() else None

    def other_order(self) -> bytes | None:
        """After a search that ran out of choices, suggest an order that puts last what kept being chosen.

        That may be the tag of a recursive branch, for example.
        """
        order = bytes(sorted(self._order, key=lambda byte: self._chosen_in_all[byte]))
        return order if self.choices >= self._max_choices and order != self._order else None

    def _can_write(self, step: bytes) -> bool:
        return 0 < len(step) <= self._bytes_left and set(step) <= self._token_of_byte.keys()

    def _allows(self, *tokens: int) -> bool:
        return self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def _first_allowed(self, order: bytes, *following_tokens: int) -> bytes:
        """Return the first byte of `order` that may come next, with the `following_tokens` after it, or else b""."""
        for byte in order:
            if byte in self._token_of_byte and self._allows(self._token_of_byte[byte], *following_tokens):
                return bytes([byte])
        return b""

    def _spell(self, text: bytes) -> list[int]:
        return [self._token_of_byte.get(byte, 0) for byte in text]

    def _end_tokens(self) -> list[int]:
        """Return the tokens that end the present string, or else the whole text."""
        return self._spell(self._scanner.terminator) if self._scanner else [self._vocabulary.tokens.eos_token]

    def _choose(self) -> bytes:
        for shortcut in self._scanner.shortcuts() if self._scanner else ():
            if self._allows(*self._spell(shortcut)):
                self._chosen_in_value.clear()
                return shortcut
        if self._scanner and not self._scanner.in_string:
            return self._choose_between_strings()
        return self._choose_in_pattern()

    def _choose_between_strings(self) -> bytes:
        punctuation = self._first_allowed(_PUNCTUATION)
        if punctuation:
            self._chosen_in_value.clear()
            return punctuation
        # The digits take turns, because a number above 0 can't be reached by zeros alone.
        digits = bytes(sorted(_DIGITS, key=lambda digit: self._chosen_in_value[digit]))
        step = self._first_allowed(digits + _VALUE_STARTS)
        self._chosen_in_value.update(step)
        return step

    def _choose_in_pattern(self) -> bytes:
        """Prefer bytes that finish the pattern. Then prefer a family that has not been tried, which may end a loop."""
        finishing = self._first_allowed(_COMMON, *self._end_tokens()) or self._padding() or self._plain_value()
        if finishing:
            return finishing
        least_tried_first = bytes(sorted(self._order, key=lambda byte: self._chosen_in_value[_FAMILY[byte]]))
        step = self._first_allowed(least_tried_first + _AWKWARD)
        self._chosen_in_value.update(_FAMILY[byte] for byte in step)
        self._chosen_in_all.update(step)
        return step

    def _padding(self) -> bytes:
        """Return a run of one byte that finishes a string which is only too short. It counts as a single choice."""
        if self._chosen_in_value:  # padding was already tried at this value's first choice
            return b""
        for byte in _PADDING:
            if byte in self._token_of_byte:
                length = self._repeats_to_end(self._token_of_byte[byte])
                if length:
                    return bytes([byte]) * length
        return b""

    def _plain_value(self) -> bytes:
        """Return a plain value of some format that fits an empty string, or the ending of one that finishes it."""
        if self._chosen_in_value or not self._scanner:  # they were already tried at this value's first choice
            return b""
        is_empty = self._scanner.text.endswith(self._scanner.terminator)
        end_tokens = self._end_tokens()
        for text in _PLAIN_VALUES if is_empty else _PLAIN_ENDINGS:
            if self._allows(*self._spell(text), *end_tokens):
                return text
        return b""

    def _repeats_to_end(self, token: int) -> int:
        """Return how often a token must be repeated before the end may follow, or 0 if that never happens."""

        def may_end_after(length: int) -> bool:
            return self._allows(*[token] * length, *self._end_tokens())

        length = 1
        while length < self._bytes_left:
            doubled = min(2 * length, self._bytes_left)
            length = self._matcher.validate_tokens([token] * doubled)
            if length and may_end_after(length):
                return bisect_left(range(length), True, lo=1, key=may_end_after)
            if length < doubled:
                break
        return 0
