"""The backbone's own sampling, where a conversation chooses none."""

from types import SimpleNamespace

import pytest
from diffusion_lfm.tools.sampling_defaults import with_default_sampling
from transformers import GenerationConfig

RECOMMENDED = {"temperature": 0.6, "top_p": 0.95, "repetition_penalty": 1.05}


def model_with(backbone, **repository):
    config = GenerationConfig(eos_token_id=2, max_new_tokens=7, **backbone)
    return SimpleNamespace(backbone=SimpleNamespace(generation_config=config), generation_defaults=lambda: repository)


def test_options_that_choose_no_sampling_get_the_backbones():
    model = model_with(RECOMMENDED | {"do_sample": True}, do_sample=False)
    assert with_default_sampling(model, {"temperature": None}) == RECOMMENDED
    for options in ({"seed": 1}, {"top_p": 1.0}, {"repetition_penalty": 1.2, "top_k": 0}):
        assert with_default_sampling(model, options) == RECOMMENDED | options
    for options in ({"temperature": 0}, {"temperature": 0.9}, {"top_k": 5}):
        assert with_default_sampling(model, options) == options


def test_a_greedy_backbone_stays_greedy_and_the_repository_comes_first():
    assert with_default_sampling(model_with({}), {}) == {}
    assert with_default_sampling(model_with(RECOMMENDED | {"do_sample": False}), {}) == {"repetition_penalty": 1.05}
    assert with_default_sampling(model_with({"do_sample": True}), {}) == {"temperature": 1.0}
    assert with_default_sampling(model_with(RECOMMENDED | {"do_sample": True}, temperature=0.2), {}) == {}


def test_a_value_out_of_range_does_not_fail_every_request():
    with pytest.warns(UserWarning, match="top_k"):
        assert with_default_sampling(model_with({"do_sample": True, "top_k": -1}), {}) == {"temperature": 1.0}
