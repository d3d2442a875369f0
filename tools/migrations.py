"""Opening the work folders of earlier releases. No other module knows their format.

Such a run keeps its answers and its checkpoint, and goes on with today's code. Its marker has format version 1, and a
`revision`, which is 2 unless the run is older still. A migration removes nothing and leaves the marker alone: that is
rewritten only when the command has been found to be the run's own.
"""

import csv
import io
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ..engine.spelling import using_flags
from .cells import Cell, Header, Row, RowSplitter
from .chunks import consecutive, read_chunks, write_chunk
from .console import processes, warn
from .records import Record
from .text import MAX_FILE_BYTES
from .workspace import MARKER, RUN_VERSION, WEIGHTS, Run

_MODEL_FLAGS = {"model": "--model", "base_model": "--base-model", "base_revision": "--base-revision"}
_NOT_OPTIONS = ("dtype", "no_think", "prompts", "tokenised prompts", "generation_config", "adapter's weights", WEIGHTS)
_RENUMBERED = "renumbered"


@dataclass(frozen=True)
class PromptFiles:
    """The records of a command's files, and the means to read those files again in another way."""

    records: list[Record]
    read: Callable[[RowSplitter], list[Record]]
    digest: Callable[[list[Record]], str]  # computes the "prompts" setting


def open_batch_run(marker: dict[str, Any], folder: Path, files: PromptFiles, model_names: dict[str, Any]) -> Run:
    """Return the run of `generate --prompts` that a marker describes. `model_names` are the command's own."""
    if marker["format_version"] == RUN_VERSION:
        return Run.from_marker(marker, folder)
    _close_to_others(folder)
    stored = marker["settings"]
    settings = {name: stored[name] for name in _NOT_OPTIONS if name in stored}
    # Every option was recorded beside the other settings, as null if it was not given.
    ignored = {*_NOT_OPTIONS, *_MODEL_FLAGS, "batch_size", "compile", "schema"}
    options = {name: stored[name] for name in stored.keys() - ignored} | {"json_schema": stored.get("schema")}
    settings["options"] = options
    if WEIGHTS not in stored:
        with using_flags(_MODEL_FLAGS):
            Run(_started(folder), stored).check_same(model_names, folder)
        warn(f"{folder} does not record the backbone's weights. If they have changed since, delete it.")

    inherited = {}
    earlier_records = _records_as_first_read(stored, files)
    if earlier_records:
        settings["prompts"] = files.digest(files.records)
        places = _places_today(earlier_records, files.records)
        if places != list(range(len(files.records))):
            _renumber_answers(folder, places)
            inherited["answers_folder"] = _RENUMBERED

    # Some prompts had other ids, and a GGUF file had fewer tokens that end an answer.
    is_gguf = str(stored.get(WEIGHTS)).startswith("gguf:")
    may_differ = ("tokenised prompts", "generation_config") if is_gguf else ("tokenised prompts",)
    return Run(_started(folder), settings, inherited, may_differ)


def _renumber_answers(folder: Path, places: list[int | None]) -> None:
    """Copy each answer into a subfolder, under its record's index of today. One to several rows at once is left out."""
    if not processes().is_main_process:
        return
    answers = {}
    for index, answer in read_chunks(folder, len(places), lambda stored: stored).items():
        place = places[index]
        if place is not None:
            answers[place] = answer
    for indexes in consecutive(sorted(answers), size=len(answers)):
        write_chunk(folder / _RENUMBERED, indexes.start, [answers[index] for index in indexes])


def open_training_run(marker: dict[str, Any], folder: Path, files: PromptFiles) -> Run:
    """Return the run of `train` that a marker describes."""
    if marker["format_version"] == RUN_VERSION:
        return Run.from_marker(marker, folder)
    _close_to_others(folder)
    # The oldest runs did not have these options.
    settings = {"minutes": 0.0, "hidden_size": None, "transfer_from": None} | marker["settings"]
    inherited: dict[str, Any] = {}
    if marker.get("revision") != 2:
        # Targets come from the backbone's reading of an example, so even an answer to another prompt trains.
        warn(f"An earlier release wrote other prompts for the run in {folder}. Its answers now follow today's.")
        if files.records:
            inherited["question_share"] = 1 / 8  # This is how the stored answers are divided between the kinds.

    earlier_records = _records_as_first_read(settings, files)
    if earlier_records:
        settings["prompts"] = files.digest(files.records)
        places = _places_today(earlier_records, files.records)
        if places != list(range(len(files.records))):
            # The order of the answers and of the examples depends on the records, so the run keeps the ones it had.
            inherited["records"] = [
                _stored_record(record) if place is None else place
                for record, place in zip(earlier_records, places, strict=True)
            ]
            warn(f"An earlier release read some rows of a table as one. The run in {folder} goes on with them so.")
    return Run(_started(folder), settings, inherited)


def _stored_record(record: Record) -> dict[str, Any]:
    images = [str(file) for file in record.images]
    return {"messages": record.messages, "finished": record.finished, "category": record.category, "images": images}


def training_records(run: Run, records: list[Record]) -> list[Record]:
    """Return the records that a training run goes on with, given those that its files hold today."""
    if "records" not in run.inherited:
        return records
    return [records[entry] if isinstance(entry, int) else _restored_record(entry) for entry in run.inherited["records"]]


def _restored_record(stored: dict[str, Any]) -> Record:
    images = tuple(map(Path, stored["images"]))
    return Record(stored["messages"], "A row of the stored run", stored["finished"], stored["category"], images=images)


def _started(folder: Path) -> datetime:
    """Earlier releases did not record when a run began, but they wrote its marker then."""
    return datetime.fromtimestamp((folder / MARKER).stat().st_mtime)


def _close_to_others(folder: Path) -> None:
    """Earlier releases left a work folder readable by everyone."""
    try:
        folder.chmod(stat.S_IRWXU)
    except PermissionError as error:
        warn(f"{folder} holds your prompts' answers, and could not be made private ({error}).")


def _records_as_first_read(settings: dict[str, Any], files: PromptFiles) -> list[Record] | None:
    """Return the records that the run began with, if its files are unchanged but their tables now read differently."""
    if settings.get("prompts") == files.digest(files.records):
        return None
    try:
        records = files.read(_split_rows_as_before)
    except (ValueError, csv.Error):
        return None  # The earlier release would have refused these files, so they are not the run's.
    return records if settings.get("prompts") == files.digest(records) else None


def _split_rows_as_before(text: str, header: Header) -> Iterator[Row]:
    """Earlier releases took every opening quote for CSV's, and trimmed every cell."""
    csv.field_size_limit(MAX_FILE_BYTES)
    body = io.StringIO(text[header.body_start :])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    for cells in reader:
        yield Row(line, [Cell(cell) for cell in cells])
        line = header.line + 1 + reader.line_num


def _places_today(earlier_records: list[Record], records: list[Record]) -> list[int | None]:
    """Return the index among today's records of each earlier one, or None for one that was several rows."""
    places = {_identity(record): index for index, record in enumerate(records)}
    return [places.get(_identity(record)) for record in earlier_records]


def _identity(record: Record) -> tuple[str, str]:
    """A record is the same if it starts on the same line, and differs only in spaces and quotes."""
    text = "".join(turn["content"] for turn in record.messages)
    return record.where, "".join(text.replace('"', "").split())
