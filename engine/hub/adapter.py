"""`drafter=` as a Diffusion LFM repository, whose adapter drafts for any backbone of its shape."""

import json
from typing import Any

from torch import nn

from ..model.denoiser import Denoiser
from .checkpoint import WEIGHTS_NAME, find_file, read_weights
from .dspark import BlockWeights, load_drafter
from .formats import FORMAT_VERSION, check_format
from .loading import Source
from .shipped_adapters import ShippedAdapters


class BorrowedAdapter(nn.Module):
    """`at_home` if it was trained for the backbone that it now drafts for."""

    def __init__(self, denoiser: Denoiser, length: int, at_home: bool) -> None:
        super().__init__()
        self.denoiser, self.length, self.at_home = denoiser, length, at_home


def load_named_drafter(place: Source, backbone: Source) -> BlockWeights | BorrowedAdapter:
    """A Diffusion LFM repository's adapter, or a DFlash or DSpark drafter. The repository's code is not fetched."""
    base_config = backbone.config()
    try:
        file = find_file(place.name, "config.json", place.hub)
        facts = dict(json.loads(file.read_bytes())) if file else {}
    except (OSError, TypeError, ValueError) as error:
        raise OSError(
            f"The drafter {place.name} can't be downloaded or read ({type(error).__name__}: {error}). "
            "Give the Hub id or folder of a whole Diffusion LFM, DFlash or DSpark repository."
        ) from error
    if facts.get("model_type") != "diffusion_lfm":
        return load_drafter(place.name, place.hub, base_config)
    return _borrow(place, facts, backbone, base_config)


def _borrow(place: Source, facts: dict[str, Any], backbone: Source, base_config: Any) -> BorrowedAdapter:
    check_format(facts.get("format_version", FORMAT_VERSION), f"The drafter {place.name}")
    if facts.get("denoiser") is None:
        raise ValueError(f"The drafter {place.name} is a merged checkpoint, and has no adapter. Give one that has.")
    shelved = ShippedAdapters.of(place.name, place.hub).find(
        "base_hidden_size", lambda size: size == base_config.hidden_size
    )
    facts = facts | shelved[0] if shelved else facts
    file, length = shelved[1] if shelved else find_file(place.name, WEIGHTS_NAME, place.hub), facts.get("block_size")
    if file is None or type(length) is not int or length < 1:
        raise OSError(f"The drafter {place.name} lacks {WEIGHTS_NAME} or a valid block_size. Download it again.")
    weights = read_weights(file)
    try:
        denoiser = weights.denoiser(facts["denoiser"], base_config)
    except OSError as error:
        raise ValueError(
            f"The drafter {place.name} does not fit this backbone's shape. Give base_model= "
            f"{facts.get('base_model_name_or_path')}, or a fine-tune or a GGUF file of it."
        ) from error
    return BorrowedAdapter(denoiser, length, backbone.has_fingerprint(weights.metadata.get("base_fingerprint", "")))
