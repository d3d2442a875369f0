"""The adapters that a repository ships for other backbones. An index lists them, and each is fetched when needed.

A *fingerprint* identifies a backbone's very weights. A *profile* has only its shape and vocabulary, which its
fine-tunes and GGUF files share.
"""

import hashlib
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..spelling import keyword
from .checkpoint import WEIGHTS_NAME
from .formats import check_format
from .loading import Source
from .repository_files import find_file

logger = logging.getLogger("diffusion_lfm")

INDEX = "adapters/index.json"
ADAPTER_SETTINGS = ("denoiser", "block_size", "steps", "prefix_window")
"""The entries of config.json that go with a diffusion.safetensors."""
_SHAPE_SETTINGS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


class ShippedAdapter(NamedTuple):
    settings: dict[str, Any]  # for the model's config
    weights_file: Path


@dataclass(frozen=True)
class ShippedAdapters:
    """`adapters` has an entry for each folder in adapters/, with facts about the backbone that it was trained for."""

    repository: str
    hub: dict[str, Any]
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)
    vocab_size: int | None = None  # of the tokenizer that all the repository's backbones share

    @classmethod
    def of(cls, repository: str, hub: dict[str, Any]) -> "ShippedAdapters":
        file = find_file(repository, INDEX, hub)
        if file is None:
            return cls(repository, hub)
        try:
            index = json.loads(file.read_bytes())
            check_format(index["format_version"], str(file))
            adapters = {name: dict(entry) for name, entry in index["adapters"].items()}
            if not all(re.fullmatch(r"\w[\w.-]*", name) for name in adapters):
                raise ValueError("a folder's name is not plain")
            return cls(repository, hub, adapters, index["vocab_size"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise OSError(f"{file} is damaged ({error!r}). {_cure()}") from error

    def find(self, key: str, fits: Callable[[Any], bool]) -> ShippedAdapter | None:
        """Fetch the first adapter whose value for `key` fits."""
        for name, entry in self.adapters.items():
            if fits(entry.get(key)):
                return self._fetch(name)
        return None

    def _fetch(self, name: str) -> ShippedAdapter:
        try:
            config_file = find_file(self.repository, f"adapters/{name}/config.json", self.hub)
            weights_file = find_file(self.repository, f"adapters/{name}/{WEIGHTS_NAME}", self.hub)
            if config_file is None or weights_file is None:
                raise OSError("a file is missing")
            config = json.loads(config_file.read_bytes())
            settings = {key: config[key] for key in ADAPTER_SETTINGS}
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise OSError(
                f"{self.repository}'s adapters/{name} can't be fetched or read ({error}). {_cure()}"
            ) from error
        settings["base_profile"] = self.adapters[name].get("base_profile")
        return ShippedAdapter(settings, weights_file)


def profile_of(backbone: Source) -> dict[str, Any]:
    """Make the `base_profile` that the index, or a config.json, records for an adapter of this backbone."""
    config = backbone.config()
    return {
        "shape": _shape_of(config),
        "vocab_size": config.vocab_size,
        "vocabulary": _vocabulary_digest(backbone.tokenizer(), config.vocab_size),
    }


def fits_profile(backbone: Source, profile: Any) -> bool:
    """Whether the backbone has the profile's shape and vocabulary. It may have added tokens at the end."""
    if profile is None:
        return False
    if not isinstance(profile, dict) or type(profile.get("vocab_size")) is not int:
        raise OSError(f"An adapter's base_profile is damaged: {profile!r}. {_cure()}")
    config = backbone.config()
    vocab_size = profile["vocab_size"]
    if _shape_of(config) != profile.get("shape") or config.vocab_size < vocab_size:
        return False
    try:
        tokenizer = backbone.tokenizer()
    except (OSError, ValueError) as error:  # fine-tunes are often saved without one, and loading does not need it
        logger.info("Only the vocabulary's size is compared with the adapter's: %s", error)
        return config.vocab_size == vocab_size
    return _vocabulary_digest(tokenizer, vocab_size) == profile.get("vocabulary")


def _shape_of(config: Any) -> dict[str, Any]:
    return {name: getattr(config, name, None) for name in _SHAPE_SETTINGS}


def _vocabulary_digest(tokenizer: Any, vocab_size: int) -> str:
    """Hash the tokens, but for a tenth at each end, where the special ones lie that fine-tunes rename."""
    margin = vocab_size // 10
    tokens = tokenizer.convert_ids_to_tokens(list(range(margin, vocab_size - margin)))
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def _cure() -> str:
    return f"Download the repository again, or pass {keyword('drafter', 'context')}."
