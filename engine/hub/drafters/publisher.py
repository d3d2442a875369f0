"""The drafter that a backbone's own publisher made for it, which is fetched without being asked for.

A backbone is recognised by the name under which it is loaded, and a LoRA by that of its base model. The name only
selects a row of the table below, so a backbone's files can't have any other drafter fetched.
"""

import logging
import re
import warnings
from pathlib import PurePath

from huggingface_hub import is_offline_mode, try_to_load_from_cache

from ...spelling import keyword
from ..additions import Additions
from ..loading import Source
from ..repository_files import SHARD_INDEX, SINGLE_FILE
from .base import LoadedDrafter, read_drafter_config
from .context import Context
from .dspark import BlockWeights

logger = logging.getLogger("diffusion_lfm")

PUBLISHERS_DRAFTERS = {
    "LFM2.5-1.2B-Instruct": "LiquidAI/LFM2.5-1.2B-Instruct-DSpark",
    "LFM2.5-2.6B": "LiquidAI/LFM2.5-2.6B-DSpark",
    "LFM2.5-8B-A1B": "LiquidAI/LFM2.5-8B-A1B-DSpark",
    "LFM2.5-24B-A2B": "LiquidAI/LFM2.5-24B-A2B-DSpark",
    "LFM2.5-VL-3B": "LiquidAI/LFM2.5-VL-3B-DSpark",
}
"""For a model's name, the Hub id of its publisher's drafter."""

_FORMAT_WORDS = r"gguf|ud|b?f16|fp?32|fp16|i?q\d\w*|\d{5}-of-\d{5}"
"""What may follow a model's name in that of a copy. Any other word, such as "Base", makes it another model."""
_CACHED_SNAPSHOT = re.compile(r"models--[^/]+--(?P<name>[^/]+)/snapshots/[^/]+$")


def publishers_drafter(backbone_name: str) -> str | None:
    """Return the Hub id of the drafter for a backbone's Hub id, folder or GGUF file, if the table has one."""
    path = PurePath(backbone_name)
    snapshot = _CACHED_SNAPSHOT.search(path.as_posix())
    names = [snapshot["name"] if snapshot else path.name]
    if path.suffix.lower() == ".gguf":
        names.append(path.parent.name)  # Its folder or repository may have the name that the file lacks.
    for name in names:
        for model, drafter in PUBLISHERS_DRAFTERS.items():
            if re.fullmatch(rf"(liquidai[-_]+)?{re.escape(model)}([-.:]({_FORMAT_WORDS}))*", name, re.IGNORECASE):
                return drafter
    return None


class PublishersDrafter(BlockWeights):
    @classmethod
    def by_default(cls, additions: Additions) -> LoadedDrafter | None:
        backbone = additions.backbone
        name = publishers_drafter(backbone.base.name) if backbone else None
        if backbone is None or name is None:
            return None
        repository = Source.at(name, None, additions.hub)
        if _will_download(repository):
            alternative = keyword("drafter", "context")
            logger.warning("Downloading %s, the publisher's drafter for this model. %s skips it.", name, alternative)
        try:
            config = read_drafter_config(repository)
            if not cls.recognises(config):
                raise ValueError(f"The drafter {name} has a layout that this release can't read.")
            return cls.load(repository, config, backbone)
        except (OSError, ValueError) as error:  # Nobody asked for this drafter, so it must not stop the loading.
            cause = " ".join(str(error).split())
            warnings.warn(f"The context drafts, as the publisher's drafter can't be used. {cause}", stacklevel=4)
            return Context()


def _will_download(repository: Source) -> bool:
    hub = repository.hub
    if is_offline_mode() or hub.get("local_files_only"):
        return False
    cached = (
        try_to_load_from_cache(repository.name, file, hub.get("cache_dir")) for file in (SINGLE_FILE, SHARD_INDEX)
    )
    return bool(hub.get("force_download")) or not any(isinstance(path, str) for path in cached)
