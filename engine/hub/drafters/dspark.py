"""Published DFlash and DSpark drafters. Their repositories' own code is never run."""

import json
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm, Qwen3RotaryEmbedding

from ...decode.method import Engine
from ...drafters.context import ContextDrafter
from ...drafters.dspark import BlockDescription, BlockDrafter, MarkovHead
from ...model.architecture import attention_layers
from ...model.backbone import Backbone
from ...model.description import Projection, describe_layers, norm, projection
from ...model.rotary import Rotary
from ..checkpoint import check_shapes
from ..loading import Source
from ..repository_files import weight_files
from .base import LoadedDrafter

FIRST_POSITIONS = {"DFlashDraftModel": 1, "Qwen3DSparkModel": 0, "Lfm2DSparkDraftModel": 0}
"""For each published architecture, the canvas position that predicts the next token."""
DRAFTED_IDS = 32768
"""On a CPU, the head scores only this many of the first token ids, which in a BPE vocabulary are the common ones."""
MAX_BLOCK_SIZE = 256

_QWEN3_SETTINGS = (
    "attention_bias",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "vocab_size",
)


class BlockWeights(LoadedDrafter):
    """A drafter's weights, under their published names. `settings` is its config.json.

    If it is `tied`, it uses the backbone's embeddings and head.
    """

    length: int

    def __init__(self, settings: dict[str, Any], tied: bool = True) -> None:
        super().__init__()
        settings = _flattened(settings)
        config = Qwen3Config(**{name: settings[name] for name in _QWEN3_SETTINGS if settings.get(name) is not None})
        hidden = config.hidden_size
        self.config = config
        self.first_position = FIRST_POSITIONS[settings["architectures"][0]]
        self.block_size = int(settings["block_size"])
        self.length = self.block_size - self.first_position
        self.mask_token = int(settings["mask_token_id"])
        self.feature_layers = [layer + 1 for layer in settings["target_layer_ids"]]

        self.fc = nn.Linear(len(self.feature_layers) * hidden, hidden, bias=False)
        self.hidden_norm = Qwen3RMSNorm(hidden, config.rms_norm_eps)
        self.norm = Qwen3RMSNorm(hidden, config.rms_norm_eps)
        self.layers: Any = nn.ModuleList(Qwen3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.embed_tokens = None if tied else nn.Embedding(config.vocab_size, hidden)
        self.lm_head = None if tied else nn.Linear(hidden, config.vocab_size, bias=False)
        self.markov_rank = settings.get("markov_rank") or 0
        self.markov_head: Any = None
        if self.markov_rank:
            self.markov_head = nn.ModuleDict()
            self.markov_head["markov_w1"] = nn.Embedding(config.vocab_size, self.markov_rank)
            self.markov_head["markov_w2"] = nn.Linear(self.markov_rank, config.vocab_size, bias=False)
        self.confidence_head = None
        if settings.get("enable_confidence_head"):
            markov_inputs = self.markov_rank if settings.get("confidence_head_with_markov", True) else 0
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden + markov_inputs, 1)})

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        architectures = config.get("architectures")
        return any(architectures == [name] for name in FIRST_POSITIONS)

    @classmethod
    def load(cls, repository: Source, config: dict[str, Any], backbone: Source) -> "BlockWeights":
        name = repository.name
        base_config = backbone.config()
        try:
            _check_fit(name, _flattened(config), base_config)  # before the weights are fetched
            tensors = {}
            for file in weight_files(name, repository.hub):
                tensors.update(load_file(file))
            with torch.device("meta"):
                drafter = cls(config, tied="lm_head.weight" not in tensors)
        except (OSError, SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise OSError(
                f"The drafter {name} can't be downloaded or read ({type(error).__name__}: {error}). "
                "Give the Hub id or folder of a whole DFlash or DSpark repository."
            ) from error
        shapes = {key: tuple(tensor.shape) for key, tensor in drafter.state_dict().items()}
        check_shapes(f"The drafter {name}", tensors, shapes)
        if not config.get("rope_is_neox_style", True):
            tensors = {key: _split_pairs(key, tensor, drafter.config.head_dim) for key, tensor in tensors.items()}
        drafter.load_state_dict(tensors, assign=True)
        return drafter

    def build(self, engine: Engine) -> ContextDrafter:
        backend = engine.backend
        return ContextDrafter(backend, BlockDrafter(backend, self.describe(backend.backbone)))

    def describe(self, backbone: Backbone) -> BlockDescription:
        drafted_ids = self.config.vocab_size
        if backbone.device.type == "cpu":
            drafted_ids = min(drafted_ids, DRAFTED_IDS)
        shapes = {}
        keys_and_values = []
        for index, shape in attention_layers(self.config).items():
            shapes[index] = replace(shape, layer=("drafter", index))  # its stores lie beside the backbone's
            attention = self.layers[index].self_attn
            keys_and_values += [attention.k_proj, attention.v_proj]
        return BlockDescription(
            kind="dspark" if self.markov_head else "dflash",
            block_size=self.block_size,
            first_position=self.first_position,
            mask_token=self.mask_token,
            feature_layers=self.feature_layers,
            features=projection(self.fc),
            keys_and_values=projection(*keys_and_values, before=norm(self.hidden_norm)),
            layers=describe_layers(self.layers, self.config, shapes),
            norm=norm(self.norm),
            rotary=Rotary(Qwen3RotaryEmbedding(self.config).to(backbone.device), self.config),
            embedding=None if self.embed_tokens is None else self.embed_tokens.weight.detach(),
            head=self._describe_head(backbone, drafted_ids),
            markov=self._describe_markov_head(drafted_ids),
            confidence=projection(self.confidence_head["proj"]) if self.confidence_head else None,
            weights=self._weights_read(drafted_ids),
        )

    def _describe_head(self, backbone: Backbone, drafted_ids: int) -> Projection | None:
        if self.lm_head is not None:
            return Projection((self.lm_head.weight.detach()[:drafted_ids],))
        if drafted_ids < self.config.vocab_size:
            return Projection((backbone.head_rows(torch.arange(drafted_ids)).to(backbone.dtype),))
        return None

    def _describe_markov_head(self, drafted_ids: int) -> MarkovHead | None:
        if self.markov_head is None:
            return None
        to_logits = Projection((self.markov_head.markov_w2.weight.detach()[:drafted_ids],))
        return MarkovHead(self.markov_head.markov_w1.weight.detach(), to_logits)

    def _weights_read(self, drafted_ids: int) -> int:
        """Count the weights that one draft reads. The Markov head is read again for each token."""
        body = sum(weight.numel() for weight in (self.fc.weight, *self.layers.parameters()))
        return body + drafted_ids * (self.config.hidden_size + self.length * self.markov_rank)


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | settings.get("dflash_config", {})


def _split_pairs(name: str, weight: Tensor, head_dim: int) -> Tensor:
    """Reorder each head so that the rotated pairs (2i, 2i + 1) become (i, i + head_dim / 2), as ours are."""
    module_name = name.rpartition(".")[0]
    if not module_name.endswith(("q_proj", "k_proj", "q_norm", "k_norm")):
        return weight
    return weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _check_fit(name: str, settings: dict[str, Any], base_config: Any) -> None:
    """Refuse a drafter that was made for another backbone, or that has a feature which we can't run."""
    depth = base_config.num_hidden_layers
    settings = {"num_target_layers": depth} | settings
    needed = {"hidden_size": base_config.hidden_size, "vocab_size": base_config.vocab_size, "num_target_layers": depth}
    for field, value in needed.items():
        if settings[field] != value:
            raise ValueError(
                f"The drafter {name} has {field}={settings[field]}, and this backbone needs {value}. "
                "Give base_model= the backbone that it was trained for."
            )
    has_markov_head = bool(settings.get("markov_rank"))
    supported = {
        "target_layer_ids": all(0 <= layer < depth - 1 for layer in settings["target_layer_ids"]),
        "mask_token_id": 0 <= settings["mask_token_id"] < base_config.vocab_size,
        "block_size": 2 <= settings["block_size"] <= MAX_BLOCK_SIZE,
        "layer_types": set(settings.get("layer_types") or ()) <= {"full_attention"},
        "hidden_act": settings.get("hidden_act", "silu") == "silu",
        "markov_head_type": not has_markov_head or settings.get("markov_head_type", "vanilla") == "vanilla",
    }
    for field, is_supported in supported.items():
        if not is_supported:
            raise ValueError(
                f"The drafter {name} has {field}={settings[field]!r}, which can't be run. Use another one."
            )
