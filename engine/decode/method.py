"""A method is a rule for one round. The scheduler owns the pass, so that sequences of every method can share it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from ..backends.base import Backend
from ..drafters.adapter import AdapterDrafter
from ..drafters.base import Drafter
from .sequence import Sequence

State = TypeVar("State")


@dataclass(frozen=True)
class Engine:
    """What a scheduler needs from a tested model."""

    backend: Backend
    drafter: Drafter | None = None
    denoiser: AdapterDrafter | None = None  # for `steps` and `threshold`; without one, the backbone denoises
    shift: bool = False  # the backbone then predicts slot i from row i - 1
    stamp: object = field(default_factory=object)  # stands for it, without keeping its weights alive


@dataclass
class Counters:
    forward_passes: int = 0
    denoising_steps: int = 0
    prefill_tokens: int = 0
    drafted: int = 0
    accepted: int = 0


class Plan(NamedTuple):
    """What a sequence wants read: its context, and after it a tree, or a canvas if there are no `parents`."""

    context: list[int]
    tokens: list[int] = []  # noqa: RUF012
    parents: list[int] | None = None

    @property
    def canvas(self) -> int:
        return len(self.tokens) if self.parents is None else 0


class Preview(NamedTuple):
    """What lies beyond the settled tokens, for display: a guess for each slot, and which are more than guesses."""

    tokens: list[int]
    committed: list[bool]


class DecodingMethod(ABC, Generic[State]):
    """A round is `plan`, the scheduler's pass, `settle`, the scheduler's commit, and `follow_up`."""

    def __init__(self, engine: Engine, counts: Counters) -> None:
        self.engine, self.backend, self.counts = engine, engine.backend, counts
        self.states: dict[Sequence, State] = {}  # what a sequence carries from round to round

    @abstractmethod
    def plan(self, sequence: Sequence) -> Plan: ...

    @abstractmethod
    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        """Advance the sequences. Returns, for any that keeps some, the path through its plan's tokens.

        hidden: [1 + the plan's tokens, hidden], the final states from the context's last token on.
        """

    def draft_next(self, sequences: list[Sequence]) -> None:
        """Work that needs the cache to be up to date."""

    def preview(self, sequence: Sequence) -> Preview:
        return Preview([], [])
