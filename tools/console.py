"""Progress bars and messages on stderr. Where `accelerate launch` starts several processes, only one shows them."""

import sys
from typing import Any

import torch
from accelerate import PartialState
from tqdm import tqdm


def processes() -> PartialState:
    """Return this process's place among all that were started."""
    return PartialState(cpu=not torch.accelerator.is_available())


def progress(items: Any = None, **kwargs: Any) -> Any:
    return tqdm(items, disable=not processes().is_main_process, dynamic_ncols=True, mininterval=1, **kwargs)


def tell(text: str) -> None:
    if processes().is_main_process:
        tqdm.write(text, file=sys.stderr)


def warn(text: str) -> None:
    tell(f"diffusion-lfm: warning: {text}")
