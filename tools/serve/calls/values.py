"""Writes the grammar of a function's arguments, and of the JSON values in them.

llguidance's own grammar for a schema knows only JSON's spellings, and fixes the order of an object's keys. A model that
writes a later key first could then never write an earlier one. So objects get their rules here, and each syntax may add
spellings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ....engine.structure.lark import EMPTY, either, in_turn, literal
from ....engine.structure.shapes import KEY_RULES, NUMBER_RULES, STRING_RULES, Shape, Terms
from ....engine.structure.values import ANY_STRING, COMMA, ValueRules, to_json
from .base import Schemas

_TRACKED_KEYS = 64  # The parameter of a rule has so many bits, each of which says that a key has been written.

# The counts of digits keep every number within a float's range.
_INTEGER = r"/-?(?:0|[1-9][0-9]{0,299})/"
_DECIMAL = r"/-?(?:0|[1-9][0-9]{0,299})\.[0-9]+/"
_SCIENTIFIC = r"/-?(?:0|[1-9][0-9]{0,7})(?:\.[0-9]+)?[eE](?:-[0-9]{1,3}|\+?[0-2]?[0-9]{1,2})/"


class Layout(NamedTuple):
    """How the members of an object, or the arguments of a call, are written."""

    key_spellings: Callable[[str], list[str]]  # Each includes what stands between the key and its value.
    any_key: str
    value: Callable[[Terms], str | None]
    separator: str


class ArgumentRules(ValueRules):
    """Collects the rules for one function's schema."""

    any_string = ANY_STRING

    def __init__(self, prefix: str, schema: dict[str, Any]) -> None:
        super().__init__(prefix, schema)
        self.required_keys: set[str] = set()  # These are the keys' spellings.

    def arguments(self, shape: Shape) -> str | None:
        return self.shaped(shape)

    def spellings(self, scalar: Any) -> list[str]:
        """The ways to write a string, a number, a boolean or null."""
        return [to_json(scalar)]

    def string(self, shape: Shape) -> str | None:
        return self.as_json(shape, ["string"]) if shape.has_any(STRING_RULES) else self.terminal(self.any_string)

    def shaped(self, shape: Shape) -> str | None:
        if shape.listed is not None:
            return either(map(self.exactly, shape.listed))
        return either(self.typed(shape, name) for name in shape.types)

    def typed(self, shape: Shape, type_name: str) -> str | None:
        match type_name:
            case "string":
                return self.string(shape)
            case "integer" | "number":
                return self._number(shape, type_name)
            case "boolean":
                return either([self.exactly(True), self.exactly(False)])
            case "array":
                return self.array(shape)
            case "object":
                return self._object(shape)
        return self.exactly(None)

    def exactly(self, value: Any) -> str | None:
        if isinstance(value, list):
            return _enclosed("[", [self.exactly(item) for item in value], "]")
        if isinstance(value, dict):
            members = [in_turn(self._key(self._key_spellings(key)), self.exactly(value[key])) for key in value]
            return _enclosed("{", members, "}")
        return either(map(literal, self.spellings(value)))

    def members(self, shape: Shape, layout: Layout) -> str | None:
        """An object's members in any order: every required key, and no declared key twice."""

        def member(key: str) -> str | None:
            return in_turn(self._key(layout.key_spellings(key)), layout.value(shape.value_terms(key)))

        required = [expression for expression in map(member, shape.required) if expression]
        if len(required) < len(shape.required):
            return None
        self.required_keys.update(spelling for key in shape.required for spelling in layout.key_spellings(key))
        optional = [expression for expression in map(member, shape.optional) if expression]

        tracked = [*required, *optional][:_TRACKED_KEYS]
        untracked_optional = [*required, *optional][max(_TRACKED_KEYS, len(required)) :]
        repeatable = either([*untracked_optional, self._undeclared_member(shape, layout)])
        if not tracked:
            return EMPTY if repeatable is None else f"({repeatable} ({layout.separator} {repeatable})*)?"
        any_order = self._any_order(tracked, min(len(required), _TRACKED_KEYS), repeatable, layout.separator)
        if not required:
            return f"({any_order})?"
        return f" {layout.separator} ".join([any_order, *required[_TRACKED_KEYS:]])

    def _any_order(self, tracked: list[str], required_count: int, repeatable: str | None, separator: str) -> str:
        """One or more members. The rules' parameter has a bit for each tracked one, and the required ones are first."""
        member = self.new_name()
        rest = self.new_name()
        choices = [f"{text} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, text in enumerate(tracked)]
        go_on = f"{separator} {member}::_"
        if repeatable:
            choices.append(f"{repeatable} {rest}::_")
        else:
            go_on += f" %if not(is_ones([0:{len(tracked)}]))"
        stop = f"{EMPTY} %if is_ones([0:{required_count}])" if required_count else EMPTY
        self.rules.append(f"{member}::_ : {' | '.join(choices)}")
        self.rules.append(f"{rest}::_ : {stop} | {go_on}")
        return self.rule(f"{member}::0x0")

    def _undeclared_member(self, shape: Shape, layout: Layout) -> str | None:
        value = layout.value(shape.value_terms(None))
        if value is None:
            return None
        spellings = [text for key in (*shape.required, *shape.optional) for text in layout.key_spellings(key)]
        return f"{self.undeclared_key(layout.any_key, spellings)} {value}"

    def _key_spellings(self, key: str) -> list[str]:
        return [f"{spelling}: " for spelling in self.spellings(key)]

    def _key(self, spellings: list[str]) -> str | None:
        return either(map(literal, spellings))

    def _object(self, shape: Shape) -> str | None:
        if shape.has_any(KEY_RULES) and not shape.optional:  # In a fixed order, only an optional key could be lost.
            return self.as_json(shape, ["object"])
        layout = Layout(self._key_spellings, f'({self.any_string}) ": "', self.value, COMMA)
        return in_turn('"{"', self.members(shape, layout), '"}"')

    def _number(self, shape: Shape, type_name: str) -> str | None:
        if not shape.has_any(NUMBER_RULES):
            return self.terminal(_INTEGER if type_name == "integer" else f"{_DECIMAL} | {_SCIENTIFIC}")
        scientific = self.number_with_exponent(shape) if type_name == "number" else None
        return either([self.as_json(shape, [type_name]), scientific])


def _enclosed(opening: str, entries: list[str | None], closing: str) -> str | None:
    with_commas = [piece for entry in entries for piece in (COMMA, entry)][1:]
    return in_turn(literal(opening), *with_commas, literal(closing))


class FunctionRules(NamedTuple):
    """The rule `call`, which matches any function's head and arguments, with the rules that it needs."""

    source: str
    required_keys: dict[str, set[str]]  # A `CallScanner` takes these.


def function_rules(schemas: Schemas, kind: type[ArgumentRules], head_of: Callable[[str], str]) -> FunctionRules:
    """`head_of` gives the text from a function's name up to its arguments."""
    calls = []
    rules = []
    required_keys = {}
    for number, (name, schema) in enumerate(schemas.items()):
        values = kind(f"f{number}", schema)
        arguments = either(map(values.arguments, values.schema.argument_shapes()))
        if arguments is None:
            raise ValueError("No arguments that the model can write satisfy its schema. Change it.")
        calls.append(f"{literal(head_of(name))} {arguments}")
        rules += values.rules
        required_keys[head_of(name)] = values.required_keys
    return FunctionRules("\n".join([f"call: {' | '.join(calls)}", *rules]), required_keys)
