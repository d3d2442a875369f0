"""SmolVLM, whose model type is idefics3, and SmolVLM2: square tiles of one size, in front of a Llama."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .base import Tile, VisionFamily, register_vision


def _tiles(config: Any, pixel_values: Tensor, pixel_attention_mask: Tensor | None = None) -> Iterator[Tile]:
    """`pixel_values` has the shape [prompts, tiles, channels, height, width]. A tile of zeros is padding."""
    _, _, _, height, width = pixel_values.shape
    patch_size = config.vision_config.patch_size
    token_count = (height // patch_size) * (width // patch_size) // config.scale_factor**2
    is_real = pixel_values.flatten(2).any(dim=2)
    for prompt_index, tile_index in is_real.nonzero().tolist():
        inputs = {"pixel_values": pixel_values[prompt_index, tile_index][None, None]}
        if pixel_attention_mask is not None:
            inputs["pixel_attention_mask"] = pixel_attention_mask[prompt_index, tile_index][None, None].bool()
        yield Tile(inputs, token_count, prompt_index)


register_vision(
    VisionFamily(
        model_types=("idefics3", "smolvlm"),
        language_model="text_model",
        inputs=("pixel_values", "pixel_attention_mask"),
        tiles=_tiles,
    )
)
