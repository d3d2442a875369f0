"""Makes the token ids that the model continues, from a conversation or from a raw prompt."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...engine.prompts.conversation import message_ends
from ...engine.prompts.images import check_sight, with_images
from ...engine.prompts.text import check_text
from .errors import blaming
from .memory import Reservation
from .pictures import read_pictures
from .request import Conversation, RawPrompt
from .template import Template


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    param: str  # Errors blame the request's parameter of this name.
    message_ends: list[int] = field(default_factory=list)  # Another request may reuse the prompt up to these lengths.
    pixels: dict[str, Tensor] = field(default_factory=dict)
    text: str | None = None  # A raw prompt came as this text.


def chat_prompt(model: Any, template: Template, conversation: Conversation, reservation: Reservation) -> Prompt:
    with blaming("messages"):
        if conversation.images:
            check_sight(model)
        text_ids = template.prompt(conversation)
        ids, pixels = with_images(model, text_ids, read_pictures(conversation.images, reservation))
    return Prompt(ids, "messages", message_ends(template.tokenizer, ids), pixels)


def raw_prompt(tokenizer: Any, prompt: RawPrompt) -> Prompt:
    """Special tokens that the text spells are those tokens. If it starts with the BOS, no second one is added."""
    if not isinstance(prompt, str):
        return Prompt(prompt, "prompt")
    with blaming("prompt"):
        encoding = tokenizer(check_text(prompt), return_special_tokens_mask=True, verbose=False)
    ids = encoding["input_ids"]
    is_added = encoding["special_tokens_mask"]  # It marks what the tokenizer has put around the text.
    added = is_added.index(0) if 0 in is_added else 0
    if ids[:added] == ids[added : 2 * added]:
        ids = ids[added:]
    return Prompt(ids, "prompt", text=prompt)
