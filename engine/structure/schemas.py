"""JSON schemas: read and compiled before any decoding, and checked against the result."""

import json
from collections.abc import Hashable, Mapping
from typing import Any

from ..spelling import argument
from .classes import class_schema
from .compiler import compile_document
from .document import Document
from .doubts import doubts
from .multiples import WrittenFloat
from .scopes import cached_in_scope, present_scope, schema_scope
from .validation import Checker, deeper_than

MAX_BYTES = 1 << 20
MAX_DEPTH = 64


class Schema(dict[str, Any]):
    """A schema that remembers the pydantic class it came from, if there is one, and the scope that it was read in."""

    model: Any = None
    scope: Hashable = None


def read_schema(schema: Any) -> Schema:
    """Copy a dict, JSON text or a pydantic class into a `Schema`, and check its size and depth."""
    model = schema.model if isinstance(schema, Schema) else None
    if hasattr(schema, "model_json_schema"):
        model = schema
        schema = class_schema(model)
    elif isinstance(schema, str):
        schema = _parse(schema)
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"{argument('json_schema')} must be a dict, JSON text or a pydantic class, not {type(schema).__name__}."
        )
    if deeper_than(schema, MAX_DEPTH):
        raise ValueError(
            f"{argument('json_schema')} is nested more than {MAX_DEPTH} levels deep. Flatten it with $defs."
        )
    result = Schema(json.loads(_serialise(schema)))
    result.model = model
    result.scope = present_scope.get()
    return result


def _too_big() -> ValueError:
    return ValueError(f"{argument('json_schema')} is over the limit of {MAX_BYTES:,} bytes. Use a smaller one.")


def _parse(text: str) -> Any:
    if len(text) > MAX_BYTES:
        raise _too_big()
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{argument('json_schema')} is not valid JSON, or is nested too deep: {error}.") from error


def _serialise(schema: Any) -> bytes:
    """Write JSON piece by piece, because a small dict that holds the same part many times over is huge as text."""
    text = bytearray()
    try:
        for piece in json.JSONEncoder(allow_nan=False, ensure_ascii=False).iterencode(schema):
            text += piece.encode()
            if len(text) > MAX_BYTES:
                break
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument('json_schema')} holds something that JSON can't: {error}.") from error
    if len(text) > MAX_BYTES:
        raise _too_big()
    return bytes(text)


def compile_schema(schema: dict[str, Any]) -> str:
    """Return the grammar for a schema from `read_schema`. If it has none, a ValueError names the keyword at fault."""
    with schema_scope(scope_of(schema)):
        return _checked_grammar(json.dumps(schema))


def schema_doubts(schema: dict[str, Any]) -> list[str]:
    """Return messages about the keywords that constrain nothing, such as misspelt ones."""
    with schema_scope(scope_of(schema)):
        return doubts(Document.of(json.dumps(schema)))


def scope_of(schema: dict[str, Any]) -> Hashable:
    """A result is checked later, and perhaps on another thread, so a schema carries its scope along."""
    return schema.scope if isinstance(schema, Schema) else present_scope.get()


@cached_in_scope(32)
def _checked_grammar(text: str) -> str:
    return compile_document(Document.of(text))


def schema_faults(value: Any, schema: dict[str, Any]) -> list[Any]:
    """Return the errors that the `jsonschema` package finds in a value."""
    with schema_scope(scope_of(schema)):
        document = Document.of(json.dumps(schema))
        return Checker(document).faults(value, document.root)


def satisfies(text: bytes, schema: dict[str, Any]) -> bool:
    """Whether JSON text passes the schema, formats included, and also the pydantic class that it came from."""
    try:
        value = json.loads(text, parse_float=WrittenFloat)
        if isinstance(schema, Schema) and schema.model is not None:
            schema.model.model_validate_json(text)
    except (ValueError, RecursionError):  # pydantic's ValidationError is a ValueError
        return False
    return not schema_faults(value, schema)
