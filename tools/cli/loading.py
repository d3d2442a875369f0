"""Loading the model that a command's flags describe."""

from argparse import Namespace
from typing import Any

from ...engine.hub.gguf_file import is_gguf
from ...modeling_diffusion_lfm import DiffusionLFMForCausalLM
from ..console import processes


def load_model(args: Namespace) -> Any:
    return DiffusionLFMForCausalLM.from_pretrained(args.model, **loading_options(args))


def loading_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `from_pretrained`."""
    return {
        "base_model": args.base_model,
        "base_revision": args.base_revision,
        "trust_base_code": args.trust_base_code,
        "drafter": args.drafter,
        **placement_options(args),
    }


def placement_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that say on which device, and in what precision, the backbone is held."""
    options = {"dtype": args.dtype, "device_map": _device_map(args)}
    if args.quantize:
        options["quantize"] = args.quantize
    return options


def _device_map(args: Namespace) -> str | int | None:
    """Without the flag, choose this process's accelerator, unless the backbone can run only on the CPU."""
    device = processes().device
    if args.device_map:
        return int(args.device_map) if args.device_map.isdecimal() else args.device_map
    if device.type == "cpu" or args.quantize or is_gguf(args.base_model or ""):
        return None
    return str(device)
