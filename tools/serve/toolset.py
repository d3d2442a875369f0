"""The functions that an answer may call, each with the schema that its arguments are held to."""

import json
from dataclasses import dataclass
from typing import Any

from ...engine.structure.schemas import compile_schema, read_schema
from .calls.base import Schemas, Syntax
from .errors import ApiError, blaming
from .request import Conversation, Function

MAX_SCHEMA_BYTES = 128 << 10
"""The limit for a response format's schema, and for the schemas of all tools together."""

_KEYWORDS_THAT_ONLY_LIST = {"$schema", "type", "properties", "required", "title", "description", "$defs", "definitions"}


@dataclass(frozen=True)
class Toolset:
    syntax: Syntax
    schemas: Schemas
    required: bool  # The answer must make a call.
    parallel: bool  # It may make several.

    def grammar(self) -> str:
        return self.syntax.grammar(self.schemas, self.parallel)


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
    with blaming("tools"):
        check_schema_size([function.parameters for function in functions])
        schemas = {function.name: _arguments_schema(function) for function in functions}
    return Toolset(syntax, schemas, required, choice.parallel)


def schema_size(schema: Any) -> int:
    return len(json.dumps(schema, ensure_ascii=False).encode())


def check_schema_size(schema: Any) -> None:
    if schema_size(schema) > MAX_SCHEMA_BYTES:
        raise ValueError(f"The limit for schemas is {MAX_SCHEMA_BYTES >> 10} KiB. Use smaller ones.")


def _arguments_schema(function: Function) -> dict[str, Any]:
    """A function takes only the arguments that it declares, unless its schema does more than list them."""
    try:
        schema = read_schema({"type": "object"} | (function.parameters or {"properties": {}}))
        if schema["type"] != "object":
            raise ValueError('Its parameters must have the type "object".')
        if _only_lists_arguments(schema):
            schema["additionalProperties"] = False
        compile_schema(schema)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The function {function.name} can't be used. {error}") from error
    return schema


def _only_lists_arguments(schema: dict[str, Any]) -> bool:
    declared = schema.get("properties")
    required = schema.get("required", [])
    if not (isinstance(declared, dict) and isinstance(required, list)):
        return False
    return schema.keys() <= _KEYWORDS_THAT_ONLY_LIST and all(name in declared for name in required)
