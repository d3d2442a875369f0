"""Adam in the eigenbasis of each matrix's input side (one-sided SOAP, Vyas et al., 2024).

A backbone's hidden states have a few huge directions and many faint ones. Plain Adam spends its steps on the former.
"""

from typing import Any

import torch
from torch import Tensor

from ...engine.model.denoiser import Denoiser
from .transfer import ATTENTION

BETAS = (0.9, 0.98)
WEIGHT_DECAY = 0.05
VECTOR_RATE = 8.0  # gains, biases and lookup tables are of size 1, where a matrix's entries are far smaller
STATISTICS_EVERY, BASIS_EVERY = 3, 50
WIDEST = 4096  # beyond this an eigendecomposition costs more than it saves


class RotatedAdam(torch.optim.Optimizer):
    def __init__(self, denoiser: Denoiser, transfer_rate: float = 1.0) -> None:
        """`transfer_rate` slows all that a transfer carries over: everything but attention."""
        named = list(denoiser.named_parameters())
        groups = [
            {"params": [weight for name, weight in named if name.endswith(".weight") == matrix], "matrix": matrix}
            for matrix in (True, False)
        ]
        super().__init__(groups, {"lr": 0.0})
        self._rates = {weight: 1.0 if name.endswith(ATTENTION) else transfer_rate for name, weight in named}
        # A step moves every entry about as far, and a sum over the backbone's width adds all those moves up. At the
        # rate of a narrow denoiser's own matrices, the three that meet the backbone would drown in that noise.
        if denoiser.bridge and denoiser.lift:
            for weight in (denoiser.context.weight, denoiser.bridge.weight, denoiser.lift.weight):
                self._rates[weight] *= min(weight.shape) / max(weight.shape)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state |= {
                        "step": torch.zeros(()),
                        "mean": torch.zeros_like(weight),
                        "square": torch.zeros_like(weight),
                    }
                step, gradient = int(state["step"].add_(1)), weight.grad
                rotates = group["matrix"] and weight.shape[1] <= min(WIDEST, 8 * weight.shape[0])
                if rotates:
                    gradient = gradient @ _basis(state, gradient, step)
                state["mean"].lerp_(gradient, 1 - BETAS[0])
                state["square"].lerp_(gradient.square(), 1 - BETAS[1])
                update = state["mean"] / (state["square"] / (1 - BETAS[1] ** step)).sqrt_().add_(1e-10)
                rate = group["lr"] * self._rates[weight] * (1.0 if group["matrix"] else VECTOR_RATE)
                if group["matrix"]:
                    weight.mul_(1 - rate * WEIGHT_DECAY)
                weight.sub_(update @ state["basis"].T if rotates else update, alpha=rate / (1 - BETAS[0] ** step))


def _basis(state: dict[str, Tensor], gradient: Tensor, step: int) -> Tensor:
    if step % STATISTICS_EVERY == 1:
        state["covariance"] = state.get("covariance", 0) * 0.95 + gradient.T @ gradient
    if step in (1, 7, 22) or step % BASIS_EVERY == 0:
        covariance = state["covariance"] / state["covariance"].trace().clamp_min(1e-30)
        ridge = 1e-9 * torch.eye(len(covariance), device=covariance.device)
        # In float64, on the host: Apple's GPUs have neither that type nor this operation.
        basis = torch.linalg.eigh((covariance + ridge).cpu().double()).eigenvectors.float()
        basis = basis.to(gradient).contiguous()
        if "basis" in state:  # the moments move into the new basis
            turn = state["basis"].T @ basis
            state["mean"], state["square"] = state["mean"] @ turn, state["square"] @ turn.square()
        state["basis"] = basis
    return state["basis"]
