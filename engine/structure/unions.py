"""Keeping the branches of a `oneOf` apart. A grammar has only `anyOf`, so each branch must shut out the others."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .document import Document, Part

MAX_COMPARISONS = 500_000  # of a key with another branch, in one document
_COMPARISONS_PER_OUTLINE = 5  # beside those of its keys
_MAX_OUTLINE_PARTS = 16
_NOTES = {"title", "description", "$comment"}


@dataclass(frozen=True)
class Demand:
    """Keys that an object must have, and keys that it must not have, beyond what its schema says."""

    required: frozenset[str] = frozenset()
    forbidden: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.required or self.forbidden)

    def __or__(self, other: "Demand") -> "Demand":
        return Demand(self.required | other.required, self.forbidden | other.forbidden)


NO_DEMAND = Demand()


def requiring(*keys: str) -> Demand:
    return Demand(required=frozenset(keys))


def forbidding(*keys: str) -> Demand:
    return Demand(forbidden=frozenset(keys))


def discriminator_demand(union: Part) -> Demand:
    """OpenAPI and pydantic choose a branch by its discriminator, so that key must be there even if it has a default."""
    discriminator = union.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return requiring(name) if isinstance(name, str) else NO_DEMAND


class Outline:
    """What some schemas say at a glance, through `$ref` and `allOf`. It may allow more than they do, but never less."""

    def __init__(self, document: Document, *schemas: Any) -> None:
        self._document = document
        self._key_outlines: dict[str, Outline] = {}
        self.parts = [schema for schema in schemas if isinstance(schema, dict)]
        for part in self.parts:  # the list grows meanwhile
            applied = [document.target(part)] if "$ref" in part else []
            if "allOf" in document.draft.VALIDATORS:
                applied += part.get("allOf", ())
            room = max(0, _MAX_OUTLINE_PARTS - len(self.parts))
            self.parts += [schema for schema in applied if isinstance(schema, dict)][:room]

    def first(self, keyword: str, default: Any = None) -> Any:
        """Return the keyword's setting in the first part that has it."""
        return next((part[keyword] for part in self.parts if keyword in part), default)

    @cached_property
    def values(self) -> list[Any] | None:
        """These are the only values allowed, if the schema lists them."""
        for part in self.parts:
            if "const" in part:
                return [part["const"]]
        return self.first("enum")

    @cached_property
    def types(self) -> set[str] | None:
        """These are the only types allowed, if the schema names any. An integer counts as a number."""
        setting = self.first("type")
        if setting is None:
            return None
        names = setting if isinstance(setting, list) else [setting]
        return {"number" if name == "integer" else str(name) for name in names}

    def allows_type(self, name: str) -> bool:
        return not self.types or name in self.types

    @cached_property
    def required(self) -> list[str]:
        lists = [part["required"] for part in self.parts if isinstance(part.get("required"), list)]
        return [key for keys in lists for key in keys]

    @cached_property
    def declared_keys(self) -> list[str]:
        return [key for part in self.parts for key in part.get("properties", ())]

    def of_key(self, key: str) -> "Outline":
        """Return the outline of the value under a key."""
        if key not in self._key_outlines:
            schemas = [part.get("properties", {}).get(key) for part in self.parts]
            self._key_outlines[key] = Outline(self._document, *schemas)
        return self._key_outlines[key]

    @property
    def comparison_cost(self) -> int:
        settings = [part.get(keyword) for part in self.parts for keyword in ("properties", "required")]
        return _COMPARISONS_PER_OUTLINE + sum(len(keys) for keys in settings if isinstance(keys, list | dict))

    def bars(self, key: str) -> bool:
        """Whether no object with this key satisfies the schema."""
        for part in self.parts:
            is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
            if is_closed and key not in part.get("properties", ()):
                return True
        return False

    def excludes(self, other: "Outline") -> bool:
        """Whether no value satisfies both outlines."""
        if self.types and other.types and self.types.isdisjoint(other.types):
            return True
        if self.values is None or other.values is None:
            return False
        return self._hashable_values.isdisjoint(other._hashable_values)

    @cached_property
    def _hashable_values(self) -> set[Any]:
        """All arrays count as the same value here, and so do all objects."""
        return {type(value) if isinstance(value, list | dict) else value for value in self.values or ()}


class Separator:
    """Finds the demands that keep a union's objects apart. What it can't keep apart is left to the final check."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._comparisons_left = MAX_COMPARISONS

    def demands(self, union: Part) -> list[Demand | None]:
        """Return a demand for each branch of a `oneOf`, or None for a branch that must be left out."""
        branches = [Outline(self._document, branch) for branch in union["oneOf"]]
        objects = [branch for branch in branches if _describes_objects(branch)]
        whole = Outline(self._document, union)
        discriminator = discriminator_demand(union)
        cost = len(objects) * sum(branch.comparison_cost + whole.comparison_cost for branch in objects)
        if cost > self._comparisons_left:
            return [discriminator] * len(branches)
        self._comparisons_left -= cost

        shared = requiring(*whole.required)
        return [
            _demand_against_all(branch, objects, discriminator, shared) if _describes_objects(branch) else NO_DEMAND
            for branch in branches
        ]


def _describes_objects(branch: Outline) -> bool:
    return bool(branch.parts) and branch.values is None and branch.allows_type("object")


def _demand_against_all(branch: Outline, branches: list[Outline], demand: Demand, shared: Demand) -> Demand | None:
    """Add to `demand` until the branch's objects are in no other branch. The union itself already demands `shared`."""
    for other in branches:
        if other is not branch:
            addition = _demand_against(branch, other, demand | shared)
            if addition is None:
                return None
            demand |= addition
    return demand


def _demand_against(branch: Outline, other: Outline, demand: Demand) -> Demand | None:
    """Return what keeps the branch's objects, under `demand`, out of `other`. Return None if all of them are in it."""
    always_present = {*branch.required, *demand.required}
    declared = dict.fromkeys(branch.declared_keys)
    usable = [key for key in declared if key not in demand.forbidden]
    declared_in_other = set(other.declared_keys)
    # A tag is a key that both branches declare, with values that exclude each other.
    tags = [key for key in usable if key in declared_in_other and branch.of_key(key).excludes(other.of_key(key))]
    barred_in_other = [key for key in usable if other.bars(key)]

    always_breaks_other = not always_present.isdisjoint(tags + barred_in_other)
    never_meets_other = not set(other.required).isdisjoint([*tags, *demand.forbidden])
    if always_breaks_other or never_meets_other:
        return NO_DEMAND
    if tags:
        return requiring(tags[0])
    dispensable = [key for key in other.required if key not in always_present]
    if dispensable:
        undeclared = [key for key in dispensable if key not in declared]
        return forbidding((undeclared or dispensable)[0])
    if barred_in_other:
        return requiring(barred_in_other[0])
    other_only_requires_keys = all(part.keys() <= {"required", "type", *_NOTES} for part in other.parts)
    return None if other.required and other_only_requires_keys else NO_DEMAND
