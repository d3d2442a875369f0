"""Tool calls as JSON objects. Most models write each on a line of its own between its markers.

<tool_call>
{"name": "weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

import json
from collections.abc import Sequence
from typing import Any

from ....engine.structure.lark import literal
from ....engine.structure.values import to_json
from .base import CallGrammar, Schemas, Syntax, ToolCall, WrittenCall
from .scanners import CallScanner
from .values import ArgumentRules, function_rules

_BEFORE_NAME = '{"name": "'


class JsonSyntax(Syntax):
    """`padding` stands between each marker and the object."""

    opening = "<tool_call>"
    closing = "</tool_call>"
    separator: str | None = "\n"
    unmarked_start: str | None = _BEFORE_NAME
    arguments_key = "arguments"

    def __init__(self, padding: str = "\n") -> None:
        self.padding = padding

    def grammar(self, schemas: Schemas, parallel: bool) -> CallGrammar:
        functions = function_rules(schemas, ArgumentRules, self._name_and_key)
        scanner = CallScanner(functions.required_keys)
        if not self.has_marker:
            scanner.feed(self.opening.encode())  # Such an opening ends inside a string.
        return CallGrammar(f"{self._start_rules(parallel)}\n{functions.source}", scanner)

    def read(self, text: str, schemas: Schemas) -> list[ToolCall]:
        return [ToolCall(call["name"], call[self.arguments_key]) for call in self._objects(text)]

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def write(self, calls: Sequence[WrittenCall]) -> list[str]:
        return [self.padding + self._write_object(call) + self.padding for call in calls]

    def with_markers(self, line: str) -> str:
        return super().with_markers(self.padding + line + self.padding)

    def _start_rules(self, parallel: bool) -> str:
        """The rules around `call`, which reaches from the name's first letter to the end of the arguments."""
        return f"start: {literal(self.padding + _BEFORE_NAME)} call {literal('}' + self.padding)}"

    def _objects(self, text: str) -> list[dict[str, Any]]:
        return [json.loads(text)]

    def _name_and_key(self, name: str) -> str:
        return f'{to_json(name)[1:]}, "{self.arguments_key}": '

    def _write_object(self, call: WrittenCall) -> str:
        return f"{_BEFORE_NAME}{self._name_and_key(call.name)}{call.arguments}}}"


class ListedJsonSyntax(JsonSyntax):
    """Mistral's models write one marker and then a list, in which a call may have an id.

    [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Paris"}, "id": "a1b2c3d4e"}]
    """

    opening = "[TOOL_CALLS]"
    closing = ""
    separator = None
    unmarked_start = None

    def write(self, calls: Sequence[WrittenCall]) -> list[str]:
        return [f"[{', '.join(map(self._write_object, calls))}]"]

    def _start_rules(self, parallel: bool) -> str:
        further_objects = '(", " object)*' if parallel else ""
        call_id = '/, "id": "[a-zA-Z0-9]{9}"/'
        return f'start: "[" object {further_objects} "]"\nobject: {literal(_BEFORE_NAME)} call {call_id}? "}}"'

    def _objects(self, text: str) -> list[dict[str, Any]]:
        return json.loads(text)


class BareJsonSyntax(JsonSyntax):
    """Llama's models make one call, which is their whole answer and has no markers.

    {"name": "weather", "parameters": {"city": "Paris"}}
    """

    opening = _BEFORE_NAME
    closing = ""
    separator = None
    unmarked_start = None
    has_marker = False
    arguments_key = "parameters"

    def write(self, calls: Sequence[WrittenCall]) -> list[str]:
        return [self._write_object(call).removeprefix(self.opening) for call in calls]

    def _start_rules(self, parallel: bool) -> str:
        return 'start: call "}"'

    def _objects(self, text: str) -> list[dict[str, Any]]:
        return [json.loads(self.opening + text)]
