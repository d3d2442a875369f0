"""Adapters as drafters: for the weights that they were trained on, or borrowed by another backbone of that shape."""

import warnings
from typing import Any

from ...backends.base import Backend
from ...backends.native.backend import NativeBackend
from ...decode.method import Engine
from ...drafters.adapter import AdapterDrafter
from ...drafters.base import Drafter
from ...drafters.context import ContextDrafter
from ...drafters.native_adapter import NativeAdapterDrafter
from ...model.denoiser import Denoiser
from ...spelling import keyword
from ..additions import Additions
from ..checkpoint import WEIGHTS_NAME, read_weights
from ..formats import FORMAT_VERSION, check_format
from ..loading import Source
from ..repository_files import find_file
from ..shipped_adapters import ShippedAdapters, fits_profile
from .base import LoadedDrafter

MIN_PARAMETERS_FOR_CONTEXT = 250e6
"""An adapter weighs copies itself, so the context drafter adds only a few percent of tokens to its drafts. That repays
the time in Python where a pass reads more weights than this, and where the draft memory outlives a request."""


def build_adapter(backend: Backend, denoiser: Denoiser) -> AdapterDrafter:
    if isinstance(backend, NativeBackend):
        return NativeAdapterDrafter(backend, denoiser)
    return AdapterDrafter(backend, denoiser)


def _with_context_if_it_pays(adapter: AdapterDrafter) -> Drafter:
    backend = adapter.backend
    if backend.invariant and backend.backbone.active_parameters > MIN_PARAMETERS_FOR_CONTEXT:
        return ContextDrafter(backend, adapter)
    return adapter


class TrainedAdapter(LoadedDrafter):
    """The adapter that was trained for the backbone's very weights. The model holds it, as `model.denoiser`."""

    @classmethod
    def by_default(cls, additions: Additions) -> "TrainedAdapter | None":
        if additions.trained is None and additions.backbone:
            shipped = additions.shipped.find("base_fingerprint", additions.backbone.has_fingerprint)
            if shipped:
                additions.adopt(shipped)
                additions.trained = additions.read_denoiser()
        return cls() if isinstance(additions.trained, Denoiser) else None

    def build(self, engine: Engine) -> Drafter:
        assert engine.denoiser
        return _with_context_if_it_pays(engine.denoiser)


class BorrowedAdapter(LoadedDrafter):
    """An adapter that drafts for any backbone of its shape. It is `at_home` on the one that it was trained for."""

    def __init__(self, denoiser: Denoiser, length: int, at_home: bool) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.length = length
        self.at_home = at_home
        self.feature_layers = denoiser.shape.taps

    @classmethod
    def by_default(cls, additions: Additions) -> "BorrowedAdapter | None":
        backbone = additions.backbone
        if backbone is None:
            return None
        if not fits_profile(backbone, additions.base_profile):
            try:
                shipped = additions.shipped.find("base_profile", lambda profile: fits_profile(backbone, profile))
            except OSError as error:  # nobody asked for this download, so being offline must not stop the loading
                warnings.warn(str(error), stacklevel=4)
                return None
            if shipped is None:
                return None
            additions.adopt(shipped)
        return cls(additions.read_denoiser(), additions.config.block_size, at_home=False)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "diffusion_lfm"

    @classmethod
    def load(cls, repository: Source, config: dict[str, Any], backbone: Source) -> "BorrowedAdapter":
        """Take the repository's shipped adapter of the backbone's width if it has one, and otherwise its main one."""
        name = repository.name
        check_format(config.get("format_version", FORMAT_VERSION), f"The drafter {name}")
        if config.get("denoiser") is None:
            raise ValueError(f"The drafter {name} is a merged checkpoint, and has no adapter. Give one that has.")
        base_config = backbone.config()
        shipped_adapters = ShippedAdapters.of(name, repository.hub)
        shipped = shipped_adapters.find("base_hidden_size", lambda size: size == base_config.hidden_size)
        if shipped:
            config = config | shipped.settings
        file = shipped.weights_file if shipped else find_file(name, WEIGHTS_NAME, repository.hub)
        length = config.get("block_size")
        if file is None or type(length) is not int or length < 1:
            raise OSError(f"The drafter {name} lacks {WEIGHTS_NAME} or a valid block_size. Download it again.")
        weights = read_weights(file)
        try:
            denoiser = weights.denoiser(config["denoiser"], base_config)
        except OSError as error:
            raise ValueError(
                f"The drafter {name} does not fit this backbone's shape. Give {keyword('base_model')} "
                f"{config.get('base_model_name_or_path')}, or a fine-tune or a GGUF file of it."
            ) from error
        return cls(denoiser, length, at_home=backbone.has_fingerprint(weights.metadata.get("base_fingerprint", "")))

    def trusted_denoiser(self) -> Denoiser | None:
        return self.denoiser if self.at_home else None

    def build(self, engine: Engine) -> Drafter:
        already_built = engine.denoiser if self.at_home else None
        return _with_context_if_it_pays(already_built or build_adapter(engine.backend, self.denoiser))
