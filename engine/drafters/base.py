"""The interface of a drafter, which guesses a tree of tokens for each sequence. The text never depends on it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from ..model.batch import ForwardOutput
from ..model.cache import SequenceCache
from .draft import Draft
from .history import History
from .pacing import DraftCosts, Ledger, Pacer
from .timing import Timings


class Drafter(ABC):
    """What a drafter knows of a sequence belongs to its cache or to a `History`, and is freed with it."""

    kind: str
    """The name that `stats["drafter"]` shows."""
    costs: DraftCosts
    """An estimate, which the pacer corrects where it goes by the clock."""
    timings: Timings | None = None
    ledger: Ledger | None = None
    """What its rounds have cost on this machine, and what they have brought. Only pacing by the clock keeps them."""
    weights = 0
    """How many weights it has, beside the backbone's."""
    denoises = True
    """Whether a draft takes a denoising pass."""
    full_depth = False
    """Whether that pass is the backbone's own."""
    observes = False
    """Whether `observe` must see every pass of the sequences that it drafts for."""
    top_tokens = 0
    """How many of the backbone's best tokens it wants to learn from each verified row."""

    @abstractmethod
    def grow(self, drafts: Sequence[Draft], pacer: Pacer) -> None:
        """Fill the empty drafts, all in one pass."""

    def can_draft(self, draft: Draft) -> bool:
        return True

    def observe(self, output: ForwardOutput) -> None:  # noqa: B027
        """Look at a pass of the backbone, before it is committed."""

    def finish_observing(self, caches: Sequence[SequenceCache]) -> None:  # noqa: B027
        """Do what `observe` has put off for these caches, since others may now share their KV slots."""

    def history(self, sampled: bool, private: bool, scope: Hashable = None) -> History | None:
        """Start the history that all drafts of one sequence share, if this drafter needs one.

        It draws on earlier requests of the same `scope` only. A `private` one neither draws on them nor adds to them.
        """
        return None

    def forget(self) -> None:  # noqa: B027
        """Drop what earlier requests have taught it, in all scopes."""
