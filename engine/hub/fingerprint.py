"""The fingerprint that ties an adapter to the weights of the backbone that it was trained for."""

import hashlib
import json
from pathlib import Path

import torch
from torch import Tensor

from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, file_identity
from .checkpoint import narrowest
from .repository_files import open_tensors

_VALUES_AT_ONCE = 1 << 20


def fingerprint(files: list[Path], tied: bool) -> str:
    """Hash every value in these safetensors files, except for a second copy of a `tied` head.

    The result is the same however the weights are sharded, and also when they are widened to fp32.
    """
    stored_bytes = sum(file.stat().st_size for file in files)
    if stored_bytes < MIN_CACHED_PARAMETERS * torch.bfloat16.itemsize:
        return _hash_values(files, tied)
    entry = Entry("fingerprint", str(files[0].parent), [file_identity(file) for file in files], tied)
    digest = entry.read()
    if digest is None:
        digest = _hash_values(files, tied)
        entry.write(digest)
    return digest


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
