"""LFM2-VL: tiles of varying shapes, in front of an LFM2."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .base import Tile, VisionFamily, register_vision


def _tiles(config: Any, pixel_values: Tensor, spatial_shapes: Tensor, pixel_attention_mask: Tensor) -> Iterator[Tile]:
    """`pixel_values` has the shape [tiles, patches, values]. A tile's padding is cut off, as no patch attends to it."""
    for patches, grid, mask in zip(pixel_values, spatial_shapes, pixel_attention_mask, strict=True):
        patch_count = int(grid.prod())
        inputs = {
            "pixel_values": patches[None, :patch_count],
            "spatial_shapes": grid[None],
            "pixel_attention_mask": mask[None, :patch_count],
        }
        yield Tile(inputs, token_count=int((grid // config.downsample_factor).prod()))


register_vision(
    VisionFamily(
        model_types=("lfm2_vl",),
        language_model="language_model",
        inputs=("pixel_values", "pixel_attention_mask", "spatial_shapes"),
        tiles=_tiles,
    )
)
