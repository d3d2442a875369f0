"""The sampler of Liquid's block-diffusion checkpoint: a block starts as random tokens, and each step redraws them all.

No position is settled before the block's last step. The finished block then joins the context, so the scheduler reads
it, as clean text, in the same pass as the next block's first step.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..backends.beliefs import NO_TOKEN, Transition, random_token
from ..model.batch import CanvasNoise, upload
from ..model.noise import draw_at
from .method import Counters, DecodingMethod, Engine, Plan, Preview
from .processors import apply_biases, apply_cutoffs, suppress_tokens
from .sampling import not_finite
from .sequence import Sequence

LEAST_TIME = 0.001
"""Time runs from 1, which is pure noise, down to this. Alpha, the share of clean tokens, rises as it falls."""
FIRST_TEMPERATURE = 0.8
LEAST_LAST_SIGMA = 0.7
"""The last step assumes at least this much noise, so that it can still correct tokens."""


class Preset(NamedTuple):
    """What Liquid's schedules differ in."""

    time_exponent: float
    last_temperature: float


FEW_STEPS = 4
FEW_STEPS_PRESET = Preset(time_exponent=0.2, last_temperature=0.5)
MANY_STEPS_PRESET = Preset(time_exponent=0.3, last_temperature=0.4)


class Step(NamedTuple):
    transition: Transition
    temperature: float

    @property
    def sigma(self) -> float:
        return -math.log(self.transition.alpha)


def scheduled_step(index: int, steps: int) -> Step:
    """Step number `index` of a block's `steps`. With 4, 8 or 32 of them, it is that of Liquid's preset."""
    preset = FEW_STEPS_PRESET if steps <= FEW_STEPS else MANY_STEPS_PRESET

    def alpha_at(step: int) -> float:
        time = LEAST_TIME + (1 - LEAST_TIME) * (1 - step / max(steps - 1, 1)) ** preset.time_exponent
        return 1 - (1 - LEAST_TIME) * time

    if index == steps - 1:
        return Step(Transition(min(alpha_at(index), math.exp(-LEAST_LAST_SIGMA)), 1.0), preset.last_temperature)
    temperature = FIRST_TEMPERATURE + (preset.last_temperature - FIRST_TEMPERATURE) * index / max(steps - 2, 1)
    return Step(Transition(alpha_at(index), alpha_at(index + 1)), temperature)


@dataclass
class NoisyBlock:
    """The block that a sequence is denoising."""

    canvas: list[int]
    position_keys: list[int]  # With a count of steps, each gives a draw. So no draw depends on the rest of a batch.
    steps_done: int = 0
    feedback: Tensor | None = None

    @classmethod
    def of_random_tokens(cls, sequence: Sequence, vocab_size: int) -> "NoisyBlock":
        start = len(sequence.tokens)
        keys = [draw_at(sequence.sampler.key, start + offset) for offset in range(sequence.options.block_size)]
        return cls([random_token(draw_at(key, 0), vocab_size) for key in keys], keys)


class UniformDiffusion(DecodingMethod[NoisyBlock]):
    """A round is one step of every sequence's block."""

    def __init__(self, engine: Engine, counts: Counters) -> None:
        super().__init__(engine, counts)
        assert self.backend.beliefs
        self.beliefs = self.backend.beliefs
        self.vocab_size = self.beliefs.plan.vocab_size

    def plan(self, sequence: Sequence) -> Plan:
        if sequence not in self.states:
            self.states[sequence] = NoisyBlock.of_random_tokens(sequence, self.vocab_size)
        block = self.states[sequence]
        sigma = scheduled_step(block.steps_done, sequence.options.steps).sigma
        return Plan(sequence.context(), block.canvas, noise=CanvasNoise(sigma, block.feedback))

    def verify(self, hidden: dict[Sequence, Tensor]) -> dict[Sequence, list[int]]:
        """The logits are taken for one canvas at a time, since a large batch's would take gigabytes."""
        self.counts.denoising_steps += 1
        for sequence, states in hidden.items():
            logits = self.backend.logits(states[1:])  # the first state is the context's
            with sequence.isolated():
                self._denoise(sequence, logits)
        return {}

    def _denoise(self, sequence: Sequence, logits: Tensor) -> None:
        block = self.states[sequence]
        step = scheduled_step(block.steps_done, sequence.options.steps)
        block.steps_done += 1
        draws = [draw_at(key, block.steps_done) for key in block.position_keys]
        block.canvas = self._redraw(sequence, _biased(sequence, logits), block.canvas, step, draws)
        if NO_TOKEN in block.canvas:
            raise not_finite()
        if block.steps_done == sequence.options.steps:
            self._settle(sequence, logits)
        elif self.beliefs.plan.feedback:
            block.feedback = self.beliefs.feedback(logits, step.temperature)

    def _redraw(self, sequence: Sequence, scores: Tensor, canvas: list[int], step: Step, draws: list[int]) -> list[int]:
        sampling = sequence.options.sampling
        if self.beliefs.supports(sampling.cutoffs):
            return self.beliefs.redraw(scores, step.temperature, sampling.cutoffs, canvas, step.transition, draws)
        scaled = scores[:, : self.vocab_size] / step.temperature
        apply_cutoffs(scaled, sampling)
        return self.beliefs.redraw(scaled, 1.0, {}, canvas, step.transition, draws)

    def _settle(self, sequence: Sequence, logits: Tensor) -> None:
        """Move the finished block into the answer, as far as that goes on."""
        canvas = self.states.pop(sequence).canvas
        start = len(sequence.tokens)
        for token in canvas:
            if sequence.live:
                sequence.accept(token)
        if sequence.options.best_of:
            log_beliefs = logits[:, : self.vocab_size].log_softmax(dim=1)
            logprobs = log_beliefs.gather(1, upload(canvas, logits.device)[:, None]).flatten().tolist()
            sequence.logprobs += logprobs[: len(sequence.tokens) - start]

    def preview(self, sequence: Sequence) -> Preview:
        canvas = self.states[sequence].canvas[: sequence.room] if sequence in self.states else []
        return Preview(canvas, [False] * len(canvas))


def _biased(sequence: Sequence, logits: Tensor) -> Tensor:
    """The scores to draw by. Earlier steps can draw any token as noise, but the last one only what these allow."""
    options = sequence.options
    too_early_to_end = max(options.min_new_tokens - len(sequence.tokens), 0)
    if not (options.sampling.biases or too_early_to_end):
        return logits
    scores = logits.clone()
    apply_biases(scores, options.sampling)
    suppress_tokens(scores[:too_early_to_end], options.eos_token_id)
    return scores
