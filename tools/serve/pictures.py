"""Decodes a request's images. They come in its body, so the server fetches nothing and opens no file."""

import binascii
import io
import warnings
from collections.abc import Sequence
from typing import Any

from ...engine.extras import require
from ...engine.images import FORMATS, MAX_PIXELS, read_image
from .memory import Reservation, bytes_to_decode
from .request import Image

MAX_IMAGES = 8


def read_pictures(images: Sequence[Image], reservation: Reservation) -> list[Any]:
    """The images as Pillow's. A small file can hold many pixels, so their memory is reserved before any is decoded."""
    if len(images) > MAX_IMAGES:
        raise ValueError(f"There are {len(images)} images, and the limit is {MAX_IMAGES}. Send fewer.")
    files = {f"Image {number}": _file_of(image, number) for number, image in enumerate(images, 1)}
    pixels = sum(map(_count_pixels, files.values()))
    if pixels > MAX_PIXELS:
        raise ValueError(f"The images together are over the limit of {MAX_PIXELS:,} pixels. Scale them down.")
    reservation.resize(reservation.size + bytes_to_decode(pixels))
    return [read_image(file, name) for name, file in files.items()]


def _file_of(image: Image, number: int) -> bytes:
    try:
        return binascii.a2b_base64(image.base64)
    except ValueError as error:
        raise ValueError(f"Image {number} is not valid base64 ({error}). Encode it again.") from error


def _count_pixels(file: bytes) -> int:
    """Read only the header. A file without a usable one counts as empty, and `read_image` then says what is wrong."""
    pil = require("PIL.Image", "vision")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pil.DecompressionBombWarning)  # Our own limit is lower.
            header = pil.open(io.BytesIO(file), formats=FORMATS)
    except (OSError, SyntaxError, ValueError, EOFError, pil.DecompressionBombError):
        return 0
    return header.width * header.height
