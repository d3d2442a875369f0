"""Reading and writing diffusion.safetensors, which holds what Diffusion LFM adds to a backbone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ..files import write_bytes
from ..model.architecture import attention_layers
from ..model.denoiser import Denoiser, DenoiserShape
from ..model.precision import holds_exactly
from .eight_bits import from_bytes, to_bytes
from .formats import BYTES_VERSION, FORMAT_VERSION, check_format
from .repository_files import open_tensors

WEIGHTS_NAME = "diffusion.safetensors"


@dataclass(frozen=True)
class Weights:
    """The content of diffusion.safetensors: an adapter's denoiser, or a merged checkpoint's mask embedding.

    An adapter's metadata has its backbone's `base_fingerprint`, and its training `recipe` as JSON.
    """

    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    @property
    def is_merged(self) -> bool:
        return self.tensors.keys() == {"mask_embedding"}

    def mask_embedding(self, hidden_size: int) -> Tensor:
        """Return a merged checkpoint's mask embedding, which must be the file's only tensor."""
        check_shapes(WEIGHTS_NAME, self.tensors, {"mask_embedding": (hidden_size,)})
        return self.tensors["mask_embedding"]

    def denoiser(self, facts: dict[str, Any], base_config: Any) -> Denoiser:
        """Build an adapter's denoiser. `facts` is config.json's `denoiser` entry, which the tensors must fit."""
        try:
            denoiser = _empty_denoiser(DenoiserShape(**facts), base_config)
        except (TypeError, ValueError, RuntimeError) as error:
            raise OSError(f"config.json's denoiser does not fit the backbone ({error}). Restore it.") from error
        expected = {name: tuple(tensor.shape) for name, tensor in denoiser.state_dict().items()}
        check_shapes(WEIGHTS_NAME, self.tensors, expected)
        denoiser.load_state_dict(self.tensors, assign=True)  # Assigning keeps the stored dtypes.
        if denoiser.vocabulary.min() < 0 or denoiser.vocabulary.max() >= base_config.vocab_size:
            raise OSError(f"{WEIGHTS_NAME}'s vocabulary has ids that the backbone lacks. Download it again.")
        return denoiser


def _empty_denoiser(shape: DenoiserShape, base_config: Any) -> Denoiser:
    """Build a denoiser that has no weights yet, if the backbone has the layers that it reads."""
    if not all(0 < depth < base_config.num_hidden_layers for depth in shape.taps):
        raise ValueError(f"taps={shape.taps} must be from 1 to {base_config.num_hidden_layers - 1}")
    if not set(shape.layers) <= attention_layers(base_config).keys():
        raise ValueError(f"layers={shape.layers} must be among its attention layers")
    with torch.device("meta"):
        return Denoiser(shape, base_config)


def check_shapes(what: str, tensors: dict[str, Tensor], expected: dict[str, tuple[int, ...]]) -> None:
    """Refuse `tensors` unless they have exactly the expected names and shapes. `what` names them in the error."""
    for name in sorted(expected.keys() | tensors.keys()):
        stored_shape = tuple(tensors[name].shape) if name in tensors else "missing"
        expected_shape = expected.get(name, "absent")
        if stored_shape != expected_shape:
            raise OSError(
                f"{what} has the wrong shape: {name} is {stored_shape}, and should be {expected_shape} for this config "
                "and backbone. Use the file that was saved with them."
            )


def read_weights(path: Path) -> Weights:
    with open_tensors(path) as file:
        # The tensors are copied, so that the file can be replaced or deleted while the model lives.
        stored = {name: file.get_tensor(name).clone() for name in file.keys()}
        metadata = file.metadata() or {}
    check_format(metadata.get("format_version", FORMAT_VERSION), str(path), BYTES_VERSION)
    tensors = from_bytes(stored)
    if "mask_embedding" not in tensors:
        raise OSError(f"{path} has no mask_embedding. Use a file that `diffusion-lfm train` or save_pretrained wrote.")
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise OSError(f"{path} has non-finite values in {name}. Download it again, or train with a lower rate.")
    return Weights(tensors, metadata)


def write_weights(path: Path, weights: Weights) -> None:
    """Store each tensor in the fewest bits that keep its values, under the oldest format version that allows it."""
    tensors = {name: narrowest(tensor.detach().cpu()).contiguous() for name, tensor in weights.tensors.items()}
    stored = to_bytes(tensors)
    version = FORMAT_VERSION if stored.keys() == tensors.keys() else BYTES_VERSION
    write_bytes(path, save(stored, {**weights.metadata, "format": "pt", "format_version": str(version)}))


def narrowest(tensor: Tensor) -> Tensor:
    """Return the same values in bf16 if that holds them exactly, and otherwise the tensor itself."""
    return tensor.bfloat16() if tensor.is_floating_point() and holds_exactly(tensor, torch.bfloat16) else tensor
