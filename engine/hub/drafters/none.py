"""A block-diffusion checkpoint with a sampler of its own has nothing that could verify a draft."""

from ...decode.method import Engine
from ...model.architecture import uniform_diffusion
from ..additions import Additions
from .base import LoadedDrafter


class NoDrafter(LoadedDrafter):
    @classmethod
    def by_default(cls, additions: Additions) -> "NoDrafter | None":
        backbone = additions.backbone
        return cls() if backbone and uniform_diffusion(backbone.config()) else None

    def build(self, engine: Engine) -> None:
        return None
