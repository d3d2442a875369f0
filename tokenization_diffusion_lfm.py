"""AutoTokenizer's way to the backbone's tokenizer, of which this repository holds no copy."""

import os
from typing import Any

from .configuration_diffusion_lfm import DiffusionLFMConfig
from .loading import Source, take_hub_options


class DiffusionLFMTokenizer:
    """Never instantiated: `from_pretrained` returns the backbone's own tokenizer."""

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoTokenizer") -> None:
        """AutoTokenizer calls this, so that a tokenizer can save its code. The backbone's needs none of ours."""

    @classmethod
    def from_pretrained(cls, repository: str | os.PathLike[str], **kwargs: Any) -> Any:
        hub = take_hub_options(kwargs)
        config = DiffusionLFMConfig.from_pretrained(repository, **hub)
        return Source.take(kwargs, config, str(repository), hub).tokenizer(**kwargs)
