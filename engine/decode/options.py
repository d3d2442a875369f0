"""generate()'s options: merged from transformers' three sources, checked once, then frozen."""

import difflib
import math
import numbers
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..checks import choice, having, integer, list_of, number, plain, several
from ..structure.scaffold import parse_scaffold
from .standard import APPLIED_BY_TRANSFORMERS, IGNORED, REFUSED, is_neutral

EXACT_METHODS = ("speculative", "autoregressive")
METHODS = (*EXACT_METHODS, "threshold", "steps")
CONFIDENCES = ("probability", "margin", "entropy")
DEFAULT_NEW_TOKENS = 256
MAX_CANDIDATES = 256

_ONLY_FOR = {
    "steps": ("steps",),
    "threshold": ("threshold",),
    "confidence": ("steps", "threshold"),
    "remask_low_conf": ("steps", "threshold"),
    "prefix_window": ("steps", "threshold"),
}


@dataclass(frozen=True)
class ModelLimits:
    """What the options depend on. `kind` is "adapter", "merged", or "foreign": a backbone with no denoiser."""

    kind: str
    vocab_size: int
    hidden_size: int
    context: int | None
    block_size: int
    steps: int
    prefix_window: int | None
    trained_block_size: int | None = None
    draft_length: int | None = None  # of a drafter that takes the place of the model's own denoiser


@dataclass(frozen=True)
class Options:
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
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    repetition_penalty_cap: int = 1
    repetition_window: int | None = None
    no_repeat_ngram_size: int = 0
    max_repeat: int | None = None
    suppress_tokens: tuple[int, ...] = ()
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
    # Not options themselves: those of `SERVED` as they were given, and what serves them.
    standard: Mapping[str, Any] = field(default_factory=dict)
    early_processors: tuple[Callable[..., Any], ...] = ()  # before the repetition penalty
    warpers: tuple[Callable[..., Any], ...] = ()

    def for_prompt(self, index: int) -> "Options":
        """`prefix_allowed_tokens_fn` is told which prompt it serves."""
        if (allowed := self.prefix_allowed_tokens_fn) is None:
            return self

        def constrain(ids: Any, scores: Any) -> Any:
            kept = ids.new_tensor(list(allowed(index, ids[0])))
            return scores + scores.new_full(scores.shape, -math.inf).index_fill(1, kept, 0)

        return replace(self, logits_processor=(constrain, *self.logits_processor))

    @property
    def exact(self) -> bool:
        return self.method in EXACT_METHODS

    @property
    def copies(self) -> int:
        """Candidates for each prompt."""
        return self.best_of or self.num_return_sequences

    @property
    def records(self) -> bool:
        """Whether each token's logits are kept."""
        return self.return_dict_in_generate and (self.output_logits or self.output_scores)

    @property
    def structured(self) -> bool:
        return self.json_schema is not None or self.scaffold is not None

    @property
    def padding(self) -> int:
        return next(token for token in (self.pad_token_id, *self.eos_token_id, 0) if token is not None)


def _check(name: str, value: Any, vocab_size: int) -> Any:
    match name:
        case "method":
            return choice(name, value, METHODS)
        case "confidence":
            return choice(name, value, CONFIDENCES)
        case "do_sample" | "use_cache" | "compile" | "pacing" | "return_dict_in_generate":
            return bool(choice(name, value, (True, False)))
        case "output_logits" | "output_scores" | "renormalize_logits":
            return bool(choice(name, value, (True, False)))
        case "block_size" | "steps" | "max_new_tokens" | "max_length" | "max_repeat" | "repetition_penalty_cap":
            return integer(name, value, 1)
        case "min_new_tokens" | "prefix_window" | "top_k" | "no_repeat_ngram_size" | "repetition_window":
            return integer(name, value, 0)
        case "min_length" | "seed":
            return integer(name, value, 0)
        case "best_of" | "num_return_sequences":
            return integer(name, value, 1, MAX_CANDIDATES)
        case "max_time" | "repetition_penalty":
            return number(name, value, 0, above=True)
        case "top_p":
            return number(name, value, 0, 1, above=True)
        case "remask_low_conf" | "min_p" | "typical_p" | "epsilon_cutoff" | "eta_cutoff":
            return number(name, value, 0, 1)
        case "threshold":
            return number(name, value, -math.inf, 1)
        case "temperature":
            each = tuple(number(name, one, 0) for one in several(value))
            return each[0] if isinstance(plain(value), numbers.Real) else each
        case "pad_token_id" | "forced_bos_token_id":
            return integer(name, value, 0, vocab_size - 1)
        case "eos_token_id" | "suppress_tokens" | "begin_suppress_tokens" | "forced_eos_token_id":
            return tuple(integer(name, token, 0, vocab_size - 1) for token in several(value))
        case "bad_words_ids":
            words = list_of(name, value, "non-empty lists of token ids", several)
            return [[integer(name, token, 0, vocab_size - 1) for token in several(word)] for word in words]
        case "sequence_bias":
            pairs = list(value.items()) if isinstance(value, Mapping) else value
            pairs = list_of(
                name, pairs, "[token ids, bias]", lambda one: isinstance(one, list | tuple) and len(one) == 2
            )
            return {
                tuple(integer(name, token, 0, vocab_size - 1) for token in several(ids)): bias for ids, bias in pairs
            }
        case "prefix_allowed_tokens_fn":
            return having(name, value, "__call__")
        case "stop_strings":
            return list_of(name, value, "non-empty strings", lambda text: isinstance(text, str) and text)
        case "stopping_criteria" | "logits_processor":
            return list_of(name, value, "callables", callable)
        case "streamer":
            return having(name, value, "put", "end")
        case "tokenizer":
            return having(name, value, "encode", "decode")
        case "scorer":
            return value if callable(value) else choice("scorer, if not a function,", value, ("python",))
    return value


_NAMES = {one.name for one in fields(Options)} - {"standard", "early_processors", "warpers"}
_NAMES |= {"do_sample", "max_length", "min_length", *APPLIED_BY_TRANSFORMERS}


def _merge(sources: Iterable[Mapping[str, Any]], vocab_size: int) -> dict[str, Any]:
    """Later sources win. None means "not given", but for prefix_window, where it means "keep everything"."""
    merged: dict[str, Any] = {}
    for source in sources:
        given = {}
        for name, value in source.items():
            name = "past_key_values" if name == "cache" else name  # transformers has both names
            if name in _NAMES:
                if value is not None or name == "prefix_window":
                    given[name] = None if value is None else _check(name, value, vocab_size)
            elif name in REFUSED:
                if not is_neutral(name, value):
                    raise ValueError(
                        f"{name}={value!r} is not supported. Leave it out, or use model.backbone.generate."
                    )
            elif name not in IGNORED:
                close = difflib.get_close_matches(name, _NAMES, n=1)
                cure = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(sorted(_NAMES))}."
                raise ValueError(f"{name!r} is not an option of generate(). {cure}")
        if "temperature" in given:
            given.setdefault("do_sample", True)
        if "max_length" in given:
            merged.pop("max_new_tokens", None)
        merged |= given
    return merged


def check_settings(settings: Mapping[str, Any]) -> None:
    """Check the values of a stored generation config, as far as that can be done without the model or a prompt."""
    _merge([{name: value for name, value in settings.items() if name in _NAMES}], sys.maxsize)


def _method(given: dict[str, Any], limits: ModelLimits) -> str:
    default = "steps" if limits.kind == "merged" and not limits.draft_length else "speculative"
    method = given.get("method") or next((name for name in ("steps", "threshold") if name in given), default)
    for name, methods in _ONLY_FOR.items():
        value = given.get(name)
        if value is not None and method not in methods and (name, value) != ("remask_low_conf", 0):
            raise ValueError(
                f"{name} has no meaning under method={method!r}. Leave it out, or use method={methods[0]!r}."
            )
    if limits.kind == "foreign" and method not in EXACT_METHODS:
        raise ValueError(
            f"method={method!r} needs a denoiser, and this adapter was not trained for this backbone. "
            "Train one: diffusion-lfm train --base-model ID --output DIR"
        )
    return method


def _temperatures(given: dict[str, Any], batch: int) -> tuple[float, ...]:
    temperature = given.get("temperature", 1.0)
    each = temperature if isinstance(temperature, tuple) else (temperature,) * batch
    if len(each) != batch:
        raise ValueError(f"temperature has {len(each)} values for {batch} prompts. Give one number, or one for each.")
    return each if given.pop("do_sample", False) else (0.0,) * batch


def _new_tokens(given: dict[str, Any], default: int, width: int, longest: int, context: int | None) -> int:
    """`width` is the padded prompts' length and `longest` the longest prompt's."""
    total = given.pop("max_length", None)
    new = given.get("max_new_tokens", None if total is None else total - width)
    if new is not None and new < 1:
        raise ValueError(f"max_length={total} leaves no room after {width} prompt tokens. Use max_new_tokens.")
    room = math.inf if context is None else context - longest
    new = new or int(max(1, min(max(default, given.get("min_new_tokens", 0)), room)))
    window = given.get("prefix_window")
    if min(new, math.inf if window is None else window + given["block_size"]) > room:
        raise ValueError(
            f"{longest} prompt tokens plus max_new_tokens={new} exceed the backbone's context of {context}. "
            "Shorten the prompt or lower max_new_tokens."
        )
    return new


def _check_together(options: Options, limits: ModelLimits) -> None:
    o = options
    conflicts = {
        "threshold must be from 0 to 1, unless confidence='entropy'.": o.threshold < 0 and o.confidence != "entropy",
        f"min_new_tokens={o.min_new_tokens} is above max_new_tokens={o.max_new_tokens}. Lower it.": (
            o.min_new_tokens > o.max_new_tokens
        ),
        "suppress_tokens covers the whole vocabulary. Leave some out.": (
            len(set(o.suppress_tokens)) == limits.vocab_size
        ),
        "Give json_schema or scaffold, not both.": o.json_schema is not None and o.scaffold is not None,
        "json_schema and scaffold decide where the text ends. Leave min_new_tokens out.": (
            o.structured and o.min_new_tokens
        ),
        "json_schema and scaffold never reopen a slot. Leave remask_low_conf out.": o.structured and o.remask_low_conf,
        "json_schema and scaffold end with an EOS. Give an eos_token_id.": o.structured and not o.eos_token_id,
        "num_return_sequences can't be above best_of. Raise best_of.": o.num_return_sequences > o.copies,
        "best_of and num_return_sequences need sampling, or the candidates are equal. Give a temperature above 0.": (
            o.copies > 1 and not any(o.temperature)
        ),
        "output_scores and output_logits are for the exact methods. Use method='speculative'.": (
            (o.output_scores or o.output_logits) and not o.exact
        ),
        "best_of has `scores` of its own. With output_scores or output_logits, use num_return_sequences instead.": (
            (o.output_scores or o.output_logits) and o.best_of
        ),
        "scorer ranks candidates. Give best_of too.": o.scorer is not None and o.best_of is None,
        "past_key_values needs prefix reuse. Leave use_cache=False out.": (
            o.past_key_values is not None and not o.use_cache
        ),
        "compile=True needs prefix reuse. Leave use_cache=False out.": o.compile and not o.use_cache,
    }
    for message, found in conflicts.items():
        if found:
            raise ValueError(message)
    denoised = not o.exact or (o.method == "speculative" and not limits.draft_length)
    if denoised and o.block_size > (limits.trained_block_size or math.inf):
        warnings.warn(
            f"block_size={o.block_size} exceeds the {limits.trained_block_size} that this adapter was trained for.",
            stacklevel=5,
        )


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
    default_new = defaults.pop("max_new_tokens", None) or DEFAULT_NEW_TOKENS
    given = _merge([defaults, *sources], limits.vocab_size)
    given["method"] = _method(given, limits)
    if given["method"] not in EXACT_METHODS:
        given.setdefault("prefix_window", limits.prefix_window)
    given.setdefault("block_size", (given["method"] == "speculative" and limits.draft_length) or limits.block_size)
    given.setdefault("steps", limits.steps)
    given["temperature"] = _temperatures(given, len(lengths))
    if "scaffold" in given:
        given["scaffold"] = parse_scaffold(given["scaffold"])
        default_new = 1 + sum(len(p.encode()) if isinstance(p, str) else p.max_tokens for p in given["scaffold"])
    given.setdefault("min_new_tokens", max(given.pop("min_length", 0) - width, 0))
    standard = {name: given.pop(name) for name in APPLIED_BY_TRANSFORMERS if name in given}
    given["standard"] = {name: value for name, value in standard.items() if not is_neutral(name, value)}
    given["max_new_tokens"] = _new_tokens(given, default_new, width, max(lengths), limits.context)
    options = Options(**given)
    _check_together(options, limits)
    return options
