"""What a schema allows, as a list of shapes that a grammar can be written for one by one.

The schema is first narrowed. Its `$ref`, `anyOf` and `allOf` are then multiplied out, one level of values at a time.
"""

import json
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .compiler import standalone
from .document import subschemas
from .nodes import definition_index
from .schemas import compile_schema, schema_faults

Term = dict[str, Any] | bool
Terms = Sequence[Term]
"""Narrowed schemas, all of which one value must satisfy."""

MAX_SHAPES = 4096  # One value may have so many.

BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
NUMBER_RULES = (*BOUNDS, "multipleOf")
STRING_RULES = ("minLength", "maxLength", "pattern", "format")
KEY_RULES = ("patternProperties", "minProperties", "maxProperties")
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}


class TooIntricateError(ValueError):
    """A schema is beyond the limits of the grammars that we write ourselves."""


def type_name(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "integer" if is_whole else _TYPE_NAMES[type(value)]


def is_among(value: Any, values: Iterable[Any]) -> bool:
    """To Python, True equals 1. To a schema it does not."""
    return any(value == other and type_name(value) == type_name(other) for other in values)


@dataclass(frozen=True)
class Shape:
    """The values that satisfy all of `parts`. Each part describes the value itself, and offers no alternatives."""

    parts: tuple[dict[str, Any], ...]

    def settings(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def has_any(self, keywords: Iterable[str]) -> bool:
        return any(self.settings(keyword) for keyword in keywords)

    def is_within_bounds(self, number: float) -> bool:
        return all(holds(number, bound) for holds, bound in self._bounds)

    @cached_property
    def _bounds(self) -> list[tuple[Callable[[float, float], bool], float]]:
        return [(holds, bound) for keyword, holds in BOUNDS.items() for bound in self.settings(keyword)]

    @cached_property
    def types(self) -> list[str]:
        types = list(_TYPE_NAMES.values())
        for setting in self.settings("type"):
            allowed = {setting} if isinstance(setting, str) else set(setting)
            if "number" in allowed:
                allowed.add("integer")
            types = [name for name in types if name in allowed]
        return types

    @cached_property
    def listed(self) -> list[Any] | None:
        """The only values that are allowed, if an `enum` or a `const` lists them."""
        lists = [[value] for value in self.settings("const")] + self.settings("enum")
        if not lists:
            return None
        values = [value for value in lists[0] if type_name(value) in self.types]
        for other_list in lists[1:]:
            values = [value for value in values if is_among(value, other_list)]
        rules = [{rule: setting} for rule in (*NUMBER_RULES, *STRING_RULES) for setting in self.settings(rule)]
        return [value for value in values if not (rules and schema_faults(value, {"allOf": rules}))]

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.settings("required") for key in keys))

    @property
    def declared(self) -> list[str]:
        return list(dict.fromkeys(key for properties in self.settings("properties") for key in properties))

    @property
    def optional(self) -> list[str]:
        required = set(self.required)
        return [key for key in self.declared if key not in required]

    def value_terms(self, key: str | None) -> Terms:
        """The terms for an object's value under a key, or with None under any key that is not declared."""
        return [part.get("properties", {}).get(key, _undeclared_term(part)) for part in self.parts]

    @property
    def leading_items(self) -> int:
        """How many of an array's first items have a schema of their own."""
        return max((len(_item_terms(part)) - 1 for part in self.parts), default=0)

    def item_terms(self, index: int) -> Terms:
        return [terms[min(index, len(terms) - 1)] for terms in map(_item_terms, self.parts)]


def _undeclared_term(part: dict[str, Any]) -> Term:
    if "patternProperties" in part:
        return {"anyOf": [*part["patternProperties"].values(), part.get("additionalProperties", True)]}
    return part.get("additionalProperties", True)


def _item_terms(part: dict[str, Any]) -> list[Term]:
    """The terms for an array's leading items, and then one for all the others."""
    if isinstance(part.get("items"), list):  # Drafts before 2020 write the leading items so.
        return [*part["items"], part.get("additionalItems", True)]
    return [*part.get("prefixItems", ()), part.get("items", True)]


class NarrowedSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        self.root = json.loads(compile_schema(schema))["grammars"][0]["json_schema"]
        self._style = self.root.pop("x-guidance")
        self._definitions = {int(index): definition for index, definition in self.root.pop("$defs").items()}

    def parts(self) -> list[dict[str, Any]]:
        """All the schemas inside this one, and inside the definitions that it needs."""
        return list(subschemas({"allOf": [self.root, *self._definitions.values()]}))

    def shapes(self, terms: Terms) -> list[Shape]:
        """A value satisfies the terms if it has one of these shapes."""
        shapes = [Shape(())]
        for term in terms:
            choices = self._choices(term)
            if len(shapes) * len(choices) > MAX_SHAPES:
                raise TooIntricateError(f"One of its values has over {MAX_SHAPES:,} alternatives. Simplify it.")
            shapes = [Shape(shape.parts + choice.parts) for shape in shapes for choice in choices]
        return shapes

    def argument_shapes(self) -> list[Shape]:
        return [shape for shape in self.shapes([self.root]) if "object" in shape.types]

    def for_llguidance(self, shape: Shape, types: list[str]) -> dict[str, Any]:
        """A schema that stands alone, for the shape's values of these types."""
        whole = standalone({"allOf": [{"type": types}, *shape.parts]}, self._definitions)
        return whole | {"x-guidance": self._style}

    def _choices(self, term: Term) -> list[Shape]:
        if isinstance(term, bool):
            return [Shape(())] if term else []
        if "$ref" in term:
            return self._choices(self._definitions[definition_index(term)])
        if "anyOf" in term:
            return [shape for branch in term["anyOf"] for shape in self._choices(branch)]
        if "allOf" in term:
            return self.shapes(term["allOf"])
        return [Shape((term,))]
