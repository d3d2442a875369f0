"""diffusion.safetensors, and the fingerprint that ties an adapter to its backbone's weights."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers.utils import cached_file

from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, file_identity
from ..files import write_bytes
from ..model.architecture import attention_layers
from ..model.denoiser import Denoiser, DenoiserShape
from ..model.precision import holds_exactly
from .eight_bits import from_bytes, to_bytes
from .formats import BYTES_VERSION, FORMAT_VERSION, check_format

WEIGHTS_NAME = "diffusion.safetensors"
_PIECE = 1 << 20  # elements hashed at a time


@dataclass(frozen=True)
class Weights:
    """The file's content. An adapter's metadata has `base_fingerprint`, and its training `recipe` as JSON."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    @property
    def is_merged(self) -> bool:
        return self.tensors.keys() == {"mask_embedding"}

    def mask_embedding(self, hidden_size: int) -> Tensor:
        """All that a merged checkpoint's file holds."""
        check_shapes(WEIGHTS_NAME, self.tensors, {"mask_embedding": (hidden_size,)})
        return self.tensors["mask_embedding"]

    def denoiser(self, facts: dict[str, Any], base_config: Any) -> Denoiser:
        """An adapter's, given config.json's `denoiser` entry. They must fit each other and the backbone."""
        try:
            shape = DenoiserShape(**facts)
            if not all(0 < depth < base_config.num_hidden_layers for depth in shape.taps):
                raise ValueError(f"taps={shape.taps} must be from 1 to {base_config.num_hidden_layers - 1}")
            if not set(shape.layers) <= attention_layers(base_config).keys():
                raise ValueError(f"layers={shape.layers} must be among its attention layers")
            with torch.device("meta"):
                denoiser = Denoiser(shape, base_config)
        except (TypeError, ValueError, RuntimeError) as error:
            raise OSError(f"config.json's denoiser does not fit the backbone ({error}). Restore it.") from error
        check_shapes(
            WEIGHTS_NAME, self.tensors, {name: tuple(one.shape) for name, one in denoiser.state_dict().items()}
        )
        denoiser.load_state_dict(self.tensors, assign=True)  # in the dtype that they are stored in
        if denoiser.vocabulary.min() < 0 or denoiser.vocabulary.max() >= base_config.vocab_size:
            raise OSError(f"{WEIGHTS_NAME}'s vocabulary has ids that the backbone lacks. Download it again.")
        return denoiser


def check_shapes(what: str, tensors: dict[str, Tensor], expected: dict[str, tuple[int, ...]]) -> None:
    for name in sorted(expected.keys() | tensors.keys()):
        found = tuple(tensors[name].shape) if name in tensors else "missing"
        if found != (wanted := expected.get(name, "absent")):
            raise OSError(
                f"{what} has the wrong shape: {name} is {found}, and should be {wanted} for this config "
                "and backbone. Use the file that was saved with them."
            )


def find_file(repository: str, name: str, hub: dict[str, Any]) -> Path | None:
    """A file of a folder or a Hub repository, if it has one."""
    if Path(repository).is_dir():
        path = Path(repository, hub.get("subfolder") or "", name)
        return path if path.is_file() else None
    found = cached_file(repository, name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(found) if found else None


def read_weights(path: Path) -> Weights:
    with path.open("rb") as file:
        if file.read(24).startswith(b"version https://git-lfs"):
            raise OSError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in that folder.")
    try:
        with safe_open(path, "pt") as file:
            # Copies, so that the file can be replaced or deleted while the model lives.
            tensors, metadata = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}
    except SafetensorError as error:
        raise OSError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from error
    check_format(metadata.get("format_version", FORMAT_VERSION), str(path), BYTES_VERSION)
    weights = Weights(from_bytes(tensors), metadata)
    if "mask_embedding" not in weights.tensors:
        raise OSError(f"{path} has no mask_embedding. Use a file that `diffusion-lfm train` or save_pretrained wrote.")
    for name, tensor in weights.tensors.items():
        if not tensor.isfinite().all():
            raise OSError(f"{path} has non-finite values in {name}. Download it again, or train with a lower rate.")
    return weights


def write_weights(path: Path, weights: Weights) -> None:
    tensors = {name: narrowest(tensor.detach().cpu()).contiguous() for name, tensor in weights.tensors.items()}
    stored = to_bytes(tensors)
    version = FORMAT_VERSION if stored.keys() == tensors.keys() else BYTES_VERSION
    write_bytes(path, save(stored, {**weights.metadata, "format": "pt", "format_version": str(version)}))


def narrowest(tensor: Tensor) -> Tensor:
    """The same values, in bf16 if that holds them exactly."""
    return tensor.bfloat16() if tensor.is_floating_point() and holds_exactly(tensor, torch.bfloat16) else tensor


def weight_files(repository: str, hub: dict[str, Any]) -> list[Path]:
    names = ["model.safetensors"]
    if not find_file(repository, names[0], hub) and (index := find_file(repository, f"{names[0]}.index.json", hub)):
        names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    files = [find_file(repository, name, hub) for name in names]
    if None in files:
        raise OSError(f"{names[files.index(None)]} is missing. Only safetensors are read: pickles can run code")
    return [file for file in files if file]


def fingerprint(files: list[Path], tied: bool) -> str:
    """A hash of every stored value. It is the same however the weights are sharded, or widened to fp32."""
    if sum(file.stat().st_size for file in files) < 2 * MIN_CACHED_PARAMETERS:
        return _hash_values(files, tied)
    entry = Entry("fingerprint", str(files[0].parent), [file_identity(file) for file in files], tied)
    if (found := entry.read()) is None:
        entry.write(found := _hash_values(files, tied))
    return found


def _hash_values(files: list[Path], tied: bool) -> str:
    digests = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():
                if not (tied and name == "lm_head.weight"):
                    tensor = file.get_tensor(name)
                    digest = hashlib.sha256(str(list(tensor.shape)).encode())
                    for piece in tensor.flatten().split(_PIECE):
                        piece = narrowest(piece)
                        canonical = piece if piece.dtype == torch.bfloat16 else piece.float()
                        digest.update(canonical.view(torch.uint8).numpy().data)
                    digests[name] = digest.hexdigest()
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
