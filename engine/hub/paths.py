"""Telling a path from a Hub id. This imports nothing heavy, so that `diffusion-lfm cache` stays quick."""

from pathlib import Path


def looks_like_path(name: str) -> bool:
    """Whether a name can't be a Hub id, because it starts as only a path does."""
    return name.startswith(("/", ".", "~")) or Path(name).is_absolute()
