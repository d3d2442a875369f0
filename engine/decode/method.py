"""What a decoding method is: a rule for one round. The scheduler owns the pass, so that all methods can share it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from ..backends.base import Backend
from ..drafters.adapter import AdapterDrafter
from ..drafters.base import Drafter
from ..model.batch import CanvasNoise
from .footprint import Footprint, measure_footprint
from .sequence import Sequence

State = TypeVar("State")


@dataclass(frozen=True)
class Engine:
    """What a scheduler needs from a tested model."""

    backend: Backend
    drafter: Drafter | None = None
    denoiser: AdapterDrafter | None = None  # for `steps` and `threshold`; without one, the backbone denoises
    shift: bool = False  # whether the backbone then predicts canvas position i from row i - 1
    stamp: object = field(default_factory=object)  # stands for this engine, without keeping its weights alive

    @cached_property
    def footprint(self) -> Footprint:
        return measure_footprint(self.backend, self.drafter)


@dataclass
class Counters:
    """The work that a scheduler has done, under the names of generate()'s `stats`."""

    forward_passes: int = 0
    denoising_steps: int = 0
    prefill_tokens: int = 0
    drafted: int = 0
    accepted: int = 0


class Plan(NamedTuple):
    """What a sequence wants read: its context, and then `tokens` as a tree, or without `parents` as a canvas."""

    context: list[int]
    tokens: list[int] = []  # noqa: RUF012
    parents: list[int] | None = None
    noise: CanvasNoise | None = None  # of the canvas, for a uniform-diffusion backbone

    @property
    def canvas(self) -> int:
        """The canvas's length, which is 0 for a tree."""
        return len(self.tokens) if self.parents is None else 0


class Preview(NamedTuple):
    """What lies beyond the settled tokens, for display: a token for each position, and which are more than guesses."""

    tokens: list[int]
    committed: list[bool]


class DecodingMethod(ABC, Generic[State]):
    """A round is `plan`, the scheduler's pass, `verify`, the scheduler's commit, and `draft_next`."""

    def __init__(self, engine: Engine, counts: Counters) -> None:
        self.engine = engine
        self.backend = engine.backend
        self.counts = counts
        self.states: dict[Sequence, State] = {}  # what each sequence carries from round to round

    @abstractmethod
    def plan(self, sequence: Sequence) -> Plan:
        """What to read for the sequence. It is asked again before each pass until the round has been played."""

    @abstractmethod
    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        """Advance the sequences. Returns, for any that keeps some of its plan's tokens, the path through them.

        `hidden` has the final states [1 + the plan's tokens, hidden] from the context's last token on.
        """

    def draft_next(self, sequences: list[Sequence]) -> None:
        """Do the work that needs the caches to be up to date."""

    def preempt(self, sequence: Sequence) -> None:
        """The sequence loses its cache, and will read its context again. Its text must not change by that."""

    def preview(self, sequence: Sequence) -> Preview:
        return Preview([], [])
