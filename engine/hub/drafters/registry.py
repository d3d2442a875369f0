"""The registry of drafters: those that `drafter=` can name, and which one drafts when it is left out."""

from typing import Any

from ...drafters.context import CONTEXT
from ...model.architecture import uniform_diffusion
from ...spelling import argument
from ..additions import Additions
from ..loading import Source
from .adapter import BorrowedAdapter, TrainedAdapter
from .base import LoadedDrafter, read_drafter_config
from .context import Context
from .dspark import BlockWeights
from .merged import MergedCheckpoint
from .none import NoDrafter
from .publisher import PublishersDrafter

DEFAULT_ORDER: tuple[type[LoadedDrafter], ...] = (
    NoDrafter,  # the backbone has a sampler of its own
    MergedCheckpoint,  # the backbone itself was trained to fill a canvas
    TrainedAdapter,  # an adapter that was trained for these very weights
    BorrowedAdapter,  # a shipped adapter whose backbone has this shape and vocabulary
    PublishersDrafter,  # the one that the backbone's publisher made for it
    Context,  # which needs no training, and so always applies
)
"""With `drafter` left out, the first of these that applies drafts."""

IN_REPOSITORIES: dict[str, type[LoadedDrafter]] = {
    "Diffusion LFM": BorrowedAdapter,
    "DFlash or DSpark": BlockWeights,
}
"""What a repository that `drafter=` names can hold, under the names that messages use."""


def default_drafter(additions: Additions) -> LoadedDrafter:
    for kind in DEFAULT_ORDER:
        drafter = kind.by_default(additions)
        if drafter is not None:
            return drafter
    raise AssertionError("The last drafter in DEFAULT_ORDER must always apply.")


def named_drafter(name: str, hub: dict[str, Any], backbone: Source) -> tuple[LoadedDrafter, str]:
    """Load what `drafter=` names, without fetching any code. Also returns the name that finds it from any folder."""
    if uniform_diffusion(backbone.config()):
        raise ValueError(
            f"{backbone.name} denoises whole blocks with a sampler of its own, and can't verify drafts. "
            f"Leave {argument('drafter')} out."
        )
    if name == CONTEXT:
        return Context(), name
    repository = Source.at(name, None, hub)
    try:
        config = read_drafter_config(repository)
    except OSError as error:
        raise OSError(f"{error} {_cure()}") from error
    for kind in IN_REPOSITORIES.values():
        if kind.recognises(config):
            return kind.load(repository, config, backbone), repository.name
    architecture = next(iter(config.get("architectures") or ()), "model of no stated architecture")
    raise ValueError(f"The drafter {repository.name} is a {architecture}, which can't draft. {_cure()}")


def _cure() -> str:
    return f"Give the Hub id or folder of a whole {', '.join(IN_REPOSITORIES)} repository."
