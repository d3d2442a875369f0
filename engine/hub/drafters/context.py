"""The context drafter has no weights, and so drafts for any backbone."""

import warnings

from ...decode.method import Engine
from ...disk_cache import MIN_CACHED_PARAMETERS, Entry
from ...drafters.context import DRAFT_LENGTH, ContextDrafter
from ...spelling import keyword
from ..additions import Additions
from ..loading import Source
from .base import LoadedDrafter


class Context(LoadedDrafter):
    length = DRAFT_LENGTH

    @classmethod
    def by_default(cls, additions: Additions) -> "Context":
        if additions.backbone and _is_first_load(additions.backbone):
            warnings.warn(_advice(additions, additions.backbone.name), stacklevel=4)
        return cls()

    def build(self, engine: Engine) -> ContextDrafter:
        return ContextDrafter(engine.backend)


def _is_first_load(backbone: Source) -> bool:
    """Note the load in the disk cache, and return whether it is the first. That keeps nothing of a toy model."""
    config = backbone.config()
    if config.vocab_size * config.hidden_size < MIN_CACHED_PARAMETERS:
        return True
    entry = Entry("advice", backbone.name, backbone.name)
    if entry.read():
        return False
    entry.write(True)
    return True


def _advice(additions: Additions, backbone_name: str) -> str:
    advice = (
        f"The adapter was not trained for the backbone {backbone_name}, so only the context drafts. "
        "`diffusion-lfm train` makes one that is."
    )
    config = additions.config
    if config.denoiser and additions.base_profile is None:  # nothing tells which backbones this adapter would fit
        advice += (
            f" For a fine-tune or a GGUF file of {config.base_model_name_or_path}, "
            f"pass {keyword('drafter', additions.repository)}."
        )
    return advice
