"""The interface of a drafter: it turns sequences into trees with chances. The text never depends on it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from ..model.batch import ForwardOutput
from .draft import Draft
from .history import History
from .pacing import DraftCosts, Pacer


class Drafter(ABC):
    """It holds no state of a sequence's: that is in the cache or in a `History`, and is freed with the sequence."""

    kind: str
    costs: DraftCosts
    weights = 0  # how many it has of its own
    denoises = True  # a draft takes a pass
    full_depth = False  # its pass is the backbone's
    observes = False  # it must see every pass of the sequences that it drafts for
    ranks = 0  # of the backbone's best tokens that it wants to learn from each row

    def observe(self, output: ForwardOutput) -> None:  # noqa: B027
        """Look at a pass, before it is committed."""

    def can_draft(self, draft: Draft) -> bool:
        return True

    def history(self, sampled: bool, private: bool, scope: Hashable = None) -> History | None:
        """Start the history that all drafts of one sequence share.

        It draws on earlier requests of the same `scope` only. A `private` one neither draws on them nor adds to them.
        """
        return None

    def forget(self) -> None:  # noqa: B027
        """Drop what earlier requests have taught it."""

    @abstractmethod
    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        """Fill the drafts, in one pass."""
