"""From a conversation and its images to what a vision backbone reads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ..engine.images import read_image
from ..engine.model.vision import IMAGE_INPUTS, NO_VISION_ENCODER, EncodedPrompts
from .chat import Messages


def showing(messages: Messages, count: int) -> list[Any]:
    """The conversation, with places for so many images before the user's first words."""
    if not count:
        return messages
    at = next(i for i, turn in enumerate(messages) if turn["role"] == "user")
    parts = [*({"type": "image"} for _ in range(count)), {"type": "text", "text": messages[at]["content"]}]
    return [*messages[:at], {"role": "user", "content": parts}, *messages[at + 1 :]]


def check_sight(model: Any) -> None:
    if not model.reads_images:
        raise ValueError(NO_VISION_ENCODER)
    if not model.default_tokenizer().chat_template:
        raise ValueError("The backbone's tokenizer has no chat template to place images. Use its Instruct version.")


def with_images(model: Any, prompt: list[int], images: Sequence[Any]) -> tuple[list[int], dict[str, Tensor]]:
    """`prompt` has one placeholder for each image. Returns it with all that they need, and generate()'s pixels."""
    if not (images or model.reads_images):
        return prompt, {}
    tokenizer, placeholder = model.default_tokenizer(), model.vision().placeholder
    if (count := prompt.count(placeholder)) != len(images):
        mark = tokenizer.decode([placeholder])
        raise ValueError(
            f"The prompt has {count} placeholders for {len(images)} images. The chat template writes one {mark} for "
            "each image, so leave it out of the text."
        )
    if not images:
        return prompt, {}
    text = tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
    made = model.default_processor()(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
    return made["input_ids"][0].tolist(), {name: made[name] for name in IMAGE_INPUTS if name in made}


def image_digests(files: Sequence[Path]) -> list[str]:
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


@dataclass(frozen=True, eq=False)
class Scene:
    """A prompt whose images stay in their files until they are wanted: a corpus's pixels would not fit in memory."""

    model: Any
    prompt: list[int]  # with one placeholder for each file
    files: Sequence[Path]

    @property
    def has_stray_placeholder(self) -> bool:
        return self.model.reads_images and self.prompt.count(self.model.vision().placeholder) > len(self.files)

    def inputs(self) -> tuple[list[int], dict[str, Tensor]]:
        return with_images(self.model, self.prompt, [read_image(file) for file in self.files])

    @cached_property
    def ids(self) -> list[int]:
        return self.inputs()[0]

    def read(self) -> EncodedPrompts:
        ids, pixels = self.inputs()
        return self.model.vision().read([ids], pixels)
