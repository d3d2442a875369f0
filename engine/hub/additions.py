"""What a Diffusion LFM repository adds to a backbone, and whether that was trained for it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from ..model.denoiser import Denoiser
from .checkpoint import WEIGHTS_NAME, Weights, read_weights
from .loading import Source
from .repository_files import find_file
from .settings import check_config
from .shipped_adapters import ADAPTER_SETTINGS, ShippedAdapter, ShippedAdapters, profile_of


@dataclass
class Additions:
    """The facts by which a model's default drafter is chosen.

    `trained` is the denoiser or the mask embedding that was trained for the backbone's very weights, if there is one.
    The fields after it are only known for a model that is loaded from files.
    """

    config: Any
    trained: Denoiser | Tensor | None = None
    weights: Weights | None = None  # the diffusion.safetensors in use, which `save_pretrained` writes
    backbone: Source | None = None
    repository: str = ""
    hub: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, repository: str, hub: dict[str, Any], config: Any, backbone: Source, swapped: bool) -> "Additions":
        """Read and check diffusion.safetensors, so that a fault shows before the backbone's weights load.

        The backbone is `swapped` if the caller chose it. It may then be a merged checkpoint with a file of its own,
        which takes the place of the repository's, and changes `config`.
        """
        base_config = backbone.config()
        backbones_file = backbone.diffusion_file() if swapped else None
        file = backbones_file or find_file(repository, WEIGHTS_NAME, hub)
        if file is None:
            raise OSError(f"{repository} has no {WEIGHTS_NAME}. Download it again, or make one: diffusion-lfm train")
        weights = read_weights(file)
        if backbones_file:
            merged_defaults = type(config)()
            config.update({name: getattr(merged_defaults, name) for name in ADAPTER_SETTINGS})

        is_adapter = config.denoiser is not None
        fingerprint = weights.metadata.get("base_fingerprint")
        if is_adapter and config.shift_logits:
            raise ValueError("shift_logits is for merged checkpoints. An adapter's is fixed by its training.")
        if is_adapter and fingerprint is None:
            raise OSError(f"{file} has lost its metadata, which names its backbone. Download it again.")

        if backbones_file:
            is_for_backbone = True
        elif fingerprint:
            is_for_backbone = backbone.has_fingerprint(fingerprint)
        else:  # a bare mask embedding belongs to the backbone that its config names
            is_for_backbone = not swapped
        additions = cls(config, None, weights, backbone, repository, hub)
        if is_for_backbone:
            additions.trained = (
                additions.read_denoiser() if is_adapter else weights.mask_embedding(base_config.hidden_size)
            )
        return additions

    @cached_property
    def shipped(self) -> ShippedAdapters:
        return ShippedAdapters.of(self.repository, self.hub)

    @property
    def base_profile(self) -> dict[str, Any] | None:
        """The shape and vocabulary of the backbone that the adapter in use was trained for, if they are known.

        Its config may have them. So may a LoRA's base model, if the adapter was trained for that.
        """
        if not self.config.denoiser:
            return None
        if self.config.base_profile is None and self.backbone and self.weights:
            base = self.backbone.base
            if base is not self.backbone and base.has_fingerprint(self.weights.metadata["base_fingerprint"]):
                return profile_of(base)
        return self.config.base_profile

    def adopt(self, adapter: ShippedAdapter) -> None:
        """Use a shipped adapter in place of the repository's main one."""
        self.config.update(adapter.settings)
        check_config(self.config, f"the config.json beside {adapter.weights_file}")
        self.weights = read_weights(adapter.weights_file)

    def read_denoiser(self) -> Denoiser:
        assert self.weights and self.backbone
        return self.weights.denoiser(self.config.denoiser, self.backbone.config())
