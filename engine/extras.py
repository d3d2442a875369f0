"""Importing optional dependencies, with the install command if one is absent."""

import importlib
from typing import Any

_PACKAGES = {"llama_cpp": "llama-cpp-python", "PIL": "pillow"}
"""These modules are installed under another name."""


def require(module: str, extra: str) -> Any:
    """Import a module that only an extra installs. Remote code would refuse to load if it saw an import statement."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        top_level = module.partition(".")[0]
        package = _PACKAGES.get(top_level, top_level)
        raise ImportError(
            f'This needs {package}. Run: pip install {package} (or, in a clone, pip install ".[{extra}]").'
        ) from error
