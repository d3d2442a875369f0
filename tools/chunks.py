"""Answering a list of prompts in batches, which processes share and which stay on disk, so that none is done twice.

A chunk file holds a JSON list of the answers to consecutive prompts, and is named by the index of the first of them.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ..engine.files import write_json
from .console import processes, progress
from .workspace import read_json

T = TypeVar("T")
_CURE = "Delete it and repeat the command, which then does that batch again."


def in_chunks(
    folder: Path, count: int, size: int, work: Callable[[range], list[Any]], parse: Callable[[Any], T], label: str
) -> list[T]:
    """Return the answers to `count` prompts, in order. All processes must call this together.

    `work` is given the indexes of up to `size` prompts that have no answer yet, and returns their answers as JSON
    values. `parse` turns such a value into the answer, and raises ValueError if it is damaged.
    """
    state = processes()
    stored = read_chunks(folder, count, parse)  # Damage is reported now, and not after the remaining work.
    batches = consecutive((index for index in range(count) if index not in stored), size)
    state.wait_for_everyone()  # All processes must see the same files, or they would share out different batches.
    share = batches[state.process_index :: state.num_processes]
    if share:
        for indexes in progress(share, desc=label, unit="batch"):
            write_chunk(folder, indexes.start, work(indexes))
    state.wait_for_everyone()
    answers = read_chunks(folder, count, parse)
    if len(answers) < count:
        raise OSError(f"Some answers are missing from {folder}. All processes must see the same --output.")
    return [answers[index] for index in range(count)]


def consecutive(indexes: Iterable[int], size: int) -> list[range]:
    """Group rising indexes into ranges of at most `size`."""
    groups: list[range] = []
    for index in indexes:
        if groups and groups[-1].stop == index and len(groups[-1]) < size:
            groups[-1] = range(groups[-1].start, index + 1)
        else:
            groups.append(range(index, index + 1))
    return groups


def write_chunk(folder: Path, first: int, answers: list[Any]) -> None:
    write_json(folder / f"{first:08d}.json", answers, indent=None, private=True)


def read_chunks(folder: Path, count: int, parse: Callable[[Any], T]) -> dict[int, T]:
    """Return the answers that the folder holds, by the index of their prompt."""
    answers: dict[int, T] = {}
    for file in sorted(folder.glob("[0-9]" * 8 + ".json")):
        first = int(file.stem)
        values = read_json(file, _CURE)
        try:
            if not isinstance(values, list) or not values:
                raise ValueError("it should be a list of answers")
            if first in answers or first + len(values) > count:
                raise ValueError(f"its answers overlap another file's, or go beyond the {count} prompts")
            answers.update(enumerate(map(parse, values), first))
        except (ValueError, RecursionError) as error:
            raise OSError(f"{file} is damaged: {error}. {_CURE}") from error
    return answers
