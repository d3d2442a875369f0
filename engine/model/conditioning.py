"""What a uniform-diffusion backbone reads beside its tokens.

Such a backbone denoises a canvas of uniformly random tokens. The noise level, called sigma, *modulates* each layer: it
scales and shifts the layer's input, and gates its update. The *belief* is the distribution that a step predicts for a
canvas position. The next step gets *feedback* on it: a function of the belief's expected embedding, which is added to
the position's own embedding. Liquid calls that self-conditioning.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..architectures.plans import FeedbackPlan, ModulationPlan
from .backbone import Backbone
from .batch import Batch, upload
from .description import Projection, norm, projection

MAX_PERIOD = 10_000
"""The frequencies at which sigma is read fall from 1 to about one over this."""
KEPT_NOISE_LEVELS = 128


def sigma_by_row(batch: Batch) -> np.ndarray:
    sigmas = np.zeros(batch.offsets[-1])
    for rows, noise in batch.noisy_canvases():
        sigmas[rows] = noise.sigma
    return sigmas


def feedback_by_row(batch: Batch, like: Tensor) -> Tensor:
    """What is added to each row's embedding, as [rows, hidden] with the width, dtype and device of `like`."""
    feedback = like.new_zeros(batch.offsets[-1], like.shape[-1])
    for rows, noise in batch.noisy_canvases():
        if noise.feedback is not None:
            feedback[rows] = noise.feedback
    return feedback


def noise_features(sigmas: Tensor, width: int) -> Tensor:
    """Turn noise levels [n] into their cosines and then their sines at falling frequencies, as [n, width] in fp32."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device=sigmas.device) / width
    angles = sigmas[:, None] * MAX_PERIOD**-exponents
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Modulation:
    """Gives a layer's scale, shift and gate, side by side, as `at(sigma)` plus the layer's row of `layer_offsets`.

    It computes in fp32, and for one noise level at a time, so that no level's bits depend on what else is in a pass.
    """

    def __init__(self, decoder: Any, plan: ModulationPlan) -> None:
        linears = [decoder.get_submodule(path) for path in plan.linears]
        weights = [(linear.weight.detach().float(), linear.bias.detach().float()) for linear in linears]
        self.layer_offsets: Tensor = decoder.get_parameter(plan.layer_offsets).detach().float()

        @lru_cache(KEPT_NOISE_LEVELS)
        def at(sigma: float) -> Tensor:
            (first_weight, first_bias), *others = weights
            features = noise_features(first_weight.new_tensor([sigma]), first_weight.shape[1])
            x = F.linear(features, first_weight, first_bias)
            for weight, bias in others:
                x = F.linear(F.silu(x), weight, bias)
            return x[0]

        self.at = at

    def by_row(self, batch: Batch) -> Tensor:
        """Return `at` for each row, as [rows, 3 * hidden]."""
        sigmas, level_of_row = np.unique(sigma_by_row(batch), return_inverse=True)
        levels = torch.stack([self.at(sigma) for sigma in sigmas.tolist()])
        return levels[upload(level_of_row, levels.device)]


def find_modulation(backbone: Backbone) -> Modulation | None:
    plan = backbone.uniform_diffusion
    return Modulation(backbone.decoder, plan.modulation) if plan and plan.modulation else None


@dataclass(frozen=True)
class Feedback:
    """Computes down(silu(up(x))) from a belief's expected embedding x."""

    up: Projection
    down: Projection


def describe_feedback(decoder: Any, plan: FeedbackPlan) -> Feedback:
    up = projection(decoder.get_submodule(plan.up), before=norm(decoder.get_submodule(plan.norm)))
    return Feedback(up, projection(decoder.get_submodule(plan.down)))
