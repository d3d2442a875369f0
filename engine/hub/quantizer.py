"""`quantize=`: a backbone's matrices rounded to 8 or 4 bits, one at a time, and kept on disk.

8 bits need no more than a good scale for each block. For 4 bits, a plainly rounded model first writes some text. The
inputs that turn out to be large there are scaled down and their weights up, and errors in those weights count more.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..backends.native.build import NO_COMPILER, compiler, kernels
from ..backends.native.kernels import own_the_cores
from ..backends.native.rounding import round_matrix
from ..checks import choice
from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, remove
from ..model.architecture import language_model
from ..model.description import is_supported
from ..model.memory import MappedFiles
from ..model.quantized import BLOCK_BYTES, GROUP, Blocks
from ..model.vision import is_vision_model, with_language
from .assembly import install, skeleton
from .calibration import mean_squares
from .tensor_cache import cached_tensors

PRECISIONS = ("int8", "int4")
RECIPE = 1
"""Raise it when a change here or in calibration should replace what is on disk."""
RESCALING = 0.25
"""A weight is multiplied by its input's mean square, over the median of those, to this power."""
_ENDS = ("model.embed_tokens.weight", "lm_head.weight")
_STORED_EXPERT = {"gate": "w1", "up": "w3", "down": "w2"}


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
        raise ValueError(f"quantize does not know the {config.model_type!r} architecture. Leave it out.")
    if not compiler():
        raise ValueError(f"quantize runs on the native engine: {NO_COMPILER}.")


def quantized_copy(model: Any, precision: str, label: str = "", identity: Any = None) -> Any:
    """Of a loaded backbone. A vision model's tower is not rounded."""
    if not is_vision_model(model.config):
        return Quantizer(model.config, model.state_dict(), label, identity).model(precision)
    decoder, head = language_model(model), model.lm_head.weight
    config, tensors = copy.deepcopy(decoder.config), decoder.state_dict() | {"lm_head.weight": head}
    config.tie_word_embeddings = head is decoder.embed_tokens.weight  # the outer config has decided that
    return with_language(model, Quantizer(config, tensors, label, identity).model(precision)).requires_grad_(False)


class Quantizer:
    """`tensors` are the backbone's, under the model's names or its files'. With an `identity` of those, and a `label`
    for the user, the result is kept on disk."""

    def __init__(self, config: Any, tensors: Mapping[str, Tensor], label: str = "", identity: Any = None) -> None:
        self.config, self.tensors, self.label, self.identity = config, tensors, label, identity
        self.kernels = kernels()
        self.matrices: dict[str, list[Tensor]] = {}  # one, or one for each expert
        self.small: dict[str, Tensor] = {}
        model = skeleton(copy.deepcopy(config))
        for name, like in model.state_dict().items():
            place, _, leaf = name.rpartition(".")
            if place.endswith(".experts"):
                self._find_experts(place, leaf, like)
            elif name == "lm_head.weight" and config.tie_word_embeddings:
                continue
            elif leaf == "weight" and isinstance(model.get_submodule(place), nn.Linear | nn.Embedding):
                self.matrices[name] = [self._find(name, like.shape)]
            else:
                self.small[name] = self._find(name, like.shape)

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor:
        spellings = name, name.removeprefix("model."), name.replace(".g_proj.", ".gate_proj.")  # as files have them
        found = next((self.tensors[one] for one in spellings if one in self.tensors), None)
        if found is None or found.shape != shape or not found.is_floating_point():
            raise OSError(f"it has no {name} of floats in the shape {list(shape)}.")
        return found.detach()

    def _find_experts(self, place: str, leaf: str, like: Tensor) -> None:
        parts = ("gate", "up") if leaf == "gate_up_proj" else ("down",)
        shape = like.shape[1] // len(parts), like.shape[2]
        for i, part in enumerate(parts):
            if f"{place}.{leaf}" in self.tensors:
                own = list(self._find(f"{place}.{leaf}", like.shape).chunk(len(parts), dim=1)[i])
            else:
                own = [self._find(f"{place}.{e}.{_STORED_EXPERT[part]}.weight", shape) for e in range(len(like))]
            self.matrices[f"{place}.{part}"] = own

    def kinds(self, precision: str) -> dict[str, str]:
        """The embeddings and the head stay in 8 bits, since their errors reach the logits unaveraged."""
        return {name: "q8_0" if precision == "int8" or name in _ENDS else "int4" for name in self.matrices}

    def _round(self, kinds: dict[str, str], squares: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        files = MappedFiles()
        for name, weights in tqdm(self.matrices.items(), desc="Quantising", unit="matrix", leave=False):
            place = name.removesuffix(".weight")
            importance, gain = None if name in _ENDS else squares.get(f"{place}.blocks", squares.get(place)), None
            if importance is not None:
                importance = (importance / importance.median().clamp_min(1e-30)).clamp(1e-4, 1e8)
                yield f"{name}/gain", (gain := importance**-RESCALING)
            blocks = [round_matrix(self.kernels, one, kinds[name], gain, importance) for one in weights]
            yield name, torch.stack(blocks) if ".experts." in name else blocks[0]
            files.release(weights)

    def _model(self, stage: str, kinds: dict[str, str], squares: Callable[[], dict[str, Tensor]]) -> Any:
        counts = {name: sum(weight.numel() for weight in weights) for name, weights in self.matrices.items()}
        size = sum(count // GROUP * BLOCK_BYTES[kinds[name]] for name, count in counts.items())
        entry = self._entry(stage) if sum(counts.values()) >= MIN_CACHED_PARAMETERS else None
        made = cached_tensors(entry, self.kernels, size, lambda: self._round(kinds, squares()))
        held: dict[str, Tensor | Blocks] = {name: one.to(torch.float32, copy=True) for name, one in self.small.items()}
        for name, weights in self.matrices.items():
            held[name] = Blocks(kinds[name], made[name], weights[0].shape[1], made.get(f"{name}/gain"))
        return install(skeleton(copy.deepcopy(self.config)), held)

    def _entry(self, stage: str) -> Entry | None:
        return self.identity and Entry("quantised", f"{self.label}, {stage}", self.identity, stage, RECIPE)

    def _calibrate(self) -> dict[str, Tensor]:
        try:
            return mean_squares(self._model("unfinished", self.kinds("int4"), dict))
        finally:
            remove([entry.name] if (entry := self._entry("unfinished")) else [])

    @torch.no_grad()
    def model(self, precision: str) -> Any:
        with own_the_cores():
            return self._model(precision, self.kinds(precision), self._calibrate if precision == "int4" else dict)
