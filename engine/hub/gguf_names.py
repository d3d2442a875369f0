"""The ways to name a GGUF file: by its path, as owner/repository/file.gguf, or as owner/repository:Q4_K_M.

The part after the colon is a *tag*. It picks the repository's file whose name has it as a word.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .gguf_file import MAGIC, GGUFError, first_split, missing_split

_SUFFIX = ".gguf"
_TAGGED = re.compile(r"(?P<repository>.+):(?P<tag>[\w.-]+)")
# The Hub's pages put its host before the id, in the names that they give for Ollama.
_HUB_ID = re.compile(r"(hf\.co/|huggingface\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*)")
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
    if Path(match["repository"]).expanduser().is_dir():
        return Tagged(match["repository"], match["tag"])
    on_hub = _HUB_ID.fullmatch(match["repository"])
    return Tagged(on_hub["id"], match["tag"]) if on_hub else None


def model_files(files: Iterable[str]) -> list[str]:
    """Name the file that starts each language model among these. It may be missing, if a later split is there."""
    return sorted({first_split(file) for file in files if _may_be_model(PurePosixPath(file))})


def _may_be_model(file: PurePosixPath) -> bool:
    """A vision encoder's file has "mmproj" in its name. Hidden files are such as macOS's ._name, or in a trash."""
    is_hidden = any(part.startswith(".") for part in file.parts)
    return has_gguf_suffix(file.name) and "mmproj" not in file.name.lower() and not is_hidden


def has_tag(file: str, tag: str) -> bool:
    """Whether the tag is in the file's name or its folder's, in any case.

    It must be a whole word there, so that F16 does not pick BF16, nor Q4_K pick Q4_K_M.
    """
    return re.search(rf"(^|[-._/]){re.escape(tag)}($|[-./])", file, re.IGNORECASE) is not None


def choose_file(files: list[str], tag: str) -> str:
    """Return the one model's file that has the tag."""
    models = model_files(files)
    if not models:
        raise GGUFError(f"It has no GGUF file of a language model. Leave out :{tag} to load its safetensors.")
    matches = [file for file in models if has_tag(file, tag)]
    if not matches:
        raise GGUFError(f"None of its files is a {tag}. {how_to_choose(models)}")
    if len(matches) > 1:
        raise GGUFError(f"Several of its files are a {tag}. {how_to_choose(matches)}")
    if matches[0] not in files:
        raise missing_split(matches[0])
    return matches[0]


def how_to_choose(files: list[str]) -> str:
    return f"Put a slash and one of these after the repository's name: {', '.join(files[:_NAMES_SHOWN])}"
