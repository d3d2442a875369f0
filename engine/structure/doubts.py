"""The places in a schema that constrain nothing, though they look as if they should.

JSON Schema ignores a keyword that it does not know, so a misspelling or an example in place of a schema is no error.
"""

import difflib
from collections.abc import Iterable, Iterator
from itertools import islice

from ..extras import require
from ..spelling import argument
from .document import TYPES, Document, Part, subschemas
from .formats import FORMATS
from .matchers import brief
from .narrowing import IN_ANY_DRAFT

MAX_DOUBTS = 3

# These are notes for people and other programs, in some draft or in OpenAPI. So is any name that starts with "x-".
_NOTES = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator", "nullable", "externalDocs", "xml"),
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment"),
    *("$defs", "definitions", "then", "else", "minContains", "maxContains"),
}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS_OF_TYPE = {
    "string": ("minLength", "maxLength", "pattern"),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "minProperties", "maxProperties"),
}
_TYPED_KEYWORDS = {keyword for keywords in _KEYWORDS_OF_TYPE.values() for keyword in keywords}
_SIMILARITY = 0.75  # from which a name is taken for a misspelling of another


def doubts(document: Document) -> list[str]:
    """Return a message for each of the first few such places."""
    return list(islice(_all_doubts(document), MAX_DOUBTS))


def _all_doubts(document: Document) -> Iterator[str]:
    enforced = document.draft.VALIDATORS.keys() | IN_ANY_DRAFT
    parts = list(subschemas(document.root))
    # A name that a $ref leads through holds definitions, as OpenAPI's "components" does.
    holders = {step for part in parts for step in str(part.get("$ref", "")).split("/")}
    for part in parts:
        for keyword in part:
            if keyword in _NOTES or keyword.startswith("x-"):
                continue
            if keyword in holders and keyword not in enforced:
                continue
            reason = _why_idle(part, keyword) if keyword in enforced else _why_unknown(keyword, enforced)
            if reason:
                place = document.place(part)
                yield f"{argument('json_schema')} has {brief(keyword)!r} at {place}, which constrains nothing. {reason}"


def _why_unknown(keyword: str, enforced: set[str]) -> str:
    jsonschema = require("jsonschema", "structured")
    if keyword in jsonschema.Draft202012Validator.VALIDATORS or keyword in jsonschema.Draft7Validator.VALIDATORS:
        return 'It belongs to another draft of JSON Schema. Name that draft in "$schema".'
    similar = _most_similar(keyword, enforced | _NOTES)
    if similar:
        return f"Did you mean {similar!r}?"
    return (
        'It is no keyword of JSON Schema. An object\'s keys go under "properties", as in {"type": "object", '
        '"properties": {"name": {"type": "string"}}, "required": ["name"]}, and a note\'s name starts with "x-".'
    )


def _why_idle(part: Part, keyword: str) -> str | None:
    """Return why a known keyword has no effect here, if it has none."""
    if keyword == "format" and part[keyword] not in FORMATS:
        similar = _most_similar(part[keyword], FORMATS)
        return f"Did you mean the format {similar!r}?" if similar else None
    type_name = part.get("type")
    if keyword in _TYPED_KEYWORDS and type_name in TYPES and keyword not in _KEYWORDS_OF_TYPE.get(type_name, ()):
        return f"It does not apply to the type {type_name!r}."
    return None


def _most_similar(name: str, known_names: Iterable[str]) -> str | None:
    by_lower_case = {known.lower(): known for known in known_names}
    matches = difflib.get_close_matches(brief(name).lower(), by_lower_case, n=1, cutoff=_SIMILARITY)
    return by_lower_case[matches[0]] if matches else None
