"""A repository's config: which backbone it is for, the shape of its denoiser, and its defaults for decoding."""

import copy
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .auto import read_code
from .engine.hub.formats import FORMAT_VERSION
from .engine.hub.load_options import SHARED_HUB_OPTIONS, take_hub_options
from .engine.hub.loading import Source
from .engine.hub.repository import saving_code

MERGED_DEFAULTS = {"block_size": 256, "steps": 3, "prefix_window": 256}
"""These are the defaults of the published sampler for merged checkpoints."""
_BACKBONE_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)
"""Tools read these from any model's config, so ours answers with the backbone's."""
_UNSAVED_ATTRIBUTES = ("_backbone_config", "_origin")
_LOCATING_OPTIONS = (*SHARED_HUB_OPTIONS, "revision", "subfolder", "base_model", "base_revision", "trust_base_code")


class DiffusionLFMConfig(PreTrainedConfig):
    """The content of config.json.

    `denoiser` is the shape of an adapter's denoiser. It is None for a merged checkpoint, where the backbone itself
    denoises, and `shift_logits` says whether each position's logits are those of the next token.
    `base_profile` describes the backbone's shape and vocabulary, by which its fine-tunes are recognised.
    """

    model_type = "diffusion_lfm"
    __slots__ = _UNSAVED_ATTRIBUTES  # transformers saves all that is in `__dict__`, and slots are not in there.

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
        self._backbone_config: Any = None
        self._origin: tuple[str, dict[str, Any]] | None = None  # the arguments of `from_pretrained`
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

    @classmethod
    def from_pretrained(cls, repository: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        result = super().from_pretrained(repository, *args, **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        config._origin = str(repository), {name: kwargs[name] for name in _LOCATING_OPTIONS if name in kwargs}
        return result

    def set_backbone_config(self, backbone_config: Any) -> None:
        self._backbone_config = backbone_config
        self._origin = None

    def get_text_config(self, decoder: Any = None, encoder: Any = None) -> Any:
        """Return the config of the backbone's language model. Without a model, it is fetched when first asked for."""
        if self._origin:
            repository, options = self._origin
            options = dict(options)
            hub = take_hub_options(options)
            self.set_backbone_config(Source.take(options, self, repository, hub).whole_config())
        if self._backbone_config is None:
            return self
        return self._backbone_config.get_text_config(decoder=decoder, encoder=encoder)

    def __getattr__(self, name: str) -> Any:
        if name in _BACKBONE_SETTINGS and self.get_text_config() is not self:
            return getattr(self.get_text_config(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        """Also save the code that the config leads to, of which transformers would copy only the root files."""
        leads_to_code = getattr(self, "auto_map", {}).get("AutoConfig", "").startswith("auto.")
        detached = copy.copy(self)
        detached.set_backbone_config(None)  # Saving validates the text config, and must not need the network.
        with saving_code(Path(save_directory), read_code(), self.model_type) if leads_to_code else nullcontext():
            PreTrainedConfig.save_pretrained(detached, save_directory, push_to_hub, **kwargs)
