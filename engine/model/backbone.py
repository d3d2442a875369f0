"""The parts of a transformers causal LM, or of a vision model's language model, that backends and drafters need."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..architectures.base import Architecture
from ..architectures.plans import LayerPlan
from ..architectures.registry import find_architecture, language_model
from ..architectures.unknown import guess_feed_forward, guess_mixer, guess_rotary
from ..disk_cache import MIN_CACHED_PARAMETERS
from .architecture import attention_layers, check_architecture, check_attention, uniform_diffusion, unsupported
from .batch import MASK, Layout
from .narrow import NarrowLinear
from .quantized import Blocks, QuantizedLinear, is_quantized
from .rotary import Rotary
from .stacked import StackedMatrices

_UNIT_VECTORS_PER_PASS = 256


def execution_device(model: Any) -> torch.device:
    """The device on which a causal LM takes its input."""
    embedding = model.get_input_embeddings()
    # An offloaded weight lies on "meta", and only accelerate's hook knows where it will run.
    hooked_device = getattr(getattr(embedding, "_hf_hook", None), "execution_device", None)
    if hooked_device is not None:
        return torch.device(hooked_device)
    return next(chain(embedding.parameters(), embedding.buffers())).device


class Backbone:
    """A view of a loaded model. It changes the model only to correct what transformers has misread in its config.

    `feature_layers` are the depths whose hidden states a pass returns beside the final one. Depth d is the input of
    layer d. A `label` names the model to its user, and allows what is made from its weights to be kept on disk.
    """

    def __init__(
        self,
        model: Any,
        mask_embedding: Tensor | None = None,
        feature_layers: Sequence[int] = (),
        label: str | None = None,
    ) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        check_architecture(self.config)
        check_attention(self.config._attn_implementation)
        self.mask_embedding = mask_embedding
        self.feature_layers = tuple(feature_layers)

        self.decoder = language_model(model)
        self.embedding = model.get_input_embeddings()
        self.head = model.get_output_embeddings()
        self.layers = list(getattr(self.decoder, "layers", ()))
        self.attentions = attention_layers(self.config)
        self.uniform_diffusion = uniform_diffusion(self.config)
        self.architecture = self._fitting_architecture()
        self._find_parts()

        self.dtype: torch.dtype = model.dtype
        self.device = execution_device(model)
        self.quantized = is_quantized(model)
        # A narrowed model holds matrices in fewer bits than its activations have.
        self.narrowed = any(isinstance(module, Blocks | NarrowLinear | StackedMatrices) for module in model.modules())
        self.dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())
        # accelerate moves a dispatched model's weights in and out around each module, so threads must take turns.
        self.turn = threading.RLock() if self.dispatched else nullcontext()
        self.large = self.active_parameters >= MIN_CACHED_PARAMETERS
        self.label = label if self.large else None

    def _fitting_architecture(self) -> Architecture | None:
        """The config's architecture, unless the model lacks a module that it names, as one with code of its own may."""
        architecture = find_architecture(self.config)
        if architecture is None:
            return None
        expected = {architecture.final_norm, architecture.rotary_name(self.decoder)}
        for index in range(len(self.layers)):
            plan = architecture.layer(self.config, index)
            paths = [plan.mixer.module, plan.feed_forward.module, *plan.matrices(), *plan.norms()]
            expected.update(f"layers.{index}.{path}" for path in paths)
        present = {path for path, _ in self.decoder.named_modules(remove_duplicate=False)}
        return architecture if expected <= present else None

    def _find_parts(self) -> None:
        """Find the rotary embedding and the two halves of each layer. `plans` is empty for an unknown architecture."""
        self.plans: list[LayerPlan] = []
        self.mixers: list[Any] = []
        self.feed_forwards: list[Any] = []
        if self.architecture:
            self.architecture.fix_config(self.config)
            self.architecture.fix_decoder(self.decoder)
            rotary = getattr(self.decoder, self.architecture.rotary_name(self.decoder))
            for index, layer in enumerate(self.layers):
                plan = self.architecture.layer(self.config, index)
                self.plans.append(plan)
                self.mixers.append(getattr(layer, plan.mixer.module))
                self.feed_forwards.append(getattr(layer, plan.feed_forward.module))
        else:
            rotary = guess_rotary(self.decoder)
            for index, layer in enumerate(self.layers):
                self.mixers.append(guess_mixer(layer, is_attention=index in self.attentions))
                self.feed_forwards.append(guess_feed_forward(layer))
        if not self.layers or any(part is None for part in (rotary, self.head, *self.mixers, *self.feed_forwards)):
            raise unsupported(self.config)
        self.rotary = Rotary(rotary, self.config)
        self.sparse = [hasattr(module, "experts") for module in self.feed_forwards]

    def probe_names(self, index: int) -> tuple[str, str, str]:
        """What the self-test calls the outputs of a layer's two halves, and the output of the whole layer."""
        mixer = "attention" if index in self.attentions else "convolution"
        feed_forward = "experts" if self.sparse[index] else "feed-forward"
        return f"layer {index} {mixer}", f"layer {index} {feed_forward}", f"layer {index} output"

    @cached_property
    def active_parameters(self) -> float:
        """How many weights a pass over one token reads: the head's, and the layers' without the unchosen experts."""
        experts_per_token = getattr(self.config, "num_experts_per_tok", None) or 1
        chosen_share = experts_per_token / (getattr(self.config, "num_experts", None) or 1)
        total = float(self.config.vocab_size * self.config.hidden_size)
        for layer in self.layers:
            for name, size in weight_sizes(layer):
                total += size * chosen_share if "experts." in name else size
        return total

    def blank_tail(self, dtype: torch.dtype) -> Tensor:
        """The zeros that the convolutions see before the first token, as [convolutions, kernel - 1, hidden]."""
        convolutions = len(self.layers) - len(self.attentions)
        length = self.config.conv_L_cache - 1 if convolutions else 0
        return torch.zeros(convolutions, length, self.config.hidden_size, dtype=dtype, device=self.device)

    def embed(self, tokens: Tensor, mask_embedding: Tensor | None = None) -> Tensor:
        """The embeddings [..., hidden] of tokens [...]. With a `mask_embedding`, every negative token gets that."""
        with self.turn:
            if mask_embedding is None:
                return self.embedding(tokens)
            embeddings = self.embedding(tokens.clamp_min(0)).to(mask_embedding)
        is_masked = (tokens < 0).to(embeddings.device)
        return torch.where(is_masked[..., None], mask_embedding, embeddings)

    def inputs(self, layout: Layout) -> Tensor:
        """What the first layer reads in a pass, as [rows, hidden]."""
        supplied = layout.batch.embeddings() if layout.batch else []
        if not supplied:
            return self.embed(layout.tokens, self.mask_embedding)
        is_supplied = layout.tokens < MASK  # such a token names an embedding that came with the prompt
        x = self.embed(layout.tokens.masked_fill(is_supplied, 0), self.mask_embedding)
        return x.masked_scatter(is_supplied.to(x.device)[:, None], torch.stack(supplied).to(x))

    def logits(self, hidden: Tensor) -> Tensor:
        with self.turn:
            return self.head(hidden.to(self.dtype)).to(self.device, torch.float32)

    def head_rows(self, ids: Tensor) -> Tensor:
        """The output matrix's rows for these ids, as [len(ids), hidden] in fp32."""
        if isinstance(self.head, QuantizedLinear):
            return self.head.blocks.weights(ids.to(self.device))
        if isinstance(self.head, NarrowLinear):
            return self.head.weight[ids.to(self.device)].float()
        weight = getattr(self.head, "weight", None)
        if type(self.head) is nn.Linear and type(weight) is nn.Parameter and not weight.is_meta:
            return weight.detach()[ids.to(weight.device)].to(self.device, torch.float32)
        # Another library's quantised matrix, or an offloaded one, is read by what it does to the unit vectors.
        unit_vectors = torch.eye(self.config.hidden_size, device=self.device)
        columns = [self.logits(chunk)[:, ids] for chunk in unit_vectors.split(_UNIT_VECTORS_PER_PASS)]
        return torch.cat(columns).T.contiguous()


def weight_sizes(layer: nn.Module) -> Iterator[tuple[str, int]]:
    """The name and the number of values of each weight in a layer, however it is held."""
    for name, parameter in layer.named_parameters():
        yield name, parameter.numel()
    for name, module in layer.named_modules():
        if isinstance(module, Blocks):
            yield name, module.shape.numel()
        elif isinstance(module, NarrowLinear | StackedMatrices):
            yield name, module.weight.numel()
