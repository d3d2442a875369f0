"""The sampling that a backbone's publisher recommends. Thinking models loop when greedy, so conversations use it."""

import warnings
from collections.abc import Mapping
from typing import Any

from ..engine.decode.keywords import check_settings
from ..engine.decode.params import SAMPLING_OPTIONS

_CUTOFFS = [name for name, option in SAMPLING_OPTIONS.items() if option.is_cutoff]


def with_default_sampling(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return generate()'s `options` without their Nones, and with the backbone's sampling if they choose none.

    Options choose their sampling by a temperature or by a cutoff such as top_p. So may the generation config of the
    Diffusion LFM repository, which generate() applies by itself.
    """
    chosen = {name: value for name, value in options.items() if value is not None}
    repository = model.generation_defaults()
    if _chooses_sampling(chosen) or _chooses_sampling(repository):
        return chosen
    recommended = _recommended(model.backbone.generation_config.to_diff_dict())
    return {name: value for name, value in recommended.items() if name not in repository} | chosen


def has_cutoff(options: Mapping[str, Any]) -> bool:
    """Whether the options limit the tokens to sample from."""
    return any(options.get(name) not in (None, SAMPLING_OPTIONS[name].default) for name in _CUTOFFS)


def _chooses_sampling(options: Mapping[str, Any]) -> bool:
    return "temperature" in options or bool(options.get("do_sample")) or has_cutoff(options)


def _recommended(config: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling options of a backbone's generation config. A value that is out of range is left out."""
    names = ["repetition_penalty", "repetition_window"]
    options = {}
    if config.get("do_sample", "temperature" in config):
        names += ["temperature", *_CUTOFFS]
        options["temperature"] = 1.0
    for name in filter(config.__contains__, names):
        try:
            check_settings({name: config[name]})
        except (TypeError, ValueError) as error:
            warnings.warn(f"In the backbone's generation config, {error} It is left out.", stacklevel=1)
        else:
            options[name] = config[name]
    return options
