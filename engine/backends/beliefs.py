"""What a step of uniform diffusion makes of a canvas's logits: the canvas's new tokens, and feedback for the next step.

A position's belief p is the softmax of its scores over the temperature. With V tokens, the token x that it holds, and
r = alpha / next_alpha, its new token v is drawn in proportion to

    (r [v = x] + (1 - r) / V) (next_alpha p(v) + (1 - next_alpha) / V).

Multiplied out, that is a mixture of three choices: keep x, draw from p, or draw uniformly. So no table of the product
is needed, and few positions need a draw from p. `native/csrc/beliefs.c` does the same, with the same random numbers.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.backbone import Backbone
from ..model.batch import upload
from ..model.noise import draw_at, gumbel_tensor

NO_TOKEN = -1
"""What a position draws if its scores are not finite."""
TOKENS_AT_ONCE = 2048
"""An expected embedding is summed over this many tokens at a time, so that their weights stay in the CPU's cache."""
_UNIFORM_BITS = 53

Cutoffs = Mapping[str, float]
"""The values of options such as top_p, by their names."""


class Transition(NamedTuple):
    """A step from one share of clean tokens, called alpha, to a higher one."""

    alpha: float
    next_alpha: float


class Choices(NamedTuple):
    """The relative weights of the three things that a position can do."""

    keep: float
    from_belief: float
    from_uniform: float


def weigh_choices(transition: Transition, belief_in_current: float, vocab_size: int) -> Choices:
    alpha, next_alpha = transition
    ratio = alpha / next_alpha
    return Choices(
        keep=ratio * (next_alpha * belief_in_current + (1 - next_alpha) / vocab_size),
        from_belief=(1 - ratio) * next_alpha / vocab_size,
        from_uniform=(1 - ratio) * (1 - next_alpha) / vocab_size,
    )


def _uniform(draw: int, index: int) -> float:
    """A number from 0 up to 1. A draw's indices below the vocabulary's size belong to the tokens' Gumbel noise."""
    bits = draw_at(draw, index) % 2**64
    return (bits >> (64 - _UNIFORM_BITS)) * 2.0**-_UNIFORM_BITS


def random_token(draw: int, vocab_size: int) -> int:
    return int(_uniform(draw, vocab_size + 1) * vocab_size)


class Beliefs:
    """Computes in torch, through the backbone's own modules. Scores are [canvas, at least the plan's vocabulary]."""

    def __init__(self, backbone: Backbone) -> None:
        assert backbone.uniform_diffusion
        self.backbone = backbone
        self.plan = backbone.uniform_diffusion

    def supports(self, cutoffs: Cutoffs) -> bool:
        """Whether `redraw` can apply these cut-offs. If not, its caller applies them to the scores."""
        return not cutoffs

    def redraw(
        self,
        scores: Tensor,
        temperature: float,
        cutoffs: Cutoffs,
        canvas: list[int],
        transition: Transition,
        draws: list[int],
    ) -> list[int]:
        """Return the canvas's new tokens. Each position has a draw, which gives its random numbers."""
        assert self.supports(cutoffs)
        vocab_size = self.plan.vocab_size
        device = scores.device
        log_beliefs = (scores[:, :vocab_size] / temperature).log_softmax(dim=1)
        beliefs_in_current = log_beliefs.gather(1, upload(canvas, device)[:, None]).exp().flatten().tolist()
        tokens = []
        believing = []  # the positions that draw from their belief
        for position, (belief, draw) in enumerate(zip(beliefs_in_current, draws, strict=True)):
            choices = weigh_choices(transition, belief, vocab_size)
            choice = _uniform(draw, vocab_size) * sum(choices)
            tokens.append(canvas[position])
            if not belief >= 0:  # it is NaN
                tokens[position] = NO_TOKEN
            elif choice >= choices.keep + choices.from_belief:
                tokens[position] = random_token(draw, vocab_size)
            elif choice >= choices.keep:
                believing.append(position)
        if believing:
            believing_draws = upload([[draws[position]] for position in believing], device)
            noise = gumbel_tensor(believing_draws, torch.arange(vocab_size, device=device))
            winners = (log_beliefs[believing] + noise).argmax(dim=1).tolist()
            for position, token in zip(believing, winners, strict=True):
                tokens[position] = token
        return tokens

    def feedback(self, logits: Tensor, temperature: float) -> Tensor:
        """Return what the next step adds to the canvas's embeddings, as [canvas, hidden]."""
        plan = self.plan.feedback
        assert plan
        backbone = self.backbone
        norm, up, down = (backbone.decoder.get_submodule(path) for path in (plan.norm, plan.up, plan.down))
        expected = self._expected_embeddings((logits[:, : self.plan.vocab_size] / temperature).softmax(dim=1))
        with backbone.turn:
            return down(F.silu(up(norm(expected.to(backbone.dtype))))).to(backbone.device)

    def _expected_embeddings(self, beliefs: Tensor) -> Tensor:
        embedding = self.backbone.embedding
        vocab_size = self.plan.vocab_size
        if type(embedding) is nn.Embedding and not self.backbone.dispatched:
            return beliefs.to(embedding.weight) @ embedding.weight[:vocab_size]
        # A quantised or offloaded matrix can only be read by looking tokens up.
        expected = beliefs.new_zeros(len(beliefs), self.backbone.config.hidden_size)
        for tokens in torch.arange(vocab_size, device=beliefs.device).split(TOKENS_AT_ONCE):
            expected.addmm_(beliefs[:, tokens], self.backbone.embed(tokens).to(beliefs))
        return expected
