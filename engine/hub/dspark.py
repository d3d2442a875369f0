"""Loading a published DFlash or DSpark drafter. Their repositories' own code is never run."""

import json
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm, Qwen3RotaryEmbedding

from ..drafters.dspark import BlockDescription
from ..model.architecture import attention_layers
from ..model.backbone import Backbone
from ..model.description import Projection, describe_layer, norm, projection
from ..model.rotary import Rotary
from .checkpoint import check_shapes, find_file, weight_files

# The slot that predicts the next token, by architecture.
_FIRST_SLOT = {"DFlashDraftModel": 1, "Qwen3DSparkModel": 0, "Lfm2DSparkDraftModel": 0}
_QWEN3 = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "rms_norm_eps", "vocab_size", "attention_bias", "max_position_embeddings", "hidden_act"),
    *("rope_parameters", "rope_scaling", "rope_theta"),
)

DRAFTED_IDS = 32768
"""On a CPU a head is cut to so many first tokens, which in a BPE vocabulary are the common ones."""


class BlockWeights(nn.Module):
    """A drafter's weights, under their published names. `facts` is its config.json. With `tied`, it has no head."""

    def __init__(self, facts: dict[str, Any], tied: bool = True) -> None:
        super().__init__()
        facts = facts | facts.get("dflash_config", {})
        config = self.config = Qwen3Config(**{name: facts[name] for name in _QWEN3 if facts.get(name) is not None})
        hidden, size, rank = config.hidden_size, config.vocab_size, facts.get("markov_rank") or 0
        self.first = _FIRST_SLOT[facts["architectures"][0]]
        self.block_size, self.mask_token = int(facts["block_size"]), int(facts["mask_token_id"])
        self.feature_layers = [layer + 1 for layer in facts["target_layer_ids"]]
        self.fc = nn.Linear(len(self.feature_layers) * hidden, hidden, bias=False)
        self.hidden_norm, self.norm = (Qwen3RMSNorm(hidden, config.rms_norm_eps) for _ in range(2))
        self.layers = nn.ModuleList(Qwen3DecoderLayer(config, i) for i in range(config.num_hidden_layers))
        self.embed_tokens = None if tied else nn.Embedding(size, hidden)
        self.lm_head = None if tied else nn.Linear(hidden, size, bias=False)
        self.markov_head = self.confidence_head = None
        if rank:
            parts = {"markov_w1": nn.Embedding(size, rank), "markov_w2": nn.Linear(rank, size, bias=False)}
            self.markov_head = nn.ModuleDict(parts)
        if facts.get("enable_confidence_head"):
            width = hidden + rank * facts.get("confidence_head_with_markov", True)
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width, 1)})

    @property
    def length(self) -> int:
        """Tokens in a draft."""
        return self.block_size - self.first

    def describe(self, backbone: Backbone) -> BlockDescription:
        shapes = [replace(shape, layer=("drafter", i)) for i, shape in attention_layers(self.config).items()]
        layers: list[Any] = list(self.layers)
        markov: Any = self.markov_head
        keys_and_values = [linear for layer in layers for linear in (layer.self_attn.k_proj, layer.self_attn.v_proj)]
        read = sum(weight.numel() for weight in (self.fc.weight, *self.layers.parameters()))
        size = min(self.config.vocab_size, DRAFTED_IDS) if backbone.device.type == "cpu" else self.config.vocab_size
        read += size * (self.config.hidden_size + self.length * (markov.markov_w2.in_features if markov else 0))
        head = None if self.lm_head is None else Projection((self.lm_head.weight.detach()[:size],))
        if head is None and size < self.config.vocab_size:
            head = Projection((backbone.head_rows(torch.arange(size)).to(backbone.dtype),))
        return BlockDescription(
            kind="dflash" if markov is None else "dspark",
            block_size=self.block_size,
            first=self.first,
            mask_token=self.mask_token,
            feature_layers=self.feature_layers,
            features=projection(self.fc),
            entries=projection(*keys_and_values, before=norm(self.hidden_norm)),
            layers=[describe_layer(layer, shape) for layer, shape in zip(layers, shapes, strict=True)],
            norm=norm(self.norm),
            rotary=Rotary(Qwen3RotaryEmbedding(self.config).to(backbone.device), self.config),
            embedding=None if self.embed_tokens is None else self.embed_tokens.weight.detach(),
            head=head,
            markov=(markov.markov_w1.weight.detach(), Projection((markov.markov_w2.weight.detach()[:size],)))
            if markov
            else None,
            confidence=projection(self.confidence_head["proj"]) if self.confidence_head else None,
            weights=read,
        )


def load_drafter(name: str, hub: dict[str, Any], base_config: Any) -> BlockWeights:
    """From a folder or a Hub id. One that does not fit the backbone is refused before its weights are fetched."""
    try:
        file = find_file(name, "config.json", hub)
        if file is None:
            raise OSError("it has no config.json")
        facts = json.loads(file.read_bytes())
        _check_fit(name, facts | facts.get("dflash_config", {}), base_config)
        tensors = {key: value for path in weight_files(name, hub) for key, value in load_file(path).items()}
        with torch.device("meta"):
            drafter = BlockWeights(facts, tied="lm_head.weight" not in tensors)
    except (OSError, SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise OSError(
            f"The drafter {name} can't be downloaded or read ({type(error).__name__}: {error}). "
            "Give the Hub id or folder of a whole DFlash or DSpark repository."
        ) from error
    check_shapes(f"The drafter {name}", tensors, {key: tuple(one.shape) for key, one in drafter.state_dict().items()})
    if not facts.get("rope_is_neox_style", True):
        tensors = {key: _split_pairs(key, value, drafter.config.head_dim) for key, value in tensors.items()}
    drafter.load_state_dict(tensors, assign=True)
    return drafter


def _split_pairs(name: str, weight: Tensor, head_dim: int) -> Tensor:
    """Reorder each head so that the rotated pairs (2i, 2i + 1) become (i, i + head_dim / 2), as ours are."""
    if not name.rpartition(".")[0].endswith(("q_proj", "k_proj", "q_norm", "k_norm")):
        return weight
    return weight.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


def _check_fit(name: str, facts: dict[str, Any], base: Any) -> None:
    if (architecture := (facts.get("architectures") or [None])[0]) not in _FIRST_SLOT:
        raise ValueError(f"The drafter {name} is a {architecture}. Give one of these: {', '.join(_FIRST_SLOT)}.")
    depth, kinds = base.num_hidden_layers, set(facts.get("layer_types") or ["full_attention"])
    for field, found, wanted in (
        ("hidden_size", facts["hidden_size"], base.hidden_size),
        ("vocab_size", facts["vocab_size"], base.vocab_size),
        ("num_target_layers", facts.get("num_target_layers", depth), depth),
    ):
        if found != wanted:
            raise ValueError(
                f"The drafter {name} has {field}={found}, and this backbone needs {wanted}. "
                "Give base_model= the backbone that it was trained for."
            )
    for field, supported in {
        "target_layer_ids": all(0 <= layer < depth - 1 for layer in facts["target_layer_ids"]),
        "mask_token_id": 0 <= facts["mask_token_id"] < base.vocab_size,
        "block_size": 2 <= facts["block_size"] <= 256,
        "layer_types": kinds == {"full_attention"},
        "hidden_act": facts.get("hidden_act", "silu") == "silu",
        "markov_head_type": not facts.get("markov_rank") or facts.get("markov_head_type", "vanilla") == "vanilla",
    }.items():
        if not supported:
            raise ValueError(f"The drafter {name} has {field}={facts[field]!r}, which can't be run. Use another one.")
