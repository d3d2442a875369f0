"""The matrices of a mixture's experts, held as the floats that a GGUF file stores."""

from torch import Tensor, nn


class StackedMatrices(nn.Module):
    """One matrix for each expert, as [experts, outputs, inputs]. It is called as `Blocks` is.

    The `weight` is a buffer, because a model's parameters tell its dtype, and this one may have only 16 bits.
    """

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor, expert: int) -> Tensor:
        return x @ self.weight[expert].to(x.dtype).T
