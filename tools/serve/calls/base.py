"""What every syntax of tool calls has: two markers, a grammar for the text between them, and a reader and a writer.

The text that is read has passed the grammar, so reading it takes only a JSON decoder. Nothing is ever evaluated.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ....engine.structure.scanner import JsonScanner

Schemas = Mapping[str, dict[str, Any]]
"""Each function's name, and the schema of its arguments."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class WrittenCall(NamedTuple):
    """A call whose arguments are already text."""

    name: str
    arguments: str


class CallGrammar(NamedTuple):
    """The grammar of the text between a pair of markers, and a scanner that stands at the start of such a text."""

    source: str
    scanner: JsonScanner


class Syntax(ABC):
    opening: str
    closing: str
    separator: str | None
    """What is written between two pairs of markers. It is None if an answer can have only one pair."""

    has_marker = True
    """If false, the opening is ordinary text, and announces a call only at the very start of an answer."""

    unmarked_start: str | None = None
    """Models sometimes leave out the markers. An answer that is such calls, one on each line, starts with this."""

    @abstractmethod
    def grammar(self, schemas: Schemas, parallel: bool) -> CallGrammar:
        """With `parallel`, an answer may make several calls."""

    @abstractmethod
    def read(self, text: str, schemas: Schemas) -> list[ToolCall]:
        """The calls in the text between a pair of markers."""

    @abstractmethod
    def write_arguments(self, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def write(self, calls: Sequence[WrittenCall]) -> list[str]:
        """The text between each pair of markers."""

    def with_markers(self, line: str) -> str:
        return self.opening + line + self.closing
