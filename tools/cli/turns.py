"""The user's turns of a chat, from a terminal or a pipe. A turn is a message or one of the chat's commands."""

import re
import sys
from collections.abc import Callable, Iterator

from ...engine.prompts.text import MAX_CHARACTERS
from .keyboard import Keyboard
from .streams import piped_line, read_utf8

PROMPT = "> "
CONTINUATION = ". "
FENCE = '"""'
"""A message may span several lines between two of these."""

LineReader = Callable[[str], str | None]
"""Shows a prompt, and returns the next line, or None at the end of the input."""


def is_command(text: str) -> bool:
    """A slash and one word are a command, even a mistyped one. A message may still start with a path."""
    return bool(re.fullmatch(r"/([a-zA-Z]+|\?)", text.strip()))


def read_turns() -> Iterator[str]:
    """Yield each turn until the input ends."""
    if sys.stdin.isatty():
        return _typed_turns(Keyboard())
    return _piped_turns()


def _piped_turns() -> Iterator[str]:
    def read_line(prompt: str) -> str | None:
        return piped_line(prompt, limit=MAX_CHARACTERS + 1)

    read_utf8()
    while (line := read_line(PROMPT)) is not None:
        yield _rest_of_fenced(line, read_line) if _opens_fence(line) else line


def _typed_turns(keyboard: Keyboard) -> Iterator[str]:
    while True:
        try:
            line = keyboard.read_line(PROMPT)
            if line is None:
                return
            turns = [_rest_of_fenced(line, keyboard.read_line)] if _opens_fence(line) else _pasted(line, keyboard)
        except KeyboardInterrupt:
            print("\nType /bye to leave.", file=sys.stderr)
            continue
        yield from turns


def _pasted(first_line: str, keyboard: Keyboard) -> list[str]:
    """Join the lines that came at once into one message. A command ends it, since that may have been typed ahead."""
    lines = [first_line]
    while not is_command(lines[-1]) and keyboard.is_pasting():
        line = keyboard.read_line(CONTINUATION)
        if line is None:
            break
        lines.append(line)
    if is_command(lines[-1]):
        return ["\n".join(lines[:-1]), lines[-1]]
    return ["\n".join(lines)]


def _opens_fence(line: str) -> bool:
    return line.startswith(FENCE) and line.count(FENCE) == 1


def _rest_of_fenced(first_line: str, read_line: LineReader) -> str:
    """Read up to the line that ends with the closing fence, and return the text between the two."""
    lines = [first_line.removeprefix(FENCE)]
    while (line := read_line(CONTINUATION)) is not None:
        if line.rstrip().endswith(FENCE):
            lines.append(line.rstrip().removesuffix(FENCE))
            break
        lines.append(line)
    return "\n".join(lines)
