"""Loading the model that a command's flags describe."""

from argparse import Namespace
from typing import Any

from ...engine.hub.gguf_names import is_gguf
from ...engine.hub.recognition import is_repository
from ...modeling_diffusion_lfm import DiffusionLFMForCausalLM
from .. import SHIPPED
from ..console import processes, tell
from ..summary import describe_model


def load_model(args: Namespace) -> Any:
    """Load the model, get its backend ready, and say on stderr what runs."""
    model = read_model(args)
    announce(model, args)
    return model


def read_model(args: Namespace) -> Any:
    """Load the model, without choosing a backend for it."""
    name = args.base_model or args.model
    tell(f"diffusion-lfm: Loading {'the default model' if name == str(SHIPPED) else name}.")
    args = with_repository(args)
    return DiffusionLFMForCausalLM.from_pretrained(args.model, **loading_options(args))


def announce(model: Any, args: Namespace) -> None:
    tell(describe_model(model, args.compile))


def with_repository(args: Namespace) -> Namespace:
    """Return the flags with a Diffusion LFM repository as `model`. Anything else there becomes the `base_model`."""
    if is_repository(args.model):
        return args
    if args.base_model:
        raise ValueError(
            f"--model {args.model} is not a Diffusion LFM repository, so --base-model can't replace its backbone. "
            "Give only one of the two."
        )
    return Namespace(**vars(args) | {"model": str(SHIPPED), "base_model": args.model})


def loading_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `from_pretrained`, for flags that have been through `with_repository`."""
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
