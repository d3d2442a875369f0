"""The options of one call of generate(), checked and frozen. resolution.py makes them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .params import SamplingParams

if TYPE_CHECKING:
    from .sampling import Sampler

EXACT_METHODS = ("speculative", "autoregressive")
METHODS = (*EXACT_METHODS, "threshold", "steps")
CONFIDENCES = ("probability", "margin", "entropy")
DEFAULT_NEW_TOKENS = 256
DEFAULT_UNIFORM_STEPS = 8
MAX_CANDIDATES = 256

LONGEST_DRAFT = 31
"""Under a memory budget no draft is deeper, since each position may hold a row of logits."""


@dataclass(frozen=True)
class ModelLimits:
    """What the options depend on.

    `kind` is "adapter", "merged", "uniform" for a block-diffusion checkpoint with a sampler of its own, or "foreign"
    for a backbone with no denoiser.
    """

    kind: str
    vocab_size: int
    hidden_size: int
    context: int | None
    block_size: int
    steps: int
    prefix_window: int | None
    trained_block_size: int | None = None
    draft_length: int | None = None  # of a drafter that takes the place of the model's own denoiser

    @property
    def has_own_sampler(self) -> bool:
        """Whether the only method is "steps", which always samples, at the temperatures of its own schedule."""
        return self.kind == "uniform"


@dataclass(frozen=True)
class Options:
    """All fields but the last three are keywords of generate(), which docs/generation.md explains."""

    method: str
    block_size: int
    steps: int
    temperature: tuple[float, ...]  # one for each prompt; 0 is greedy
    max_new_tokens: int
    min_new_tokens: int = 0
    max_time: float | None = None
    threshold: float = 0.9
    confidence: str = "probability"
    remask_low_conf: float = 0.0
    prefix_window: int | None = None
    seed: int | tuple[int, ...] | None = None  # for the whole call, or one for each prompt
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    stop_strings: tuple[str, ...] = ()
    stopping_criteria: tuple[Callable[..., Any], ...] = ()
    logits_processor: tuple[Callable[..., Any], ...] = ()
    best_of: int | None = None
    num_return_sequences: int = 1
    scorer: Any = None
    json_schema: Any = None
    scaffold: Any = None
    tokenizer: Any = None
    streamer: Any = None
    past_key_values: Any = None
    use_cache: bool = True
    compile: bool | None = None
    pacing: bool = True
    return_dict_in_generate: bool = False
    output_logits: bool = False
    output_scores: bool = False
    renormalize_logits: bool = False
    prefix_allowed_tokens_fn: Callable[[int, Any], list[int]] | None = None

    sampling: SamplingParams = field(default_factory=SamplingParams)
    for_transformers: Mapping[str, Any] = field(default_factory=dict)  # the options that its processors apply
    early_processors: tuple[Callable[..., Any], ...] = ()  # those of its processors that come before our penalties

    def sampler(self, seed: int, stream: int = 0) -> "Sampler":
        """A sampler for the only prompt. It draws as row number `stream` of a call with this seed does."""
        from .sampling import Sampler  # it needs torch, and the command line imports this module for its help

        (temperature,) = self.temperature
        return Sampler(temperature, self.sampling, seed, stream)

    def for_prompt(self, index: int) -> "Options":
        """The options of prompt number `index`, which `prefix_allowed_tokens_fn` is told."""
        allowed_tokens = self.prefix_allowed_tokens_fn
        if allowed_tokens is None:
            return self

        def constrain(ids: Any, scores: Any) -> Any:
            allowed = ids.new_tensor(list(allowed_tokens(index, ids[0])))
            return scores + scores.new_full(scores.shape, -math.inf).index_fill(1, allowed, 0)

        return replace(self, logits_processor=(constrain, *self.logits_processor))

    @property
    def exact(self) -> bool:
        return self.method in EXACT_METHODS

    @property
    def budgeted_block_size(self) -> int:
        """The block size under a memory budget, which may shorten drafts, since the text does not depend on them."""
        return min(self.block_size, LONGEST_DRAFT) if self.exact else self.block_size

    @property
    def copies(self) -> int:
        """How many candidates each prompt has."""
        return self.best_of or self.num_return_sequences

    @property
    def records(self) -> bool:
        """Whether each token's logits or scores are kept."""
        return self.return_dict_in_generate and (self.output_logits or self.output_scores)

    @property
    def structured(self) -> bool:
        return self.json_schema is not None or self.scaffold is not None

    @property
    def padding(self) -> int:
        """The token that fills a row after its end."""
        if self.pad_token_id is not None:
            return self.pad_token_id
        return self.eos_token_id[0] if self.eos_token_id else 0
