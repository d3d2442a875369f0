"""What every syntax of tool calls has: two markers, a grammar for the text between them, and a reader and a writer.

The text that is read has passed the grammar, so reading it takes only a JSON decoder. Nothing is ever evaluated.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ....engine.structure.schemas import compile_schema

Schemas = Mapping[str, dict[str, Any]]
"""Each function's name, and the schema of its arguments."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Syntax(ABC):
    opening: str
    closing: str
    separator: str | None
    """What stands between two pairs of markers. It is None if one pair holds all of an answer's calls."""

    @abstractmethod
    def grammar(self, schemas: Schemas, parallel: bool) -> str:
        """The grammar of the text between a pair of markers. With `parallel`, an answer may make several calls."""

    @abstractmethod
    def read(self, text: str) -> list[ToolCall]:
        """The calls in the text between a pair of markers."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        """The text between each pair of markers."""


def to_json(value: Any) -> str:
    """JSON text. That of a string is also a literal in the grammars' language."""
    return json.dumps(value, ensure_ascii=False)


def compiled_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema as llguidance gets it, with its numbered `$defs` and its style."""
    return json.loads(compile_schema(schema))["grammars"][0]["json_schema"]
