"""The `jsonschema` package's verdict on a value, at a bounded cost."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..extras import require
from .document import Document, Part
from .formats import conforms
from .multiples import is_multiple, is_number
from .patterns import search

MAX_NESTING = 200  # of a value: pydantic's parser stops here, and Python's recursion soon after
BASE_STEPS = 50_000
STEPS_PER_CHARACTER = 20  # of the value as JSON
_STEPS_PER_SEARCH = 5
_ENTRIES_PER_STEP = 16  # of a keyword's setting that is a list or a dict

# jsonschema follows references by itself for these, past our resolver and its bounds.
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties")
_CONTAINER = dict | list | tuple

KeywordCheck = Callable[[Any, Any, Any, Part], Iterable[Any]]
"""jsonschema calls this with the validator, the keyword's setting, the value and the schema. It gives the errors."""


def deeper_than(value: Any, levels: int) -> bool:
    """Whether containers nest more than `levels` deep. It uses no recursion, and looks once at a shared container."""
    containers = [value] if isinstance(value, _CONTAINER) else []
    for _ in range(levels):
        inner_by_id = {}
        for container in containers:
            for item in container.values() if isinstance(container, dict) else container:
                if isinstance(item, _CONTAINER):
                    inner_by_id[id(item)] = item
        if not inner_by_id:
            return False
        containers = list(inner_by_id.values())
    return True


class _Verdict(NamedTuple):
    value: Any  # holding the value keeps its id() from being used again
    is_valid: bool


class Checker:
    """A validator for one thread. It replaces the keywords whose stock versions are slow or inexact."""

    def __init__(self, document: Document) -> None:
        jsonschema = require("jsonschema", "structured")
        self._document = document
        self._error = jsonschema.ValidationError
        self._registry = require("referencing", "structured").Registry()  # empty, so that nothing can be fetched
        self._steps_left = 0
        self._verdicts: dict[tuple[int, int], _Verdict] = {}  # by the id() of a $ref's target and of a value
        checks = document.draft.VALIDATORS | {
            "$ref": self._ref,
            "format": self._format,
            "multipleOf": self._multiple_of,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            **{keyword: self._unsupported for keyword in _UNSUPPORTED if keyword in document.draft.VALIDATORS},
        }
        metered_checks = {keyword: self._metered(check) for keyword, check in checks.items()}
        self._validator_class = jsonschema.validators.extend(document.draft, metered_checks)

    def faults(self, value: Any, part: Part | bool) -> list[Any]:
        """Return jsonschema's errors for a value. A check that can't finish counts as an error."""
        if deeper_than(value, MAX_NESTING):
            return [self._error(f"The value is nested more than {MAX_NESTING} levels deep")]
        self._steps_left = BASE_STEPS + STEPS_PER_CHARACTER * len(json.dumps(value))
        self._verdicts = {}
        try:
            return list(self._validator_class(part, registry=self._registry).iter_errors(value))
        except (ValueError, ArithmeticError, RecursionError) as failure:
            return [self._error(f"The value can't be checked: {failure}")]

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("The value takes too many steps to check.")

    def _metered(self, check: KeywordCheck) -> KeywordCheck:
        def metered_check(validator: Any, setting: Any, value: Any, part: Part) -> Iterable[Any]:
            entries = len(setting) if isinstance(setting, list | dict) else 0
            self._spend(1 + entries // _ENTRIES_PER_STEP)
            return check(validator, setting, value, part)

        return metered_check

    def _search(self, pattern: str, text: str) -> bool:
        self._spend(_STEPS_PER_SEARCH)
        return search(pattern, text)

    def _ref(self, validator: Any, reference: str, value: Any, part: Part) -> Iterable[Any]:
        """Remember each verdict. Otherwise every branch of a recursive union would check the same subtree again."""
        target = self._document.target(part)
        key = (id(target), id(value))
        if key in self._verdicts:
            return [] if self._verdicts[key].is_valid else [self._error(f"The value does not satisfy {reference}")]
        errors = list(validator.descend(value, target))
        self._verdicts[key] = _Verdict(value, is_valid=not errors)
        return errors

    def _unsupported(self, validator: Any, setting: Any, value: Any, part: Part) -> Iterable[Any]:
        raise ValueError(f"The schema at {self._document.place(part)} has one of {', '.join(_UNSUPPORTED)}.")

    def _format(self, validator: Any, name: str, value: Any, part: Part) -> Iterator[Any]:
        if isinstance(value, str) and not conforms(value, name):
            yield self._error(f"The string is not a {name}")

    def _multiple_of(self, validator: Any, step: float, value: Any, part: Part) -> Iterator[Any]:
        if is_number(value) and not is_multiple(value, step):
            yield self._error(f"The number is not a multiple of {step}")

    def _pattern(self, validator: Any, pattern: str, value: Any, part: Part) -> Iterator[Any]:
        if isinstance(value, str) and not self._search(pattern, value):
            yield self._error(f"The string does not match {pattern}")

    def _pattern_properties(self, validator: Any, patterns: Part, value: Any, part: Part) -> Iterator[Any]:
        if not isinstance(value, dict):
            return
        for key in value:
            for pattern, schema in patterns.items():
                if self._search(pattern, key):
                    yield from validator.descend(value[key], schema, path=key)

    def _additional_properties(self, validator: Any, schema: Any, value: Any, part: Part) -> Iterator[Any]:
        if not isinstance(value, dict):
            return
        declared = part.get("properties", ())
        patterns = part.get("patternProperties", ())
        for key in value:
            if key not in declared and not any(self._search(pattern, key) for pattern in patterns):
                yield from validator.descend(value[key], schema, path=key)
