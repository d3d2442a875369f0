"""Under `--minutes`, the clock decides how many answers are written, and how long training goes on."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from accelerate.utils import broadcast_object_list

from ...engine.files import write_json
from ...engine.hub.formats import FORMAT_VERSION, check_format
from ..console import processes, warn
from ..workspace import RESTORE, read_json
from .estimate import Estimate

# Answers are written in rounds, each of so many prompts.
SMALLEST_ROUND = 4
LARGEST_ROUND = 192
LEAST_GROWTH = 20  # A round is not worth starting if it adds less than one answer for every 20 that there are.
LARGEST_LAST_ROUND = 64  # While there is time for more, a round plans only half of it, in case the pace drops.
LEAST_TRAINING = 0.5  # Training gets this share of its planned time, even if the answers have used that up.
USED = 0.97  # the share of the time that is planned; the rest is for starting Python, and for saving


class Budget:
    """Shares out a run's time. Its decisions are kept in `file`, so that a resumed run repeats them.

    A resumed run gets the time that was left at the last save.
    """

    def __init__(self, minutes: float, file: Path, started: float) -> None:
        self.seconds = 60 * minutes * USED
        self.file = file
        self._started = started
        self._rounds: list[int] = []
        self._training_from: float | None = None  # the seconds that had been spent when training began
        self._planned_training_seconds = 0.0
        if file.is_file():
            self._load()

    def _load(self) -> None:
        saved = read_json(self.file, RESTORE)
        try:
            check_format(saved["format_version"], str(self.file))
            self._started -= saved["spent"]
            self._rounds = [int(size) for size in saved["rounds"]]
            self._training_from = saved["training_from"]
        except (KeyError, TypeError, ValueError) as error:
            raise OSError(f"{self.file} is damaged ({error!r}). {RESTORE}") from error

    def save(self) -> None:
        if processes().is_main_process:
            state = {
                "format_version": FORMAT_VERSION,
                "rounds": self._rounds,
                "spent": time.monotonic() - self._started,
                "training_from": self._training_from,
            }
            write_json(self.file, state, private=True)

    def spent(self) -> float:
        """Return the seconds spent by the main process's clock, so that all processes decide alike."""
        (seconds,) = broadcast_object_list([time.monotonic() - self._started])
        return seconds

    def examples(self, estimate: Estimate, available: int) -> int:
        """Return how many examples to expect, out of the `available` prompts."""
        spent = self.spent()
        done = sum(self._rounds)
        count = min(done + self._affordable(estimate, estimate.answer_seconds, spent), available)
        if count < min(SMALLEST_ROUND, available) and not done:
            least_minutes = (spent + 2 * SMALLEST_ROUND * estimate.example_seconds) / 60 / USED
            raise ValueError(
                f"--minutes is too short for a single round of answers, as starting took {spent:.0f} s. "
                f"Give at least {math.ceil(least_minutes)}."
            )
        return count

    def _affordable(self, estimate: Estimate, answer_seconds: float, spent: float) -> int:
        """Return how many more answers can be written at this pace, so that there is time to train on all of them."""
        if self._training_from is not None:
            return 0
        free_seconds = self.seconds - spent - sum(self._rounds) * estimate.training_seconds
        return max(int(free_seconds / (answer_seconds + estimate.training_seconds)), 0)

    def rounds(self, estimate: Estimate, available: int) -> Iterator[int]:
        """Yield the sizes of rounds, for as long as time is left to train on their answers too.

        The caller must finish a round before it asks for the next, since that is how a round is timed.
        """
        yield from list(self._rounds)
        answer_seconds = estimate.answer_seconds
        while sum(self._rounds) < available:
            done = sum(self._rounds)
            before = self.spent()
            affordable = self._affordable(estimate, answer_seconds, before)
            if done and affordable < max(SMALLEST_ROUND, done // LEAST_GROWTH):
                break
            if not done or affordable > LARGEST_LAST_ROUND:  # The first round's pace is only a guess.
                affordable //= 2
            size = min(max(affordable, SMALLEST_ROUND), LARGEST_ROUND, available - done)
            self._rounds.append(size)
            self.save()
            yield size
            answer_seconds = (self.spent() - before) / size
        self._planned_training_seconds = sum(self._rounds) * estimate.training_seconds

    def trained(self) -> float:
        """Return the share of training's time that has passed. That time begins with the first call."""
        now = self.spent()
        if self._training_from is None:
            now = self._make_room_for_training(now)
            self._training_from = now
            self.save()
        training_seconds = self.seconds - self._training_from
        return (now - self._training_from) / training_seconds if training_seconds > 0 else 1.0

    def _make_room_for_training(self, spent: float) -> float:
        """Put the clock back if too little time is left, since answers are of no use untrained. Returns its reading."""
        latest_start = self.seconds - LEAST_TRAINING * self._planned_training_seconds
        if spent <= latest_start:
            return spent
        delay = spent - latest_start
        if delay > (1 - USED) * self.seconds:
            warn(f"The answers took longer than planned, so the run ends about {delay:.0f} s after its --minutes.")
        self._started += delay
        return latest_start
