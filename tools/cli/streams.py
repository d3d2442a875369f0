"""The standard streams. A terminal keeps its own encoding. Files and pipes are UTF-8, whatever the locale."""

import io
import sys


def write_utf8() -> None:
    """Set the encoding of stdout and stderr. A character that a terminal lacks is written as an escape."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def read_utf8() -> None:
    """Set the encoding of stdin, which is a file or a pipe."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig")


def piped_line(prompt: str, limit: int) -> str | None:
    """Show `prompt` on stderr, and return the first `limit` characters of the next line, or None if stdin has ended."""
    print(prompt, end="", file=sys.stderr, flush=True)
    try:
        line = _read_line(limit)
    except UnicodeDecodeError as error:
        raise ValueError(f"stdin is not {error.encoding.upper()} text. Convert it.") from error
    return line.removesuffix("\n") if line else None


def _read_line(limit: int) -> str:
    """Return the first `limit` characters of the next line, and skip the rest of it."""
    line = sys.stdin.readline(limit)
    piece = line
    while piece and not piece.endswith("\n"):
        piece = sys.stdin.readline(limit)
    return line
