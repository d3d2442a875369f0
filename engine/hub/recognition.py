"""Telling a Diffusion LFM repository from a backbone, for callers that take either under one name."""

from pathlib import Path
from typing import Any

from .gguf_names import is_gguf
from .paths import looks_like_path
from .repository_files import UnusableFileError, find_file, read_json

MODEL_TYPE = "diffusion_lfm"


def is_repository(name: str | Path, **hub: Any) -> bool:
    """Whether `name` is a Diffusion LFM repository. Anything else is for `base_model=`, which says if it can't load it.

    `hub` has the Hub's options, such as `revision`. At most a config.json is downloaded.
    """
    path = Path(name).expanduser()
    if is_gguf(name):
        return False
    is_no_hub_id = looks_like_path(str(name)) or len(path.parts) > 2 or ":" in str(name)
    if not path.is_dir() and (path.is_file() or is_no_hub_id):
        return False
    try:
        config_file = find_file(str(path if path.is_dir() else name), "config.json", hub)
    except UnusableFileError:
        raise
    except OSError as error:
        raise OSError(
            f"{name} is no file or folder here, and can't be downloaded: {error}\n"
            "Check its name, the network and your token."
        ) from error
    return config_file is not None and read_json(config_file).get("model_type") == MODEL_TYPE
