"""The line with which a command says what it runs."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ..engine.backends.native.backend import NativeBackend
from ..engine.decode.method import Engine
from ..engine.model.quantized import Blocks


def describe_model(model: Any, compiled: bool | None = None) -> str:
    """Name the model, its precision, its backend, its drafter, the threads and the context.

    The self-test chooses the backend, so this runs it if it has not run yet. `compiled` is generate()'s `compile`.
    """
    engine = model.engine(compile=compiled)
    threads = torch.get_num_threads()
    context = model.limits.context
    facts = [
        precision(model),
        _backend(model, engine, compiled),
        f"drafter: {engine.drafter.kind if engine.drafter else 'none'}",
        "1 thread" if threads == 1 else f"{threads} threads",
        f"context of {context:,} tokens" if context else "no limit of context",
    ]
    return f"{short_name(model.config.base_model_name_or_path)}: {'; '.join(facts)}"


def short_name(name: str) -> str:
    """A Hub id stays whole, and of an absolute path only the last part is kept."""
    path = Path(name)
    return path.name if path.is_absolute() else name


def precision(model: Any) -> str:
    """Name the weights' format, as in "bfloat16", "int4" or "Q4_K + Q6_K". The commonest of a mix comes first."""
    if model.config.quantize:
        return model.config.quantize
    weights_by_format: Counter[str] = Counter()
    for module in model.backbone.modules():
        if isinstance(module, Blocks):
            weights_by_format[module.format.gguf_type or module.kind] += module.shape.numel()
    if weights_by_format:
        return " + ".join(name for name, _ in weights_by_format.most_common())
    return str(model.dtype).removeprefix("torch.")


def _backend(model: Any, engine: Engine, compiled: bool | None) -> str:
    backend = engine.backend
    if isinstance(backend, NativeBackend):
        return f"native engine ({backend.kernels.instruction_set})"
    if model.device.type != "cpu":
        reason = "it is for CPUs"
    elif compiled is False:
        reason = "--no-compile"
    else:
        reason = model.runtime.report.checks[0].reason
    return f"torch's {backend.name} path on {model.device}, and not the native engine ({reason})"
