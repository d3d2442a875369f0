"""The context drafter has no weights, and so drafts for any backbone."""

import warnings

from ...decode.method import Engine
from ...drafters.context import DRAFT_LENGTH, ContextDrafter
from ..additions import Additions
from ..checkpoint import WEIGHTS_NAME
from .base import LoadedDrafter


class Context(LoadedDrafter):
    length = DRAFT_LENGTH

    @classmethod
    def by_default(cls, additions: Additions) -> "Context":
        if additions.backbone:
            warnings.warn(_advice(additions, additions.backbone.name), stacklevel=4)
        return cls()

    def build(self, engine: Engine) -> ContextDrafter:
        return ContextDrafter(engine.backend)


def _advice(additions: Additions, backbone_name: str) -> str:
    advice = (
        f"{WEIGHTS_NAME} was not trained for the backbone {backbone_name}, so only the context drafts. "
        "Pass drafter='context' if that is what you want. For more tokens per pass, run: "
        f"diffusion-lfm train --base-model {backbone_name} --output DIR"
    )
    config = additions.config
    if config.denoiser and additions.base_profile is None:  # nothing tells which backbones this adapter would fit
        advice += (
            f". For a fine-tune or a GGUF file of {config.base_model_name_or_path}, "
            f"pass drafter={additions.repository!r}."
        )
    return advice
