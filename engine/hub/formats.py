"""The format versions of the files that we store."""

from typing import Any

FORMAT_VERSION = 1
BYTES_VERSION = 2
"""A diffusion.safetensors has this version if it holds matrices in 8 bits."""


def check_format(version: Any, what: str, newest: int = FORMAT_VERSION) -> None:
    """Refuse a file that a later release wrote. `what` names it in the error."""
    if not str(version).isdecimal() or int(version) > newest:
        raise OSError(
            f"{what} has format version {version}, and this code reads up to {newest}. "
            "Upgrade diffusion-lfm, or load the repository with the code that it was saved with."
        )
