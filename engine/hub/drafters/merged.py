"""A merged checkpoint drafts with its own weights."""

from torch import Tensor

from ...decode.method import Engine
from ...drafters.merged import MergedDrafter
from ..additions import Additions
from .base import LoadedDrafter


class MergedCheckpoint(LoadedDrafter):
    @classmethod
    def by_default(cls, additions: Additions) -> "MergedCheckpoint | None":
        has_mask_embedding = isinstance(additions.trained, Tensor)
        return cls() if has_mask_embedding else None

    def build(self, engine: Engine) -> MergedDrafter:
        # The context does not join in: a draft takes a whole pass, and the pacer must see whether that alone pays.
        return MergedDrafter(engine.backend, engine.shift)
