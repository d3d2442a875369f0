"""`quantize=`: rounding a backbone's matrices to 8 or 4 bits, one at a time, and keeping the result on disk.

8 bits need no more than a good scale for each block. For 4 bits, a plainly rounded model first writes some text. The
inputs that turn out to be large there are scaled down and their weights up, and errors in those weights count more.

The result is kept once, in the native engine's layout. The measured inputs are kept beside it, so that on a CPU with
another layout the matrices are only rounded again.
"""

import copy
import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from ..architectures.registry import language_model
from ..backends.native.build import NO_COMPILER, compiler, kernels
from ..backends.native.kernels import own_the_cores
from ..backends.native.packed_blocks import PackedBlocks, PanelShape, layout_digest
from ..backends.native.rounding import round_matrix
from ..checks import choice
from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, label_with
from ..model import weight_formats
from ..model.description import is_supported
from ..model.memory import MappedFiles
from ..model.quantized import Blocks
from ..model.vision import is_vision_model, with_language
from ..model.weight_formats import Q8_0, WeightFormat
from ..spelling import argument, keyword
from .assembly import install, skeleton
from .calibration import mean_squares
from .lora import refuse_adapter
from .matrix_groups import EMBEDDINGS, HEAD, Group, Inventory
from .repository_files import UnusableFileError
from .tensor_cache import NamedTensors, cached_tensors

logger = logging.getLogger("diffusion_lfm")

PRECISIONS = tuple(weight_formats.PRECISIONS)
RECIPE = 2
"""Raise this number when a change here or in calibration should replace what is on disk."""
RESCALING = 0.25
"""A weight is multiplied by its input's importance to this power."""
IMPORTANCE_RANGE = (1e-4, 1e8)
"""An input's importance is its mean square over the median of those, kept within these bounds."""
_STORED_EXPERT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


def check_quantizable(precision: Any, config: Any, on_cpu: bool) -> None:
    choice("quantize", precision, PRECISIONS)
    if not on_cpu:
        raise ValueError(
            f"{argument('quantize')} is for the CPU's native engine. Pass {keyword('device_map', 'cpu')}, "
            "or on a GPU use transformers' quantization_config instead."
        )
    if getattr(config, "quantization_config", None):
        raise ValueError(
            f"The backbone is already quantised. Leave {argument('quantize')} out, "
            f"or give {keyword('base_model')} the original."
        )
    if not is_supported(config.get_text_config()):
        raise ValueError(
            f"{argument('quantize')} does not know the {config.model_type!r} architecture, "
            "or a setting in its config.json. Leave it out."
        )
    if not compiler():
        raise ValueError(f"{argument('quantize')} runs on the native engine: {NO_COMPILER}.")


def quantized_copy(model: Any, precision: str, label: str = "", identity: Any = None) -> Any:
    """Quantise a backbone that is already loaded. A vision encoder is not rounded."""
    if not is_vision_model(model.config):
        return Quantizer(model.config, model.state_dict, label, identity).model(precision)
    decoder = language_model(model)
    config = copy.deepcopy(decoder.config)
    # The vision model's own config has decided whether the head is tied, and the language model's may disagree.
    config.tie_word_embeddings = model.lm_head.weight is decoder.embed_tokens.weight
    tensors = decoder.state_dict() | {HEAD: model.lm_head.weight}
    quantized = Quantizer(config, lambda: tensors, label, identity).model(precision)
    vision_model = with_language(model, quantized)
    vision_model.load_adapter = refuse_adapter
    return vision_model.requires_grad_(False)


class Quantizer:
    """Makes quantised models from a backbone's tensors, which may have the model's names or those of its files.

    The result is kept on disk if an `identity` says which files the tensors come from, and a later start then never
    calls `read_tensors`. `label` names the backbone for the user.
    """

    def __init__(
        self, config: Any, read_tensors: Callable[[], Mapping[str, Tensor]], label: str = "", identity: Any = None
    ) -> None:
        self.config = config
        self.read_tensors = read_tensors
        self.label = label
        self.kernels = kernels()
        self.inventory = Inventory(self._skeleton())
        parameters = sum(shape.numel() for shape in self.inventory.matrices.values())
        self.identity = identity if parameters >= MIN_CACHED_PARAMETERS else None

    @torch.no_grad()
    def model(self, precision: str) -> Any:
        format = weight_formats.PRECISIONS[precision]

        def round_all() -> NamedTensors:
            squares = {} if format is Q8_0 else self._kept_mean_squares(precision)
            logger.info("Quantising the weights to %s.", precision)
            yield from self._round(format, squares)

        with own_the_cores():
            layouts = [layout_digest(self.kernels, kind) for kind in (format.name, Q8_0.name)]
            size = sum(self._panel_shape(group, format).size(self.kernels) for group in self.inventory.groups)
            rounded = cached_tensors(self._entry("quantised", precision, layouts), self.kernels, size, round_all)
            return self._assemble(format, rounded)

    def _skeleton(self) -> Any:
        return skeleton(copy.deepcopy(self.config))

    def _entry(self, kind: str, precision: str, *key: Any) -> Entry | None:
        if not self.identity:
            return None
        return Entry(kind, label_with(self.label, precision), self.identity, precision, RECIPE, *key)

    def _panel_shape(self, group: Group, format: WeightFormat) -> PanelShape:
        # The embeddings and the head stay in 8 bits, since their errors reach the logits without being averaged.
        kind = Q8_0.name if group.names[0] in (EMBEDDINGS, HEAD) else format.name
        shapes = [self.inventory.matrices[name] for name in group.names]
        *experts, _, inputs = shapes[0]
        row_counts = tuple(shape[-2] for shape in shapes)
        return PanelShape(kind, inputs, row_counts, group.gated, experts[0] if experts else None)

    def _assemble(self, format: WeightFormat, rounded: dict[str, Tensor]) -> Any:
        """Build the model around what `_round` has yielded."""
        weights: dict[str, Tensor | Blocks] = {name: rounded[name].clone() for name in self.inventory.unrounded}
        for group in self.inventory.groups:
            shape = self._panel_shape(group, format)
            panels = rounded[group.names[0]]
            gain = rounded.get(f"{group.names[0]}/gain")
            for index, name in enumerate(group.names):
                weights[name] = PackedBlocks(self.kernels, shape, panels, index, gain)
        return install(self._skeleton(), weights)

    def _kept_mean_squares(self, precision: str) -> dict[str, Tensor]:
        entry = self._entry("calibration", precision)
        return cached_tensors(entry, self.kernels, 0, lambda: iter(self._mean_squares.items()))

    @cached_property
    def _mean_squares(self) -> dict[str, Tensor]:
        """How large each matrix's inputs are, while a plainly rounded model in 4 bits writes some text."""
        logger.info("Calibrating, on text that the model writes.")
        plainly_rounded = dict(self._round(weight_formats.INT4, squares={}))
        return mean_squares(self._assemble(weight_formats.INT4, plainly_rounded))

    def _round(self, format: WeightFormat, squares: dict[str, Tensor]) -> NamedTensors:
        """Yield the small tensors, and under each group's first name its panels, and its gain if it is calibrated."""
        for name, shape in self.inventory.unrounded.items():
            yield name, self._find(name, shape).float()
        originals = {name: self._find_matrices(name, shape) for name, shape in self.inventory.matrices.items()}
        mapped_files = MappedFiles()
        for group in tqdm(self.inventory.groups, desc="Quantising", unit="matrix", leave=False):
            importance = _importance(group.names[0], squares)
            gain = None
            if importance is not None:
                gain = importance**-RESCALING
                yield f"{group.names[0]}/gain", gain
            panel_shape = self._panel_shape(group, format)
            panels = panel_shape.empty_panels(self.kernels)
            for index, name in enumerate(group.names):
                for expert, matrix in enumerate(originals[name]):
                    blocks = round_matrix(self.kernels, matrix, panel_shape.kind, gain, importance)
                    panel_shape.pack(self.kernels, panels, index, expert, blocks)
                mapped_files.release(originals[name])
            yield group.names[0], panels

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:
        return self.read_tensors()

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        spellings = [name, name.removeprefix("model."), name.replace(".g_proj.", ".gate_proj.")]
        if name == EMBEDDINGS and self.config.tie_word_embeddings:
            spellings.append(HEAD)
        tensor = next((self._tensors[spelling] for spelling in spellings if spelling in self._tensors), None)
        if tensor is None or tensor.shape != shape or not tensor.is_floating_point():
            raise UnusableFileError(
                f"{argument('quantize')} finds no {name} of floats in the shape {list(shape)} in the backbone."
            )
        return tensor.detach()

    def _find_matrices(self, name: str, shape: tuple[int, ...]) -> list[Tensor]:
        """Return a single matrix, or one for each expert.

        The model stacks its experts, with their gate and up matrices joined. Files may store each one apart.
        """
        if len(shape) == 2:
            return [self._find(name, shape)]
        path, _, part = name.rpartition(".")
        experts, outputs, inputs = shape
        if f"{path}.down_proj" not in self._tensors:
            names = [f"{path}.{expert}.{_STORED_EXPERT_NAMES[part]}.weight" for expert in range(experts)]
            return [self._find(stored_name, (outputs, inputs)) for stored_name in names]
        if part == "down":
            return list(self._find(f"{path}.down_proj", shape))
        gates, ups = self._find(f"{path}.gate_up_proj", (experts, 2 * outputs, inputs)).chunk(2, dim=1)
        return list(gates if part == "gate" else ups)


def _importance(name: str, squares: dict[str, Tensor]) -> Tensor | None:
    """Return how much an error costs in each of a matrix's columns, or None if all count the same."""
    path = name.removesuffix(".weight")
    mean_square = squares.get(f"{path}.blocks", squares.get(path))
    if mean_square is None or name in (EMBEDDINGS, HEAD):
        return None
    median = mean_square.median().clamp_min(1e-30)  # It is zero if most inputs were never active.
    return (mean_square / median).clamp(*IMPORTANCE_RANGE)
