"""Tool calls as LFM writes them: a Python list of calls with keywords, whose strings and nested values are JSON.

<|tool_call_start|>[weather(city="Paris", metric=True), clock()]<|tool_call_end|>

Arguments that keywords can't express are written as f(**{"a b": 1}).
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from ....engine.structure.compiler import standalone
from .base import Schemas, Syntax, ToolCall, compiled_schema, to_json

_KEYWORD = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_CONSTANTS = {"True": True, "False": False, "None": None}
_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "x-guidance"}
_COMMA = ", "


class PythonSyntax(Syntax):
    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"
    separator = None

    def grammar(self, schemas: Schemas, parallel: bool) -> str:
        alternatives = []
        rules = []
        for number, (name, schema) in enumerate(schemas.items()):
            alternatives.append(f'{to_json(name + "(")} f{number}_first0 ")"')
            rules += _argument_rules(f"f{number}", compiled_schema(schema))
        further_calls = '(", " call)*' if parallel else ""
        return "\n".join([f'start: "[" call {further_calls} "]"', f"call: {' | '.join(alternatives)}", *rules])

    def read(self, text: str) -> list[ToolCall]:
        cursor = _Cursor(text)
        cursor.skip("[")
        calls = []
        while not cursor.skip("]"):
            name = cursor.read_until("(")
            calls.append(ToolCall(name, _read_arguments(cursor)))
            cursor.skip(_COMMA)
        return calls

    def write(self, calls: Sequence[ToolCall]) -> list[str]:
        listed = _COMMA.join(f"{call.name}({_write_arguments(call.arguments)})" for call in calls)
        return [f"[{listed}]"]


def _argument_rules(function: str, schema: dict[str, Any]) -> list[str]:
    """The rules for one function's arguments, which come in their declared order.

    The rule `first{n}` matches the arguments from number n on while none has been written, and `rest{n}` matches them
    after one has. They differ in the comma.
    """
    arguments = {name: value for name, value in schema.get("properties", {}).items() if value is not False}
    is_plain = schema.get("additionalProperties") is False and schema.keys() <= _PLAIN_OBJECT_KEYWORDS
    if not (is_plain and all(map(_KEYWORD.fullmatch, arguments))):
        return [f'{function}_first0: "**" {function}_all', f"{function}_all: %json {to_json(schema)}"]

    definitions = {int(number): definition for number, definition in schema["$defs"].items()}
    rules = [f'{function}_first{len(arguments)}: ""', f'{function}_rest{len(arguments)}: ""']
    for number, (name, declared) in enumerate(arguments.items()):
        value_schema = {} if declared is True else declared
        whole_schema = standalone(value_schema, definitions) | {"x-guidance": schema["x-guidance"]}
        rules.append(f"{function}_value{number}: %json {to_json(whole_schema)}")

        spellings = [f"{function}_value{number}", *map(to_json, _allowed_constants(value_schema))]
        argument = f"{to_json(name + '=')} ({' | '.join(spellings)})"
        rest = f"{function}_rest{number + 1}"
        if name in schema.get("required", ()):
            rules.append(f"{function}_first{number}: {argument} {rest}")
            rules.append(f'{function}_rest{number}: (", " {argument}) {rest}')
        else:
            rules.append(f"{function}_first{number}: {argument} {rest} | {function}_first{number + 1}")
            rules.append(f'{function}_rest{number}: (", " {argument})? {rest}')
    return rules


def _allowed_constants(schema: Any) -> list[str]:
    """Those of Python's constants that a schema allows by its types alone."""
    if not isinstance(schema, dict) or schema.keys() & {"enum", "const"}:
        return []
    types = schema.get("type", ())  # This is a list of names, or one name.
    constants = []
    if "boolean" in types:
        constants += ["True", "False"]
    if "null" in types:
        constants.append("None")
    for branch in schema.get("anyOf", ()):
        constants += _allowed_constants(branch)
    return constants


class _Cursor:
    """A position in the text of some calls, which moves on over what is read."""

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
        for name, value in _CONSTANTS.items():
            if self.skip(name):
                return value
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


def _write_arguments(arguments: dict[str, Any]) -> str:
    if not all(map(_KEYWORD.fullmatch, arguments)):
        return f"**{to_json(arguments)}"
    return _COMMA.join(f"{name}={_write_value(value)}" for name, value in arguments.items())


def _write_value(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else to_json(value)
