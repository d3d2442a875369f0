"""`diffusion-lfm cache`: listing or removing what is kept on disk between starts."""

import sys
from pathlib import Path

from ...engine import disk_cache


def run(clear: bool, model: str | None = None) -> int:
    """List or remove all entries, or those of one `model`."""
    entries = disk_cache.entries()
    labels = {name: disk_cache.label_of(name) for name in entries}
    if model is not None:
        labels = _of_model(labels, model)
        if not labels:
            print(f"Nothing is kept for {model!r}. `diffusion-lfm cache` lists the names.", file=sys.stderr)
            return 1
    megabytes = {name: sum(file.stat().st_size for file in entries[name]) / 1e6 for name in labels}
    if clear:
        return _clear(megabytes)
    for name in sorted(labels, key=lambda name: (labels[name], name)):
        kind = name.partition("-")[0]
        days = disk_cache.idle_days(entries[name])
        print(f"{megabytes[name]:9.1f} MB  {kind:<11}  used {days:2.0f} days ago  {labels[name]}")
    print(f"{_total(megabytes)}, in {disk_cache.folder()}")
    return 0


def _of_model(labels: dict[str, str], model: str) -> dict[str, str]:
    """Select the entries of the model that has just this name or path, or else those with it in their label."""
    path = Path(model).expanduser()
    spellings = {model, str(path.resolve()), str(path.parent.resolve() / path.name)}
    exact = {name: label for name, label in labels.items() if spellings & {label, disk_cache.model_in(label)}}
    if exact or not model:
        return exact
    return {name: label for name, label in labels.items() if model.lower() in label.lower()}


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
