"""A schema, rewritten in the keywords that llguidance enforces. The result may allow less, and rarely allows more.

Each part of the author's schema becomes a list of terms, all of which a value must satisfy.
"""

from collections.abc import Iterator
from typing import Any

from .bounds import tighten
from .document import MAX_PARTS, Document, Part
from .formats import FORMATS, conforms
from .multiples import settle_multiples
from .nodes import Node, reference_to
from .patterns import MAX_PATTERN, readings
from .unions import NO_DEMAND, Demand, Outline, Separator, discriminator_demand, forbidding
from .validation import Checker

MAX_KEYS = 10_000
MAX_OPTIONAL_KEYS = 2_000
MAX_OPEN_DEPENDENCIES = 4  # each doubles the grammar for its object
MAX_KEY_PATTERNS = 256  # llguidance compares each with every other
MAX_INLINE_DEPTH = 20  # in one definition: llguidance reads JSON to a depth of 128, and a level of ours may take 5

# These keywords are copied as they are.
_PLAIN = (
    *("type", "required", "minProperties", "maxProperties", "minItems", "maxItems", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const", "enum"),
)
# These hold schemas for an object's values or an array's items.
_NESTED = ("properties", "patternProperties", "additionalProperties", "prefixItems", "items", "additionalItems")
# These describe the value itself. Any other keyword applies further schemas to the same value.
_DESCRIBING = {*_PLAIN, *_NESTED, "pattern", "format", "propertyNames", "uniqueItems"}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
IN_ANY_DRAFT = {"const", "dependencies", "required", "exclusiveMinimum", "exclusiveMaximum"}

Term = Node | bool


class Narrowing:
    """Narrows a document on construction. `definitions` then holds its root first, and then all that it refers to."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._separator = Separator(document)
        self._checker = Checker(document)
        self._known_keywords = document.draft.VALIDATORS.keys() | IN_ANY_DRAFT
        self._node_count = 0
        self._depth = 0
        self._key_patterns: set[str] = set()
        self._to_define = [(document.root, NO_DEMAND)]
        self._definition_indices = {(id(document.root), NO_DEMAND): 0}
        self.definitions: list[Node] = []
        for part, demand in self._to_define:  # the list grows meanwhile
            self.definitions.append(self._narrow(part, demand))

    def _narrow(self, part: Part, demand: Demand) -> Node:
        self._node_count += 1
        if self._node_count > MAX_PARTS:
            raise self._document.too_many_parts()
        terms: list[Any] = [term for term in self._terms(part, demand) if term not in (True, {})]
        if len(terms) == 1 and terms[0] is not False:
            return terms[0]
        return Node(part, {"allOf": terms} if terms else {})

    def _terms(self, part: Part, demand: Demand) -> list[Term]:
        """Return the terms in the author's order, because that decides the order in which keys are written."""
        keywords = [keyword for keyword in part if keyword in self._known_keywords]
        heir = _heir_of_demand(part, keywords)
        describing = [keyword for keyword in keywords if keyword in _DESCRIBING]
        description = self._describe(part, describing, NO_DEMAND if heir else demand)

        terms: list[Term] = [] if "properties" in keywords else [*description]
        for keyword in keywords:
            if keyword == "properties":
                terms += description
            elif keyword not in _DESCRIBING and keyword not in _DEPENDENCIES:
                terms += self._apply(part, keyword, demand if keyword == heir else NO_DEMAND)
        return [*terms, *self._dependency_terms(part)]

    def _child(self, parent: Part, child: Any, demand: Demand = NO_DEMAND) -> Term:
        """Narrow a schema inside `parent`. One that lies too deep gets a definition of its own."""
        if isinstance(child, dict):
            self._depth += 1
            is_inline = self._depth < MAX_INLINE_DEPTH
            node = self._narrow(child, demand) if is_inline else self._define(child, demand)
            self._depth -= 1
            return node
        if not isinstance(child, bool):
            raise self._document.refusal(parent, None, "it has a list or a value where a schema belongs")
        if child and demand:
            return _impose(demand, Node(parent, {}))
        return child

    def _define(self, part: Part, demand: Demand) -> Node:
        """Return a `$ref` to the definition for this part under this demand, which is narrowed later."""
        key = (id(part), demand)
        if key not in self._definition_indices:
            self._definition_indices[key] = len(self._to_define)
            self._to_define.append((part, demand))
        return reference_to(self._definition_indices[key], part)

    def _apply(self, part: Part, keyword: str, demand: Demand) -> list[Term]:
        """Return the terms for a keyword that applies other schemas to the same value."""
        if keyword == "$ref":
            return [self._reference(part, demand)]
        if keyword == "allOf":
            return [self._child(part, branch) for branch in part[keyword]]
        if keyword in ("anyOf", "oneOf"):
            return [self._union(part, keyword, demand)]
        key_groups = _key_groups(part[keyword]) if keyword == "not" else []
        if key_groups:
            return [_lacking_one_of(keys, part) for keys in key_groups]
        raise self._document.refusal(part, keyword, "no grammar can express it")

    def _reference(self, part: Part, demand: Demand) -> Term:
        target = self._document.target(part)
        if isinstance(target, bool):
            return self._child(part, target, demand)
        return Node(part, self._define(target, demand))

    def _union(self, part: Part, keyword: str, demand: Demand) -> Node:
        branches = part[keyword]
        if keyword == "oneOf":
            branch_demands = self._separator.demands(part)
        else:
            branch_demands = [discriminator_demand(part)] * len(branches)
        choices = [
            self._child(part, branch, demand | branch_demand)
            for branch, branch_demand in zip(branches, branch_demands, strict=True)
            if branch_demand is not None
        ]
        if not choices:
            raise self._document.refusal(part, keyword, "whatever satisfies one branch satisfies another too")
        return Node(part, {"anyOf": choices}, keyword)

    def _dependency_terms(self, part: Part) -> Iterator[Term]:
        """Either a key is absent, or what it needs holds. Past the first few keys, what they need always holds."""
        open_count = 0
        for keyword in _DEPENDENCIES:
            if keyword not in part or keyword not in self._known_keywords:
                continue
            required = set(part.get("required", ()))
            for key, needs in part[keyword].items():
                needs_met = self._needs_met(part, keyword, needs)
                if key in required or (needs_met and open_count >= MAX_OPEN_DEPENDENCIES):
                    yield needs_met
                    continue
                open_count += 1
                lacks_key = Node(part, {"properties": {key: False}})
                has_key = Node(part, {"type": "object", "required": [key]})
                has_key_and_needs = Node(part, {"allOf": [has_key, needs_met]}, keyword)
                yield Node(part, {"anyOf": [lacks_key, has_key_and_needs]}, keyword)

    def _needs_met(self, part: Part, keyword: str, needs: Any) -> Term:
        """A dependency needs one other key, a list of keys, or a whole schema."""
        if isinstance(needs, str):
            needs = [needs]
        if isinstance(needs, list):
            return Node(part, {"required": needs}, keyword)
        return self._child(part, needs)

    def _describe(self, part: Part, keywords: list[str], demand: Demand) -> list[Node]:
        """Return the terms for the keywords that describe the value itself."""
        node = Node(part, {keyword: self._nested(part, keyword) for keyword in keywords if keyword in _NESTED})
        node |= {keyword: part[keyword] for keyword in _PLAIN if keyword in keywords}
        if not isinstance(node.get("required", []), list):
            raise self._document.refusal(part, "required", "it is in draft 3's form", "List the keys in their object")
        if part.get("uniqueItems") and part.get("maxItems", 2) > 1:
            raise self._document.refusal(part, "uniqueItems", "a grammar can't keep items distinct")
        tighten(node)
        step_terms = settle_multiples(node)
        if "propertyNames" in keywords:
            self._restrict_names(node)
        _impose(demand, node)
        self._check_key_limits(node)
        self._settle_min_properties(node)
        string_terms = self._pattern_terms(node) + self._format_terms(node)
        if len(string_terms) == 1 and string_terms[0].cause in string_terms[0]:
            node |= string_terms.pop()  # as a term of its own, it would cost an intersection
        return [node, *step_terms, *string_terms]

    def _nested(self, part: Part, keyword: str) -> Any:
        setting = part[keyword]
        if keyword in ("properties", "patternProperties"):
            return {name: self._child(part, child) for name, child in setting.items()}
        if keyword in ("prefixItems", "items") and isinstance(setting, list):
            return [self._child(part, child) for child in setting]
        return self._child(part, setting)

    def _pattern_terms(self, node: Node) -> list[Node]:
        part = node.source
        patterns = [part["pattern"]] if "pattern" in part else []
        if any(len(pattern.encode()) > MAX_PATTERN for pattern in [*patterns, *node.get("patternProperties", ())]):
            raise self._document.refusal(part, None, f"it has a pattern of over {MAX_PATTERN:,} bytes")
        return [Node(part, {"pattern": reading}, "pattern") for pattern in patterns for reading in readings(pattern)]

    def _format_terms(self, node: Node) -> list[Node]:
        """Return the term for a `format`. Where the node lists its values, those are checked here instead."""
        part = node.source
        name = part.get("format")
        if name is None:
            return []
        if "enum" in node:
            node["enum"] = [value for value in node["enum"] if not isinstance(value, str) or conforms(value, name)]
            return []
        if isinstance(node.get("const"), str):
            if not conforms(node["const"], name):
                raise self._document.refusal(part, "format", "the 'const' beside it is not in that format")
            return []
        if name == "email" and "pattern" in part:  # the author may want an address that ours leaves out
            return [Node(part, {"format": name}, "format")]
        return [Node(part, FORMATS[name], "format")] if name in FORMATS else []

    def _restrict_names(self, node: Node) -> None:
        """Bar the declared keys that break `propertyNames`, and turn the undeclared ones into names or a pattern."""
        rule = node.source["propertyNames"]
        if rule in (True, {}, {"type": "string"}):
            return
        names = Outline(self._document, rule)
        properties = node.get("properties", {})
        if "patternProperties" not in node and node.get("additionalProperties", True) is not False:
            properties = properties | self._undeclared_properties(node, names)
            self._allow_names_by_pattern(node, names)
        barred = [name for name in properties if self._checker.faults(name, rule)]
        node["properties"] = properties | dict.fromkeys(barred, False)
        node["additionalProperties"] = False

    def _undeclared_properties(self, node: Node, names: Outline) -> dict[str, Term]:
        """Return a schema for each key that is required, or that `propertyNames` lists, but that is not declared."""
        part = node.source
        listed = [name for name in names.values or () if isinstance(name, str)]
        return {
            name: self._child(part, part.get("additionalProperties", True))
            for name in [*node.get("required", ()), *listed]
            if name not in node.get("properties", {})
        }

    def _allow_names_by_pattern(self, node: Node, names: Outline) -> None:
        part = node.source
        allows_unlisted = part["propertyNames"] and names.values is None and names.allows_type("string")
        undeclared_value = node.get("additionalProperties", True)
        # A pattern's schema would bind the declared keys too, so it must be harmless or there must be none of those.
        if allows_unlisted and (undeclared_value is True or "properties" not in node):
            node["patternProperties"] = {self._name_pattern(part, names): undeclared_value}

    def _name_pattern(self, part: Part, names: Outline) -> str:
        pattern = names.first("pattern") or FORMATS.get(names.first("format"), {}).get("pattern")
        if pattern:
            return pattern
        if any(rule.keys() & {"anyOf", "oneOf", "not", "if"} for rule in names.parts):
            raise self._document.refusal(part, "propertyNames", "it is too intricate", "Give one pattern or an enum")
        shortest = int(names.first("minLength", 0))
        max_length = names.first("maxLength")
        longest = "" if max_length is None else int(max_length)
        return f"^(?s:.{{{shortest},{longest}}})$"

    def _check_key_limits(self, node: Node) -> None:
        required = set(node.get("required", ()))
        optional = node.get("properties", {}).keys() - required
        if len(optional) > MAX_OPTIONAL_KEYS or len(optional) + len(required) > MAX_KEYS:
            keyword = "properties" if optional else "required"
            reason = f"an object may have {MAX_KEYS:,} keys, {MAX_OPTIONAL_KEYS:,} of them optional"
            raise self._document.refusal(node.source, keyword, reason, "Split the object")
        self._key_patterns.update(node.get("patternProperties", ()))
        if len(self._key_patterns) > MAX_KEY_PATTERNS:
            reason = f"a schema may have {MAX_KEY_PATTERNS} different patterns for keys"
            raise self._document.refusal(node.source, "patternProperties", reason, "Join some with |")

    def _settle_min_properties(self, node: Node) -> None:
        """Drop a `minProperties` that the required keys meet, and refuse one that a repeated key could seem to meet."""
        allows_undeclared = node.get("additionalProperties") is not False or node.get("patternProperties")
        if node.get("minProperties", 0) <= len(set(node.get("required", ()))):
            node.pop("minProperties", None)
        elif allows_undeclared and node["minProperties"] > 1:
            reason = "a grammar can't keep undeclared keys distinct"
            raise self._document.refusal(node.source, "minProperties", reason, "List the keys as required")


def _heir_of_demand(part: Part, keywords: list[str]) -> str | None:
    """Return the keyword through which a demand on this part is passed on, or None if the part meets it itself.

    llguidance can't add keywords to a recursive `$ref`, so a demand is passed on until it meets the object itself.
    """
    if "properties" in part:
        return None
    return next((keyword for keyword in keywords if keyword in ("$ref", "anyOf", "oneOf")), None)


def _impose(demand: Demand, node: Node) -> Node:
    """Add a demand's required and forbidden keys to the node, in place."""
    if demand:
        node.setdefault("type", "object")  # any other value would satisfy every rule about keys
        node["required"] = list(dict.fromkeys([*node.get("required", ()), *sorted(demand.required)]))
        node["properties"] = node.get("properties", {}) | dict.fromkeys(sorted(demand.forbidden), False)
    return node


def _key_groups(schema: Any) -> list[list[str]]:
    """Return the lists of keys in a schema that is only a `required`, or an `anyOf` of such. Others have none."""
    is_union = isinstance(schema, dict) and schema.keys() == {"anyOf"}
    branches = schema["anyOf"] if is_union else [schema]
    if all(isinstance(branch, dict) and branch.keys() == {"required"} for branch in branches):
        return [branch["required"] for branch in branches]
    return []


def _lacking_one_of(keys: list[str], source: Part) -> Node:
    """Return the term for `not` around `required`: an object that lacks at least one of the keys."""
    choices = [_impose(forbidding(key), Node(source, {}, "not")) for key in keys]
    return Node(source, {"anyOf": choices}, "not")
