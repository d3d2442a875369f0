"""A LoRA that peft has saved: reading its files, and merging it into its base model's weights."""

import copy
import logging
import re
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..extras import require
from ..spelling import keyword
from .repository_files import FETCH_AGAIN, UnusableFileError, find_file, open_tensors, read_json

logger = logging.getLogger("diffusion_lfm")

LORA_CONFIG = "adapter_config.json"
LORA_WEIGHTS = "adapter_model.safetensors"
HOW_TO_LOAD = (
    "Load a LoRA with from_pretrained(repository, base_model=THE_LORA, trust_remote_code=True), which merges it into "
    "its base model, and runs in the native engine."
)
_UNMERGEABLE_SETTINGS = ("alora_invocation_tokens", "layer_replication", "megatron_config", "arrow_config")
_PREFIX = "base_model.model."
"""peft puts this before the name of each tensor."""
_OUR_MODULES = tuple(f"{_PREFIX}{name}." for name in ("denoiser", "drafter"))
_VOCABULARY_MODULES = {"embed_tokens", "lm_head"}
_SECOND_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
"""peft saves enlarged embeddings under these names too, and reads only the copy under their plain name."""
_ADAPTER_NAME = "merged_lora"


class Lora:
    """The files of a LoRA in a folder or on the Hub. Making one downloads them, and refuses what can't be merged."""

    def __init__(self, name: str, hub: dict[str, Any]) -> None:
        self.name = name
        config_file = find_file(name, LORA_CONFIG, hub)
        weights_file = find_file(name, LORA_WEIGHTS, hub)
        if config_file is None or weights_file is None:
            raise UnusableFileError(
                f"It is a LoRA without {LORA_WEIGHTS}. Only safetensors are read, since pickles can run code. "
                f"Save it again with peft, or if it is not meant to be a LoRA, remove its {LORA_CONFIG}."
            )
        self.files = [config_file, weights_file]
        self.settings = read_json(config_file)
        _check_settings(self.settings, config_file)
        self.base_name: str = self.settings["base_model_name_or_path"]
        self.base_revision: str | None = self.settings.get("revision")
        self.tensors = _read_tensors(weights_file)

    def merged_config(self, base_config: Any) -> Any:
        """Return the merged model's config. It may have more tokens, and a head that is no longer the embeddings."""
        config = copy.deepcopy(base_config)
        text_config = config.get_text_config()
        text_config.vocab_size = self._vocab_size() or text_config.vocab_size
        if self._vocabulary_tensors():
            config.tie_word_embeddings = False
            text_config.tie_word_embeddings = False
        return config

    def merge(self, model: Any) -> Any:
        """Return the base `model` with the LoRA merged in. The changed matrices are new, so files stay mapped."""
        peft = require("peft", "lora")
        logger.info("Merging the LoRA into its base model.")
        trainable = any(weight.requires_grad for weight in model.parameters())
        vocab_size = self._vocab_size()
        if vocab_size not in (None, model.config.get_text_config().vocab_size):
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        embeddings = model.get_input_embeddings().weight
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*tie_word_embeddings")  # `_untie` deals with that.
                config = peft.PeftConfig.from_pretrained(str(self.files[0].parent))
                wrapped = peft.PeftModel(model, config, _ADAPTER_NAME)
                _check_report(wrapped, peft.set_peft_model_state_dict(wrapped, dict(self.tensors), _ADAPTER_NAME))
                if self._vocabulary_tensors():
                    _untie(model, embeddings)
                merged = wrapped.merge_and_unload(safe_merge=True)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:400]
            raise UnusableFileError(
                f"The LoRA {self.name} can't be merged into its base model ({cause}). Check that its files are whole, "
                f"and that base_model_name_or_path in its {LORA_CONFIG} is the model that it was trained on."
            ) from error
        return merged.eval().requires_grad_(trainable)

    def _vocabulary_tensors(self) -> dict[str, Tensor]:
        """Select the tensors that change or replace the embeddings or the head."""
        return {name: tensor for name, tensor in self.tensors.items() if _VOCABULARY_MODULES & set(name.split("."))}

    def _vocab_size(self) -> int | None:
        """peft saves the whole embeddings and head of a model to which tokens were added."""
        tensors = self._vocabulary_tensors()
        whole = [tensor for name, tensor in tensors.items() if name.endswith(".weight") and "lora_" not in name]
        return len(whole[0]) if whole else None


def _check_settings(settings: dict[str, Any], file: Path) -> None:
    unmergeable = [name for name in _UNMERGEABLE_SETTINGS if settings.get(name)]
    if settings.get("peft_type") != "LORA" or unmergeable:
        kind = f"a LoRA with {unmergeable[0]}" if unmergeable else f"of the peft_type {settings.get('peft_type')!r}"
        raise UnusableFileError(
            f"It is {kind}, and only plain LoRAs are merged. If peft can merge it, save the result of its "
            f"merge_and_unload(), and give {keyword('base_model')} that."
        )
    base_name = settings.get("base_model_name_or_path")
    if not (base_name and isinstance(base_name, str) and isinstance(settings.get("revision"), str | None)):
        raise UnusableFileError(f"In {file}, set base_model_name_or_path to the Hub id or folder of its base model.")


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """A LoRA that was trained on a whole Diffusion LFM model gets the names that its backbone alone would give."""
    with open_tensors(path) as file:
        names = [name for name in file.keys() if not name.startswith(_OUR_MODULES)]
        tensors = {name.replace(f"{_PREFIX}backbone.", _PREFIX): file.get_tensor(name) for name in names}
    if not tensors or any(tensor.ndim == 0 for tensor in tensors.values()):
        raise UnusableFileError(f"{path} does not hold a LoRA's matrices. {FETCH_AGAIN}")
    return tensors


def _check_report(wrapped: Any, report: Any) -> None:
    """peft only warns of tensors that do not fit, and would then give the base model's text."""
    unexpected = [name for name in report.unexpected_keys if not _SECOND_COPY.search(name)]
    if unexpected:
        raise ValueError(f"the model has no place for {min(unexpected)}")
    parameters = dict(wrapped.named_parameters(remove_duplicate=False))
    absent = set(report.missing_keys)
    loaded = {weight for name, weight in parameters.items() if name not in absent}  # A tied one has two names.
    missing = [name for name, weight in parameters.items() if _ADAPTER_NAME in name and weight not in loaded]
    if missing:
        raise ValueError(f"it lacks {min(missing)}")


@torch.no_grad()
def _untie(model: Any, embeddings: nn.Parameter) -> None:
    """Give the head a matrix of its own. Otherwise what is merged into the embeddings would change it too."""
    for module in model.get_output_embeddings().modules():
        if dict(module.named_parameters(recurse=False)).get("weight") is embeddings:
            module.weight = nn.Parameter(embeddings.clone())
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False


def refuse_adapter(*args: Any, **kwargs: Any) -> NoReturn:
    """Stand in for `load_adapter` where peft would match none of the LoRA's tensors."""
    raise ValueError(f"A LoRA can't be added to this model once it is loaded. {HOW_TO_LOAD}")


def refuse_if_peft_is_loading() -> None:
    """Stop `PeftModel.from_pretrained` before it changes a model, but let `get_peft_model` prepare one for training.

    peft has no hook for this, so the callers are looked at.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "from_pretrained" and frame.f_globals.get("__name__", "").startswith("peft."):
            refuse_adapter()
