"""A streamer that turns each pass into a frame: every token so far, and the pass that committed it."""

from collections.abc import Callable
from typing import Any, NamedTuple


class CanvasToken(NamedTuple):
    token: int
    committed: int | None  # the number of the pass that committed it, from 1, or None while it is a guess


class Frame(NamedTuple):
    """The answer as it stands after the pass with this `number`."""

    number: int
    canvas: list[CanvasToken]


class Recorder:
    """Calls `show` with a new frame after each pass, and before that `show_reading` with the prompt's share so far."""

    def __init__(self, show: Callable[[Frame], None], show_reading: Callable[[float], None] | None = None) -> None:
        self._show = show
        self._show_reading = show_reading
        self._has_seen_prompt = False
        self._answer: list[int] = []
        self._frame = Frame(0, [])

    def put(self, value: Any) -> None:
        if self._has_seen_prompt:
            self._answer += value.tolist()
        self._has_seen_prompt = True

    def put_progress(self, read: int, total: int) -> None:
        if self._show_reading:
            self._show_reading(read / total)

    def put_canvas(self, tokens: list[int], committed: list[bool]) -> None:
        all_tokens = self._answer + tokens
        all_committed = [True] * len(self._answer) + committed
        canvas = []
        for position, (token, is_committed) in enumerate(zip(all_tokens, all_committed, strict=True)):
            canvas.append(CanvasToken(token, self._committing_pass(position, token) if is_committed else None))
        self._frame = Frame(self._frame.number + 1, canvas)
        self._show(self._frame)

    def end(self) -> None:
        self.put_canvas([], [])

    def _committing_pass(self, position: int, token: int) -> int:
        """Return the earlier pass that committed this token at this position, or else the present pass."""
        if position < len(self._frame.canvas):
            earlier = self._frame.canvas[position]
            if earlier.token == token and earlier.committed is not None:
                return earlier.committed
        return self._frame.number + 1
