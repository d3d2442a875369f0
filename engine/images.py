"""Reading a picture file so that the model sees what a viewer would show."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from .extras import require

MAX_PIXELS = 64_000_000
MAX_ASPECT = 200
"""How many times longer one side may be than the other."""
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

# A colour profile's header names the colours that it describes. These are Pillow's modes for those names.
_PROFILE_SPACE = slice(16, 20)
_PROFILE_MODES = {b"CMYK": "CMYK", b"GRAY": "L", b"RGB ": "RGB"}
# The mode of an image's colours without its transparency. For all other modes it is RGB.
_COLOUR_MODES = {"CMYK": "CMYK", "L": "L", "LA": "L"}


def read_image(source: str | os.PathLike[str] | bytes, name: str | None = None) -> Any:
    """The first frame of a picture file, as a Pillow image that is upright, in sRGB and laid over white.

    `source` is the file's path or its content. Errors call it `name`.
    """
    if isinstance(source, bytes):
        return _read(io.BytesIO(source), name or "The image")
    with Path(source).open("rb") as file:
        return _read(file, name or f"The image {source}")


def _read(file: IO[bytes], name: str) -> Any:
    pil = require("PIL.Image", "vision")
    with _explained(name), warnings.catch_warnings():
        warnings.simplefilter("ignore", pil.DecompressionBombWarning)  # our own limit is lower
        image = pil.open(file, formats=FORMATS)  # this reads only the header
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    with _explained(name):
        image.load()
        image = _as_it_looks(image)
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(f"{name} has one side over {MAX_ASPECT} times the other, which is the limit. Crop it.")
    return image


def _too_large(name: str) -> ValueError:
    return ValueError(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn Pillow's errors into ones that name the image and the cure."""
    pil = require("PIL.Image", "vision")
    try:
        yield
    except pil.DecompressionBombError as error:
        raise _too_large(name) from error
    except pil.UnidentifiedImageError as error:
        raise ValueError(f"{name} is not in one of the formats {', '.join(FORMATS)}. Convert it.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ValueError(f"{name} is cut short or damaged ({error}). Save or copy it again.") from error


def _as_it_looks(image: Any) -> Any:
    pil = require("PIL.Image", "vision")
    image = require("PIL.ImageOps", "vision").exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # this is grey in 16 bits, which Pillow's conversion would clip to white
        image = pil.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if profile:
        image = _to_srgb(image, profile)
    page = pil.new("RGB", image.size, "white")
    page.paste(image.convert("RGBA" if alpha else "RGB"), mask=alpha)
    return page


def _to_srgb(image: Any, profile: bytes) -> Any:
    """Apply a colour profile. One that describes other colours than the image has is ignored, as viewers do."""
    mode = _COLOUR_MODES.get(image.mode, "RGB")
    if _PROFILE_MODES.get(profile[_PROFILE_SPACE]) != mode:
        return image
    cms = require("PIL.ImageCms", "vision")
    source = cms.ImageCmsProfile(io.BytesIO(profile))
    target = cms.ImageCmsProfile(cms.createProfile("sRGB"))
    return cms.ImageCmsTransform(source, target, mode, "RGB").apply(image.convert(mode))
