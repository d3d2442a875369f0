"""The model under test: a stored one, or random weights in a real shape."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from ...configuration_diffusion_lfm import DiffusionLFMConfig
from ...engine.architectures.registry import fix_config
from ...engine.files import replacing
from ...engine.hub.drafters.dspark import BlockWeights
from ...engine.hub.lfm2_diffusion import Lfm2DiffusionConfig
from ...engine.hub.loading import GGUFSource
from ...engine.model.architecture import uniform_diffusion
from ...modeling_diffusion_lfm import DiffusionLFMForCausalLM
from .shapes import Shape

Loader = Callable[..., Any]
"""A function that returns the model. It takes a contender's `LOAD_OPTIONS` as keywords."""

QUERY_GAIN = 3
"""A mixture's attention is sharpened by this. Under flat attention a canvas's masks would stay alike and wake fewer
experts, which would flatter us."""
NOISE_LENGTH = 4_194_301
"""Drawing billions of values would take minutes, so every matrix repeats this many. It is prime, so that no two rows of
a matrix are the same."""


def stored_model(repository: str, loading: dict[str, Any], endless: bool, **options: Any) -> Any:
    """Load a model. An `endless` one has no EOS, so that it never stops early."""
    model = DiffusionLFMForCausalLM.from_pretrained(repository, **loading | options)
    if endless:
        model.generation_config.eos_token_id = None
        model.backbone.generation_config.eos_token_id = None
    return model


def source_file(model: Any) -> Path | None:
    """Return the GGUF file that the model's backbone was loaded from, if it was."""
    return model.source.file if isinstance(model.source, GGUFSource) else None


def forget_answers(model: Any, compiled: bool | None, use_cache: bool = True) -> None:
    """Empty the draft memory, since an earlier answer to the same prompt would flatter the drafts."""
    drafter = model.engine(use_cache, compiled).drafter
    if drafter:
        drafter.forget()


def held_model(model: Any, quantize: str | None = None) -> Any:
    return model.quantize(quantize) if quantize else model


def backbone_config(shape: Shape) -> Any:
    settings = deepcopy(shape.backbone) | {"eos_token_id": None}
    if settings["model_type"] == Lfm2DiffusionConfig.model_type:
        return Lfm2DiffusionConfig(**settings)
    if settings["model_type"] not in CONFIG_MAPPING:
        raise ValueError(f"This transformers has no {settings['model_type']}. Run: pip install -U transformers")
    return fix_config(AutoConfig.for_model(**settings))


def random_model(shape: Shape, dtype: torch.dtype, device: torch.device, folder: Path) -> Any:
    """Return a merged or block-diffusion checkpoint with no EOS, whose weights are exact in bf16, as real ones are.

    On a CPU they are mapped from files in `folder`, so that they need not stay in memory beside a packed copy.
    """
    torch.manual_seed(0)
    config = backbone_config(shape)
    with init_empty_weights(include_buffers=False):
        backbone = AutoModelForCausalLM.from_config(config, dtype=dtype)
        drafter = BlockWeights(shape.drafter) if shape.drafter else None
    backbone.tie_weights()  # A tied matrix is then filled only once.
    noise = (config.initializer_range * torch.randn(NOISE_LENGTH)).bfloat16().to(device, dtype)
    modules = nn.ModuleDict({"backbone": backbone, "drafter": drafter})  # type: ignore[dict-item]
    for name, placeholder in list(modules.named_parameters()):
        weight = torch.empty_like(placeholder, dtype=dtype, device=device)
        if weight.ndim > 1:
            _fill_with_noise(weight, noise)
        else:
            weight.fill_(_vector_value(name, config))
        if device.type == "cpu":
            weight = _mapped(weight, folder / name)
        module_name, _, attribute = name.rpartition(".")
        setattr(modules.get_submodule(module_name), attribute, nn.Parameter(weight))
    backbone.tie_weights()
    mask_embedding = None if uniform_diffusion(config) else 0.02 * torch.randn(config.hidden_size)
    return DiffusionLFMForCausalLM(DiffusionLFMConfig(), backbone.to(device).eval(), mask_embedding, drafter=drafter)


def _fill_with_noise(matrix: Tensor, noise: Tensor) -> None:
    """Repeat the noise through the matrix, from a random place in it."""
    values = noise.roll(int(torch.randint(len(noise), ())))
    for piece in matrix.view(-1).split(len(noise)):
        piece.copy_(values[: len(piece)])


def _vector_value(name: str, config: Any) -> float:
    if name.endswith("bias"):
        return 0
    if config.model_type == "lfm2_moe" and name.endswith("q_layernorm.weight"):
        return QUERY_GAIN
    return 1


def _mapped(weight: Tensor, file: Path) -> Tensor:
    # This waits for the disk, which would otherwise be busy during the timing.
    with replacing(file, private=True) as partial:
        weight.view(torch.uint8).numpy().tofile(partial)
    return torch.from_file(str(file), size=weight.numel(), dtype=weight.dtype).view(weight.shape)
