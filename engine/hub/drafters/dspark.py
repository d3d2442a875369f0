"""Published DFlash and DSpark drafters. Their repositories' own code is never run."""

import copy
import json
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm, Qwen3RotaryEmbedding

from ...backends.native.backend import NativeBackend, identify
from ...decode.method import Engine
from ...drafters.context import ContextDrafter
from ...drafters.dspark import BlockDescription, BlockDrafter, MarkovHead, TorchBlockDrafter
from ...drafters.native_dspark import NativeBlockDrafter
from ...model.backbone import Backbone
from ...model.description import Projection, describe_layers, norm, projection
from ...model.rotary import Rotary
from ..checkpoint import check_shapes
from ..loading import Source
from ..repository_files import FETCH_AGAIN, weight_files
from .base import LoadedDrafter
from .dspark_config import BlockConfig, check_fit, is_block_drafter

DRAFTED_IDS = 32768
"""On a CPU, the head scores only this many of its first tokens, which in a BPE vocabulary are the common ones."""

_READING_ERRORS = (
    OSError,
    SafetensorError,
    json.JSONDecodeError,
    StrictDataclassError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
)
"""What a failed download, a damaged file or a nonsensical value in config.json can raise."""


class BlockWeights(LoadedDrafter):
    """A drafter's weights, under their published names. `settings` is its config.json.

    Without an embedding or a head of its own, it uses the backbone's.
    """

    length: int
    d2t: Tensor | None  # Row i of the head scores the token i + d2t[i].

    def __init__(self, settings: dict[str, Any], has_embedding: bool = False, has_head: bool = False) -> None:
        super().__init__()
        config = BlockConfig.of(settings)
        qwen3 = config.layers
        hidden = qwen3.hidden_size
        is_reduced = config.head_size < qwen3.vocab_size
        self.config = config
        self.length = config.block_size - config.first_position
        self.feature_layers = config.feature_layers

        self.fc = nn.Linear(len(self.feature_layers) * hidden, hidden, bias=False)
        self.hidden_norm = Qwen3RMSNorm(hidden, qwen3.rms_norm_eps)
        self.norm = Qwen3RMSNorm(hidden, qwen3.rms_norm_eps)
        self.layers: Any = nn.ModuleList(Qwen3DecoderLayer(qwen3, index) for index in range(qwen3.num_hidden_layers))
        self.embed_tokens = nn.Embedding(qwen3.vocab_size, hidden) if has_embedding else None
        self.lm_head = nn.Linear(hidden, config.head_size, bias=False) if has_head or is_reduced else None
        self.register_buffer("d2t", torch.zeros(config.head_size, dtype=torch.long) if is_reduced else None)
        self.markov_head: Any = None
        if config.markov_rank:
            self.markov_head = nn.ModuleDict()
            self.markov_head["markov_w1"] = nn.Embedding(qwen3.vocab_size, config.markov_rank)
            self.markov_head["markov_w2"] = nn.Linear(config.markov_rank, config.head_size, bias=False)
        self.confidence_head = None
        if config.confidence_inputs:
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(config.confidence_inputs, 1)})

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return is_block_drafter(config)

    @classmethod
    def load(cls, repository: Source, config: dict[str, Any], backbone: Source) -> "BlockWeights":
        name = repository.name
        base_config = backbone.config()
        try:
            check_fit(name, config, base_config)  # before the weights are fetched
            tensors = _read_tensors(repository, BlockConfig.of(config))
            with torch.device("meta"):
                drafter = cls(config, "embed_tokens.weight" in tensors, "lm_head.weight" in tensors)
        except _READING_ERRORS as error:
            raise OSError(
                f"The drafter {name} can't be downloaded or read ({type(error).__name__}: {error}). "
                "Give the Hub id or folder of a whole DFlash or DSpark repository."
            ) from error
        shapes = {key: tuple(tensor.shape) for key, tensor in drafter.state_dict().items()}
        check_shapes(f"The drafter {name}", tensors, shapes)
        _check_values(name, tensors, base_config.vocab_size)
        if drafter.config.interleaved_rotary:
            head_dim = drafter.config.layers.head_dim
            tensors = {key: _split_pairs(key, tensor, head_dim) for key, tensor in tensors.items()}
        drafter.load_state_dict(tensors, assign=True)
        return drafter

    def build(self, engine: Engine) -> ContextDrafter:
        backend = engine.backend
        backbone = backend.backbone
        drafter: BlockDrafter
        if isinstance(backend, NativeBackend):
            drafter = NativeBlockDrafter(backend, self.describe(backbone), identify(self, backend.kernels))
        else:
            drafter = TorchBlockDrafter(backend, self.in_dtype(backbone.dtype).describe(backbone))
        return ContextDrafter(backend, drafter)

    def in_dtype(self, dtype: torch.dtype) -> "BlockWeights":
        """Return the weights in this dtype. They are held as stored, since the native engine needs no such copy."""
        if all(weight.dtype == dtype for weight in self.parameters()):
            return self
        return copy.deepcopy(self).to(dtype)

    def describe(self, backbone: Backbone) -> BlockDescription:
        config = self.config
        head_size = config.head_size
        if backbone.device.type == "cpu":
            head_size = min(head_size, DRAFTED_IDS)
        tokens = torch.arange(head_size, device=backbone.device)
        if self.d2t is not None:
            tokens += self.d2t[:head_size]
        keys_and_values = [
            projection(layer.self_attn.k_proj, layer.self_attn.v_proj, before=norm(self.hidden_norm))
            for layer in self.layers
        ]
        return BlockDescription(
            kind="dspark" if self.markov_head else "dflash",
            block_size=config.block_size,
            first_position=config.first_position,
            mask_token=config.mask_token,
            feature_layers=self.feature_layers,
            features=projection(self.fc),
            keys_and_values=keys_and_values,
            layers=describe_layers(self.layers, config.layers, config.attention_shapes()),
            norm=norm(self.norm),
            rotary=Rotary(Qwen3RotaryEmbedding(config.layers).to(backbone.device), config.layers),
            embedding=None if self.embed_tokens is None else self.embed_tokens.weight.detach(),
            head=None if self.lm_head is None else _first_rows(self.lm_head, head_size),
            tokens=tokens,
            markov=self._describe_markov_head(head_size),
            confidence=projection(self.confidence_head["proj"]) if self.confidence_head else None,
            weights=self._weights_read(head_size),
        )

    def _describe_markov_head(self, head_size: int) -> MarkovHead | None:
        if self.markov_head is None:
            return None
        vectors = self.markov_head.markov_w1.weight.detach()
        return MarkovHead(vectors, _first_rows(self.markov_head.markov_w2, head_size))

    def _weights_read(self, head_size: int) -> int:
        """Count the weights that one draft reads. The Markov head is read again for each token."""
        body = sum(weight.numel() for weight in (self.fc.weight, *self.layers.parameters()))
        return body + head_size * (self.config.layers.hidden_size + self.length * self.config.markov_rank)


def _first_rows(linear: nn.Linear, count: int) -> Projection:
    return Projection((linear.weight.detach()[:count],))


def _read_tensors(repository: Source, config: BlockConfig) -> dict[str, Tensor]:
    tensors = {}
    for file in weight_files(repository.name, repository.hub):
        tensors.update(load_file(file))
    return {key: tensor for key, tensor in tensors.items() if key not in config.unused_tensors}


def _check_values(name: str, tensors: dict[str, Tensor], vocab_size: int) -> None:
    for key, tensor in tensors.items():
        is_sound = _maps_into_vocabulary(tensor, vocab_size) if key == "d2t" else _is_finite(tensor)
        if not is_sound:
            raise OSError(f"The drafter {name} has impossible values in {key}. {FETCH_AGAIN}")


def _maps_into_vocabulary(offsets: Tensor, vocab_size: int) -> bool:
    if offsets.dtype != torch.long:
        return False
    tokens = torch.arange(len(offsets)) + offsets
    return bool(tokens.min() >= 0 and tokens.max() < vocab_size)


def _is_finite(weight: Tensor) -> bool:
    """The extremes show any NaN or infinity, and need no temporary copy."""
    is_plain_float = weight.is_floating_point() and weight.itemsize > 1
    return is_plain_float and all(extreme.isfinite() for extreme in weight.aminmax())


def _split_pairs(name: str, weight: Tensor, head_dim: int) -> Tensor:
    """Reorder each head so that the rotated pairs (2i, 2i + 1) become (i, i + head_dim / 2), as ours are."""
    module_name = name.rpartition(".")[0]
    if not module_name.endswith(("q_proj", "k_proj", "q_norm", "k_norm")):
        return weight
    return weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
