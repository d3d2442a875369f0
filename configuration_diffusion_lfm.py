"""A checkpoint's facts: which backbone it is for, the shape of its denoiser, and its defaults."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

FORMAT_VERSION = 1
MERGED_DEFAULTS = {"block_size": 256, "steps": 3, "prefix_window": 256}


@dataclass(frozen=True)
class DenoiserShape:
    """The `denoiser` entry of an adapter's config."""

    layers: list[int]  # the backbone's attention layers whose keys it reads, one for each layer of its own
    taps: list[int]  # the depths whose hidden states it starts from, beside the final one
    width: int
    head_depth: int
    vocabulary_size: int
    max_block_size: int  # the longest canvas that it was trained on
    shift_logits: bool  # slot i is read from row i - 1


class DiffusionLFMConfig(PreTrainedConfig):
    """`denoiser` is None for a merged checkpoint, where the backbone itself denoises, and `shift_logits` applies."""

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
        **kwargs: Any,
    ) -> None:
        self.base_model_name_or_path = base_model_name_or_path
        self.base_model_revision = base_model_revision
        self.denoiser = denoiser
        self.shift_logits = shift_logits
        self.block_size = block_size
        self.steps = steps
        self.prefix_window = prefix_window
        self.format_version = format_version
        super().__init__(**kwargs)


def check_format(version: Any, what: str) -> None:
    if not str(version).isdecimal() or int(version) > FORMAT_VERSION:
        raise OSError(
            f"{what} has format version {version}, and this code reads up to {FORMAT_VERSION}. "
            "Upgrade diffusion-lfm, or load the repository with the code that it was saved with."
        )
