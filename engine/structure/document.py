"""A schema as its author wrote it: its draft, the place of each part, and where each `$ref` leads.

A part is the schema itself or any schema inside it. A draft is a version of the JSON Schema standard.
"""

import json
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ..extras import require
from ..spelling import argument
from .matchers import brief
from .scopes import cached_in_scope

Part = dict[str, Any]

MAX_PARTS = 25_000  # llguidance stops at about as many
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_MAX_INDEX_DIGITS = 8

# The setting of each of these keywords maps names to schemas.
_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
# The setting of each of these is a schema, or a list of schemas.
_SCHEMA_KEYWORDS = (
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "extends"),
)


def children(part: Part) -> Iterator[Part]:
    """Yield the schemas directly inside a schema, except for `true` and `false`."""
    for keyword, setting in part.items():
        if keyword in _MAP_KEYWORDS and isinstance(setting, dict):
            candidates = list(setting.values())
        elif keyword in _SCHEMA_KEYWORDS:
            candidates = setting if isinstance(setting, list) else [setting]
        else:
            continue
        yield from (child for child in candidates if isinstance(child, dict))


def subschemas(root: Part) -> Iterator[Part]:
    """Yield a schema and all those inside it, parents first. No `$ref` is followed."""
    parts = [root]
    for part in parts:  # the list grows meanwhile
        yield part
        parts += children(part)


class Document:
    """An indexed schema, whose parts have been checked against its draft. Threads may share it."""

    def __init__(self, root: Part) -> None:
        self._jsonschema = require("jsonschema", "structured")
        self.root = root
        self.draft = self._read_draft()
        self._id_keyword = "id" if "id" in self.draft.META_SCHEMA else "$id"
        # The next three are keyed by the id() of a dict or list in the schema.
        self._parents: dict[int, tuple[Any, str | int]] = {}  # what holds it, and under which key
        self._bases: dict[int, Part] = {}  # the schema that "#" means there
        self._anchors: dict[tuple[int, str], Part] = {}  # the part that a name means under that base
        self._admitted: set[int] = set()
        self._valid_shapes: set[str] = set()
        self._lock = threading.Lock()
        self._index(root, base=root)
        self._admit(root)

    @staticmethod
    @cached_in_scope(32)
    def of(text: str) -> "Document":
        """Return the document for a schema's JSON text. The latest ones are remembered."""
        return Document(json.loads(text))

    def place(self, part: Any, *keys: str | int) -> str:
        """Return the path from the root to a part, and on through `keys`, as in "#/properties/age"."""
        while id(part) in self._parents:
            part, key = self._parents[id(part)]
            keys = (key, *keys)
        return brief("/".join(["#", *map(str, keys)]))

    def refusal(self, part: Part, keyword: str | None, reason: str, cure: str = "Remove or change it") -> ValueError:
        """Make the error for a part, or one keyword of it, that can't be enforced."""
        culprit = f"{keyword!r} at" if keyword else "the schema at"
        return ValueError(
            f"{argument('json_schema')} can't be enforced, because of {culprit} {self.place(part)}: {reason}. {cure}."
        )

    def too_many_parts(self) -> ValueError:
        return self.refusal(self.root, None, f"it has over {MAX_PARTS:,} parts", "Simplify it")

    def target(self, part: Part) -> Part | bool:
        """Return the schema that the part's `$ref` names."""
        reference = part["$ref"]
        if not isinstance(reference, str):
            raise self.refusal(part, "$ref", "it is not a string")
        if not reference.startswith("#"):
            raise ValueError(
                f"{argument('json_schema')} has the remote $ref {brief(reference)!r} at {self.place(part)}, "
                "which is never fetched. Put its definition under $defs."
            )
        base = self._bases[id(part)]
        start, *steps = unquote(reference).split("/")
        target: Any = base if start == "#" else self._anchors.get((id(base), reference))
        for step in steps:
            target = _follow(target, step)
        if not isinstance(target, dict | bool):
            raise self.refusal(part, "$ref", f"there is no schema at {brief(reference)!r}", "Define it under $defs")
        if isinstance(target, dict):
            self._admit(target)
        return target

    def _read_draft(self) -> Any:
        """Return jsonschema's validator class for the draft that the schema names, or else for the latest."""
        if not isinstance(self.root.get("$schema", ""), str):
            raise ValueError(
                f"{argument('json_schema')} is invalid at #/$schema: it must be the address of a draft. Leave it out."
            )
        try:
            return self._jsonschema.validators.validator_for(self.root, default=self._jsonschema.Draft202012Validator)
        except ValueError as error:
            raise ValueError(
                f"{argument('json_schema')} is invalid at #/$schema: {brief(str(error))}. Leave it out."
            ) from error

    def _index(self, container: Any, base: Part) -> None:
        """Record the parent, the base and the anchors of a dict or list, and of all inside it."""
        if isinstance(container, dict):
            if self._starts_a_base(container):
                base = container
            self._bases[id(container)] = base
            name = container.get(self._id_keyword)
            if isinstance(name, str):
                self._anchors[id(base), name] = container
            if "$anchor" in container:
                self._anchors[id(base), f"#{container['$anchor']}"] = container
        entries = container.items() if isinstance(container, dict) else enumerate(container)
        for key, inner in entries:
            if isinstance(inner, dict | list):
                self._parents[id(inner)] = (container, key)
                self._index(inner, base)

    def _starts_a_base(self, part: Part) -> bool:
        """Whether the part has an id of its own, so that "#" inside it means the part."""
        name = part.get(self._id_keyword)
        if not isinstance(name, str) or not name or name.startswith("#"):
            return False
        is_before_2019 = "$vocabulary" not in self.draft.META_SCHEMA
        return not (is_before_2019 and "$ref" in part)  # those drafts ignore whatever stands beside a $ref

    def _admit(self, top: Part) -> None:
        """Check a part against the draft when it is first used. A `$ref` may lead where the draft never looks."""
        with self._lock:
            if id(top) in self._admitted:
                return
            parts = [part for part in subschemas(top) if id(part) not in self._admitted]
            if len(self._admitted) + len(parts) > MAX_PARTS:
                raise self.too_many_parts()
            for part in parts:
                self._check_against_draft(part)
            for part in parts:
                # On meeting these keywords, jsonschema would turn to its stock validator and resolver.
                part.pop("$schema", None)
                part.pop(self._id_keyword, None)
                self._admitted.add(id(part))

    def _check_against_draft(self, part: Part) -> None:
        """Check one level of the schema. Each shape is checked once, because a check takes half a millisecond."""
        shape = {keyword: _shape(keyword, setting) for keyword, setting in part.items()}
        shape_text = json.dumps(shape)
        if shape_text in self._valid_shapes:
            return
        try:
            self.draft.check_schema(shape, format_checker=None)
        except self._jsonschema.SchemaError as error:
            keys = [key for key in error.absolute_path if isinstance(key, str)]
            raise ValueError(
                f"{argument('json_schema')} is invalid at {self.place(part, *keys)}: {_explain(error)}."
            ) from error
        self._valid_shapes.add(shape_text)


def _explain(error: Any) -> str:
    """Return jsonschema's reason why a schema is invalid, or a clearer one for the commonest mistakes."""
    keyword, *inner_keys = error.absolute_path or [None]
    culprit = brief(repr(error.instance))
    if keyword == "type" and error.instance not in TYPES:
        return f"{culprit} is not a type, or a list of different ones. The types are {', '.join(TYPES)}"
    wants_a_schema = keyword in _SCHEMA_KEYWORDS or (keyword in _MAP_KEYWORDS and inner_keys)
    if wants_a_schema and error.instance in TYPES:
        return f'{culprit} is not a schema. Write {{"type": "{error.instance}"}}'
    return brief(error.message)


def _follow(container: Any, step: str) -> Any:
    """Take one step of a JSON pointer. Return None if it leads nowhere."""
    if isinstance(container, dict):
        return container.get(step.replace("~1", "/").replace("~0", "~"))
    is_index = step.isdecimal() and len(step) <= _MAX_INDEX_DIGITS
    if isinstance(container, list) and is_index and int(step) < len(container):
        return container[int(step)]
    return None


def _shape(keyword: str, setting: Any) -> Any:
    """Return as much of a keyword's setting as decides whether it is valid, without the schemas inside it."""
    if isinstance(setting, str) and keyword in ("title", "description"):
        return ""
    if isinstance(setting, dict) and keyword in _MAP_KEYWORDS:
        return {name: _shape("", entry) for name, entry in setting.items() if not isinstance(entry, dict)}
    if isinstance(setting, dict) and keyword != "dependentRequired":
        return {}
    if isinstance(setting, list) and not all(isinstance(item, str) for item in setting):
        # One item of each type is enough, and jsonschema's check for repeated items is quadratic.
        item_by_type = {type(item): _shape("", item) for item in setting}
        return list(item_by_type.values())
    return setting
