"""--prompt-template builds a prompt from a record's fields."""

import json
import re
from typing import Any, NamedTuple

from ..engine.prompts.text import check_length
from .fields import fold, listed

# This matches fixed text, and then a doubled brace, a field's name in braces, a lone brace, or the end.
_PIECE = re.compile(r"([^{}]*)(?:(\{\{|\}\})|\{([^{}]+)\}|([{}])|\Z)")


class _Piece(NamedTuple):
    text: str
    field: str | None  # the folded name of the field that follows the text


class PromptTemplate:
    """`{name}` stands for a field, and a doubled brace for a brace. Unlike `str.format`, this evaluates nothing."""

    def __init__(self, text: str) -> None:
        self._pieces: list[_Piece] = []
        for fixed_text, doubled_brace, name, lone_brace in _PIECE.findall(text):
            if lone_brace:
                raise ValueError(
                    f"--prompt-template has a lone {lone_brace}. Write {{name}} for a field, or double it."
                )
            self._pieces.append(_Piece(fixed_text + doubled_brace[:1], fold(name) if name else None))
        self.names = list(dict.fromkeys(piece.field for piece in self._pieces if piece.field is not None))
        if not self.names or not all(self.names):
            raise ValueError('--prompt-template must name a field in braces, as in "Summarise: {text}".')

    def fill(self, record: dict[str, Any]) -> str:
        """Return the prompt for a record. Errors are phrased to follow the name of its file and line."""
        texts = self._field_texts(record)
        if not any(text.strip() for text in texts.values()):
            raise ValueError(f"it has no prompt: nothing is in {listed(self.names)}")
        parts = []
        for piece in self._pieces:
            parts.append(piece.text)
            if piece.field is not None:
                parts.append(texts[piece.field])
        check_length(sum(map(len, parts)))
        return "".join(parts)

    def _field_texts(self, record: dict[str, Any]) -> dict[str, str]:
        values = {fold(name): value for name, value in record.items()}
        for name in self.names:
            if name not in values:
                raise ValueError(
                    f"--prompt-template names {name!r}, and the fields are {listed(record)} "
                    "(double a brace that is only text)"
                )
        return {name: _as_text(values[name]) for name in self.names}


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
