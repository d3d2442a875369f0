"""Decodes a request's images. They come in its body, so the server fetches nothing and opens no file."""

import binascii
from collections.abc import Sequence
from typing import Any

from ...engine.images import MAX_PIXELS, read_image
from .request import Image

MAX_IMAGES = 8


def read_pictures(images: Sequence[Image]) -> list[Any]:
    """The images as PIL's, within the limits for one request."""
    if len(images) > MAX_IMAGES:
        raise ValueError(f"There are {len(images)} images, and the limit is {MAX_IMAGES}. Send fewer.")
    pictures = []
    for number, image in enumerate(images, 1):
        try:
            content = binascii.a2b_base64(image.base64)
        except ValueError as error:
            raise ValueError(f"Image {number} is not valid base64 ({error}). Encode it again.") from error
        pictures.append(read_image(content, f"Image {number}"))
        if sum(picture.width * picture.height for picture in pictures) > MAX_PIXELS:
            raise ValueError(f"The images together are over the limit of {MAX_PIXELS:,} pixels. Scale them down.")
    return pictures
