"""Tool calls as LFM writes them: a Python list of calls with keywords, whose values are Python's or JSON's literals.

<|tool_call_start|>[weather(city='Paris', metric=True), clock()]<|tool_call_end|>

Arguments that keywords can't express are written as f(**{"a=b": 1}).
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ....engine.structure.lark import either, fault_in, in_turn, literal
from ....engine.structure.shapes import STRING_RULES, Shape
from ....engine.structure.values import to_json
from .base import CallGrammar, Schemas, Syntax, ToolCall, WrittenCall
from .python_strings import ANY_STRING, QUOTES, quoted_string, read_string, string_spellings
from .scanners import QUOTED, CallScanner
from .values import ArgumentRules, Layout, function_rules

_KEYWORD = re.compile(r"""(?! )[^='"\\,()[\]{}<>*\n]+""")
_ANY_KEYWORD = r"/[\p{L}_$@][\p{L}\p{N}_$@.-]*=/"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_STRING_OR_CONSTANT = re.compile(rf"{QUOTED}|(?<=[=\[ ])(?:True|False|None)(?=[,)\]}}])")
_COMMA = ", "


class PythonSyntax(Syntax):
    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"
    separator = ""

    def grammar(self, schemas: Schemas, parallel: bool) -> CallGrammar:
        functions = function_rules(schemas, _PythonRules, lambda name: f"{name}(")
        further_calls = '(", " call ")")*' if parallel else ""
        source = f'start: "[" call ")" {further_calls} "]"\n{functions.source}'
        return CallGrammar(source, CallScanner(functions.required_keys))

    def read(self, text: str, schemas: Schemas) -> list[ToolCall]:
        cursor = _Cursor(_STRING_OR_CONSTANT.sub(_respell_as_json, text))
        cursor.skip("[")
        calls = []
        while not cursor.skip("]"):
            name = cursor.read_until("(")
            calls.append(ToolCall(name, _read_arguments(cursor)))
            cursor.skip(_COMMA)
        return calls

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        if not are_keywords(arguments):
            return f"**{to_json(arguments)}"
        return _COMMA.join(f"{name}={_write_value(value)}" for name, value in arguments.items())

    def write(self, calls: Sequence[WrittenCall]) -> list[str]:
        listed = _COMMA.join(f"{call.name}({call.arguments})" for call in calls)
        return [f"[{listed}]"]


def are_keywords(names: Iterable[str]) -> bool:
    """Whether each name can be read back from before an equals sign. Templates write more there than Python allows."""
    return all(map(_KEYWORD.fullmatch, names))


class _PythonRules(ArgumentRules):
    any_string = ANY_STRING

    def arguments(self, shape: Shape) -> str | None:
        keywords = self.members(shape, Layout(_keyword_spellings, _ANY_KEYWORD, self.value, literal(_COMMA)))
        if are_keywords([*shape.required, *shape.optional]):
            return keywords
        return either([keywords, in_turn('"**"', self.shaped(shape))])

    def spellings(self, scalar: Any) -> list[str]:
        return string_spellings(scalar) if isinstance(scalar, str) else [repr(scalar), to_json(scalar)]

    def string(self, shape: Shape) -> str | None:
        as_json = super().string(shape)
        if as_json is None or not shape.has_any(STRING_RULES):
            return as_json
        as_python = either(quoted_string(shape, quote) for quote in QUOTES)
        if as_python is None or fault_in(f"start: STRING\nSTRING: {as_python}"):
            return as_json
        return self.terminal(as_python)


def _keyword_spellings(name: str) -> list[str]:
    return [f"{name}="] if are_keywords([name]) else []


def _respell_as_json(match: re.Match[str]) -> str:
    return _CONSTANTS.get(match[0]) or to_json(read_string(match[0]))


class _Cursor:
    """A position in the text of some calls whose values are JSON. It moves on over what is read."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    def skip(self, expected: str) -> bool:
        """Move past `expected` if it comes next, and say whether it did."""
        if not self.text.startswith(expected, self.position):
            return False
        self.position += len(expected)
        return True

    def read_until(self, delimiter: str) -> str:
        """The text before the next delimiter. The cursor moves past both."""
        start = self.position
        end = self.text.index(delimiter, start)
        self.position = end + len(delimiter)
        return self.text[start:end]

    def read_value(self) -> Any:
        value, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
        return value


def _read_arguments(cursor: _Cursor) -> dict[str, Any]:
    """Read one call's arguments, and its closing parenthesis."""
    arguments = cursor.read_value() if cursor.skip("**") else {}
    while not cursor.skip(")"):
        name = cursor.read_until("=")
        arguments[name] = cursor.read_value()
        cursor.skip(_COMMA)
    return arguments


def _write_value(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else to_json(value)
