"""Finding the GGUF file that a name stands for, in a folder, in the Hub's cache or on the Hub."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, is_offline_mode, snapshot_download

from .gguf_file import GGUFError, check_first_split, missing_split, split_names
from .gguf_names import Tagged, choose_file, how_to_choose, model_files
from .paths import looks_like_path
from .repository_files import find_file


def resolve_tag(tagged: Tagged, hub: dict[str, Any]) -> str:
    """Return the full name of the file that a tag picks. Without a connection, it picks among the downloaded files."""
    repository, tag = tagged
    folder = Path(repository).expanduser()
    if folder.is_dir():
        return str(folder / choose_file(_files_in(folder), tag))
    try:
        files = _files_on_hub(repository, hub)
    except Exception as error:  # The errors of the Hub's HTTP library share no other class with the Hub's own.
        with suppress(OSError, GGUFError):  # If the cache can't stand in, then the first error is the cause.
            return f"{repository}/{choose_file(_downloaded_files(repository, hub), tag)}"
        raise OSError(f"No single {tag} file of it has been downloaded, and the Hub can't be asked: {error}") from error
    return f"{repository}/{choose_file(files, tag)}"


def download(name: str, hub: dict[str, Any]) -> Path:
    """Fetch owner/repository/file.gguf, with all the splits that follow it, and return its local path."""
    no_such_file = GGUFError(
        "There is no such file. Give its path, or on the Hub owner/repository/file.gguf or owner/repository:Q4_K_M."
    )
    if name.count("/") < 2 or "://" in name or looks_like_path(name) or Path(name).parent.is_dir():
        raise no_such_file
    owner, repository_name, file_name = name.split("/", 2)
    repository = f"{owner}/{repository_name}"
    check_first_split(file_name)
    first_file = find_file(repository, file_name, hub)
    if first_file is None:
        raise no_such_file
    same_commit = hub | {"revision": commit_of(name, first_file)}
    for split_name in split_names(file_name)[1:]:
        if find_file(repository, split_name, same_commit) is None:
            raise missing_split(split_name)
    return first_file


def commit_of(name: str, downloaded: Path) -> str:
    """The Hub's cache keeps a repository's files in a folder that is named after their commit."""
    folders_inside_repository = name.count("/") - 2
    return downloaded.parents[folders_inside_repository].name


def advice_on_gguf_files(repository: str, hub: dict[str, Any]) -> str | None:
    """For a folder or Hub repository that has GGUF files and no config.json, say how to name one of them."""
    try:
        files = _files_in(Path(repository)) if Path(repository).is_dir() else _files_on_hub(repository, hub)
    except Exception:  # This only adds to another error, which is raised either way.
        return None
    models = model_files(files)
    return f"It holds GGUF files. Add a tag to its name, such as :Q4_K_M. {how_to_choose(models)}" if models else None


def _files_in(folder: Path) -> list[str]:
    """List the files that are at most two folders down, as the folder could be someone's whole disk."""
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _files_on_hub(repository: str, hub: dict[str, Any]) -> list[str]:
    if hub.get("local_files_only") or is_offline_mode():
        raise OSError("HF_HUB_OFFLINE or local_files_only is set.")
    return HfApi(token=hub.get("token")).list_repo_files(repository, revision=hub.get("revision"))


def _downloaded_files(repository: str, hub: dict[str, Any]) -> list[str]:
    location: dict[str, Any] = {name: hub.get(name) for name in ("revision", "cache_dir")}
    return _files_in(Path(snapshot_download(repository, local_files_only=True, allow_patterns=[], **location)))
