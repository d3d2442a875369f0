"""Measuring how large each matrix's inputs are, on text that the backbone writes itself."""

from dataclasses import replace
from random import Random
from typing import Any

from torch import Tensor
from transformers.utils.logging import tqdm

from ..backends.native.backend import NativeBackend
from ..decode.method import Engine
from ..decode.options import Options
from ..decode.params import SamplingParams
from ..decode.scheduler import Scheduler
from ..decode.sequence import Sequence
from ..model.backbone import Backbone

TEXTS = 24
TEXTS_AT_ONCE = 12
TOKENS = 160
"""The length of each text, its first token included."""
NEW_TOKENS_OF_TINY_MODELS = 16
TEMPERATURE = 0.9
TOP_K = 200
UNIFORM_STEPS = 4
"""The passes that a block takes, in a backbone that decodes by uniform diffusion."""


def mean_squares(model: Any) -> dict[str, Tensor]:
    """For each of a quantised model's `Blocks`, by its module's name, return a multiple of its inputs' mean squares.

    The texts are sampled with fixed seeds, so the result is the same each time.
    """
    backbone = Backbone(model)
    squares: dict[Any, Tensor] = {}  # The backend adds to these in each pass.
    scheduler = Scheduler(Engine(NativeBackend(backbone, squares)), max_running=TEXTS_AT_ONCE)
    new_tokens = _new_tokens(backbone)
    options = Options(
        "autoregressive",
        block_size=1,
        steps=1,
        temperature=(TEMPERATURE,),
        max_new_tokens=new_tokens,
        sampling=SamplingParams(top_k=TOP_K),
    )
    if backbone.uniform_diffusion:  # It is calibrated on the noisy canvases that it will really read.
        block_size = backbone.uniform_diffusion.block_size
        options = replace(
            options, method="steps", block_size=block_size, steps=UNIFORM_STEPS, sampling=SamplingParams()
        )
    for index, first_token in enumerate(_first_tokens(backbone.config)):
        scheduler.add(Sequence([first_token], options, options.sampler(seed=0, stream=index)))
    with tqdm(total=TEXTS * new_tokens, desc="Calibrating", unit="token", leave=False) as progress:
        while scheduler.busy:
            for sequence, tokens, _ in scheduler.step():
                if sequence.error:
                    raise sequence.error
                progress.update(len(tokens))
    return {name: squares[module] for name, module in model.named_modules() if module in squares}


def _new_tokens(backbone: Backbone) -> int:
    context = getattr(backbone.config, "max_position_embeddings", None) or TOKENS
    new_tokens = min(TOKENS, context) - 1
    return new_tokens if backbone.large else min(new_tokens, NEW_TOKENS_OF_TINY_MODELS)


def _first_tokens(config: Any) -> list[int]:
    """Return each text's first token. It is measured too, because its states are by far the largest."""
    if config.bos_token_id is not None:
        return [config.bos_token_id % config.vocab_size] * TEXTS
    random = Random(0)
    return [random.randrange(config.vocab_size) for _ in range(TEXTS)]
