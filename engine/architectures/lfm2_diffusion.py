"""Liquid's block-diffusion LFM: an LFM2 that denoises a canvas of uniformly random tokens.

transformers has no classes for it, so `hub/lfm2_diffusion.py` supplies them.
"""

from typing import Any

from .base import register
from .lfm2 import Lfm2
from .plans import FeedbackPlan, ModulationPlan, UniformDiffusionPlan


@register
class Lfm2Diffusion(Lfm2):
    model_type = "lfm2_diffusion"
    gguf = None

    def uniform_diffusion(self, config: Any) -> UniformDiffusionPlan:
        modulation = ModulationPlan(
            linears=("sigma_embed.mlp.0", "sigma_embed.mlp.2", "adaln_proj.1"), layer_offsets="adaln_block_emb"
        )
        feedback = FeedbackPlan(norm="selfcond_norm", up="selfcond_ffn.0", down="selfcond_ffn.2")
        return UniformDiffusionPlan(
            block_size=config.diffusion_block_size,
            vocab_size=config.real_vocab_size,
            modulation=modulation if config.adaln_conditioning else None,
            feedback=feedback if config.self_conditioning else None,
        )
