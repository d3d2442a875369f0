"""A read-only view of a transformers causal LM, or a vision model's: the parts that backends and drafters need."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..disk_cache import MIN_CACHED_PARAMETERS
from .architecture import attention_layers, check_architecture, check_attention, child, language_model, unsupported
from .batch import MASK, Layout
from .narrow import NarrowLinear
from .quantized import Blocks, QuantizedLinear, is_quantized
from .rotary import Rotary


def execution_device(model: Any) -> torch.device:
    """Where a causal LM takes its input. An offloaded weight is on "meta", so accelerate's hook is asked first."""
    embedding = model.get_input_embeddings()
    at = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    return torch.device(next(chain(embedding.parameters(), embedding.buffers())).device if at is None else at)


class Backbone:
    """`taps` are the depths whose hidden states a pass returns beside the last. Depth d is layer d's input.

    With a `label`, which names it to a user, what is made from its weights is worth keeping on disk.
    """

    def __init__(
        self,
        model: Any,
        mask_embedding: Tensor | None = None,
        feature_layers: Sequence[int] = (),
        label: str | None = None,
    ) -> None:
        self.model, self.config, self.decoder = model, model.config.get_text_config(), language_model(model)
        self.mask_embedding, self.feature_layers = mask_embedding, tuple(feature_layers)
        check_architecture(self.config)
        check_attention(self.config._attn_implementation)
        self.attentions = attention_layers(self.config)
        self.embedding, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        self.layers = list(getattr(self.decoder, "layers", ()))
        self.mixers = [child(one, "self_attn" if i in self.attentions else "conv") for i, one in enumerate(self.layers)]
        self.feed_forwards = [child(layer, "feed_forward", "mlp", "block_sparse_moe") for layer in self.layers]
        rotary = child(self.decoder, "rotary_emb", "pos_emb")
        if not self.layers or any(part is None for part in (rotary, self.head, *self.mixers, *self.feed_forwards)):
            raise unsupported(self.config)
        self.rotary = Rotary(rotary, self.config)
        self.sparse = [hasattr(module, "experts") for module in self.feed_forwards]
        self.dtype: torch.dtype = model.dtype
        self.device = execution_device(model)
        self.quantized = is_quantized(model)
        self.narrowed = any(isinstance(module, Blocks | NarrowLinear) for module in model.modules())
        self.dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())
        # accelerate moves weights in and out around each module, which two threads can't do at once.
        self.turn = threading.RLock() if self.dispatched else nullcontext()
        self.large = self.active_parameters >= MIN_CACHED_PARAMETERS
        self.label = label if self.large else None

    def probe_names(self, index: int) -> tuple[str, str, str]:
        """What the self-test calls the outputs of a layer's two halves, and the layer's own."""
        mixer = "attention" if index in self.attentions else "convolution"
        feed_forward = "experts" if self.sparse[index] else "feed-forward"
        return f"layer {index} {mixer}", f"layer {index} {feed_forward}", f"layer {index} output"

    @cached_property
    def active_parameters(self) -> float:
        """Those that a pass over one token reads: of the experts only the chosen, and of the embeddings the head."""
        total = float(self.config.vocab_size * self.config.hidden_size)
        share = (child(self.config, "num_experts_per_tok") or 1) / (child(self.config, "num_experts") or 1)
        for layer in self.layers:
            blocks = ((name, one) for name, one in layer.named_modules() if isinstance(one, Blocks))
            narrow = ((name, one.weight) for name, one in layer.named_modules() if isinstance(one, NarrowLinear))
            for name, one in chain(layer.named_parameters(), blocks, narrow):
                total += one.shape.numel() * (share if "experts." in name else 1)
        return total

    def blank_tail(self, dtype: torch.dtype) -> Tensor:
        """[convolutions, kernel - 1, hidden]: what the convolutions see before the first token."""
        count = len(self.layers) - len(self.attentions)
        size = self.config.conv_L_cache - 1 if count else 0
        return torch.zeros(count, size, self.config.hidden_size, dtype=dtype, device=self.device)

    def embed(self, tokens: Tensor, mask_embedding: Tensor | None = None) -> Tensor:
        """[...] -> [..., hidden], with `mask_embedding`, if given, for every token that is no id."""
        with self.turn:
            if mask_embedding is None:
                return self.embedding(tokens)
            known = self.embedding(tokens.clamp_min(0)).to(mask_embedding)
        return torch.where((tokens < 0).to(known.device)[..., None], mask_embedding, known)

    def inputs(self, layout: Layout) -> Tensor:
        """[rows, hidden]: what the first layer reads."""
        given = layout.batch.embeddings() if layout.batch else []
        if not given:
            return self.embed(layout.tokens, self.mask_embedding)
        named = layout.tokens < MASK
        x = self.embed(layout.tokens.masked_fill(named, 0), self.mask_embedding)
        return x.masked_scatter(named.to(x.device)[:, None], torch.stack(given).to(x))

    def logits(self, hidden: Tensor) -> Tensor:
        with self.turn:
            return self.head(hidden.to(self.dtype)).to(self.device, torch.float32)

    def head_rows(self, ids: Tensor) -> Tensor:
        """Rows of the output matrix, [len(ids), hidden]."""
        if isinstance(self.head, QuantizedLinear):
            return self.head.blocks.weights(ids.to(self.device))
        if isinstance(self.head, NarrowLinear):
            return self.head.weight[ids.to(self.device)].float()
        weight = getattr(self.head, "weight", None)
        if type(self.head) is nn.Linear and type(weight) is nn.Parameter and not weight.is_meta:
            return weight.detach()[ids.to(weight.device)].to(self.device, torch.float32)
        # Another library's quantised matrix, or an offloaded one, is read by what it does to the unit vectors.
        units = torch.eye(self.config.hidden_size, device=self.device)
        return torch.cat([self.logits(chunk)[:, ids] for chunk in units.split(256)]).T.contiguous()
