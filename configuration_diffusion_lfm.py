"""A repository's config: which backbone it is for, the shape of its denoiser, and its defaults for decoding."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .auto import read_code
from .engine.hub.formats import FORMAT_VERSION
from .engine.hub.repository import saving_code

MERGED_DEFAULTS = {"block_size": 256, "steps": 3, "prefix_window": 256}
"""These are the defaults of the published sampler for merged checkpoints."""


class DiffusionLFMConfig(PreTrainedConfig):
    """The content of config.json.

    `denoiser` is the shape of an adapter's denoiser. It is None for a merged checkpoint, where the backbone itself
    denoises, and `shift_logits` says whether each position's logits are those of the next token.
    `base_profile` describes the backbone's shape and vocabulary, by which its fine-tunes are recognised.
    """

    model_type = "diffusion_lfm"

    def __init__(
        self,
        base_model_name_or_path: str | None = None,
        base_model_revision: str | None = None,
        denoiser: dict[str, Any] | None = None,
        shift_logits: bool = False,
        block_size: int = MERGED_DEFAULTS["block_size"],
        steps: int = MERGED_DEFAULTS["steps"],
        prefix_window: int | None = MERGED_DEFAULTS["prefix_window"],
        format_version: int = FORMAT_VERSION,
        drafter_name_or_path: str | None = None,
        quantize: str | None = None,
        base_profile: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.base_model_name_or_path = base_model_name_or_path
        self.base_model_revision = base_model_revision
        self.base_profile = base_profile
        self.drafter_name_or_path = drafter_name_or_path
        self.quantize = quantize
        self.denoiser = denoiser
        self.shift_logits = shift_logits
        self.block_size = block_size
        self.steps = steps
        self.prefix_window = prefix_window
        self.format_version = format_version
        super().__init__(**kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        """Also save the code that the config leads to, of which transformers would copy only the root files."""
        leads_to_code = getattr(self, "auto_map", {}).get("AutoConfig", "").startswith("auto.")
        with saving_code(Path(save_directory), read_code(), self.model_type) if leads_to_code else nullcontext():
            super().save_pretrained(save_directory, push_to_hub, **kwargs)
