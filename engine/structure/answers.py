"""The grammar for an answer under a JSON schema: llguidance's own, and exponents for the numbers that have bounds.

A schema has no keyword for those. So where it has such a number, we write the rules for its arrays and objects, in
llguidance's layout, and leave it only the values inside them.
"""

import json
from typing import Any

from .lark import EMPTY, either, fault_in, in_turn, literal
from .schemas import compile_schema, scope_of
from .scopes import cached_in_scope, schema_scope
from .shapes import BOUNDS, KEY_RULES, Shape, TooIntricateError
from .values import ANY_STRING, COMMA, ValueRules, to_json

MAX_INNER_CHARACTERS = 1 << 17
"""The schemas that are left to llguidance may have so many in all. Each repeats the definitions that it needs."""

_CONTAINERS = ("array", "object")


def answer_grammar(schema: dict[str, Any]) -> str:
    """Return the grammar for a schema from `read_schema`. If it has none, a ValueError names the keyword at fault."""
    with schema_scope(scope_of(schema)):
        return _answer_grammar(json.dumps(schema))


@cached_in_scope(32)
def _answer_grammar(text: str) -> str:
    schema = json.loads(text)
    without_exponents = compile_schema(schema)
    rules = _AnswerRules(schema)
    if not any(map(_may_bound_a_fraction, rules.schema.parts())):
        return without_exponents
    try:
        grammar = rules.grammar()
    except (TooIntricateError, RecursionError):  # llguidance's own grammar has wider limits.
        return without_exponents
    return without_exponents if fault_in(grammar) else grammar


def _may_bound_a_fraction(part: dict[str, Any]) -> bool:
    return part.get("type") != "integer" and any(keyword in part for keyword in BOUNDS)


class _AnswerRules(ValueRules):
    def __init__(self, schema: dict[str, Any]) -> None:
        super().__init__("value", schema)
        self._inner_characters = 0

    def grammar(self) -> str:
        start = self.value([self.schema.root])
        return "\n".join([f"start: {start}", *self.rules])

    def shaped(self, shape: Shape) -> str | None:
        if shape.listed is not None:
            return self.as_json(shape, shape.types)
        scalar_types = [name for name in shape.types if name not in _CONTAINERS]
        choices = [self.as_json(shape, scalar_types)] if scalar_types else []
        if "number" in shape.types and shape.has_any(BOUNDS):
            # The model may not know the bounds. One that wants 95 under a maximum of 1 must not be led into 9.5e-05.
            choices.append(self.number_with_exponent(shape, bounded_mantissa=True))
        if "array" in shape.types:
            choices.append(self.array(shape))
        if "object" in shape.types:
            choices.append(self._object(shape))
        return either(choices)

    def json_rule(self, schema_text: str) -> str | None:
        self._inner_characters += len(schema_text)
        if self._inner_characters > MAX_INNER_CHARACTERS:
            raise TooIntricateError(f"Its grammar has over {MAX_INNER_CHARACTERS:,} characters.")
        return super().json_rule(schema_text)

    def _object(self, shape: Shape) -> str | None:
        if shape.has_any(KEY_RULES):
            return self.as_json(shape, ["object"])
        keys = list(dict.fromkeys([*shape.declared, *shape.required]))
        required = set(shape.required)
        undeclared = self._undeclared_member(shape, keys)
        # The rules are built from the last key to the first. Both of these match the members from that key on:
        # `at_start` where no member has been written yet, and `after_comma` where the next one needs a comma.
        after_comma = self.rule(f"({COMMA} {undeclared})*") if undeclared else EMPTY
        at_start = self.rule(f"({undeclared} {after_comma})?") if undeclared else EMPTY
        for key in reversed(keys):
            member = in_turn(literal(_spelling(key)), self.value(shape.value_terms(key)))
            if key in required:
                if member is None:
                    return None
                at_start = self.rule(f"{member} {after_comma}")
                after_comma = self.rule(f"{COMMA} {at_start}")
            elif member is not None:
                at_start = self.rule(f"{member} {after_comma} | {at_start}")
                after_comma = self.rule(f"({COMMA} {member})? {after_comma}")
        return f'"{{" {at_start} "}}"'

    def _undeclared_member(self, shape: Shape, keys: list[str]) -> str | None:
        value = self.value(shape.value_terms(None))
        if value is None:
            return None
        other_key = self.undeclared_key(f'{ANY_STRING} ": "', [_spelling(key) for key in keys])
        return f"{other_key} {value}"


def _spelling(key: str) -> str:
    return f"{to_json(key)}: "
