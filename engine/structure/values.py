"""What the grammars that we write ourselves for JSON values have in common: named rules, and arrays.

Every method that returns an expression returns None if nothing could match it.
"""

import json
from abc import ABC, abstractmethod
from typing import Any

from .exponents import with_exponents
from .lark import EMPTY, either, fault_in, literal, repeated
from .shapes import NarrowedSchema, Shape, Terms, TooIntricateError

MAX_RULES = 20_000  # One schema may have so many.

UNICODE_ESCAPE = (
    r"u(?:[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
"""What follows the backslash in the escape of a whole character. Half of a surrogate pair is none."""

ANY_STRING = rf'/"(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\{UNICODE_ESCAPE})*"/'
COMMA = literal(", ")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class ValueRules(ABC):
    """Collects the rules for one schema. Their names start with `prefix`."""

    def __init__(self, prefix: str, schema: dict[str, Any]) -> None:
        self.schema = NarrowedSchema(schema)
        self.rules: list[str] = []
        self._prefix = prefix
        self._name_count = 0
        self._values: dict[str, str | None] = {}  # This maps terms, as JSON, to the name of their rule.
        self._terminals: dict[str, str] = {}

    @abstractmethod
    def shaped(self, shape: Shape) -> str | None:
        """The expression for the values of one shape."""

    def value(self, terms: Terms) -> str | None:
        """The rule for the values that satisfy all terms. It gets its name first, since they may refer to it."""
        key = "".join(sorted({to_json(term) for term in terms if term is not True}))
        if key not in self._values:
            name = self.new_name()
            self._values[key] = name
            expression = either(self.shaped(shape) for shape in self.schema.shapes(terms))
            if expression is None:
                self._values[key] = None
            else:
                self.rules.append(f"{name}: {expression}")
        return self._values[key]

    def array(self, shape: Shape) -> str | None:
        least = int(max(shape.settings("minItems"), default=0))
        most = min(map(int, shape.settings("maxItems")), default=None)
        # The first item has no comma before it, so it is written out as those with schemas of their own are.
        written_out = max(shape.leading_items, 1)
        items = []
        for index in range(written_out + 1):
            item = None if index == most else self.value(shape.item_terms(index))
            if item is None:
                most = index
                break
            items.append(f"{COMMA} {item}" if index else item)
        if most is not None and most < least:
            return None

        expression = EMPTY
        if len(items) > written_out:
            more = None if most is None else most - written_out
            expression = repeated(items.pop(), max(least - written_out, 0), more)
        for index, item in reversed(list(enumerate(items))):
            expression = self.rule(f"{item} {expression}" if index < least else f"({item} {expression})?")
        return f'"[" {expression} "]"'

    def number_with_exponent(self, shape: Shape, bounded_mantissa: bool = False) -> str | None:
        expression = with_exponents(shape, bounded_mantissa)
        return self.terminal(expression) if expression else None

    def undeclared_key(self, any_key: str, declared_spellings: list[str]) -> str:
        """Whatever `any_key` matches, except for the declared keys."""
        declared = either(map(literal, declared_spellings))
        return self.terminal(f"({any_key}) & ~{declared}" if declared else any_key)

    def as_json(self, shape: Shape, types: list[str]) -> str | None:
        """Leave the shape's values of these types to llguidance's grammar for a schema."""
        return self.json_rule(to_json(self.schema.for_llguidance(shape, types)))

    def json_rule(self, schema_text: str) -> str | None:
        expression = f"%json {schema_text}"
        return None if fault_in(f"start: {expression}") else self.rule(expression)

    def terminal(self, expression: str) -> str:
        """Name an expression that has no rules in it. It is then matched in one piece, and may use `&` and `~`."""
        if expression not in self._terminals:
            self._terminals[expression] = self.new_name().upper()
            self.rules.append(f"{self._terminals[expression]}: {expression}")
        return self._terminals[expression]

    def rule(self, expression: str) -> str:
        name = self.new_name()
        self.rules.append(f"{name}: {expression}")
        return name

    def new_name(self) -> str:
        self._name_count += 1
        if self._name_count > MAX_RULES:
            raise TooIntricateError(f"Its grammar has over {MAX_RULES:,} rules. Simplify it.")
        return f"{self._prefix}_{self._name_count}"
