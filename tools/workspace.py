"""The work folder of a run that can be resumed.

The folder's marker file records the run's settings, which are everything that decides its results. A command goes on
in the folder only if its own settings are the same, so that the results of two runs are never mixed.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from ..engine.files import PARTIAL, write_json
from ..engine.hub.formats import check_format
from ..engine.spelling import argument, keyword
from .console import processes, warn
from .private import make_private_folder

MARKER = "run.json"
RUN_VERSION = 2
"""The marker's format version. `migrations` reads the older ones."""
WEIGHTS = "backbone's weights"
"""The name of the setting that holds the backbone's fingerprint."""
RESTORE = "Restore it, or choose another --output."
_FILE_SETTINGS = {
    "prompts": "other prompts",
    "json_schema": "another --json-schema",
    "init_from": "another --init-from",
    "transfer_from": "another --transfer-from",
}
"""What to call a difference in these. They hold a file's content or its digest, and not what was typed after a flag."""
_DATE_CALL = re.compile(r"""strftime_now\(\s*["'](?P<format>[^"']*)["']\s*\)""")


@dataclass(frozen=True)
class Run:
    """What a work folder's marker says, in today's format."""

    started: datetime
    settings: dict[str, Any] = field(default_factory=dict)
    # What a migration noted about the work that an earlier release left in the folder:
    inherited: dict[str, Any] = field(default_factory=dict)
    # The settings that an earlier release computed in another way. They are not stored, and only earn a warning.
    may_differ: tuple[str, ...] = ()

    @classmethod
    def new(cls) -> "Run":
        """Start a run now, by the main process's clock. All processes must call this together."""
        processes()  # The first call connects them.
        (now,) = broadcast_object_list([datetime.now()])
        return cls(now)

    @classmethod
    def from_marker(cls, marker: dict[str, Any], folder: Path) -> "Run":
        try:
            return cls(datetime.fromisoformat(marker["started"]), marker["settings"], dict(marker["inherited"]))
        except (KeyError, TypeError, ValueError) as error:
            raise OSError(f"{folder / MARKER} is damaged ({error!r}). {RESTORE}") from error

    def fix_date(self, tokenizer: Any) -> None:
        """Make a chat template that writes today's date write the run's first day, so that its prompts never change."""
        if isinstance(tokenizer.chat_template, str):
            tokenizer.chat_template = _DATE_CALL.sub(
                lambda call: repr(self.started.strftime(call["format"])), tokenizer.chat_template
            )

    def check_same(self, settings: dict[str, Any], output: Path) -> None:
        """Refuse other settings than the run's. One that the run has not recorded yet can't differ."""
        for name, value in _as_stored(settings).items():
            if name not in self.settings or name in self.may_differ:
                continue
            recorded = self.settings[name]
            if isinstance(recorded, dict) and isinstance(value, dict):  # a group of options, of which any may be unset
                for option in sorted(recorded.keys() | value.keys()):
                    _check_setting(option, recorded.get(option), value.get(option), output)
            else:
                _check_setting(name, recorded, value, output)


def _check_setting(name: str, recorded: Any, value: Any, output: Path) -> None:
    if recorded == value:
        return
    raise ValueError(
        f"{output} holds a run {_difference(name, recorded, value)}. "
        "Resume it with the same command and files, or choose another --output."
    )


def _difference(name: str, recorded: Any, value: Any) -> str:
    if recorded is None or recorded is False:
        return f"without {argument(name)}"
    if name in _FILE_SETTINGS:
        return f"with {_FILE_SETTINGS[name]}"
    if value is None or value is False:
        return f"with {keyword(name, recorded)}"
    return f"with {keyword(name, recorded)}, not {value!r}"


def _as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings))


def digest(value: Any) -> str:
    """Return a short name for a value that is too large to keep in a run's settings."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def read_json(file: Path, cure: str) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise OSError(f"{file} is empty, cut short or damaged ({error}). {cure}") from error


def stored_run(output: Path, folder: Path) -> dict[str, Any] | None:
    """Return the marker of the run to resume in `folder` as it is stored, or None if a new run can start there.

    Raises if the folder, or `output`, where the results go, holds anything that we did not write.
    """
    if not (folder / MARKER).is_file():
        for place in (output, folder):
            if _whole_files(place):
                raise FileExistsError(f"{place} exists, and this command did not create it. Choose another --output.")
        return None
    marker = _read_marker(folder / MARKER)
    # A run that stopped before any work may have had a mistake in its settings, which has now been mended.
    has_work = any(file.name not in (MARKER, ".gitignore") for file in _whole_files(folder))
    return marker if has_work else None


def _whole_files(place: Path) -> list[Path]:
    """List the files at or under `place`, without those that an interrupted write left."""
    paths = place.rglob("*") if place.is_dir() else [place]
    return [path for path in paths if path.is_file() and not path.name.endswith(PARTIAL)]


def _read_marker(file: Path) -> dict[str, Any]:
    content = read_json(file, RESTORE)
    marker = content if isinstance(content, dict) else {}
    if "format_version" in marker:  # This comes first, since a newer format may have other fields.
        check_format(marker["format_version"], str(file), RUN_VERSION)
    for name, kind in (("format_version", int), ("settings", dict)):
        if not isinstance(marker.get(name), kind):
            raise OSError(f"{file} is damaged: its field {name!r} is missing or of the wrong type. {RESTORE}")
    return marker


def claim(output: Path, folder: Path, run: Run, settings: dict[str, Any]) -> None:
    """Make `folder` the work folder of a run with these settings. All processes must call this together.

    `run` is what the folder holds already, or else `Run.new()`.
    """
    run.check_same(settings, output)
    for name in run.may_differ:
        if name in run.settings and run.settings[name] != settings[name]:
            warn(
                f"An earlier release began the run in {folder}, with other {name}. Its answers are kept. "
                "If you have changed the backbone's files since then, delete the folder."
            )
    processes().wait_for_everyone()
    if processes().is_main_process:
        make_private_folder(folder)
        for leftover in (*folder.rglob(f".*{PARTIAL}"), *output.glob(f".*{PARTIAL}")):
            leftover.unlink(missing_ok=True)
        marker = {
            "format_version": RUN_VERSION,
            "started": run.started.isoformat(),
            "settings": run.settings | settings,
            "inherited": run.inherited,
        }
        write_json(folder / MARKER, marker, private=True)
    processes().wait_for_everyone()
