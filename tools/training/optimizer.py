"""Adam in the eigenbasis of each matrix's input side (one-sided SOAP, Vyas et al., 2024).

A backbone's hidden states have a few huge directions and many faint ones. Plain Adam spends its steps on the former.
"""

from typing import Any

import torch
from torch import Tensor

from ...engine.model.denoiser import Denoiser
from .transfer import ATTENTION_WEIGHTS

BETA1 = 0.9
BETA2 = 0.98
EPSILON = 1e-10
WEIGHT_DECAY = 0.05
VECTOR_RATE = 8.0  # Gains, biases and lookup tables have entries near 1, far larger than a matrix's, so they move more.
COVARIANCE_DECAY = 0.95
COVARIANCE_EVERY = 3  # steps
BASIS_EVERY = 50
EARLY_BASIS_STEPS = (1, 7, 22)
# A matrix with more inputs than this, or than so many for each output, is not worth an eigendecomposition.
WIDEST = 4096
WIDEST_RATIO = 8

State = dict[str, Tensor]
"""What the optimiser keeps for one weight. The keys are part of the checkpoint's format."""


class RotatedAdam(torch.optim.Optimizer):
    """The denoiser's optimiser. `transfer_rate` slows what a transfer carries over, which is all but attention."""

    def __init__(self, denoiser: Denoiser, transfer_rate: float = 1.0) -> None:
        weights = dict(denoiser.named_parameters())
        matrices = [weight for name, weight in weights.items() if name.endswith(".weight")]
        vectors = [weight for name, weight in weights.items() if not name.endswith(".weight")]
        super().__init__([{"params": matrices, "matrix": True}, {"params": vectors, "matrix": False}], {"lr": 0.0})
        self._rates = {
            weight: 1.0 if name.endswith(ATTENTION_WEIGHTS) else transfer_rate for name, weight in weights.items()
        }
        # A step moves every entry about as far, and a sum over the backbone's width adds all those moves up. At the
        # rate of a narrow denoiser's own matrices, the three that meet the backbone would drown in that noise.
        if denoiser.bridge and denoiser.lift:
            for weight in (denoiser.context.weight, denoiser.bridge.weight, denoiser.lift.weight):
                self._rates[weight] *= min(weight.shape) / max(weight.shape)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                self._update(weight, group["lr"] * self._rates[weight], group["matrix"])

    def _update(self, weight: Any, rate: float, is_matrix: bool) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        step = int(state["step"].add_(1))
        if is_matrix and weight.shape[1] <= min(WIDEST, WIDEST_RATIO * weight.shape[0]):
            basis = _current_basis(state, weight.grad, step)
            direction = _adam_direction(state, weight.grad @ basis, step) @ basis.T
        else:
            direction = _adam_direction(state, weight.grad, step)
        if is_matrix:
            weight.mul_(1 - rate * WEIGHT_DECAY)
        else:
            rate *= VECTOR_RATE
        weight.sub_(direction, alpha=rate / (1 - BETA1**step))


def _adam_direction(state: State, gradient: Tensor, step: int) -> Tensor:
    """Update Adam's two moments, and return their ratio. The first moment's bias is left for the caller to correct."""
    state["mean"].lerp_(gradient, 1 - BETA1)
    state["square"].lerp_(gradient.square(), 1 - BETA2)
    return state["mean"] / (state["square"] / (1 - BETA2**step)).sqrt_().add_(EPSILON)


def _current_basis(state: State, gradient: Tensor, step: int) -> Tensor:
    """Return the eigenvectors of the gradients' covariance. Both are brought up to date only at some steps."""
    if step % COVARIANCE_EVERY == 1:
        state["covariance"] = state.get("covariance", 0) * COVARIANCE_DECAY + gradient.T @ gradient
    if step in EARLY_BASIS_STEPS or step % BASIS_EVERY == 0:
        basis = _eigenvectors(state["covariance"]).to(gradient).contiguous()
        if "basis" in state:  # The moments must move into the new basis.
            change = state["basis"].T @ basis
            state["mean"] = state["mean"] @ change
            state["square"] = state["square"] @ change.square()
        state["basis"] = basis
    return state["basis"]


def _eigenvectors(covariance: Tensor) -> Tensor:
    covariance = covariance / covariance.trace().clamp_min(1e-30)
    ridge = 1e-9 * torch.eye(len(covariance), device=covariance.device)
    # This runs on the host, since Apple's GPUs have neither float64 nor this operation.
    return torch.linalg.eigh((covariance + ridge).cpu().double()).eigenvectors.float()
