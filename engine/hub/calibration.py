"""How large each matrix's inputs are, on text that the backbone writes itself."""

from random import Random
from typing import Any

from torch import Tensor
from transformers.utils.logging import tqdm

from ..backends.native.backend import NativeBackend
from ..decode.method import Engine
from ..decode.options import Options
from ..decode.sampling import Sampler
from ..decode.scheduler import Scheduler
from ..decode.sequence import Sequence
from ..model.backbone import Backbone

TEXTS, TOKENS, AT_ONCE = 24, 160, 12
TEMPERATURE = 0.9


def mean_squares(model: Any) -> dict[str, Tensor]:
    """For each of the model's `Blocks`, by its module's name: a multiple of its inputs' mean squares. They repeat."""
    backbone = Backbone(model)
    squares: dict[Any, Tensor] = {}
    config, rng = backbone.config, Random(0)
    length = min(TOKENS, getattr(config, "max_position_embeddings", None) or TOKENS)
    count = length - 1 if backbone.large else min(length - 1, 16)
    options = Options("autoregressive", block_size=1, steps=1, temperature=(TEMPERATURE,), max_new_tokens=count)
    scheduler = Scheduler(Engine(NativeBackend(backbone, squares)), max_running=AT_ONCE)
    for text in range(TEXTS):  # the first token is counted too: its states are by far the largest
        first = config.bos_token_id if config.bos_token_id is not None else rng.randrange(config.vocab_size)
        scheduler.add(Sequence([first % config.vocab_size], options, Sampler(TEMPERATURE, top_k=200, stream=text)))
    with tqdm(total=TEXTS * count, desc="Calibrating", unit="token", leave=False) as bar:
        while scheduler.busy:
            for sequence, tokens, _ in scheduler.step():
                if sequence.error:
                    raise sequence.error
                bar.update(len(tokens))
    return {name: squares[module] for name, module in model.named_modules() if module in squares}
