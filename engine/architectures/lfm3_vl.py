"""LFM3-VL: each image is one tile, in front of an LFM3."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .base import Tile, VisionFamily, register_vision


def _tiles(config: Any, pixel_values: Tensor, image_grid_thw: Tensor) -> Iterator[Tile]:
    """`pixel_values` has the shape [patches, values], and holds the patches of one image after another."""
    patch_counts = image_grid_thw.prod(dim=1).tolist()
    for patches, grid in zip(pixel_values.split(patch_counts), image_grid_thw, strict=True):
        inputs = {"pixel_values": patches, "image_grid_thw": grid[None]}
        yield Tile(inputs, token_count=len(patches) // config.vision_config.spatial_merge_size**2)


register_vision(
    VisionFamily(
        model_types=("lfm3_vl",),
        language_model="language_model",
        inputs=("pixel_values", "image_grid_thw"),
        tiles=_tiles,
    )
)
