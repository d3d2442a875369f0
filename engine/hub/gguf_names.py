"""The ways to name a GGUF file: by its path, as owner/repository/file.gguf, or as owner/repository:Q4_K_M.

The part after the colon is a *tag*. It picks the repository's file whose name has it as a word.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .gguf_file import MAGIC, GGUFError, first_split

_SUFFIX = ".gguf"
_TAGGED = re.compile(r"(?P<repository>.+):(?P<tag>[\w.-]+)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NAMES_SHOWN = 40


class Tagged(NamedTuple):
    repository: str  # a Hub id or a folder
    tag: str


def is_gguf(name: str | Path) -> bool:
    """Whether a name stands for a GGUF file. A file that starts as GGUF does is one, whatever its name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return False
    if has_gguf_suffix(name) or parse_tag(name):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def has_gguf_suffix(name: str | Path) -> bool:
    return str(name).lower().endswith(_SUFFIX)


def parse_tag(name: str | Path) -> Tagged | None:
    """Split a name that ends in a tag. A file may have a colon in its name, and then that is no tag."""
    match = _TAGGED.fullmatch(str(name))
    if match is None or Path(name).expanduser().exists():
        return None
    repository = match["repository"]
    if _HUB_ID.fullmatch(repository) or Path(repository).expanduser().is_dir():
        return Tagged(repository, match["tag"])
    return None


def model_files(files: Iterable[str]) -> list[str]:
    """Select the files that start a language model. A vision encoder's file has "mmproj" in its name."""
    return sorted(
        file
        for file in files
        if has_gguf_suffix(file) and first_split(file) == file and "mmproj" not in PurePosixPath(file).name.lower()
    )


def choose_file(files: Iterable[str], tag: str) -> str:
    """Return the one file that has the tag in its name or its folder's, in any case.

    The tag must be a whole word there, so that F16 does not pick BF16, nor Q4_K pick Q4_K_M.
    """
    models = model_files(files)
    if not models:
        raise GGUFError(f"It has no GGUF file of a language model. Leave out :{tag} to load its safetensors.")
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    matches = [file for file in models if word.search(file)]
    if not matches:
        raise GGUFError(f"None of its files is a {tag}. {how_to_choose(models)}")
    if len(matches) > 1:
        raise GGUFError(f"Several of its files are a {tag}. {how_to_choose(matches)}")
    return matches[0]


def how_to_choose(files: list[str]) -> str:
    return f"Put a slash and one of these after the repository's name: {', '.join(files[:_NAMES_SHOWN])}"
