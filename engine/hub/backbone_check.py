"""Refusing a backbone whose weights are not the ones that its config describes.

transformers fills a missing tensor with random values and drops one that it has no place for, with only a warning.
The model would then write text that is not the backbone's.
"""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import set_tqdm_hook

from .repository_files import SHARD_INDEX, UnusableFileError, blaming

REPORTING = {"output_loading_info": True, "ignore_mismatched_sizes": True}
"""With these options, `from_pretrained` also returns the report that `check_report` reads."""
_CURE = "Use the config.json that was saved with these weights, or download both again."
_NUMBERED_LAYER = re.compile(r"(.*?)\.\d+\.")
_COMPUTED_BUFFER = re.compile(r"rotary_emb\.|\.inv_freq$|\.position_ids$")
"""Older checkpoints store these in each layer, though they follow from the config."""
_NAMES_SHOWN = 3


def is_prequantized(config: Any) -> bool:
    """Whether another library has quantised the stored weights."""
    return bool(getattr(config, "quantization_config", None))


def check_stored_tensors(config: Any, tensors: dict[str, Tensor]) -> None:
    """Refuse what transformers would silently cast or untie."""
    if is_prequantized(config):
        return
    for name, tensor in tensors.items():
        if name.endswith(".weight") and not tensor.is_floating_point():
            raise UnusableFileError(f"{name} holds {tensor.dtype}, and config.json has no quantization_config. {_CURE}")
    head = _tensor_ending_in("lm_head.weight", tensors)
    embeddings = _tensor_ending_in("embed_tokens.weight", tensors)
    if head is None or embeddings is None or not getattr(config, "tie_word_embeddings", False):
        return
    if not torch.equal(head, embeddings.to(head.dtype)):
        raise UnusableFileError(
            "Its config has tie_word_embeddings on, but the stored lm_head.weight differs from the embeddings. "
            'Set "tie_word_embeddings": false in config.json.'
        )


def _tensor_ending_in(suffix: str, tensors: dict[str, Tensor]) -> Tensor | None:
    return next((tensor for name, tensor in tensors.items() if name.endswith(suffix)), None)


def check_by_trial_load(auto_class: Any, repository: str, hub: dict[str, Any], config: Any, folder: Path) -> None:
    """Have transformers match the downloaded tensors to the model on the meta device, which reads no values.

    Only transformers knows all the names and layouts in which checkpoints store them. A real load would tell the same,
    but only after it had drawn random values for all that is missing, which can take minutes.
    """
    options = hub | REPORTING | {"local_files_only": True, "force_download": False, "use_safetensors": True}
    options |= {"device_map": "meta", "attn_implementation": "eager", "use_kernels": False, "trust_remote_code": False}
    with blaming(folder, ["config.json", SHARD_INDEX]), _quietly():
        try:
            model, report = auto_class.from_pretrained(repository, config=config, **options)
        except RuntimeError as error:
            if "conversion of the weights" not in str(error):
                raise
            raise UnusableFileError(
                f"Tensors that belong together, such as a layer's experts, are incomplete or differ in shape. {_CURE}"
            ) from error
    check_report(model, report)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide a load's progress bar and its table of tensors, which our own error or the real load would repeat."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_error)
    previous_hook = set_tqdm_hook(lambda make_bar, args, kwargs: make_bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
        logger.removeFilter(is_error)


def check_report(model: Any, report: dict[str, Any]) -> None:
    """Refuse a model unless loading gave it all of its tensors, and used all that belong to its layers."""
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise UnusableFileError(
            f"{name} has the shape {list(stored)}, but config.json describes {list(expected)}. {_CURE}"
        )
    missing = set(report["missing_keys"])
    dropped = _inside_layers(model, report["unexpected_keys"])
    if is_prequantized(model.config):  # Such libraries have optional scales, and some store biases of zeros.
        missing = {name for name in missing if name.endswith(".weight")}
        dropped = {name for name in dropped if name.endswith(".weight")}
    if missing == {"lm_head.weight"}:
        raise UnusableFileError(
            "Its weights have no lm_head.weight, and its config has tie_word_embeddings off. Download the weights "
            'again, or if the model uses its embeddings as its head, set "tie_word_embeddings": true in config.json.'
        )
    if missing:
        raise UnusableFileError(f"Its weights have no {_listed(missing)}, which config.json calls for. {_CURE}")
    if dropped:
        raise UnusableFileError(
            f"Its weights have {_listed(dropped)}, for which config.json has no place. "
            f"Its num_hidden_layers or another setting is wrong. {_CURE}"
        )


def _inside_layers(model: Any, names: Collection[str]) -> set[str]:
    """Select the names that lie in one of the model's lists of layers. Others, such as a value head's, do no harm."""

    def layer_list(name: str) -> str | None:
        match = _NUMBERED_LAYER.match(name.removeprefix(f"{model.base_model_prefix}."))
        return match[1] if match else None

    layer_lists = {layer_list(name) for name, _ in model.named_parameters()} - {None}
    return {name for name in names if layer_list(name) in layer_lists and not _COMPUTED_BUFFER.search(name)}


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
