"""What the Auto classes load: stand-ins that fetch the whole package, and hand over to it.

transformers copies only the flat files that a remote module imports, so it would miss `engine/` and the C sources.
This file therefore imports nothing of ours.
"""

import hashlib
import importlib
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import is_offline_mode, snapshot_download
from transformers import PreTrainedConfig
from transformers.utils import HF_MODULES_CACHE

_ROOT_FILES = (
    "auto.py",
    "configuration_diffusion_lfm.py",
    "generation_utils.py",
    "modeling_diffusion_lfm.py",
    "tokenization_diffusion_lfm.py",
)
_ENGINE_LIST = "engine/files.txt"
"""This file lists the engine's files, so that a missing one is noticed, and a user's own are never run or saved.

After adding or removing one, run: git ls-files engine > engine/files.txt
"""


def read_code(folder: Path = Path(__file__).parent) -> dict[str, bytes]:
    """Return the content of each file of the inference code, by its path relative to `folder`."""
    engine_files = _read_file(folder, _ENGINE_LIST).decode().splitlines()
    return {name: _read_file(folder, name) for name in sorted([*_ROOT_FILES, *engine_files])}


def _read_file(folder: Path, name: str) -> bytes:
    if not (folder / name).is_file():
        raise FileNotFoundError(f"{folder} lacks {Path(name)}, which is part of its code. Download or copy it again.")
    return (folder / name).read_bytes()


def _fetch(repository: str, options: dict[str, Any]) -> dict[str, bytes]:
    """Return the code that this file belongs to. `options` are those of `from_pretrained`."""
    hub = {name: options.get(name) for name in ("cache_dir", "token")}
    location = {name: options[name] for name in ("revision", "subfolder", "local_files_only") if name in options}
    config, _ = PreTrainedConfig.get_config_dict(repository, **hub, **location)
    # A config borrows another repository's code by naming its classes "owner/name--auto.Class".
    code_repository = config["auto_map"]["AutoConfig"].rpartition("--")[0] or repository
    if Path(code_repository).is_dir():
        return read_code(Path(code_repository))

    commit = Path(__file__).parent.name  # transformers names this folder after the commit, so `code_revision` holds.
    patterns = [*_ROOT_FILES, _ENGINE_LIST, "engine/*.py", "engine/*.[ch]"]
    snapshot = partial(snapshot_download, code_repository, revision=commit, allow_patterns=patterns, **hub)
    if options.get("force_download"):
        return read_code(Path(snapshot(force_download=True)))
    try:
        return read_code(Path(snapshot(local_files_only=True)))  # A commit never changes, so the Hub need not be asked.
    except FileNotFoundError as error:
        if options.get("local_files_only") or is_offline_mode():
            raise OSError(
                f"The cache holds only part of the code of {code_repository}, at commit {commit}. "
                "Load it once with a connection, without HF_HUB_OFFLINE and local_files_only."
            ) from error
    return read_code(Path(snapshot()))


def _install(code: dict[str, bytes]) -> str:
    """Copy the code to where spawned processes find it too, as a package named by its content. Return that name."""
    name = "diffusion_lfm_" + hashlib.sha256(repr(code).encode()).hexdigest()[:16]
    package = Path(HF_MODULES_CACHE, "transformers_modules", name)
    if not package.is_dir():
        _write_package(package, {"__init__.py": b"", **code})
    importlib.invalidate_caches()
    return f"transformers_modules.{name}"


def _write_package(package: Path, files: dict[str, bytes]) -> None:
    """Make the folder appear whole or not at all, however many processes write it at once."""
    with tempfile.TemporaryDirectory(dir=package.parent) as scratch:
        unfinished = Path(scratch, package.name)  # The scratch folder itself is closed to the cache's other users.
        for name, content in files.items():
            (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            (unfinished / name).write_bytes(content)
        try:
            unfinished.rename(package)
        except OSError:
            if not package.is_dir():  # If it is there, another process was first.
                raise


class _StandIn:
    """A stand-in, whose `from_pretrained` returns what that of the class of the same name in `module` does."""

    module: str

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """The Auto classes call this so that a class can save its code. `save_pretrained` does that itself."""

    @classmethod
    def from_pretrained(cls, repository: str | os.PathLike[str], **kwargs: Any) -> Any:
        # If the caller passes one of our configs, its package is used. AutoModel remembers this class by the config's
        # class, so this file may have come from another repository than the one that is loaded.
        package, _, config_module = type(kwargs.get("config")).__module__.rpartition(".")
        if config_module != DiffusionLFMConfig.module:
            package = _install(_fetch(str(repository), kwargs))
        real_class = getattr(importlib.import_module(f"{package}.{cls.module}"), cls.__name__)
        return real_class.from_pretrained(repository, **kwargs)


class DiffusionLFMConfig(_StandIn):
    module = "configuration_diffusion_lfm"


class DiffusionLFMTokenizer(_StandIn):
    module = "tokenization_diffusion_lfm"


class DiffusionLFMProcessor(_StandIn):
    module = "tokenization_diffusion_lfm"


class DiffusionLFMForCausalLM(_StandIn):
    module = "modeling_diffusion_lfm"

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "from_config can't build Diffusion LFM, which needs a trained backbone and diffusion.safetensors. "
            "Use from_pretrained(repository, config=config, trust_remote_code=True)."
        )
