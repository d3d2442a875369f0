"""The two ways in which models write tool calls: a grammar for each, and how its text is read and written.

The text between the markers has passed the grammar, so reading it takes only a JSON decoder. Nothing is evaluated.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from ....engine.structure.compiler import standalone
from ....engine.structure.schemas import compile_schema

Schemas = Mapping[str, dict[str, Any]]
"""Each function's name, and the schema of its arguments."""

_KEYWORD = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_CONSTANTS = {"True": True, "False": False, "None": None}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "x-guidance"}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def _json(value: Any) -> str:
    """Also a string literal of the grammar's language."""
    return json.dumps(value, ensure_ascii=False)


def _narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema as llguidance gets it, with its numbered `$defs` and its style."""
    return json.loads(compile_schema(schema))["grammars"][0]["json_schema"]


class Syntax(ABC):
    opening: str
    closing: str
    separator: str | None  # before another opening; None if one pair of markers holds all the calls

    @abstractmethod
    def grammar(self, schemas: Schemas, several: bool) -> str:
        """For the text between the markers."""

    @abstractmethod
    def read(self, text: str) -> list[ToolCall]: ...

    @abstractmethod
    def write(self, calls: list[ToolCall]) -> str:
        """With the markers."""


class JsonSyntax(Syntax):
    """<tool_call>, then {"name": "f", "arguments": {"a": 1}} on a line of its own, then </tool_call>."""

    opening, closing, separator = "<tool_call>", "</tool_call>", "\n"

    def grammar(self, schemas: Schemas, several: bool) -> str:
        heads = [_json(f'{_json(name)}, "arguments": ') for name in schemas]
        calls = " | ".join(f"{head} arguments{i}" for i, head in enumerate(heads))
        rules = (f"arguments{i}: %json {_json(_narrowed(schema))}" for i, schema in enumerate(schemas.values()))
        return "\n".join([r'start: "\n{\"name\": " call "}\n"', f"call: {calls}", *rules])

    def read(self, text: str) -> list[ToolCall]:
        return [ToolCall(**json.loads(text))]

    def write(self, calls: list[ToolCall]) -> str:
        return "\n".join(f"{self.opening}\n{_json(call._asdict())}\n{self.closing}" for call in calls)


class PythonSyntax(Syntax):
    """LFM's: [f(a=1, b="x"), g()], with JSON's values. Arguments that keywords can't express are f(**{"a b": 1})."""

    opening, closing, separator = "<|tool_call_start|>", "<|tool_call_end|>", None

    def grammar(self, schemas: Schemas, several: bool) -> str:
        calls = " | ".join(f'{_json(name + "(")} f{i}_first0 ")"' for i, name in enumerate(schemas))
        rules = [rule for i, schema in enumerate(schemas.values()) for rule in _keywords(f"f{i}", _narrowed(schema))]
        more = '(", " call)*' if several else ""
        return "\n".join([f'start: "[" call {more} "]"', f"call: {calls}", *rules])

    def read(self, text: str) -> list[ToolCall]:
        calls, at = [], 1
        while text[at] != "]":
            name = text[at : text.index("(", at)]
            arguments, at = _read_keywords(text, at + len(name) + 1)
            calls.append(ToolCall(name, arguments))
            at += len("), ") if text.startswith("), ", at) else len(")")
        return calls

    def write(self, calls: list[ToolCall]) -> str:
        def keywords(arguments: dict[str, Any]) -> str:
            if not all(map(_KEYWORD.fullmatch, arguments)):
                return f"**{_json(arguments)}"
            spelt = (repr(one) if one is None or isinstance(one, bool) else _json(one) for one in arguments.values())
            return ", ".join(map("{}={}".format, arguments, spelt))

        listed = ", ".join(f"{call.name}({keywords(call.arguments)})" for call in calls)
        return f"{self.opening}[{listed}]{self.closing}"


def _keywords(prefix: str, root: dict[str, Any]) -> list[str]:
    """Rules for a function's arguments, in their declared order: `first` before any is written, and `rest` after."""
    keys = {key: value for key, value in root.get("properties", {}).items() if value is not False}
    required, closed = root.get("required", ()), root.get("additionalProperties") is False
    if not (closed and root.keys() <= _PLAIN_OBJECT and all(map(_KEYWORD.fullmatch, keys))):
        return [f'{prefix}_first0: "**" {prefix}_all', f"{prefix}_all: %json {_json(root)}"]
    definitions = {int(i): definition for i, definition in root["$defs"].items()}
    rules = [f'{prefix}_first{len(keys)}: ""', f'{prefix}_rest{len(keys)}: ""']
    for i, (key, given) in enumerate(keys.items()):
        node = {} if given is True else given
        value = standalone(node, definitions) | {"x-guidance": root["x-guidance"]}
        spellings = " | ".join([f"{prefix}_value{i}", *map(_json, _constants(node))])
        argument, optional = f"{_json(key + '=')} ({spellings})", key not in required
        rules += [
            f"{prefix}_value{i}: %json {_json(value)}",
            f"{prefix}_first{i}: {argument} {prefix}_rest{i + 1}" + f" | {prefix}_first{i + 1}" * optional,
            f'{prefix}_rest{i}: (", " {argument}){"?" * optional} {prefix}_rest{i + 1}',
        ]
    return rules


def _constants(node: Any) -> list[str]:
    """Those of Python's constants that a schema allows by its types alone."""
    if not isinstance(node, dict) or node.keys() & {"enum", "const"}:
        return []
    types = node.get("type", ())  # a list, or one name
    own = ["True", "False"] * ("boolean" in types) + ["None"] * ("null" in types)
    return own + [name for branch in node.get("anyOf", ()) for name in _constants(branch)]


def _read_keywords(text: str, at: int) -> tuple[dict[str, Any], int]:
    """The arguments that begin at `at`, and the place of the parenthesis after them."""
    decode, arguments = json.JSONDecoder().raw_decode, {}
    if text.startswith("**", at):
        return decode(text, at + len("**"))
    while text[at] != ")":
        key = text[at : text.index("=", at)]
        at += len(key) + 1
        name = next((name for name in _CONSTANTS if text.startswith(name, at)), None)
        arguments[key], at = (_CONSTANTS[name], at + len(name)) if name else decode(text, at)
        at += len(", ") * text.startswith(", ", at)
    return arguments, at
