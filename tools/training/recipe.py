"""The options that decide what a training run produces. This imports no torch, so that `--help` stays quick."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

NO_THINK_HELP = "tell the chat template enable_thinking=False, and close a <think> section that it leaves open"
DEFAULT_HIDDEN_SIZE = 576
"""A denoiser is as wide as its backbone up to this size, which is that of all the shipped adapters."""


def _option(default: Any, text: str, low: float | None = None, high: float = math.inf) -> Any:
    """Declare a field with its help text, and with its bounds if it is a number."""
    return field(default=default, metadata={"help": text, "low": low, "high": high})


@dataclass(frozen=True)
class Recipe:
    """Each field is a flag of `diffusion-lfm train`, and is recorded in the adapter that the run writes."""

    write_prompts: int | None = _option(None, "prompts for the backbone to write (default: 4096 without --prompts)", 0)
    reanswer: bool = _option(False, "replace the last answer of each record with the backbone's own")
    max_new_tokens: int = _option(192, "the longest answer to generate", 2)
    sampled_share: float = _option(0.25, "the share of answers that are sampled, at temperature 0.7", 0, 1)
    no_think: bool = _option(False, NO_THINK_HELP)
    depth: int = _option(2, "the denoiser's layers; 0 means one for each attention layer of the backbone", 0)
    width: int | None = _option(None, "the width of its feed-forward blocks (default: 4/3 of its hidden size)", 1)
    hidden_size: int | None = _option(
        None, f"its hidden size (default: the backbone's, up to {DEFAULT_HIDDEN_SIZE})", 1
    )
    draft_vocabulary: int = _option(4096, "how many of the commonest tokens it can draft, beside copies", 2)
    unshifted: bool = _option(False, "predict each canvas position from its own row, not from the one before")
    block_size: int = _option(12, "the adapter's default block size", 1)
    max_block_size: int = _option(32, "the longest partly masked block to train on", 2)
    steps: int = _option(2000, "optimiser steps", 1)
    minutes: float = _option(0.0, "fit the whole run into this time, in place of --steps; 0 means no limit", 0, 1e6)
    batch_tokens: int = _option(2048, "canvas tokens in a step, over all processes", 16)
    learning_rate: float = _option(3e-3, "the peak learning rate", 1e-9, 1)
    transfer_rate: float = _option(0.2, "the share of that rate for the weights that a transfer carries over", 0, 1)
    seed: int = _option(0, "decides the written prompts, the samples and the batches", 0)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            low = option.metadata["low"]
            high = option.metadata["high"]
            if value is not None and low is not None and not low <= value <= high:
                bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise ValueError(f"--{option.name.replace('_', '-')} must be {bounds}, not {value}.")
        if self.minutes and self.steps != Recipe.steps:
            raise ValueError("--minutes decides the number of steps. Leave out --steps, or --minutes.")
        if self.block_size > self.max_block_size:
            raise ValueError("--block-size is above --max-block-size. Lower the first or raise the second.")
