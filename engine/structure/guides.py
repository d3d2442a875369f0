"""The guide for a JSON schema, and the choice between it and the guide for a scaffold."""

import copy
import json
import warnings
from typing import Any

from torch import Tensor

from .answers import answer_grammar
from .base import Guide
from .document import subschemas
from .grammar import Grammar
from .scaffold_guide import ScaffoldGuide
from .schemas import read_schema, satisfies, schema_doubts
from .vocabulary import Vocabulary


def make_guide(json_schema: Any, scaffold: Any, tokenizer: Any, eos: tuple[int, ...], vocab_size: int) -> Guide | None:
    """Return a guide that has not started, to be copied for each sequence. Bad structure is refused here."""
    if json_schema is not None:
        guide = SchemaGuide(read_schema(json_schema), tokenizer, eos, vocab_size)
        for doubt in schema_doubts(guide.schema):
            warnings.warn(doubt, stacklevel=4)  # at the caller of generate()
        return guide
    if scaffold is not None:
        return ScaffoldGuide(scaffold, tokenizer, eos, vocab_size)
    return None


class SchemaGuide(Guide):
    """Keeps the text to JSON that satisfies a schema."""

    def __init__(self, schema: dict[str, Any], tokenizer: Any, eos: tuple[int, ...], vocab_size: int) -> None:
        source = answer_grammar(schema)
        self.schema = schema
        self.eos = eos
        self.grammar = Grammar(Vocabulary.of(tokenizer, vocab_size, eos), source, is_json=True)

    def start(self, room: int) -> list[int]:
        return self._with_eos_if_done(self.grammar.start(room))

    def forbidden(self) -> Tensor:
        return self.grammar.forbidden()

    def advance(self, token: int, room: int | None) -> tuple[list[int], list[int]]:
        if token in self.eos and self.grammar.complete:
            self.done = True
            return [token], []
        room_before_eos = None if room is None else room - 1
        picked, forced = self.grammar.advance(token, room_before_eos)
        return picked, self._with_eos_if_done(forced)

    def _with_eos_if_done(self, forced: list[int]) -> list[int]:
        self.done = self.grammar.exhausted or self.grammar.steered
        return [*forced, self.eos[0]] if self.done else forced

    def copy(self) -> "SchemaGuide":
        other = copy.copy(self)
        other.grammar = self.grammar.copy()
        return other

    def for_draft(self) -> "SchemaGuide":
        other = self.copy()
        other.grammar.tentative = True
        return other

    def is_valid(self) -> bool:
        scanner = self.grammar.scanner
        return scanner is not None and satisfies(scanner.text, self.schema)

    def names(self) -> set[str]:
        names: set[str] = set()
        for part in subschemas(self.schema):
            if isinstance(part.get("properties"), dict):
                names.update(part["properties"])
        return names

    @property
    def paused(self) -> bool:
        scanner = self.grammar.scanner
        if self.pause_at is None or scanner is None:
            return False
        key_as_written = json.dumps(self.pause_at, ensure_ascii=False)[1:-1].encode()
        return key_as_written in scanner.keys

    @property
    def steered(self) -> bool:
        return self.grammar.steered
