"""Which of generate()'s options a block-diffusion checkpoint's own sampler refuses, and why."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..spelling import argument, keyword
from .params import SAMPLING_OPTIONS, Stage
from .standard import APPLIED_BY_TRANSFORMERS, is_neutral

_NO_ORDER = "it denoises a whole block at once, so the text before a token is still noise when that token is drawn"
_NO_CONFIDENCE = "it redraws every position in every step, and commits none by confidence"
_NO_SINGLE_PICK = "a token comes from several steps, and not from one row of logits"

_REASONS = {
    "threshold": _NO_CONFIDENCE,
    "confidence": _NO_CONFIDENCE,
    "remask_low_conf": _NO_CONFIDENCE,
    "prefix_window": "it was trained to read its whole text",
    "output_logits": _NO_SINGLE_PICK,
    "output_scores": _NO_SINGLE_PICK,
    **dict.fromkeys(("json_schema", "scaffold", "logits_processor", "prefix_allowed_tokens_fn"), _NO_ORDER),
    **dict.fromkeys(APPLIED_BY_TRANSFORMERS, _NO_ORDER),
    **{name: _NO_ORDER for name, option in SAMPLING_OPTIONS.items() if option.stage in (Stage.PENALTY, Stage.BAN)},
    "temperature": "its schedule sets the temperature of each step, and it can't decode greedily",
}


def without_stored_temperature(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out a generation config's temperature, unless it is 0. Such configs often hold one by habit."""
    return {name: value for name, value in config.items() if name != "temperature" or value == 0}


def refusals(settings: Mapping[str, Any], block_size: int) -> Iterator[str]:
    """A message for each of these checked settings that makes no sense for such a model."""
    for name, reason in _REASONS.items():
        if name in settings and _has_effect(name, settings[name]):
            yield f"{argument(name)} can't be used with this block-diffusion checkpoint: {reason}. Leave it out."
    if not settings.get("do_sample", True):
        yield (
            "do_sample=False can't be used with this block-diffusion checkpoint: it starts from random tokens, and "
            "always samples. Leave it out, and give a seed to repeat an answer."
        )
    if settings.get("method", "steps") != "steps":
        yield (
            f"{keyword('method', settings['method'])} can't be used with this block-diffusion checkpoint: it predicts "
            "no next token, so it neither verifies drafts nor writes one token at a time. "
            f"Leave it out, and choose {argument('steps')}."
        )
    if settings.get("block_size", block_size) != block_size:
        yield (
            f"{keyword('block_size', settings['block_size'])} can't be used with this block-diffusion checkpoint: "
            f"it was trained on blocks of {block_size}. Leave it out."
        )


def _has_effect(name: str, value: Any) -> bool:
    if name in SAMPLING_OPTIONS:
        return bool(value != SAMPLING_OPTIONS[name].default)
    if name in ("output_logits", "output_scores", "remask_low_conf", "logits_processor"):
        return bool(value)
    if name in APPLIED_BY_TRANSFORMERS:
        return not is_neutral(name, value)
    return value is not None
