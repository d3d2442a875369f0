"""The steps of rollouts() around its fork: pausing there, going on, and making one result of the endings."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checks import number, plain
from ..structure.base import Guide
from ..structure.guides import SchemaGuide
from ..structure.scaffold import Slot
from .results import answer_text, slot_texts, with_prompts
from .rollouts import merge_slots, merge_under_schema, parse_slot
from .sequence import Sequence


@dataclass(frozen=True)
class Rollouts:
    """What rollouts() gives for one prompt. A candidate that was cut short is None, and has no part in `merged`."""

    candidates: list[Any]
    merged: Any
    stats: dict[str, Any]
    finish_reasons: list[str]
    sequences: Tensor


def check_weights(weights: Iterable[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    weights = plain(weights)
    if not isinstance(weights, list | tuple):
        raise TypeError(f"weights must be a list of {count} numbers, not {weights!r}.")
    checked = [number("weights", weight, 0) for weight in weights]
    if len(checked) != count or not any(checked):
        raise ValueError(
            f"weights must have one number for each of the n={count} rollouts, not all 0. It is {checked}."
        )
    return checked


def pause_at(guide: Guide | None, fork_at: str) -> None:
    if guide is None:
        raise ValueError("rollouts() needs a json_schema or a scaffold, to know where fork_at is.")
    if fork_at not in guide.names():
        raise ValueError(f"fork_at={fork_at!r} is not a key or slot. Use one of {sorted(guide.names())}.")
    guide.pause_at = fork_at


def resume_after_fork(trunks: list[Sequence], fork_at: str) -> None:
    for trunk in trunks:
        if trunk.finish == "stop":
            warnings.warn(f"The text ended with no choice after {fork_at!r}, so all rollouts are equal.", stacklevel=3)
        if trunk.guide:
            trunk.guide.pause_at = None


def _parse_rollout(row: Sequence) -> Any:
    if row.finish != "stop":
        return None
    if isinstance(row.guide, SchemaGuide):
        return json.loads(answer_text(row))
    return {name: parse_slot(text) for name, text in slot_texts(row).items()}


def merge_rollouts(rows: list[Sequence], weights: list[float], stats: dict[str, Any], device: torch.device) -> Rollouts:
    """One prompt's result. Only the finished rollouts with a weight above 0 have a vote."""
    guide = rows[0].guide
    values = [_parse_rollout(row) for row in rows]
    votes = [
        (value, weight)
        for row, value, weight in zip(rows, values, weights, strict=True)
        if weight and row.finish == "stop"
    ]
    if not votes:
        merged = None
    elif isinstance(guide, SchemaGuide):
        merged = merge_under_schema(votes, guide.schema)
    else:
        merged = merge_slots(votes, [piece for piece in rows[0].options.scaffold if isinstance(piece, Slot)])
    return Rollouts(values, merged, stats, [str(row.finish) for row in rows], with_prompts(rows, device))
