"""Tool calls as LFM3 and Qwen3-Coder write them. A string stands as it is, and any other value is JSON.

<tool_call>
<function=weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>
"""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from ....engine.structure.lark import EMPTY, either, fault_in, in_turn, literal
from ....engine.structure.shapes import STRING_RULES, NarrowedSchema, Shape, Terms, is_among, type_name
from ....engine.structure.values import to_json
from .base import CallGrammar, Schemas, Syntax, ToolCall, WrittenCall
from .scanners import CallScanner
from .strings import Alphabet, string_regex
from .values import ArgumentRules, Layout, function_rules

_END_OF_VALUE = "\n</parameter>\n"
_END_OF_CALL = "</function>\n"
_ANY_KEY = r"/<parameter=[^>\n]+>\n/"
_FUNCTION = re.compile(r"\n<function=([^\n]*)>\n")
_PARAMETER = re.compile(rf"<parameter=([^\n]*)>\n(.*?){_END_OF_VALUE}", re.DOTALL)
_RAW_TEXT = Alphabet("(?s:.)", escapes={})
_HOLDS_THE_END = r"/(?s:.*)\n<\/parameter>\n(?s:.*)/"
_PYTHONS_CONSTANTS = {"True": True, "False": False, "None": None}  # Qwen3-Coder's template writes these.


class XmlSyntax(Syntax):
    opening = "<tool_call>"
    closing = "</tool_call>"
    separator = "\n"

    def grammar(self, schemas: Schemas, parallel: bool) -> CallGrammar:
        functions = function_rules(schemas, _XmlRules, _head)
        source = f"start: call {literal(_END_OF_CALL)}\n{functions.source}"
        return CallGrammar(source, _XmlScanner(functions.required_keys))

    def read(self, text: str, schemas: Schemas) -> list[ToolCall]:
        _, name, parameters = _FUNCTION.split(text, maxsplit=1)
        schema = NarrowedSchema(schemas[name])
        objects = schema.argument_shapes()
        arguments = {}
        for key, written in _PARAMETER.findall(parameters):
            shapes = [shape for arguments_shape in objects for shape in schema.shapes(arguments_shape.value_terms(key))]
            arguments[key] = _read_value(written, shapes)
        return [ToolCall(name, arguments)]

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return "".join(f"<parameter={key}>\n{_write_value(value)}{_END_OF_VALUE}" for key, value in arguments.items())

    def write(self, calls: Sequence[WrittenCall]) -> list[str]:
        return [_head(call.name) + call.arguments + _END_OF_CALL for call in calls]


def _head(name: str) -> str:
    return f"\n<function={name}>\n"


def _write_value(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _read_value(text: str, shapes: list[Shape]) -> Any:
    """Only the schema tells 5 from "5". Text is a string unless it spells a value of another type that is allowed."""
    try:
        value = json.loads(text, parse_float=_finite_number, parse_constant=_finite_number)
    except (ValueError, RecursionError):
        value = _PYTHONS_CONSTANTS.get(text, text)
    is_allowed = any(
        type_name(value) in shape.types if shape.listed is None else is_among(value, shape.listed) for shape in shapes
    )
    return value if is_allowed and not isinstance(value, str) else text


def _finite_number(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"JSON has no number {text}.")
    return number


class _XmlRules(ArgumentRules):
    def arguments(self, shape: Shape) -> str | None:
        return self.members(shape, Layout(_key_spellings, _ANY_KEY, self._parameter, separator=EMPTY))

    def _parameter(self, terms: Terms) -> str | None:
        """A parameter's value, with the tag that ends it."""
        shapes = self.schema.shapes(terms)
        for shape in shapes:
            if shape.listed is None and "string" in shape.types and not shape.has_any(STRING_RULES):
                return self._raw_string(shape)  # That takes the text of any other value too.
        return either(choice for shape in shapes for choice in self._choices(shape))

    def _choices(self, shape: Shape) -> list[str | None]:
        values = shape.listed
        if values is None:
            values = [value for value in _PYTHONS_CONSTANTS.values() if type_name(value) in shape.types]
        texts = [_write_value(value) for value in values]
        texts += [name for name, constant in _PYTHONS_CONSTANTS.items() if is_among(constant, values)]
        choices: list[str | None] = [
            literal(text + _END_OF_VALUE) for text in texts if _END_OF_VALUE not in f"{text}\n"
        ]
        if shape.listed is not None:
            return choices
        others = either(self.typed(shape, name) for name in shape.types if name not in ("string", "boolean", "null"))
        choices.append(in_turn(others, literal(_END_OF_VALUE)))
        if "string" in shape.types and self.string(shape):
            choices.append(self._raw_string(shape))
        return choices

    def _raw_string(self, shape: Shape) -> str:
        """If the shape's rules can't be written for raw text, any text passes."""
        text = string_regex(shape, _RAW_TEXT)
        if text is None or fault_in(f"start: TEXT\nTEXT: {text}"):
            text = "/(?s:.*)/"
        # The first end tag ends the value, even one whose last newline is the first of the next.
        return self.terminal(
            f"(({text} {literal(_END_OF_VALUE[:-1])}) & ~{_HOLDS_THE_END}) {literal(_END_OF_VALUE[-1])}"
        )


def _key_spellings(key: str) -> list[str]:
    return [] if "\n" in key else [f"<parameter={key}>\n"]


class _XmlScanner(CallScanner):
    """It takes a value for JSON if that starts as an array or an object does, and for a raw string otherwise."""

    _END = _END_OF_VALUE.encode()
    _KEY = re.compile(rb"<parameter=[^\n]*>\n")
    _is_in_value = False

    def feed(self, text: bytes) -> None:
        self.text += text
        key = self._KEY.search(self.text, self.text.rfind(self._END) + 1)
        self._is_in_value = key is not None
        if key and self.text.startswith((b"[", b"{"), key.end()):
            self._scan_from(key.end())
        else:
            self.in_string = self._is_in_value
            self.escaped = False
            self._quotes = self._END
            self._settled = len(self.text)

    def shortcuts(self) -> list[bytes]:
        if self._is_in_value:
            return [self._END] if self._quotes == self._END else [self._END, *super().shortcuts()]
        line = self.text.rpartition(b"\n")[2]
        end_of_call = _END_OF_CALL.encode()
        ending = [end_of_call.removeprefix(line)] if end_of_call.startswith(line) else []
        return [*ending, *self._completions(line), b">\n"]
