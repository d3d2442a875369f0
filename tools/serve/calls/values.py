"""Writes the grammar of a function's arguments, and of the JSON values in them.

llguidance's own grammar for a schema knows only JSON's spellings, and fixes the order of an object's keys. A model that
writes a later key first could then never write an earlier one. So objects and arrays get their rules here, and each
syntax may add spellings. Every method that returns an expression returns None if nothing could match it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .base import Schemas, to_json
from .lark import EMPTY, either, fault_in, in_turn, literal, repeated
from .shapes import NUMBER_RULES, STRING_RULES, NarrowedSchema, Shape, Terms

MAX_RULES = 20_000  # One function may have so many.
_TRACKED_KEYS = 64  # The parameter of a rule has so many bits, each of which says that a key has been written.
_KEY_RULES = ("patternProperties", "minProperties", "maxProperties")

UNICODE_ESCAPE = (
    r"u(?:[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
"""What follows the backslash in the escape of a whole character. Half of a surrogate pair is none."""

_STRING = rf'/"(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\{UNICODE_ESCAPE})*"/'
# The counts of digits keep every number within a float's range.
_INTEGER = r"/-?(?:0|[1-9][0-9]{0,299})/"
_DECIMAL = r"/-?(?:0|[1-9][0-9]{0,299})\.[0-9]+/"
_SCIENTIFIC = r"/-?(?:0|[1-9][0-9]{0,7})(?:\.[0-9]+)?[eE](?:-[0-9]{1,3}|\+?[0-2]?[0-9]{1,2})/"
_BOUNDED_EXPONENTS = range(-30, 31)  # A number with bounds may be written with these.
_COMMA = literal(", ")


class Layout(NamedTuple):
    """How the members of an object, or the arguments of a call, are written."""

    key_spellings: Callable[[str], list[str]]  # Each includes what stands between the key and its value.
    any_key: str
    value: Callable[[Terms], str | None]
    separator: str


class ValueRules:
    """Collects the rules for one schema. Their names start with `prefix`."""

    any_string = _STRING

    def __init__(self, prefix: str, schema: dict[str, Any]) -> None:
        self.schema = NarrowedSchema(schema)
        self.rules: list[str] = []
        self.required_keys: set[str] = set()  # These are the keys' spellings.
        self._prefix = prefix
        self._name_count = 0
        self._values: dict[str, str | None] = {}  # This maps terms, as JSON, to the name of their rule.
        self._terminals: dict[str, str] = {}

    def arguments(self, shape: Shape) -> str | None:
        return self.shaped(shape)

    def spellings(self, scalar: Any) -> list[str]:
        """The ways to write a string, a number, a boolean or null."""
        return [to_json(scalar)]

    def string(self, shape: Shape) -> str | None:
        return self.as_json(shape, "string") if shape.has_any(STRING_RULES) else self.terminal(self.any_string)

    def value(self, terms: Terms) -> str | None:
        """The rule for the values that satisfy all terms. It gets its name first, since they may refer to it."""
        key = "".join(sorted({to_json(term) for term in terms if term is not True}))
        if key not in self._values:
            name = self._new_name()
            self._values[key] = name
            expression = either(self.shaped(shape) for shape in self.schema.shapes(terms))
            if expression is None:
                self._values[key] = None
            else:
                self.rules.append(f"{name}: {expression}")
        return self._values[key]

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
                return self._array(shape)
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

    def as_json(self, shape: Shape, type_name: str) -> str | None:
        """Leave the shape's values of one type to llguidance's grammar for a schema."""
        expression = f"%json {to_json(self.schema.for_llguidance(shape, type_name))}"
        return None if fault_in(f"start: {expression}") else self._rule(expression)

    def terminal(self, expression: str) -> str:
        """Name an expression that has no rules in it. It is then matched in one piece, and may use `&` and `~`."""
        if expression not in self._terminals:
            self._terminals[expression] = self._new_name().upper()
            self.rules.append(f"{self._terminals[expression]}: {expression}")
        return self._terminals[expression]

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
        member = self._new_name()
        rest = self._new_name()
        choices = [f"{text} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, text in enumerate(tracked)]
        go_on = f"{separator} {member}::_"
        if repeatable:
            choices.append(f"{repeatable} {rest}::_")
        else:
            go_on += f" %if not(is_ones([0:{len(tracked)}]))"
        stop = f"{EMPTY} %if is_ones([0:{required_count}])" if required_count else EMPTY
        self.rules.append(f"{member}::_ : {' | '.join(choices)}")
        self.rules.append(f"{rest}::_ : {stop} | {go_on}")
        return self._rule(f"{member}::0x0")

    def _undeclared_member(self, shape: Shape, layout: Layout) -> str | None:
        value = layout.value(shape.value_terms(None))
        if value is None:
            return None
        spellings = [text for key in (*shape.required, *shape.optional) for text in layout.key_spellings(key)]
        declared = either(map(literal, spellings))
        key = f"({layout.any_key}) & ~{declared}" if declared else layout.any_key
        return f"{self.terminal(key)} {value}"

    def _key_spellings(self, key: str) -> list[str]:
        return [f"{spelling}: " for spelling in self.spellings(key)]

    def _key(self, spellings: list[str]) -> str | None:
        return either(map(literal, spellings))

    def _object(self, shape: Shape) -> str | None:
        if shape.has_any(_KEY_RULES) and not shape.optional:  # In a fixed order, only an optional key could be lost.
            return self.as_json(shape, "object")
        layout = Layout(self._key_spellings, f'({self.any_string}) ": "', self.value, _COMMA)
        return in_turn('"{"', self.members(shape, layout), '"}"')

    def _array(self, shape: Shape) -> str | None:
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
            items.append(f"{_COMMA} {item}" if index else item)
        if most is not None and most < least:
            return None

        expression = EMPTY
        if len(items) > written_out:
            more = None if most is None else most - written_out
            expression = repeated(items.pop(), max(least - written_out, 0), more)
        for index, item in reversed(list(enumerate(items))):
            expression = self._rule(f"{item} {expression}" if index < least else f"({item} {expression})?")
        return f'"[" {expression} "]"'

    def _number(self, shape: Shape, type_name: str) -> str | None:
        if not shape.has_any(NUMBER_RULES):
            return self.terminal(_INTEGER if type_name == "integer" else f"{_DECIMAL} | {_SCIENTIFIC}")
        scientific = _scientific_within_bounds(shape) if type_name == "number" else None
        return either([self.as_json(shape, type_name), scientific and self.terminal(scientific)])

    def _rule(self, expression: str) -> str:
        name = self._new_name()
        self.rules.append(f"{name}: {expression}")
        return name

    def _new_name(self) -> str:
        self._name_count += 1
        if self._name_count > MAX_RULES:
            raise ValueError(f"Its grammar has over {MAX_RULES:,} rules. Simplify it.")
        return f"{self._prefix}_{self._name_count}"


def _scientific_within_bounds(shape: Shape) -> str | None:
    """llguidance writes a bounded number without an exponent, so a model's 1e-05 would end as 1.

    This matches the numbers of each exponent whose whole range is within the bounds.
    """
    if shape.has_any(["multipleOf"]):
        return None
    patterns = []
    for sign in ("", "-"):
        exponents = [
            f"-0?{-exponent}" if exponent < 0 else rf"\+?0?{exponent}"
            for exponent in _BOUNDED_EXPONENTS
            if shape.is_within_bounds(float(f"{sign}1e{exponent}"))
            and shape.is_within_bounds(float(f"{sign}10e{exponent}"))
        ]
        if exponents:
            patterns.append(rf"/{sign}[1-9](?:\.[0-9]+)?[eE](?:{'|'.join(exponents)})/")
    return " | ".join(patterns) or None


def _enclosed(opening: str, entries: list[str | None], closing: str) -> str | None:
    with_commas = [piece for entry in entries for piece in (_COMMA, entry)][1:]
    return in_turn(literal(opening), *with_commas, literal(closing))


class FunctionRules(NamedTuple):
    """The rule `call`, which matches any function's head and arguments, with the rules that it needs."""

    source: str
    required_keys: dict[str, set[str]]  # A `CallScanner` takes these.


def function_rules(schemas: Schemas, kind: type[ValueRules], head_of: Callable[[str], str]) -> FunctionRules:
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
