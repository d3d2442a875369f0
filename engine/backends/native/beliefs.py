"""A step of uniform diffusion in the native engine, after its pass."""

import ctypes
from array import array
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...model.backbone import Backbone
from ...model.conditioning import describe_feedback
from ...model.description import Matrix
from ...model.quantized import Blocks, QuantizedEmbedding
from ...model.weight_formats import Q8_0
from ..beliefs import TOKENS_AT_ONCE, Beliefs, Cutoffs, Transition
from . import abi
from .builder import Builder, expect
from .kernels import rows_for_c
from .rounding import round_matrix
from .sampler import NativeSampler


class NativeBeliefs(Beliefs):
    """A product's inputs run along its matrix's rows, so the feedback needs a transposed copy of the embeddings."""

    def __init__(self, backbone: Backbone, builder: Builder) -> None:
        super().__init__(backbone)
        self.builder = builder
        self._hidden = backbone.config.hidden_size
        if self.plan.feedback is None:
            return
        feedback = describe_feedback(backbone.decoder, self.plan.feedback)
        pieces = [
            self._pack_piece(tokens)
            for tokens in torch.arange(self.plan.vocab_size, device="cpu").split(TOKENS_AT_ONCE)
        ]
        self._pieces = (abi.Projection * len(pieces))(*pieces)
        up = builder.projection(feedback.up, self._hidden)
        down = builder.projection(feedback.down, up.outputs, self._hidden)
        self._feedback = abi.Feedback(pieces=ctypes.addressof(self._pieces), piece_count=len(pieces), up=up, down=down)

    def _pack_piece(self, tokens: Tensor) -> Any:
        shape_only = torch.empty(self._hidden, len(tokens), device="meta")
        return self.builder.packer.place([shape_only], make=partial(self._transposed_embeddings, tokens))

    def _transposed_embeddings(self, tokens: Tensor) -> list[Matrix]:
        """Quantised embeddings are rounded again, since a block of them must now run along the tokens."""
        transposed = self.backbone.embed(tokens).detach().T.contiguous()
        if not isinstance(self.backbone.embedding, QuantizedEmbedding):
            return [transposed]
        return [Blocks(Q8_0.name, round_matrix(self.builder.kernels, transposed, Q8_0.name), len(tokens))]

    def _describe(self, scores: Tensor, temperature: float) -> Any:
        rows, stride = scores.shape
        vocabulary = self.plan.vocab_size
        expect("the number of scores that count", min(stride, vocabulary), vocabulary)
        return abi.Beliefs(scores.data_ptr(), rows, stride, vocabulary, temperature)

    def supports(self, cutoffs: Cutoffs) -> bool:
        return NativeSampler.supports(cutoffs)

    def redraw(
        self,
        scores: Tensor,
        temperature: float,
        cutoffs: Cutoffs,
        canvas: list[int],
        transition: Transition,
        draws: list[int],
    ) -> list[int]:
        scores = rows_for_c(scores, scores.shape[-1])
        expect("the number of tokens and of draws", (len(canvas), len(draws)), (len(scores), len(scores)))
        tokens = array("q", canvas)
        draw_array = array("q", draws)
        described_cutoffs = [abi.Cutoff(abi.CutoffKind[name.upper()], value) for name, value in cutoffs.items()]
        self.builder.kernels.call(
            "redraw",
            self._describe(scores, temperature),
            abi.Transition(*transition),
            (abi.Cutoff * len(cutoffs))(*described_cutoffs),
            len(cutoffs),
            draw_array.buffer_info()[0],
            tokens.buffer_info()[0],
        )
        return tokens.tolist()

    def feedback(self, logits: Tensor, temperature: float) -> Tensor:
        logits = rows_for_c(logits, logits.shape[-1])
        output = logits.new_empty(len(logits), self._hidden)
        self.builder.kernels.call("feed_back", self._feedback, self._describe(logits, temperature), output.data_ptr())
        return output
