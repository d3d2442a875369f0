"""Images in a prompt: the backbone's own tower turns them into embeddings, which take their placeholders' places."""

import copy
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .architecture import language_model
from .batch import name_embeddings

MEMO_BYTES = 256 << 20
"""Of embeddings that are kept for images that may come again."""


class Tile(NamedTuple):
    """What the tower reads at once: an image, or one of the pieces that the processor has cut it into."""

    inputs: dict[str, Tensor]  # for `get_image_features`
    tokens: int
    row: int | None = None  # of the batch, where the processor says so

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in self.inputs.values():
            digest.update(f"{tensor.dtype}{tensor.shape}".encode())
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.digest()


def _smolvlm(config: Any, pixel_values: Tensor, pixel_attention_mask: Tensor | None = None) -> Iterator[Tile]:
    """pixel_values: [batch, tiles, channels, height, width], in which tiles of zeros are padding."""
    (_, _, _, height, width), patch = pixel_values.shape, config.vision_config.patch_size
    for row, at in pixel_values.flatten(2).any(dim=2).nonzero().tolist():
        inputs = {"pixel_values": pixel_values[row, at][None, None]}
        if pixel_attention_mask is not None:
            inputs["pixel_attention_mask"] = pixel_attention_mask[row, at][None, None].bool()
        yield Tile(inputs, (height // patch) * (width // patch) // config.scale_factor**2, row)


def _lfm2(config: Any, pixel_values: Tensor, spatial_shapes: Tensor, pixel_attention_mask: Tensor) -> Iterator[Tile]:
    """pixel_values: [tiles, patches, values]. A tile's padding is left off, as no patch attends to it."""
    for pixels, shape, mask in zip(pixel_values, spatial_shapes, pixel_attention_mask, strict=True):
        count = int(shape.prod())
        inputs = {"pixel_values": pixels[:count], "spatial_shapes": shape, "pixel_attention_mask": mask[:count]}
        yield Tile({name: one[None] for name, one in inputs.items()}, int((shape // config.downsample_factor).prod()))


def _lfm3(config: Any, pixel_values: Tensor, image_grid_thw: Tensor) -> Iterator[Tile]:
    """pixel_values: [patches of all images, values]."""
    for pixels, grid in zip(pixel_values.split(image_grid_thw.prod(dim=1).tolist()), image_grid_thw, strict=True):
        inputs = {"pixel_values": pixels, "image_grid_thw": grid[None]}
        yield Tile(inputs, len(pixels) // config.vision_config.spatial_merge_size**2)


FAMILIES: dict[str, Callable[..., Iterator[Tile]]] = {
    "lfm2_vl": _lfm2,
    "lfm3_vl": _lfm3,
    "idefics3": _smolvlm,
    "smolvlm": _smolvlm,
}
IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "spatial_shapes", "image_grid_thw")
NO_VISION_ENCODER = (
    "The backbone reads no images. Give base_model= (--base-model) an LFM2-VL, LFM3-VL or SmolVLM model."
)


def is_vision_model(config: Any) -> bool:
    return config.model_type in FAMILIES


def with_language(model: Any, causal_model: Any | None) -> Any:
    """A copy of a vision model in fp32, around another language model or none."""
    decoder, head = (causal_model.base_model, causal_model.lm_head) if causal_model else (None, None)
    return copy.deepcopy(model, {id(language_model(model)): decoder, id(model.lm_head): head}).float()


@dataclass(frozen=True)
class EncodedPrompts:
    """Prompts in which each placeholder has become the name of an embedding."""

    tokens: list[list[int]]
    embeddings: dict[int, Tensor]
    tower_runs: int = 0  # tiles that were not remembered
    tower_seconds: float = 0.0


class Vision:
    """A vision model's tower, and what it has lately made. It is valid for as long as the weights stay."""

    def __init__(self, model: Any) -> None:
        self.model, self.placeholder = model, model.config.image_token_id
        self._memo: OrderedDict[bytes, tuple[list[int], Tensor]] = OrderedDict()  # the longest unused comes first
        self._lock = threading.Lock()

    @cached_property
    def _tower(self) -> Any:
        """On a CPU it computes in fp32, as the native engine does."""
        model = self.model
        plain = not getattr(model, "is_quantized", False) and not any(hasattr(m, "_hf_hook") for m in model.modules())
        widened = plain and model.device.type == "cpu" and model.dtype in (torch.bfloat16, torch.float16)
        return with_language(model, None) if widened else model

    def _tiles(self, prompts: list[list[int]], inputs: Mapping[str, Any]) -> list[Tile]:
        """The processor's `inputs` in the order of their placeholders, which they must fill exactly."""
        config = self.model.config
        try:
            tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
            tiles = list(FAMILIES[config.model_type](config, **tensors)) if tensors else []
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"The image inputs ({', '.join(inputs)}) are not as {config.model_type}'s processor makes them "
                f"({error}). Pass all that it returns: model.generate(**inputs)."
            ) from error
        wanted, made = [prompt.count(self.placeholder) for prompt in prompts], [tile.tokens for tile in tiles]
        ends = list(accumulate(wanted))
        whole = ends[-1] == sum(made) and set(ends) <= {0, *accumulate(made)}  # no tile lies in two rows
        if not whole or any(
            tile.row not in (None, sum(end < until for end in ends))
            for tile, until in zip(tiles, accumulate(made), strict=True)
        ):
            raise ValueError(
                f"The images don't match their placeholders (the id {self.placeholder}): the prompts have {wanted} "
                f"of those, and the {len(tiles)} images or tiles fill {sum(made)}. Give one image for each in the "
                "text, and pass all that the processor returns, untruncated."
            )
        return tiles

    def read(self, prompts: list[list[int]], inputs: Mapping[str, Any]) -> EncodedPrompts:
        """Tiles are read one by one, so that an image's embeddings never depend on the others in its batch."""
        started, runs, names = time.perf_counter(), 0, []
        embeddings: dict[int, Tensor] = {}
        for tile in self._tiles(prompts, inputs):
            with self._lock:
                if (key := tile.digest()) not in self._memo:
                    self._memo[key], runs = self._run(tile), runs + 1
                self._memo.move_to_end(key)
                own, rows = self._memo[key]
                while sum(held.nbytes for _, held in self._memo.values()) > MEMO_BYTES:
                    self._memo.popitem(last=False)
            names += own
            embeddings.update(zip(own, rows, strict=True))
        unused = iter(names)
        tokens = [[next(unused) if token == self.placeholder else token for token in prompt] for prompt in prompts]
        return EncodedPrompts(tokens, embeddings, runs, time.perf_counter() - started)

    @torch.no_grad()
    def _run(self, tile: Tile) -> tuple[list[int], Tensor]:
        tower = self._tower
        inputs = {name: one.to(tower.device) for name, one in tile.inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(tower.dtype)
        (rows,) = tower.base_model.get_image_features(**inputs, return_dict=True).pooler_output
        if not rows.isfinite().all():
            raise ValueError("An image's embeddings are not finite. Check pixel_values, or load with dtype='float32'.")
        return name_embeddings(rows)[0], rows
