"""Modules whose matrix stays in 16 bits inside an fp32 model.

Each `weight` is a buffer, because transformers reads a model's dtype from its parameters.
"""

import torch
from torch import Tensor, nn

from .quantized import PIECE


class NarrowLinear(nn.Module):
    """Stands in for `nn.Linear`, and widens its matrix a piece at a time."""

    weight: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.register_buffer("weight", weight)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        pieces = self.weight.split(max(PIECE // self.in_features, 1))
        product = torch.cat([x @ piece.to(x.dtype).T for piece in pieces], dim=-1)
        return product if self.bias is None else product + self.bias


class NarrowEmbedding(nn.Module):
    """Stands in for `nn.Embedding`, and widens only the rows that are looked up."""

    weight: Tensor
    blank: Tensor  # An empty tensor that follows the model's dtype and device, and gives them to the output.

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = weight.shape
        self.register_buffer("weight", weight)
        self.register_buffer("blank", weight.new_empty(0, dtype=torch.float32), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight).to(self.blank)
