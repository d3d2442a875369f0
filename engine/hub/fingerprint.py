"""The fingerprint that ties an adapter to the weights of the backbone that it was trained for."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, file_identity
from .checkpoint import narrowest
from .repository_files import open_tensors

logger = logging.getLogger("diffusion_lfm")

_VALUES_AT_ONCE = 1 << 20
_BYTES_AT_ONCE = 1 << 20


def fingerprint(files: list[Path], tied: bool, label: str = "") -> str:
    """Hash every value in these safetensors files, except for a second copy of a `tied` head.

    The result is the same however the weights are sharded, and also when they are widened to fp32. `label` names
    them in the disk cache.
    """
    return _hash_once(files, lambda: _hash_values(files, tied), tied, label)


def fingerprint_of_bytes(files: list[Path], label: str) -> str:
    """Hash the whole content of these files."""
    return _hash_once(files, lambda: _hash_bytes(files), "bytes", label)


def _hash_once(files: list[Path], compute: Callable[[], str], variant: object, label: str) -> str:
    """Large files' hash is kept on disk for as long as they are unchanged."""
    stored_bytes = sum(file.stat().st_size for file in files)
    if stored_bytes < MIN_CACHED_PARAMETERS * torch.bfloat16.itemsize:
        return compute()
    entry = Entry("fingerprint", label, [file_identity(file) for file in files], variant)
    digest = entry.read()
    if digest is None:
        logger.info("Reading the weights, to see whether an adapter was trained for them.")
        digest = compute()
        entry.write(digest)
    return digest


def _hash_bytes(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while piece := file.read(_BYTES_AT_ONCE):
                digest.update(piece)
    return digest.hexdigest()


def _hash_values(files: list[Path], tied: bool) -> str:
    digests = {}
    for path in files:
        with open_tensors(path) as file:
            for name in file.keys():
                if not (tied and name == "lm_head.weight"):
                    digests[name] = _hash_tensor(file.get_tensor(name))
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _hash_tensor(tensor: Tensor) -> str:
    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    for piece in tensor.flatten().split(_VALUES_AT_ONCE):
        narrowed = narrowest(piece)
        canonical = narrowed if narrowed.dtype == torch.bfloat16 else narrowed.float()
        digest.update(canonical.view(torch.uint8).numpy().data)
    return digest.hexdigest()
