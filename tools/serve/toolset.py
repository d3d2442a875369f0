"""The functions that an answer may call, each with the schema that its arguments are held to."""

import json
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ...engine.structure.lark import fault_in
from ...engine.structure.matchers import byte_tokenizer, make_matcher
from ...engine.structure.schemas import read_schema, schema_faults
from ...engine.structure.scopes import present_scope
from .calls.base import CallGrammar, Schemas, Syntax, ToolCall
from .calls.loosening import enforceable, outline, with_nulls
from .errors import ApiError, blaming
from .request import Conversation, Function

MAX_SCHEMA_BYTES = 128 << 10
"""The limit for a response format's schema, and for the schemas of all tools together."""

MAX_OPENINGS_TRIED = 64
"""Only so many of the last opening markers in the reasoning are looked at for calls."""

_ANY_ARGUMENTS = {"type": "object"}
_KEYWORDS_THAT_ADD_ARGUMENTS = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas"),
}
_UNUSABLE = (ValueError, TypeError, RecursionError)


class TextAndCalls(NamedTuple):
    text: str
    calls: list[ToolCall]


@dataclass(frozen=True)
class Toolset:
    syntax: Syntax
    schemas: Schemas
    required: bool = False  # The answer must make a call.
    parallel: bool = True  # It may make several.
    strict: frozenset[str] = frozenset()  # A call of these functions that breaks its schema is an error.

    @cached_property
    def grammar(self) -> CallGrammar:
        return self.syntax.grammar(self.schemas, self.parallel)

    def read(self, text: str) -> list[ToolCall]:
        """The calls in text that has passed the grammar."""
        return self.syntax.read(text, self.schemas)

    def is_valid(self, call: ToolCall) -> bool:
        return call.name not in self.strict or not schema_faults(call.arguments, self.schemas[call.name])

    def leading_calls(self, text: str) -> TextAndCalls:
        """Read the valid calls, with their markers, that the text starts with. The result has the text after them."""
        opening = self.syntax.opening
        closing = self.syntax.closing
        calls: list[ToolCall] = []
        while text.lstrip().startswith(opening):
            data = text.lstrip().removeprefix(opening).encode()
            matcher = self._byte_matcher.deep_copy()
            length = matcher.try_consume_tokens(list(data))
            if not (matcher.is_accepting() and data.startswith(closing.encode(), length)):
                break
            calls += self.read(data[:length].decode())
            text = data[length:].decode().removeprefix(closing)
        return TextAndCalls(text, calls)

    def trailing_calls(self, text: str) -> TextAndCalls:
        """Take the valid calls off the end of text that no grammar has guided, which is the model's reasoning."""
        pieces = text.rsplit(self.syntax.opening, MAX_OPENINGS_TRIED)
        for count in range(1, len(pieces)):
            before = self.syntax.opening.join(pieces[:count])
            calls = self._only_calls(text[len(before) :])
            if calls:
                return TextAndCalls(before, calls)
        return TextAndCalls(text, [])

    def unmarked_calls(self, text: str) -> list[ToolCall]:
        """The calls of an answer that is nothing but valid calls without their markers."""
        lines = [line.strip() for line in text.split("\n")]
        return self._only_calls("".join(self.syntax.with_markers(line) for line in lines if line))

    def _only_calls(self, text: str) -> list[ToolCall]:
        rest, calls = self.leading_calls(text)
        if rest.strip() or not all(map(self.is_valid, calls)):
            return []
        return calls if self.parallel else calls[:1]

    @cached_property
    def _byte_matcher(self) -> Any:
        return make_matcher(byte_tokenizer(), self.syntax.grammar(self.schemas, parallel=True).source)


def select_tools(conversation: Conversation, syntax: Syntax) -> Toolset | None:
    """The functions that the conversation's `tool_choice` leaves, or None if the answer may call none."""
    functions = conversation.functions
    choice = conversation.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError("Two tools have the same name. Rename one.", "tools")
    if choice.name is not None:
        functions = [function for function in functions if function.name == choice.name]
    required = choice.mode == "required"
    if required and not functions:
        raise ApiError("tool_choice asks for a function that is not among the tools. Add it.", "tool_choice")
    if choice.mode == "none" or not functions:
        return None
    strict = frozenset(function.name for function in functions if function.strict)
    with blaming("tools"):
        schemas = _fitting_schemas(list(functions), syntax)
    return Toolset(syntax, schemas, required, choice.parallel, strict)


def schema_size(schema: Any) -> int:
    return len(json.dumps(schema, ensure_ascii=False).encode())


def check_schema_size(schema: Any) -> None:
    if schema_size(schema) > MAX_SCHEMA_BYTES:
        raise ValueError(f"The limit for schemas is {MAX_SCHEMA_BYTES >> 10} KiB. Use smaller ones.")


def _fitting_schemas(functions: list[Function], syntax: Syntax) -> Schemas:
    """Strict functions must fit the limit. Each of the others keeps as much of its schema as there is room for."""
    strict_schemas = [function.parameters for function in functions if function.strict]
    check_schema_size(strict_schemas)
    room = MAX_SCHEMA_BYTES - schema_size(strict_schemas)
    scope = present_scope.get()
    schemas = {}
    for function in functions:
        schema = _arguments_schema(function.parameters)
        if not function.strict:
            schema = schema if schema_size(schema) <= room else outline(schema)
            schema = schema if schema_size(schema) <= room else _ANY_ARGUMENTS
            room -= schema_size(schema)
        try:
            schemas[function.name] = _enforced_schema(json.dumps(schema), bool(function.strict), syntax, scope)
        except _UNUSABLE as error:
            raise ValueError(f"The function {function.name} is strict, and can't be enforced. {error}") from error
    return schemas


def _arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """A function takes only the arguments that it declares, unless its schema speaks of others."""
    schema = _ANY_ARGUMENTS | (parameters or {"properties": {}})
    declared = schema.get("properties")
    required = schema.get("required", [])
    if not (isinstance(declared, dict) and isinstance(required, list)) or schema.keys() & _KEYWORDS_THAT_ADD_ARGUMENTS:
        return schema
    if all(isinstance(name, str) and name in declared for name in required):
        schema["additionalProperties"] = False
    return schema


@lru_cache(maxsize=256)  # An agent sends the same tools with every request. No entry serves another scope.
def _enforced_schema(schema_text: str, is_strict: bool, syntax: Syntax, scope: Hashable) -> dict[str, Any]:
    """The schema itself if it has a grammar in this syntax, or else the first of its looser versions that has one."""
    schema = json.loads(schema_text)
    if not is_strict:
        schema = with_nulls(schema) | _ANY_ARGUMENTS  # The arguments as a whole are an object, whatever it says.
    try:
        return _checked(schema, syntax)
    except _UNUSABLE:
        if is_strict:
            raise
    for loosen in (enforceable, outline):
        with suppress(*_UNUSABLE):
            return _checked(loosen(schema), syntax)
    return _ANY_ARGUMENTS


def _checked(schema: dict[str, Any], syntax: Syntax) -> dict[str, Any]:
    if schema.get("type") != "object":
        raise ValueError('Its parameters must have the type "object".')
    schema = read_schema(schema)
    fault = fault_in(syntax.grammar({"function": schema}, parallel=False).source)
    if fault:
        raise ValueError(f"Its grammar can't be built: {fault}. Simplify it.")
    return schema
