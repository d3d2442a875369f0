"""From a model's defaults and a call's keywords to `Options`: filling in the rest, and refusing conflicts."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..spelling import argument, keyword
from ..structure.scaffold import parse_scaffold
from .keywords import Settings, merge_sources
from .options import DEFAULT_NEW_TOKENS, EXACT_METHODS, ModelLimits, Options
from .params import SAMPLING_OPTIONS, SamplingParams
from .standard import APPLIED_BY_TRANSFORMERS, is_neutral
from .uniform_options import refusals, without_stored_temperature

_METHODS_THAT_USE = {
    "steps": ("steps",),
    "threshold": ("threshold",),
    "confidence": ("steps", "threshold"),
    "remask_low_conf": ("steps", "threshold"),
    "prefix_window": ("steps", "threshold"),
}


def resolve(
    defaults: Mapping[str, Any],
    sources: Iterable[Mapping[str, Any]],
    limits: ModelLimits,
    lengths: list[int],
    width: int,
) -> Options:
    """`defaults` come from the model and `sources` from the call. The prompts' `lengths` are padded to `width`."""
    defaults = dict(defaults)
    # The default length yields to the context and to a scaffold's size. A length from the call does not.
    default_length = defaults.pop("max_new_tokens", None) or DEFAULT_NEW_TOKENS
    if limits.has_own_sampler:
        settings = _merge_for_own_sampler([defaults, *sources], limits)
    else:
        settings = merge_sources([defaults, *sources], limits.vocab_size)
    settings["method"] = _choose_method(settings, limits)
    _fill_in_block_settings(settings, limits)
    _spread_over_prompts(settings, len(lengths))
    if "scaffold" in settings:
        settings["scaffold"] = parse_scaffold(settings["scaffold"])
        default_length = _longest_filling(settings["scaffold"])
    settings.setdefault("min_new_tokens", max(settings.pop("min_length", 0) - width, 0))
    settings["max_new_tokens"] = _max_new_tokens(settings, default_length, width, max(lengths), limits.context)
    sampling = SamplingParams(**_take(settings, SAMPLING_OPTIONS))
    for_transformers = _take(settings, APPLIED_BY_TRANSFORMERS)
    for_transformers = {name: value for name, value in for_transformers.items() if not is_neutral(name, value)}
    options = Options(**settings, sampling=sampling, for_transformers=for_transformers)
    for conflict in _conflicts(options):
        raise ValueError(conflict)
    _warn_if_beyond_training(options, limits)
    return options


def _take(settings: Settings, names: Iterable[str]) -> Settings:
    return {name: settings.pop(name) for name in names if name in settings}


def _merge_for_own_sampler(sources: list[Mapping[str, Any]], limits: ModelLimits) -> Settings:
    """The last source has the call's keywords, and the others are generation configs."""
    *configs, keywords = sources
    settings = merge_sources([*map(without_stored_temperature, configs), keywords], limits.vocab_size)
    for refusal in refusals(settings, limits.block_size):
        raise ValueError(refusal)
    return settings | {"method": "steps", "do_sample": True}


def _choose_method(settings: Settings, limits: ModelLimits) -> str:
    method = settings.get("method") or _implied_method(settings, limits)
    for name, methods in _METHODS_THAT_USE.items():
        value = settings.get(name)
        does_nothing = value is None or (name == "remask_low_conf" and value == 0)
        if method not in methods and not does_nothing:
            raise ValueError(
                f"{argument(name)} has no meaning under {keyword('method', method)}. "
                f"Leave it out, or use {keyword('method', methods[0])}."
            )
    if limits.kind == "foreign" and method not in EXACT_METHODS:
        raise ValueError(
            f"{keyword('method', method)} needs a denoiser, and this adapter was not trained for this backbone. "
            "Train one: diffusion-lfm train --base-model ID --output DIR"
        )
    return method


def _implied_method(settings: Settings, limits: ModelLimits) -> str:
    for name in ("steps", "threshold"):
        if name in settings:
            return name
    return "steps" if limits.kind == "merged" and not limits.draft_length else "speculative"


def _fill_in_block_settings(settings: Settings, limits: ModelLimits) -> None:
    if settings["method"] not in EXACT_METHODS:
        settings.setdefault("prefix_window", limits.prefix_window)
    if settings["method"] == "speculative" and limits.draft_length:
        settings.setdefault("block_size", limits.draft_length)
    settings.setdefault("block_size", limits.block_size)
    settings.setdefault("steps", limits.steps)


def _spread_over_prompts(settings: Settings, prompts: int) -> None:
    """Give each prompt its temperature, and check that a list has one value for each prompt."""
    for name in ("temperature", "seed"):
        values = settings.get(name)
        if isinstance(values, tuple) and len(values) != prompts:
            raise ValueError(
                f"{name} has {len(values)} values for {prompts} prompts. Give one number, or one for each."
            )
    temperature = settings.get("temperature", 1.0) if settings.pop("do_sample", False) else 0.0
    settings["temperature"] = temperature if isinstance(temperature, tuple) else (temperature,) * prompts


def _longest_filling(scaffold: Iterable[Any]) -> int:
    """The most tokens that a scaffold can come to, with its EOS. A token has at least one byte."""
    return 1 + sum(len(piece.encode()) if isinstance(piece, str) else piece.max_tokens for piece in scaffold)


def _max_new_tokens(settings: Settings, default: int, width: int, longest: int, context: int | None) -> int:
    """`width` is the length of the padded prompts, and `longest` that of the longest prompt."""
    room = sys.maxsize if context is None else context - longest
    max_length = settings.pop("max_length", None)
    if "max_new_tokens" in settings:
        count = settings["max_new_tokens"]
    elif max_length is not None:
        count = max_length - width
        if count < 1:
            raise ValueError(
                f"max_length={max_length} leaves no room after {width} prompt tokens. Use {argument('max_new_tokens')}."
            )
    else:
        wanted = max(default, settings["min_new_tokens"])
        count = max(1, min(wanted, room))
    window = settings.get("prefix_window")
    in_context = count if window is None else min(count, window + settings["block_size"])
    if context is not None and in_context > room:
        raise ValueError(
            f"{longest} prompt tokens plus {keyword('max_new_tokens', count)} exceed the backbone's context "
            f"of {context}. Shorten the prompt or lower {argument('max_new_tokens')}."
        )
    return count


def _conflicts(options: Options) -> Iterator[str]:
    """A message for each combination of options that can't work."""
    if options.threshold < 0 and options.confidence != "entropy":
        yield f"{argument('threshold')} must be from 0 to 1, unless {keyword('confidence', 'entropy')}."
    if options.min_new_tokens > options.max_new_tokens:
        maximum = keyword("max_new_tokens", options.max_new_tokens)
        yield f"min_new_tokens={options.min_new_tokens} is above {maximum}. Lower it."
    if options.json_schema is not None and options.scaffold is not None:
        yield f"Give {argument('json_schema')} or scaffold, not both."
    if options.structured and options.min_new_tokens:
        yield f"{argument('json_schema')} and scaffold decide where the text ends. Leave min_new_tokens out."
    if options.structured and options.remask_low_conf:
        yield f"{argument('json_schema')} and scaffold never reopen a position. Leave remask_low_conf out."
    if options.structured and not options.eos_token_id:
        yield f"{argument('json_schema')} and scaffold end with an EOS. Give an eos_token_id."
    if options.num_return_sequences > options.copies:
        yield f"num_return_sequences can't be above {argument('best_of')}. Raise {argument('best_of')}."
    if options.copies > 1 and not any(options.temperature):
        name = "best_of" if options.best_of else "num_return_sequences"
        yield f"{argument(name)} needs sampling, or the candidates are equal. Give a {argument('temperature')} above 0."
    wants_records = options.output_scores or options.output_logits
    if wants_records and not options.exact:
        yield f"output_scores and output_logits are for the exact methods. Use {keyword('method', 'speculative')}."
    if wants_records and options.best_of:
        yield (
            f"{argument('best_of')} has `scores` of its own. "
            "With output_scores or output_logits, use num_return_sequences instead."
        )
    if options.scorer is not None and options.best_of is None:
        yield f"scorer ranks candidates. Give {argument('best_of')} too."
    if options.past_key_values is not None and not options.use_cache:
        yield "past_key_values needs prefix reuse. Leave use_cache=False out."
    if options.compile and not options.use_cache:
        yield f"{keyword('compile', True)} needs prefix reuse. Leave use_cache=False out."


def _warn_if_beyond_training(options: Options, limits: ModelLimits) -> None:
    uses_denoiser = not options.exact or (options.method == "speculative" and not limits.draft_length)
    if uses_denoiser and limits.trained_block_size and options.block_size > limits.trained_block_size:
        warnings.warn(
            f"{keyword('block_size', options.block_size)} exceeds the {limits.trained_block_size} that this adapter "
            "was trained for.",
            stacklevel=5,
        )
