"""Reading text from a user's file or pipe, up to a size that fits in memory."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

MAX_FILE_BYTES = 256 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"
_DOS_END_OF_FILE = "\x1a"


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, -16 or -32, with or without a byte order mark. Every line end becomes a line feed."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(
            f"{name}, line {line}: this is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{name}, line {line}: plain text has no NUL character. Remove it, or save the text as UTF-8.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip(_BYTE_ORDER_MARK).removesuffix(_DOS_END_OF_FILE)


def read_text(path: Path) -> str:
    """Read a text file, which may be gzipped."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if data.startswith(_GZIP_MAGIC) and len(data) <= MAX_FILE_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise OSError(f"{path} is cut short or damaged ({error}). Copy it again.") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} holds more than the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
    return decode_text(data, str(path))


def numbered_matches(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield each match of the pattern, with the line on which it starts."""
    line = 1
    counted_to = 0
    for match in pattern.finditer(text):
        line += text.count("\n", counted_to, match.start())
        counted_to = match.start()
        yield line, match
