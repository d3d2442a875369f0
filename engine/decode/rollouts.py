"""Merging rollouts: the weighted mean of numbers, and the weighted vote for everything else."""

import json
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

from ..structure.patterns import fullmatch
from ..structure.scaffold import Slot
from ..structure.schemas import satisfies, schema_faults
from ..structure.validation import MAX_NESTING, deeper_than

Votes = Sequence[tuple[Any, float]]
"""JSON values, each with the weight of the rollout that gave it."""

LARGEST_NUMBER = 1e300
"""A larger number could overflow a mean or a distance, so it is voted on as a text is."""

MOST_DECIMALS = 6
"""The longest rounding of a mean that is tried, to make it match a scaffold slot's regex."""


def merge(votes: Votes) -> Any:
    """The kind of value with the most weight wins, and the values of that kind are merged."""
    votes = _heaviest_kind(votes)
    first, _ = votes[0]
    if _is_number(first):
        return _mean(votes)
    if isinstance(first, list):
        return [merge([(items[index], weight) for items, weight in votes]) for index in range(len(first))]
    if isinstance(first, dict):
        return _merge_objects(votes)
    return first


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < LARGEST_NUMBER


def _kind(value: Any) -> Hashable:
    """Values of one kind can be merged: numbers, objects, arrays of one length, or equal values."""
    if isinstance(value, list):
        return len(value)
    if isinstance(value, dict):
        return "object"
    return "number" if _is_number(value) else json.dumps(value)


def _heaviest_kind(votes: Votes) -> Votes:
    """Ties go to the earliest."""
    groups = defaultdict(list)
    for value, weight in votes:
        groups[_kind(value)].append((value, weight))
    return max(groups.values(), key=lambda group: sum(weight for _, weight in group))


def _total_weight(votes: Votes) -> Fraction:
    return sum((Fraction(weight) for _, weight in votes), Fraction(0))


def _mean(votes: Votes) -> int | float:
    """It is computed in fractions, so that equal values merge to themselves exactly."""
    mean = sum(Fraction(value) * Fraction(weight) for value, weight in votes) / _total_weight(votes)
    first, _ = votes[0]
    return int(mean) if isinstance(first, int) and mean.denominator == 1 else float(mean)


def _merge_objects(votes: Votes) -> dict[str, Any]:
    """A key stays if at least half of the weight has it."""
    votes_by_key = defaultdict(list)
    for members, weight in votes:
        for key, value in members.items():
            votes_by_key[key].append((value, weight))
    half = _total_weight(votes) / 2
    return {key: merge(key_votes) for key, key_votes in votes_by_key.items() if _total_weight(key_votes) >= half}


def distance(first: Any, second: Any) -> float:
    """Numbers differ by their relative gap, containers by the sum over their parts, and anything else by 0 or 1."""
    if _is_number(first) and _is_number(second):
        return abs(first - second) / (abs(first) + 1)
    if isinstance(first, list) and isinstance(second, list):
        return sum(map(distance, first, second)) + abs(len(first) - len(second))
    if isinstance(first, dict) and isinstance(second, dict):
        shared_keys = [key for key in first if key in second]
        return sum(distance(first[key], second[key]) for key in shared_keys) + len(first.keys() ^ second.keys())
    return 0.0 if first == second else 1.0


def _nearest(merged: Any, votes: Votes) -> Any:
    return min((value for value, _ in votes), key=lambda value: distance(merged, value))


def merge_under_schema(votes: Votes, schema: dict[str, Any]) -> Any:
    """The merge, with means rounded where the schema wants integers. If that is invalid, the nearest candidate."""
    rounded = _round_integers(merge(votes), schema)
    if satisfies(json.dumps(rounded).encode(), schema):
        return rounded
    return _nearest(merge(votes), votes)


def _round_integers(value: Any, schema: dict[str, Any]) -> Any:
    holder = [value]  # so that the value itself can be replaced as its parts are
    faults = schema_faults(value, schema)
    for fault in faults:
        faults += fault.context  # the faults in the branches of an anyOf
        if fault.validator == "type" and "integer" in fault.validator_value and _is_number(fault.instance):
            path = [0, *fault.absolute_path]
            container = reduce(operator.getitem, path[:-1], holder)
            container[path[-1]] = round(fault.instance)
    return holder[0]


def parse_slot(text: str) -> Any:
    """A scaffold slot that holds a JSON number or array is that value, and any other is its text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_array = isinstance(value, list) and not deeper_than(value, MAX_NESTING)
    return value if is_array or _is_number(value) else text


def merge_slots(votes: Votes, slots: Sequence[Slot]) -> Any:
    """The merge of dicts of scaffold slots. A mean must match its slot's regex, if need be after rounding."""
    merged = merge(votes)
    for slot in slots:
        mean = merged.get(slot.name)
        if slot.regex is not None and not isinstance(mean, str | None):
            slot_votes = [(values[slot.name], weight) for values, weight in votes]
            merged[slot.name] = _fit_regex(mean, slot.regex, slot_votes)
    return merged


def _fit_regex(mean: Any, regex: str, votes: Votes) -> Any:
    """The most exact form of `mean` that matches, or else the nearest candidate."""
    forms = [mean]
    if _is_number(mean):
        forms += [round(mean, decimals) for decimals in range(MOST_DECIMALS, 0, -1)]
        forms.append(round(mean))
    for form in forms:
        if fullmatch(regex, json.dumps(form)):
            return form
    return _nearest(mean, votes)
