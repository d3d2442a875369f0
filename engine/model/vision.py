"""Images in a prompt. The backbone's vision encoder turns them into embeddings, which replace their placeholders."""

import copy
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..architectures.base import Tile
from ..architectures.registry import IMAGE_INPUTS as IMAGE_INPUTS
from ..architectures.registry import find_vision_family, language_model
from ..spelling import keyword
from .batch import name_embeddings

MEMO_BYTES = 256 << 20
"""The most bytes of embeddings that are kept for images that may come again, in all scopes together."""


def no_vision_encoder() -> ValueError:
    return ValueError(
        f"The backbone reads no images. Give {keyword('base_model')} an LFM2-VL, LFM3-VL or SmolVLM model."
    )


def is_vision_model(config: Any) -> bool:
    return find_vision_family(config) is not None


def with_language(model: Any, causal_model: Any | None) -> Any:
    """A copy of a vision model in fp32, with `causal_model` as its language model, or with none."""
    replacements = {  # deepcopy takes these for copies that it has already made
        id(language_model(model)): causal_model.base_model if causal_model else None,
        id(model.lm_head): causal_model.lm_head if causal_model else None,
    }
    return copy.deepcopy(model, replacements).float()


@dataclass(frozen=True)
class EncodedPrompts:
    """Prompts in which each placeholder has become the name of an embedding."""

    tokens: list[list[int]]
    embeddings: dict[int, Tensor]
    tower_runs: int = 0  # how many tiles the vision encoder read, because they were not remembered
    tower_seconds: float = 0.0


class _EncodedTile(NamedTuple):
    names: list[int]
    embeddings: Tensor  # [tokens, hidden]


class Vision:
    """A vision model's encoder, and a memo of the tiles that it has read lately. It is valid while the weights stay."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.placeholder = model.config.image_token_id
        self._memo: OrderedDict[tuple[Hashable, bytes], _EncodedTile] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def read(self, prompts: list[list[int]], inputs: Mapping[str, Any], scope: Hashable = None) -> EncodedPrompts:
        """Encode the images of a processor's `inputs`, and put their embeddings' names into the prompts.

        A tile is remembered only within its `scope`, so that the time taken tells nothing of another client's images.
        Tiles are read one by one, so that an image's embeddings never depend on the others in its batch.
        """
        started = time.perf_counter()
        tiles = self._cut_into_tiles(inputs)
        self._check_placeholders(prompts, tiles)
        encoder_runs = 0
        names: list[int] = []
        embeddings: dict[int, Tensor] = {}
        for tile in tiles:
            key = (scope, _digest(tile))
            with self._lock:
                encoded = self._memo.get(key)
                if encoded is None:
                    encoded = self._encode(tile)
                    encoder_runs += 1
                self._remember(key, encoded)
            names += encoded.names
            embeddings.update(zip(encoded.names, encoded.embeddings, strict=True))
        unused = iter(names)
        tokens = [[next(unused) if token == self.placeholder else token for token in prompt] for prompt in prompts]
        return EncodedPrompts(tokens, embeddings, encoder_runs, time.perf_counter() - started)

    def _cut_into_tiles(self, inputs: Mapping[str, Any]) -> list[Tile]:
        config = self.model.config
        family = find_vision_family(config)
        if family is None:
            raise no_vision_encoder()
        try:
            tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
            return list(family.tiles(config, **tensors)) if tensors else []
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"The image inputs ({', '.join(inputs)}) are not as {config.model_type}'s processor makes them "
                f"({error}). Pass all that it returns: model.generate(**inputs)."
            ) from error

    def _check_placeholders(self, prompts: list[list[int]], tiles: list[Tile]) -> None:
        placeholder_counts = [prompt.count(self.placeholder) for prompt in prompts]
        if not _fill_exactly(tiles, placeholder_counts):
            raise ValueError(
                f"The images don't match their placeholders (the id {self.placeholder}): the prompts have "
                f"{placeholder_counts} of those, and the {len(tiles)} images or tiles fill "
                f"{sum(tile.token_count for tile in tiles)}. Give one image for each in the text, and pass all that "
                "the processor returns, untruncated."
            )

    def _remember(self, key: tuple[Hashable, bytes], encoded: _EncodedTile) -> None:
        self._memo[key] = encoded
        self._memo.move_to_end(key)
        while sum(entry.embeddings.nbytes for entry in self._memo.values()) > MEMO_BYTES:
            self._memo.popitem(last=False)

    @cached_property
    def _encoder(self) -> Any:
        """The model whose vision encoder runs. On a CPU it is a copy in fp32, in which the native engine computes."""
        model = self.model
        is_dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())
        can_copy = not is_dispatched and not getattr(model, "is_quantized", False)
        if can_copy and model.device.type == "cpu" and model.dtype in (torch.bfloat16, torch.float16):
            return with_language(model, None)
        return model

    @torch.no_grad()
    def _encode(self, tile: Tile) -> _EncodedTile:
        encoder = self._encoder
        inputs = {name: tensor.to(encoder.device) for name, tensor in tile.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(encoder.dtype)
        (embeddings,) = encoder.base_model.get_image_features(**inputs, return_dict=True).pooler_output
        if not embeddings.isfinite().all():
            raise ValueError(
                f"An image's embeddings are not finite. Check pixel_values, or load with {keyword('dtype', 'float32')}."
            )
        names, _ = name_embeddings(embeddings)
        return _EncodedTile(names, embeddings)


def _digest(tile: Tile) -> bytes:
    digest = hashlib.sha256()
    for tensor in tile.inputs.values():
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


def _fill_exactly(tiles: list[Tile], placeholder_counts: list[int]) -> bool:
    """Whether the tiles, in their order, fill each prompt's placeholders, with no tile left over or in two prompts."""
    remaining = iter(tiles)
    for prompt_index, unfilled in enumerate(placeholder_counts):
        while unfilled > 0:
            tile = next(remaining, None)
            if tile is None or tile.prompt_index not in (None, prompt_index):
                return False
            unfilled -= tile.token_count
        if unfilled < 0:
            return False
    return next(remaining, None) is None
