"""AutoTokenizer's and AutoProcessor's ways to the backbone's own, of which this repository holds no copy."""

import os
from typing import Any

from .configuration_diffusion_lfm import DiffusionLFMConfig
from .engine.hub.loading import Source, take_hub_options
from .engine.model.vision import is_vision_model


def _source(repository: str | os.PathLike[str], kwargs: dict[str, Any]) -> Source:
    hub = take_hub_options(kwargs)
    return Source.take(kwargs, DiffusionLFMConfig.from_pretrained(repository, **hub), str(repository), hub)


class DiffusionLFMTokenizer:
    """Never instantiated: `from_pretrained` returns the backbone's own tokenizer."""

    @classmethod
    def from_pretrained(cls, repository: str | os.PathLike[str], **kwargs: Any) -> Any:
        return _source(repository, kwargs).tokenizer(**kwargs)


class DiffusionLFMProcessor:
    """Never instantiated: `from_pretrained` returns a vision backbone's processor, and any other's tokenizer."""

    @classmethod
    def from_pretrained(cls, repository: str | os.PathLike[str], **kwargs: Any) -> Any:
        source = _source(repository, kwargs)
        return source.processor(**kwargs) if is_vision_model(source.whole_config()) else source.tokenizer(**kwargs)
