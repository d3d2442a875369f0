"""Liquid's block-diffusion LFM as a transformers model, so that loading it runs none of its repository's code.

The classes are known to `AutoModelForCausalLM` only by their own config class. Its model type is not registered, which
would change what the rest of a program loads under that name.
"""

from collections.abc import Collection
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.models.lfm2.configuration_lfm2 import Lfm2Config
from transformers.models.lfm2.modeling_lfm2 import Lfm2DecoderLayer, Lfm2ForCausalLM, Lfm2Model, Lfm2RMSNorm

from ..architectures.lfm2_diffusion import Lfm2Diffusion
from ..checks import choice, integer
from ..model.conditioning import noise_features

MODEL_TYPE = Lfm2Diffusion.model_type
MAX_BLOCK_SIZE = 512
"""A step holds a row of logits for each position, so a mistyped size could take all memory."""


class Lfm2DiffusionConfig(Lfm2Config):
    model_type = MODEL_TYPE

    diffusion_block_size: int = 32
    real_vocab_size: int = 64400
    sigma_freq_embedding_size: int = 256
    sigma_cond_dim: int = 256
    adaln_conditioning: bool = True
    self_conditioning: bool = True
    selfcond_ffn_bias: bool = True


def read_config(file: Path, **overrides: Any) -> Lfm2DiffusionConfig:
    """Load and check a config.json of this model type. The code that it may name is ignored."""
    config = Lfm2DiffusionConfig.from_pretrained(file.parent, **overrides)
    vars(config).pop("auto_map", None)
    integer("diffusion_block_size", config.diffusion_block_size, 1, MAX_BLOCK_SIZE)
    integer("real_vocab_size", config.real_vocab_size, 1, config.vocab_size)
    integer("sigma_cond_dim", config.sigma_cond_dim, 1)
    if integer("sigma_freq_embedding_size", config.sigma_freq_embedding_size, 2) % 2:
        raise ValueError(f"sigma_freq_embedding_size must be even, not {config.sigma_freq_embedding_size}.")
    for name in ("adaln_conditioning", "self_conditioning", "selfcond_ffn_bias"):
        choice(name, getattr(config, name), (True, False))
    return config


def tie_head_unless_stored(config: Any, tensor_names: Collection[str]) -> None:
    """Liquid's runtimes use a stored head if there is one, and else the embeddings, whatever the config says."""
    if isinstance(config, Lfm2DiffusionConfig):
        config.tie_word_embeddings = "lm_head.weight" not in tensor_names


class UnroundedLinear(nn.Module):
    """A linear layer that quantisers leave alone, as it is no `nn.Linear`. It is small, and all layers rely on it."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class ModulatedLayer(Lfm2DecoderLayer):
    """An LFM2 layer whose input is scaled and shifted, and whose update is gated, by the noise level."""

    def __init__(self, config: Lfm2DiffusionConfig, index: int) -> None:
        super().__init__(config, index)
        self.index = index

    def forward(self, hidden: Tensor, *args: Any, modulation: Tensor, layer_offsets: Tensor, **kwargs: Any) -> Tensor:
        scale, shift, gate = (modulation + layer_offsets[self.index]).to(hidden).chunk(3, dim=-1)
        modulated = hidden * (1 + scale) + shift
        return hidden + (1 + gate) * (super().forward(modulated, *args, **kwargs) - modulated)


class Lfm2DiffusionModel(Lfm2Model):
    config_class = Lfm2DiffusionConfig
    _no_split_modules = ["Lfm2DecoderLayer", "ModulatedLayer"]  # noqa: RUF012

    def __init__(self, config: Lfm2DiffusionConfig) -> None:
        super().__init__(config)
        hidden = config.hidden_size
        if config.adaln_conditioning:
            depth = config.num_hidden_layers
            width = config.sigma_cond_dim
            first = UnroundedLinear(config.sigma_freq_embedding_size, width)
            self.sigma_embed = nn.ModuleDict({"mlp": nn.Sequential(first, nn.SiLU(), UnroundedLinear(width, width))})
            self.adaln_proj = nn.Sequential(nn.SiLU(), UnroundedLinear(width, 3 * hidden))
            self.adaln_block_emb = nn.Parameter(torch.zeros(depth, 3 * hidden))
            self.layers = nn.ModuleList(ModulatedLayer(config, index) for index in range(depth))
        if config.self_conditioning:
            self.selfcond_norm = Lfm2RMSNorm(hidden, eps=config.norm_eps)
            up = UnroundedLinear(hidden, hidden, bias=config.selfcond_ffn_bias)
            self.selfcond_ffn = nn.Sequential(up, nn.SiLU(), UnroundedLinear(hidden, hidden, bias=False))
        self.post_init()

    @wraps(Lfm2Model.forward, assigned=())  # Callers read from the signature what this transformers calls its cache.
    def forward(self, *args: Any, sigma: Tensor | None = None, **kwargs: Any) -> Any:
        """`sigma` [batch, length] is each token's noise level. Without it, all tokens are read as clean text."""
        if self.config.adaln_conditioning:
            if sigma is None:
                sigma = self.adaln_block_emb.new_zeros(())
            levels, level_of_token = sigma.float().unique(return_inverse=True)
            features = noise_features(levels, self.config.sigma_freq_embedding_size)
            modulations = self.adaln_proj(self.sigma_embed["mlp"](features))
            kwargs["modulation"] = modulations[level_of_token.to(modulations.device)]
            kwargs["layer_offsets"] = self.adaln_block_emb
        return super().forward(*args, **kwargs)


class Lfm2ForBlockDiffusion(Lfm2ForCausalLM):
    """Its logits at a position are for that very position, and not for the next."""

    config_class = Lfm2DiffusionConfig
    _no_split_modules = Lfm2DiffusionModel._no_split_modules

    def __init__(self, config: Lfm2DiffusionConfig) -> None:
        super().__init__(config)
        self.model = Lfm2DiffusionModel(config)
        self.post_init()


AutoModelForCausalLM.register(Lfm2DiffusionConfig, Lfm2ForBlockDiffusion, exist_ok=True)
