"""What the server says about its model."""

import time
from dataclasses import dataclass
from typing import Any

from ...engine.decode.method import Engine
from ..summary import precision, short_name
from .spelling import THINK


@dataclass(frozen=True)
class ModelCard:
    name: str
    created: int  # The server started at this Unix time.
    architecture: str
    precision: str
    weight_bytes: int
    context: int  # A prompt and its answer may have so many tokens on this server.
    max_new_tokens: int
    chat_template: str
    reads_images: bool

    @property
    def thinks(self) -> bool:
        return THINK in self.chat_template


def read_card(model: Any, engine: Engine, context: int, max_new_tokens: int) -> ModelCard:
    return ModelCard(
        name=short_name(str(model.config.base_model_name_or_path)),
        created=int(time.time()),
        architecture=model.backbone.config.model_type,
        precision=precision(model),
        weight_bytes=engine.backend.weight_bytes(),
        context=context,
        max_new_tokens=min(max_new_tokens, context - 1),
        chat_template=str(model.default_tokenizer().chat_template or ""),
        reads_images=model.reads_images,
    )
