"""Keeping what is made from users' prompts and weights from the machine's other users."""

import stat
from pathlib import Path


def is_public(file: Path) -> bool:
    """Whether the file's mode lets every user of the machine read it."""
    return bool(file.stat().st_mode & stat.S_IROTH)


def make_private_folder(folder: Path) -> None:
    """Create the folder for its owner alone. One that is already there keeps its mode."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
