"""`quantize=`: rounding a backbone's matrices to 8 or 4 bits, one at a time, and keeping the result on disk.

8 bits need no more than a good scale for each block. For 4 bits, a plainly rounded model first writes some text. The
inputs that turn out to be large there are scaled down and their weights up, and errors in those weights count more.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..architectures.registry import language_model
from ..backends.native.build import NO_COMPILER, compiler, kernels
from ..backends.native.kernels import own_the_cores
from ..backends.native.rounding import round_matrix
from ..checks import choice
from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, remove
from ..model import weight_formats
from ..model.description import is_supported
from ..model.memory import MappedFiles
from ..model.quantized import Blocks
from ..model.vision import is_vision_model, with_language
from ..model.weight_formats import Q8_0, WeightFormat
from .assembly import install, skeleton
from .calibration import mean_squares
from .tensor_cache import cached_tensors

PRECISIONS = tuple(weight_formats.PRECISIONS)
RECIPE = 1
"""Raise this number when a change here or in calibration should replace what is on disk."""
RESCALING = 0.25
"""A weight is multiplied by its input's importance to this power."""
IMPORTANCE_RANGE = (1e-4, 1e8)
"""An input's importance is its mean square over the median of those, kept within these bounds."""
_EMBEDDINGS = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_STORED_EXPERT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_UNCALIBRATED = "unfinished"
"""The cache's name for the plainly rounded model, which exists only while it writes the text for calibration."""


def check_quantizable(precision: Any, config: Any, on_cpu: bool) -> None:
    choice("quantize", precision, PRECISIONS)
    if not on_cpu:
        raise ValueError(
            "quantize is for the CPU's native engine. Pass device_map='cpu' (--device-map cpu), or on a GPU use "
            "transformers' quantization_config instead."
        )
    if getattr(config, "quantization_config", None):
        raise ValueError("The backbone is already quantised. Leave quantize out, or give base_model= the original.")
    if not is_supported(config.get_text_config()):
        raise ValueError(
            f"quantize does not know the {config.model_type!r} architecture, or a setting in its config.json. "
            "Leave it out."
        )
    if not compiler():
        raise ValueError(f"quantize runs on the native engine: {NO_COMPILER}.")


def quantized_copy(model: Any, precision: str, label: str = "", identity: Any = None) -> Any:
    """Quantise a backbone that is already loaded. A vision encoder is not rounded."""
    if not is_vision_model(model.config):
        return Quantizer(model.config, model.state_dict(), label, identity).model(precision)
    decoder = language_model(model)
    config = copy.deepcopy(decoder.config)
    # The vision model's own config has decided whether the head is tied, and the language model's may disagree.
    config.tie_word_embeddings = model.lm_head.weight is decoder.embed_tokens.weight
    tensors = decoder.state_dict() | {_HEAD: model.lm_head.weight}
    quantized = Quantizer(config, tensors, label, identity).model(precision)
    return with_language(model, quantized).requires_grad_(False)


class Quantizer:
    """Makes quantised models from a backbone's `tensors`, which may have the model's names or those of its files.

    The result is kept on disk if an `identity` says which files the tensors came from. `label` names it for the user.
    """

    def __init__(self, config: Any, tensors: Mapping[str, Tensor], label: str = "", identity: Any = None) -> None:
        self.config = config
        self.tensors = tensors
        self.label = label
        self.identity = identity
        self.kernels = kernels()
        self.matrices: dict[str, list[Tensor]] = {}  # Each list has a single matrix, or one for each expert.
        self.unrounded: dict[str, Tensor] = {}  # These are the small tensors, such as norms and biases.
        self._sort_tensors()

    @torch.no_grad()
    def model(self, precision: str) -> Any:
        format = weight_formats.PRECISIONS[precision]
        with own_the_cores():
            return self._build(format, self._cache_entry(precision), calibrated=format is not Q8_0)

    def _sort_tensors(self) -> None:
        """Find each tensor that the model needs, and put it among the matrices or the unrounded tensors."""
        model = skeleton(copy.deepcopy(self.config))
        for name, expected in model.state_dict().items():
            path, _, attribute = name.rpartition(".")
            if name == _HEAD and self.config.tie_word_embeddings:
                continue
            if path.endswith(".experts"):
                self._find_experts(path, attribute, expected.shape)
            elif attribute == "weight" and isinstance(model.get_submodule(path), nn.Linear | nn.Embedding):
                self.matrices[name] = [self._find(name, expected.shape)]
            else:
                self.unrounded[name] = self._find(name, expected.shape)

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        spellings = [name, name.removeprefix("model."), name.replace(".g_proj.", ".gate_proj.")]
        if name == _EMBEDDINGS and self.config.tie_word_embeddings:
            spellings.append(_HEAD)
        tensor = next((self.tensors[spelling] for spelling in spellings if spelling in self.tensors), None)
        if tensor is None or tensor.shape != shape or not tensor.is_floating_point():
            raise OSError(f"quantize finds no {name} of floats in the shape {list(shape)} in the backbone.")
        return tensor.detach()

    def _find_experts(self, path: str, attribute: str, stacked_shape: tuple[int, ...]) -> None:
        """The model stacks its experts, with their gate and up matrices joined. Files may store each one apart."""
        parts = ("gate", "up") if attribute == "gate_up_proj" else ("down",)
        experts, joined_outputs, inputs = stacked_shape
        if f"{path}.{attribute}" in self.tensors:
            stacks = self._find(f"{path}.{attribute}", stacked_shape).chunk(len(parts), dim=1)
            for part, stack in zip(parts, stacks, strict=True):
                self.matrices[f"{path}.{part}"] = list(stack)
            return
        shape = (joined_outputs // len(parts), inputs)
        for part in parts:
            names = [f"{path}.{expert}.{_STORED_EXPERT_NAMES[part]}.weight" for expert in range(experts)]
            self.matrices[f"{path}.{part}"] = [self._find(name, shape) for name in names]

    def _cache_entry(self, stage: str) -> Entry | None:
        parameters = sum(matrix.numel() for matrices in self.matrices.values() for matrix in matrices)
        if not self.identity or parameters < MIN_CACHED_PARAMETERS:
            return None
        return Entry("quantised", f"{self.label}, {stage}", self.identity, stage, RECIPE)

    def _build(self, format: WeightFormat, entry: Entry | None, calibrated: bool) -> Any:
        # The embeddings and the head stay in 8 bits, since their errors reach the logits without being averaged.
        formats = {name: Q8_0 if name in (_EMBEDDINGS, _HEAD) else format for name in self.matrices}

        def round_all() -> Iterator[tuple[str, Tensor]]:
            return self._round(formats, self._mean_squares if calibrated else {})

        rounded = cached_tensors(entry, self.kernels, self._rounded_bytes(formats), round_all)
        weights: dict[str, Tensor | Blocks] = {
            name: tensor.to(torch.float32, copy=True) for name, tensor in self.unrounded.items()
        }
        for name, matrices in self.matrices.items():
            inputs = matrices[0].shape[1]
            weights[name] = Blocks(formats[name].name, rounded[name], inputs, rounded.get(f"{name}/gain"))
        return install(skeleton(copy.deepcopy(self.config)), weights)

    def _rounded_bytes(self, formats: dict[str, WeightFormat]) -> int:
        total = 0
        for name, matrices in self.matrices.items():
            outputs, inputs = matrices[0].shape
            blocks, block_bytes = formats[name].row_shape(inputs)
            total += len(matrices) * outputs * blocks * block_bytes
        return total

    @cached_property
    def _mean_squares(self) -> dict[str, Tensor]:
        """How large each matrix's inputs are, while a plainly rounded model in 4 bits writes some text."""
        entry = self._cache_entry(_UNCALIBRATED)
        try:
            return mean_squares(self._build(weight_formats.INT4, entry, calibrated=False))
        finally:
            if entry:
                remove([entry.name])

    def _round(self, formats: dict[str, WeightFormat], squares: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield each matrix's blocks, and before them the gain of its inputs if it is calibrated."""
        mapped_files = MappedFiles()
        for name, matrices in tqdm(self.matrices.items(), desc="Quantising", unit="matrix", leave=False):
            importance = _importance(name, squares)
            gain = None
            if importance is not None:
                gain = importance**-RESCALING
                yield f"{name}/gain", gain
            blocks = [round_matrix(self.kernels, matrix, formats[name].name, gain, importance) for matrix in matrices]
            yield name, torch.stack(blocks) if ".experts." in name else blocks[0]
            mapped_files.release(matrices)


def _importance(name: str, squares: dict[str, Tensor]) -> Tensor | None:
    """Return how much an error costs in each of a matrix's columns, or None if all count the same."""
    path = name.removesuffix(".weight")
    mean_square = squares.get(f"{path}.blocks", squares.get(path))
    if mean_square is None or name in (_EMBEDDINGS, _HEAD):
        return None
    median = mean_square.median().clamp_min(1e-30)  # It is zero if most inputs were never active.
    return (mean_square / median).clamp(*IMPORTANCE_RANGE)
