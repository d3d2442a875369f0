"""The adapters that a repository ships for other backbones. An index lists them, and each is fetched when needed."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .checkpoint import WEIGHTS_NAME, find_file
from .formats import check_format

INDEX = "adapters/index.json"
FACTS = ("denoiser", "block_size", "steps", "prefix_window")
_CURE = "Download the repository again, or pass drafter='context'."


@dataclass(frozen=True)
class ShippedAdapters:
    """`adapters` has, for each folder in adapters/, its backbone's `base_fingerprint` and `base_hidden_size`."""

    repository: str
    hub: dict[str, Any]
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)
    vocab_size: int | None = None  # of the tokenizer that all the repository's backbones share

    @classmethod
    def of(cls, repository: str, hub: dict[str, Any]) -> "ShippedAdapters":
        if (file := find_file(repository, INDEX, hub)) is None:
            return cls(repository, hub)
        try:
            index = json.loads(file.read_bytes())
            check_format(index["format_version"], str(file))
            adapters = {name: dict(entry) for name, entry in index["adapters"].items()}
            if not all(re.fullmatch(r"\w[\w.-]*", name) for name in adapters):
                raise ValueError("a folder's name is not plain")
            return cls(repository, hub, adapters, index["vocab_size"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise OSError(f"{file} is damaged ({error!r}). {_CURE}") from error

    def find(self, key: str, fits: Callable[[Any], bool]) -> tuple[dict[str, Any], Path] | None:
        """The config's facts and the weights, of the first whose value for `key` fits."""
        name = next((name for name, entry in self.adapters.items() if fits(entry.get(key))), None)
        if name is None:
            return None
        try:
            files = (f"adapters/{name}/{one}" for one in ("config.json", WEIGHTS_NAME))
            config, weights = (find_file(self.repository, one, self.hub) for one in files)
            if config is None or weights is None:
                raise OSError("a file is missing")
            facts = json.loads(config.read_bytes())
            return {key: facts[key] for key in FACTS}, weights
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise OSError(f"{self.repository}'s adapters/{name} can't be fetched or read ({error}). {_CURE}") from error
