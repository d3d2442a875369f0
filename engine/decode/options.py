"""generate()'s options: merged from the model's defaults, a generation config and keywords, checked, then frozen."""

import difflib
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from ..checks import choice, having, integer, list_of, number, plain, several, token_ids
from ..spelling import argument, keyword, using_flags
from ..structure.scaffold import parse_scaffold
from .params import SAMPLING_OPTIONS, SamplingParams
from .standard import APPLIED_BY_TRANSFORMERS, IGNORED, REFUSED, is_neutral
from .uniform_options import refusals, without_stored_temperature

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
    """docs/generation.md explains the fields, which are generate()'s keywords but for the last three."""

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


Settings = dict[str, Any]
"""Checked values by their keywords, on their way to becoming `Options`."""

KEYWORDS = frozenset(
    ({declared.name for declared in fields(Options)} - {"sampling", "for_transformers", "early_processors"})
    | {"do_sample", "max_length", "min_length", *SAMPLING_OPTIONS, *APPLIED_BY_TRANSFORMERS}
)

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
        settings = _merge([defaults, *sources], limits.vocab_size)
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


def check_settings(settings: Mapping[str, Any]) -> None:
    """Check the values of a stored generation config, as far as that can be done without the model or a prompt."""
    with using_flags({}):  # A stored setting keeps its name in an error, even if a flag has the same meaning.
        _merge([{name: value for name, value in settings.items() if name in KEYWORDS}], sys.maxsize)


def _take(settings: Settings, names: Iterable[str]) -> Settings:
    return {name: settings.pop(name) for name in names if name in settings}


def _merge(sources: Iterable[Mapping[str, Any]], vocab_size: int) -> Settings:
    """Check each source, and lay it over those before it."""
    merged: Settings = {}
    for source in sources:
        settings = _check_source(source, vocab_size)
        if "temperature" in settings:
            settings.setdefault("do_sample", True)
        if "max_length" in settings:
            merged.pop("max_new_tokens", None)
        merged |= settings
    return merged


def _merge_for_own_sampler(sources: list[Mapping[str, Any]], limits: ModelLimits) -> Settings:
    """The last source has the call's keywords, and the others are generation configs."""
    *configs, keywords = sources
    settings = _merge([*map(without_stored_temperature, configs), keywords], limits.vocab_size)
    for refusal in refusals(settings, limits.block_size):
        raise ValueError(refusal)
    return settings | {"method": "steps", "do_sample": True}


def _check_source(source: Mapping[str, Any], vocab_size: int) -> Settings:
    """None means that an option is not given, except for prefix_window, where it means to keep everything."""
    settings: Settings = {}
    for key, value in source.items():
        name = "past_key_values" if key == "cache" else key  # transformers has both names
        if name not in KEYWORDS:
            _check_foreign(name, value)
        elif value is not None:
            settings[name] = _check(name, value, vocab_size)
        elif name == "prefix_window":
            settings[name] = None
    return settings


def _check_foreign(name: str, value: Any) -> None:
    """Let a keyword that is none of ours pass only if it is transformers', and would change nothing."""
    if name in REFUSED:
        if not is_neutral(name, value):
            raise ValueError(f"{name}={value!r} is not supported. Leave it out, or use model.backbone.generate.")
    elif name not in IGNORED:
        similar = difflib.get_close_matches(name, KEYWORDS, n=1)
        cure = f"Did you mean {similar[0]!r}?" if similar else f"The options are {', '.join(sorted(KEYWORDS))}."
        raise ValueError(f"{name!r} is not an option of generate(). {cure}")


def _check(name: str, value: Any, vocab_size: int) -> Any:
    """One option's value in its plain form. A bad value raises an error that names the option."""
    label = argument(name)
    if name in SAMPLING_OPTIONS:
        return SAMPLING_OPTIONS[name].check(label, value, vocab_size)
    match name:
        case "method":
            return choice(label, value, METHODS)
        case "confidence":
            return choice(label, value, CONFIDENCES)
        case "do_sample" | "use_cache" | "compile" | "pacing" | "return_dict_in_generate":
            return bool(choice(label, value, (True, False)))
        case "output_logits" | "output_scores" | "renormalize_logits":
            return bool(choice(label, value, (True, False)))
        case "block_size" | "steps" | "max_new_tokens" | "max_length":
            return integer(label, value, 1)
        case "min_new_tokens" | "min_length" | "prefix_window":
            return integer(label, value, 0)
        case "best_of" | "num_return_sequences":
            return integer(label, value, 1, MAX_CANDIDATES)
        case "max_time":
            return number(label, value, 0, above=True)
        case "remask_low_conf":
            return number(label, value, 0, 1)
        case "threshold":
            return number(label, value, -math.inf, 1)
        case "temperature":
            return _one_or_several(value, tuple(number(label, item, 0) for item in several(value)))
        case "seed":
            return _one_or_several(value, tuple(integer(label, item, 0) for item in several(value)))
        case "pad_token_id" | "forced_bos_token_id":
            return integer(label, value, 0, vocab_size - 1)
        case "eos_token_id" | "begin_suppress_tokens" | "forced_eos_token_id":
            return token_ids(label, value, vocab_size)
        case "bad_words_ids":
            words = list_of(label, value, "non-empty lists of token ids", several)
            return [list(token_ids(label, word, vocab_size)) for word in words]
        case "sequence_bias":
            pairs = list(value.items()) if isinstance(value, Mapping) else value
            pairs = list_of(label, pairs, "[token ids, bias]", _is_pair)
            return {token_ids(label, ids, vocab_size): bias for ids, bias in pairs}
        case "prefix_allowed_tokens_fn":
            return having(label, value, "__call__")
        case "stop_strings":
            return list_of(label, value, "non-empty strings", lambda text: isinstance(text, str) and text)
        case "stopping_criteria" | "logits_processor":
            return list_of(label, value, "callables", callable)
        case "streamer":
            return having(label, value, "put", "end")
        case "tokenizer":
            return having(label, value, "encode", "decode")
        case "scorer":
            return value if callable(value) else choice("scorer, if not a function,", value, ("python",))
    return value


def _one_or_several(value: Any, checked: tuple[Any, ...]) -> Any:
    return checked[0] if isinstance(plain(value), numbers.Real) else checked


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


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
