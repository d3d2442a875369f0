"""What AutoTokenizer and AutoProcessor load. This repository holds no tokenizer, so they lead to the backbone's."""

import os
from typing import Any

from .configuration_diffusion_lfm import DiffusionLFMConfig
from .engine.hub.load_options import take_hub_options
from .engine.hub.loading import Source
from .engine.model.vision import is_vision_model


def _take_source(repository: str | os.PathLike[str], kwargs: dict[str, Any]) -> Source:
    """Return the backbone, and leave only the options for its tokenizer or processor in `kwargs`."""
    hub = take_hub_options(kwargs)
    config = DiffusionLFMConfig.from_pretrained(repository, **hub)
    return Source.take(kwargs, config, str(repository), hub)


class DiffusionLFMTokenizer:
    """This class is never instantiated: `from_pretrained` returns the backbone's tokenizer."""

    @classmethod
    def from_pretrained(cls, repository: str | os.PathLike[str], **kwargs: Any) -> Any:
        return _take_source(repository, kwargs).tokenizer(**kwargs)


class DiffusionLFMProcessor:
    """This class is never instantiated: `from_pretrained` returns the backbone's processor, or else its tokenizer."""

    @classmethod
    def from_pretrained(cls, repository: str | os.PathLike[str], **kwargs: Any) -> Any:
        source = _take_source(repository, kwargs)
        if is_vision_model(source.whole_config()):
            return source.processor(**kwargs)
        return source.tokenizer(**kwargs)
