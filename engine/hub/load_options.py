"""What the keyword arguments of `from_pretrained` ask for: Hub options, devices and a dtype."""

from typing import Any

import torch

from ..spelling import keyword
from .lora import refuse_adapter

SHARED_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
"""These apply to the backbone's repository as well as to ours. `revision` and `subfolder` are for ours alone."""
_AUTO_CLASS_OPTIONS = (
    "_commit_hash",
    "_from_auto",
    "_from_pipeline",
    "adapter_kwargs",
    "code_revision",
    "name_or_path",
    "trust_remote_code",
)
"""The Auto classes and pipelines add these for their own use."""
_AUTOMATIC_DEVICE_MAPS = ("auto", "balanced", "sequential")
_HARMLESS_OPTIONS = ("low_cpu_mem_usage", "use_safetensors", "offload_folder", "attn_implementation")
_HARMLESS_VALUES = (None, False, "auto", "float32", torch.float32)


def take_hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that locate our own repository from `kwargs`, and return them."""
    if (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):  # An Auto class was given a LoRA of ours.
        refuse_adapter()
    for name in _AUTO_CLASS_OPTIONS:
        kwargs.pop(name, None)
    options = {name: kwargs.pop(name, None) for name in (*SHARED_HUB_OPTIONS, "revision", "subfolder")}
    return {name: value for name, value in options.items() if value is not None}


def take_dtype(kwargs: dict[str, Any]) -> Any:
    """Remove the dtype from `kwargs`, under either of its names, and return it. It is "auto" if none is asked for."""
    requests = [kwargs.pop(name, None) for name in ("dtype", "torch_dtype")]
    return next((dtype for dtype in requests if dtype not in (None, "auto")), "auto")


def devices_of(device_map: Any) -> set[str]:
    """Return the names of the devices that a `device_map` stands for. "0" is the first GPU."""
    if device_map is None or (device_map in _AUTOMATIC_DEVICE_MAPS and not torch.accelerator.is_available()):
        return {"cpu"}
    if isinstance(device_map, dict):
        return {str(device) for device in device_map.values()}
    return {str(device_map)}


def allows_cpu_only(device_map: Any) -> bool:
    """Whether the whole model may go on the CPU, which an automatic map leaves to us."""
    return device_map in _AUTOMATIC_DEVICE_MAPS or devices_of(device_map) == {"cpu"}


def refuse_unused(kwargs: dict[str, Any], way_of_loading: str) -> None:
    """Refuse options that this way of loading would otherwise ignore."""
    for name, value in kwargs.items():
        if name not in _HARMLESS_OPTIONS and value not in _HARMLESS_VALUES:
            raise ValueError(f"{keyword(name, value)} has no meaning for {way_of_loading}. Leave it out.")
