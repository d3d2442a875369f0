"""Images in a conversation. The chat template writes one placeholder token for each, and the processor expands it."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..model.vision import IMAGE_INPUTS, no_vision_encoder
from .conversation import prompt_ids
from .turns import Turn, parts_of


def check_sight(model: Any) -> None:
    """Refuse a model that can't be shown images in a conversation."""
    if not model.reads_images:
        raise no_vision_encoder()
    if not model.default_tokenizer().chat_template:
        raise ValueError("The backbone's tokenizer has no chat template to place images. Use its Instruct version.")


def showing(messages: Sequence[Turn], count: int) -> list[Turn]:
    """Return the conversation with places for `count` images before the user's first words."""
    turns = list(messages)
    if count:
        first = next(index for index, turn in enumerate(turns) if turn["role"] == "user")
        places = [{"type": "image"} for _ in range(count)]
        turns[first] = turns[first] | {"content": [*places, *parts_of(turns[first])]}
    return turns


def with_images(model: Any, prompt: list[int], images: Sequence[Any]) -> tuple[list[int], dict[str, Tensor]]:
    """Expand each placeholder in `prompt` into all the tokens of its image. Also return generate()'s pixel inputs."""
    if not (images or model.reads_images):
        return prompt, {}
    placeholder = model.vision().placeholder
    count = prompt.count(placeholder)
    if count != len(images):
        spelling = model.default_tokenizer().decode([placeholder])
        raise ValueError(
            f"The prompt has {count} placeholders for {len(images)} images. The backbone's chat template must write "
            f"one {spelling} for each image. Use the template of its publisher."
        )
    if not images:
        return prompt, {}

    expansions, pixels = _process(model.default_processor(), placeholder, images)
    remaining = iter(expansions)
    expanded = []
    for token_id in prompt:
        expanded += next(remaining) if token_id == placeholder else [token_id]
    return expanded, pixels


def chat_inputs(model: Any, tokenizer: Any, messages: Sequence[Turn], images: Sequence[Any] = ()) -> dict[str, Tensor]:
    """Return generate()'s inputs for one conversation, with the images before the user's first words."""
    if images:
        check_sight(model)
    prompt, pixels = with_images(model, prompt_ids(tokenizer, showing(messages, len(images))), images)
    input_ids = torch.tensor([prompt])
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **pixels}


def _process(processor: Any, placeholder: int, images: Sequence[Any]) -> tuple[list[list[int]], dict[str, Tensor]]:
    """Return the tokens that stand for each image, and the pixels of all.

    The processor gets only placeholders, with an EOS between them. It would take users' text for control tokens.
    """
    tokenizer = processor.tokenizer
    separator = tokenizer.eos_token or tokenizer.pad_token
    separator_id = tokenizer.convert_tokens_to_ids(separator)
    text = separator.join([tokenizer.convert_ids_to_tokens(placeholder)] * len(images))
    inputs = processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
    runs = groupby(inputs["input_ids"][0].tolist(), lambda token_id: token_id == separator_id)
    expansions = [list(run) for is_separator, run in runs if not is_separator]
    return expansions, {name: inputs[name] for name in IMAGE_INPUTS if name in inputs}
