"""`diffusion-lfm cache`: listing or removing what is kept on disk between starts."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...engine import disk_cache
from ...engine.hub.gguf_names import has_tag, parse_tag
from ...engine.hub.paths import looks_like_path


def run(clear: bool, model: str | None = None) -> int:
    """List or remove all entries, or those of one `model`."""
    entries = disk_cache.entries()
    labels = {name: disk_cache.label_of(name) for name in entries}
    if model is not None:
        labels = _of_model(labels, model)
        if not labels:
            print(f"Nothing is kept for {model!r}. `diffusion-lfm cache` lists the names.", file=sys.stderr)
            return 1
    megabytes = {name: _megabytes(entries[name]) for name in labels}
    if clear:
        return _clear(megabytes)
    for name in sorted(labels, key=lambda name: (labels[name], name)):
        kind = disk_cache.kind_of(name)
        days = disk_cache.idle_days(entries[name])
        print(f"{megabytes[name]:9.1f} MB  {kind:<11}  used {days:2.0f} days ago  {labels[name]}")
    print(f"{_total(megabytes)}, in {disk_cache.folder()}")
    return 0


def _of_model(labels: dict[str, str], model: str) -> dict[str, str]:
    """Select the entries that a name stands for. Of the ways to read it, the strictest that finds any counts."""
    if not model:
        return {}
    tagged = parse_tag(model)
    readings: list[Callable[[str], bool]] = [partial(_is_named, model), partial(_lies_in, model)]
    if tagged:
        readings.append(partial(_lies_in, tagged.repository, tag=tagged.tag))
    elif not looks_like_path(model):
        readings.append(lambda label: model.lower() in label.lower())
    for fits in readings:
        selected = {name: label for name, label in labels.items() if fits(label)}
        if selected:
            return selected
    return {}


def _spellings(name: str) -> set[str]:
    """A label has a Hub id as it is, a folder's real path, or a file's name in its folder's real path."""
    path = Path(name).expanduser()
    return {name, str(path.resolve()), str(path.parent.resolve() / path.name)}


def _is_named(model: str, label: str) -> bool:
    return bool(_spellings(model) & {label, disk_cache.model_in(label)})


def _lies_in(place: str, label: str, tag: str | None = None) -> bool:
    """Whether the label's model is inside a folder or a Hub repository, and has the `tag` there if one is given."""
    model = Path(disk_cache.model_in(label))
    for folder in map(Path, _spellings(place)):
        if folder.parts and folder in model.parents:
            return tag is None or has_tag(model.relative_to(folder).as_posix(), tag)
    return False


def _megabytes(files: list[Path]) -> float:
    size = 0
    for file in files:
        with suppress(FileNotFoundError):  # Another process has just finished or removed it.
            size += file.stat().st_size
    return size / 1e6


def _clear(megabytes: dict[str, float]) -> int:
    refused = disk_cache.remove(megabytes)
    removed = {name: size for name, size in megabytes.items() if name not in refused}
    print(f"Removed {_total(removed)}, from {disk_cache.folder()}")
    if refused:
        print(
            f"{len(refused)} entries are in use, or another user's. Stop the programs that use them, and try again.",
            file=sys.stderr,
        )
    return 1 if refused else 0


def _total(megabytes: dict[str, float]) -> str:
    return f"{len(megabytes)} entries, {sum(megabytes.values()):.1f} MB"
