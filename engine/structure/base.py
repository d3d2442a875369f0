"""The interface through which decoding asks what a structure forbids and forces."""

import sys
from abc import ABC, abstractmethod

from torch import Tensor


class Guide(ABC):
    """A guide follows one sequence's text from left to right.

    Call `start` once, and then `advance` with each token that the model picks. Both return forced tokens, which need no
    pass of the model. The last of those is the EOS. `room` is the number of tokens that the sequence may still have.
    """

    done = False
    section = 0
    """A scaffold has one section for each of its slots. A block never spans two."""
    pause_at: str | None = None
    """Decoding rests just before the value of the key, or the scaffold slot, that has this name."""

    @abstractmethod
    def start(self, room: int) -> list[int]:
        """Return the tokens that the text must start with."""

    @abstractmethod
    def forbidden(self) -> Tensor | None:
        """Return a mask over the vocabulary, which is True for each token that may not come next."""

    @abstractmethod
    def advance(self, token: int, room: int | None) -> tuple[list[int], list[int]]:
        """Offer the model's pick. `room` is None in a draft.

        Return the pick in a list, which is empty if it was not kept, and then the forced tokens that follow.
        """

    @abstractmethod
    def copy(self) -> "Guide": ...

    @abstractmethod
    def names(self) -> set[str]:
        """Return the names that `pause_at` may have."""

    @property
    @abstractmethod
    def paused(self) -> bool:
        """Whether the text has reached `pause_at`."""

    @property
    @abstractmethod
    def steered(self) -> bool:
        """Whether the token budget, and not the model, ended the text or one of its scaffold slots."""

    @abstractmethod
    def is_valid(self) -> bool:
        """Whether the finished text is what was asked for."""

    def for_draft(self) -> "Guide":
        """Return a copy to draft with."""
        return self.copy()

    def slot_room(self) -> int:
        """Return how many more tokens the present scaffold slot may have."""
        return sys.maxsize

    def text_after(self, token_count: int) -> list[int]:
        """Return the fixed tokens that follow the next `token_count` tokens, if those are known."""
        return []
