"""The interface of a row in the registry of drafters."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import nn

from ...decode.method import Engine
from ...drafters.base import Drafter
from ...model.denoiser import Denoiser
from ..additions import Additions
from ..loading import Source
from ..repository_files import find_file


class LoadedDrafter(nn.Module, ABC):
    """A model's drafter before a backend is chosen. It holds the drafter's weights, if it has any of its own.

    A drafter that `drafter=` can name implements `recognises` and `load`. One that can draft without being asked for
    implements `by_default`.
    """

    length: int | None = None
    """The tokens in a draft, unless `block_size` says otherwise. With None, the model's config decides."""
    feature_layers: Sequence[int] = ()
    """The depths of the backbone whose hidden states it reads."""

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        """Whether a repository with this config.json holds such a drafter."""
        raise NotImplementedError

    @classmethod
    def load(cls, repository: Source, config: dict[str, Any], backbone: Source) -> "LoadedDrafter":
        """Read the drafter in `repository`, whose config.json is `config`. Refuse one that does not fit `backbone`."""
        raise NotImplementedError

    @classmethod
    def by_default(cls, additions: Additions) -> "LoadedDrafter | None":
        """Return the drafter if it applies to this model, and otherwise None."""
        raise NotImplementedError

    @abstractmethod
    def build(self, engine: Engine) -> Drafter | None:
        """Make the drafter that runs on `engine.backend`. The engine has all its other parts already."""

    def trusted_denoiser(self) -> Denoiser | None:
        """Return a denoiser that it brings for this very backbone, whose tokens may therefore go unverified."""
        return None


def read_drafter_config(repository: Source) -> dict[str, Any]:
    try:
        file = find_file(repository.name, "config.json", repository.hub)
        if file is None:
            raise OSError("it has no config.json")
        return dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise OSError(
            f"The drafter {repository.name} can't be downloaded or read ({type(error).__name__}: {error})."
        ) from error
