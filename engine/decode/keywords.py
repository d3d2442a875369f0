"""Which keywords generate() takes, and the check of each one's value by itself."""

import difflib
import math
import numbers
import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from ..checks import choice, having, integer, list_of, number, plain, several, token_ids
from ..spelling import argument, using_flags
from .options import CONFIDENCES, MAX_CANDIDATES, METHODS, Options
from .params import SAMPLING_OPTIONS
from .standard import APPLIED_BY_TRANSFORMERS, IGNORED, REFUSED, is_neutral

Settings = dict[str, Any]
"""Checked values by their keywords, on their way to becoming `Options`."""

KEYWORDS = frozenset(
    ({declared.name for declared in fields(Options)} - {"sampling", "for_transformers", "early_processors"})
    | {"do_sample", "max_length", "min_length", *SAMPLING_OPTIONS, *APPLIED_BY_TRANSFORMERS}
)


def check_settings(settings: Mapping[str, Any]) -> None:
    """Check the values of a stored generation config, as far as that can be done without the model or a prompt."""
    with using_flags({}):  # A stored setting keeps its name in an error, even if a flag has the same meaning.
        merge_sources([{name: value for name, value in settings.items() if name in KEYWORDS}], sys.maxsize)


def merge_sources(sources: Iterable[Mapping[str, Any]], vocab_size: int) -> Settings:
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
