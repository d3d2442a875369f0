"""Looser versions of a schema, for a tool that is not strict."""

import json
from typing import Any

from ....engine.structure.compiler import compile_document
from ....engine.structure.document import Document
from ....engine.structure.scopes import cached_in_scope
from ....engine.structure.shapes import NUMBER_RULES, STRING_RULES

_MAPS_OF_SCHEMAS = ("properties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf")
_RULES = ("type", "enum", "const", "required", "minItems", "maxItems", *NUMBER_RULES, *STRING_RULES)


def with_nulls(part: Any) -> Any:
    """Allow null wherever the schema has OpenAPI's `nullable`, or the model would have to make up a value."""
    if isinstance(part, list):
        return [with_nulls(entry) for entry in part]
    if not isinstance(part, dict):
        return part

    rewritten = dict(part)
    for keyword, setting in part.items():
        if keyword in _MAPS_OF_SCHEMAS and isinstance(setting, dict):
            rewritten[keyword] = {name: with_nulls(child) for name, child in setting.items()}
        elif keyword in (*_SCHEMAS, "oneOf"):
            rewritten[keyword] = with_nulls(setting)
    if part.get("nullable") is True:
        if isinstance(part.get("type"), str):
            rewritten["type"] = list(dict.fromkeys([part["type"], "null"]))
        if isinstance(part.get("enum"), list) and None not in part["enum"]:
            rewritten["enum"] = [*part["enum"], None]
    return rewritten


def outline(schema: dict[str, Any]) -> dict[str, Any]:
    """Keep only the arguments' names and types, and which of them are required."""
    declared = schema.get("properties")
    if not isinstance(declared, dict):
        return {"type": "object"}
    properties = {name: _with_only("type", argument) for name, argument in declared.items()}
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    return _with_only("required", schema) | {
        "type": "object",
        "properties": properties,
        "additionalProperties": not is_closed,
    }


def _with_only(keyword: str, part: Any) -> dict[str, Any]:
    rule = {keyword: part[keyword]} if isinstance(part, dict) and keyword in part else {}
    return rule if _compiles(json.dumps(rule)) else {}


def enforceable(part: Any) -> Any:
    """Keep the keywords that a grammar can enforce each by itself, and drop the others."""
    if isinstance(part, list):
        return [enforceable(entry) for entry in part]
    if not isinstance(part, dict):
        return part is not False

    kept: dict[str, Any] = {}
    for keyword, setting in part.items():
        if keyword in _MAPS_OF_SCHEMAS and isinstance(setting, dict):
            kept[keyword] = {name: enforceable(child) for name, child in setting.items()}
        elif keyword in _SCHEMAS:
            kept[keyword] = enforceable(setting)
        elif keyword == "oneOf":
            kept.setdefault("anyOf", enforceable(setting))
        elif keyword == "$ref" and str(setting).startswith("#"):
            kept[keyword] = setting
        elif keyword in _RULES:
            kept |= _with_only(keyword, part)
    if "patternProperties" in part:  # Its keys now count as undeclared.
        kept.pop("additionalProperties", None)
    if isinstance(kept.get("items"), list):  # Drafts before 2020 write the leading items so.
        kept["prefixItems"] = kept.pop("items")
    return kept


@cached_in_scope(256)
def _compiles(rule_text: str) -> bool:
    rule = json.loads(rule_text)
    if rule.keys() & set(STRING_RULES):  # Otherwise a value of another type could hide that no string satisfies it.
        rule["type"] = "string"
    try:
        compile_document(Document(rule))
    except ValueError:
        return False
    return True
