"""Splits an answer's bytes into its reasoning and its content, and hands each on as soon as it can't change."""

import codecs
import string
from collections.abc import Sequence
from typing import NamedTuple

from .calls.base import ToolCall
from .spelling import END_THINK, THINK
from .toolset import Toolset


class Released(NamedTuple):
    """What some more bytes of an answer have added to its reasoning and to its content."""

    reasoning: str = ""
    content: str = ""


class _Match(NamedTuple):
    """Where a marker begins in the pending text. Without a `marker`, one may yet begin there."""

    position: int
    marker: str | None = None


class _HiddenToken(NamedTuple):
    """A special token that the answer does not show. It stands before the pending character at `position`."""

    position: int
    text: str


class Reader:
    """Reads one answer. Its content ends before a stop string, or before the marker that opens a call of its `tools`.

    `thinking` says whether the prompt has opened the reasoning, and is None if the answer may open it itself.
    An answer is `bound` if it must be JSON or a call. In JSON, a marker is only a part of a string.
    If the answer may make no call, the marker `barred` ends it as a stop string would. An answer that
    `starts_text` does not continue a turn of the prompt.
    """

    def __init__(
        self,
        stops: Sequence[str],
        thinking: bool | None = False,
        bound: bool = False,
        tools: Toolset | None = None,
        barred: str | None = None,
        starts_text: bool = True,
    ) -> None:
        self.stops = stops
        self.thinking = thinking
        self.tools = tools
        self.opening = tools.syntax.opening if tools else barred
        self.bound = bound
        self.barred = barred
        self.stopped = False  # A stop string, or the barred marker, has ended the answer.
        self.stop_string: str | None = None
        self.unguided_calls: list[ToolCall] = []  # The reasoning ended with these, or the content was only these.
        # The content is kept back while it may be calls without their markers.
        self._unmarked_start = tools.syntax.unmarked_start if tools and starts_text and not bound else None
        self.calling = False  # The rest of the answer is tool calls, which its guide reads.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""  # This text is kept back, as it may yet become a marker.
        self._hidden: list[_HiddenToken] = []
        self._skips_whitespace = bool(thinking) and starts_text  # Whitespace after <think> and </think> is left out.

    def feed(self, data: bytes, last: bool = False) -> Released:
        """Read the next bytes. With `last`, no more follow, so nothing is kept back."""
        if self.stopped or self.calling:
            return Released()
        self._pending += self._decoder.decode(data, last)
        if self.thinking is None and not self._decide_thinking(last):
            return Released()
        reasoning = self._take_reasoning(last) if self.thinking else ""
        content = "" if self.thinking else self._take_content(last)
        return Released(reasoning, content)

    def feed_hidden(self, text: str) -> Released:
        """Read a special token that adds no text to the answer, but whose own text a stop string may name."""
        if not self.stops or self.thinking or self.stopped or self.calling:
            return Released()
        self._hidden.append(_HiddenToken(len(self._pending), text))
        # A stop string can't span more tokens than it has characters.
        del self._hidden[: -max(map(len, self.stops))]
        if self.thinking is None and self._find_stop_in_hidden(last=True).marker:
            self.thinking = False
        return self.feed(b"")

    def _decide_thinking(self, last: bool) -> bool:
        """Find out whether the answer starts with <think>. Returns False while it is too early to tell."""
        start = self._pending.lstrip(string.whitespace)
        if start.startswith(THINK):
            self.thinking = True
            self._skips_whitespace = True
            self._pending = start.removeprefix(THINK)
            self._hidden = []
        elif last or not THINK.startswith(start):
            self.thinking = False
        return self.thinking is not None

    def _take_reasoning(self, last: bool) -> str:
        self._skip_whitespace()
        match = _find([END_THINK], self._pending, last)
        if not self.tools:
            reasoning = self._take(match.position)
        elif match.marker or last:
            reasoning, self.unguided_calls = self.tools.trailing_calls(self._take(match.position))
        else:  # What follows an opening marker is kept back, until it is known whether the reasoning ends with calls.
            opening = _find([self.tools.syntax.opening], self._pending, last)
            reasoning = self._take(min(match.position, opening.position))
        if match.marker:
            self._take(len(END_THINK))
            self.thinking = False
            self._skips_whitespace = True
        return reasoning

    def _take_content(self, last: bool) -> str:
        self._skip_whitespace()
        if self.bound and self.opening:  # What is pending at the end is a call that was cut short, and no content.
            last = False
        if self.tools and not self.tools.syntax.has_marker and not self._may_start_with(self.tools.syntax.opening):
            self.opening = None
        markers = [*self.stops, self.opening] if self.opening else self.stops
        match = _find(markers, self._pending, last)
        if self._hidden:
            match = _earliest(match, self._find_stop_in_hidden(last))
        if not match.marker and self._may_be_unmarked_calls(last):
            return ""
        content = self._take(match.position)
        if match.marker:
            self.stop_string = match.marker if match.marker in self.stops else None
            self.stopped = match.marker in (*self.stops, self.barred)
            self.calling = not self.stopped
        if content and self.bound:  # The answer is JSON, then, and no call.
            self.opening = None
        return content

    def _may_be_unmarked_calls(self, last: bool) -> bool:
        """Whether the pending content must wait. If it is the whole content, and is such calls, they are taken."""
        if not (self.tools and self._unmarked_start and self._may_start_with(self._unmarked_start)):
            self._unmarked_start = None
            return False
        if not last:
            return True
        calls = self.tools.unmarked_calls(self._pending)
        self.unguided_calls = calls or self.unguided_calls
        return bool(calls)

    def _may_start_with(self, opening: str) -> bool:
        return opening.startswith(self._pending.lstrip(string.whitespace)[: len(opening)])

    def _find_stop_in_hidden(self, last: bool) -> _Match:
        """Look for a stop string in the pending text with its hidden tokens spelt out."""
        spelt = list(self._pending)
        positions = list(range(len(spelt) + 1))  # Each character of `spelt` has this position in the pending text.
        for position, text in reversed(self._hidden):
            spelt[position:position] = text
            positions[position:position] = [position] * len(text)
        match = _find(self.stops, "".join(spelt), last)
        return _Match(positions[match.position], match.marker)

    def _skip_whitespace(self) -> None:
        if self._skips_whitespace:
            self._take(len(self._pending) - len(self._pending.lstrip()))
            self._skips_whitespace = not self._pending

    def _take(self, count: int) -> str:
        """Remove the first `count` pending characters, and return them."""
        taken = self._pending[:count]
        self._pending = self._pending[count:]
        self._hidden = [_HiddenToken(position - count, text) for position, text in self._hidden if position >= count]
        return taken


def _find(markers: Sequence[str], text: str, last: bool) -> _Match:
    """The first marker in the text. If there is none, the first position from which one may yet be completed."""
    matches = [_Match(text.index(marker), marker) for marker in markers if marker in text]
    if matches:
        return min(matches)
    if markers and not last:
        longest = max(map(len, markers))
        for position in range(max(0, len(text) - longest), len(text)):
            if any(marker.startswith(text[position:]) for marker in markers):
                return _Match(position)
    return _Match(len(text))


def _earliest(*matches: _Match) -> _Match:
    """A whole marker comes before one that may yet be completed."""
    return min(matches, key=lambda match: (match.marker is None, match.position))
