"""Sampling, in torch and in the native engine, against transformers' processors."""

import math
from functools import partial
from itertools import combinations

import pytest
import torch
import transformers
from diffusion_lfm.engine.backends.native import abi
from diffusion_lfm.engine.decode.params import SAMPLING_OPTIONS, SamplingParams
from diffusion_lfm.engine.decode.sampling import Sampler, read_picks
from diffusion_lfm.engine.model.noise import gumbel_rows
from helpers import tiny_backbone, wrap
from scipy.stats import chisquare

pytestmark = pytest.mark.cpu

WARPERS = {
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}
VALUES = {"top_k": 21, "top_p": 0.83, "min_p": 0.07, "typical_p": 0.71, "epsilon_cutoff": 0.031, "eta_cutoff": 0.09}
COMBINATIONS = [dict(chosen) for size in range(7) for chosen in combinations(VALUES.items(), size)]


@pytest.fixture(scope="module")
def native():
    return wrap(tiny_backbone("llama")).engine(compile=True).backend


@pytest.fixture(params=["native", "torch"])
def backend(request, native):
    return native if request.param == "native" else None


@pytest.fixture(autouse=True)
def stable_sort(monkeypatch):
    """Of the tokens that tie at top_p's edge, transformers drops those that its sort happens to put first."""
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))


def warp(logits, temperature, cutoffs):
    scores = logits / temperature
    for name, value in cutoffs.items():
        scores = WARPERS[name](value)(None, scores)
    return scores


def sample(backend, logits, temperature, cutoffs):
    """The tokens, and those that the same noise picks from transformers' scores."""
    sampler = Sampler(temperature, SamplingParams(**cutoffs), seed=3)
    sampler.run_on(backend)
    assert bool(sampler._sample_rows) == bool(backend)
    positions = range(len(logits))
    (picks,) = read_picks([sampler.picks(logits, logits, positions)])
    noise = gumbel_rows(sampler.key, positions, logits.shape[1], logits.device)
    return [pick.token for pick in picks], (warp(logits, temperature, cutoffs) + noise).argmax(dim=1).tolist()


def random_logits(rows, width, step=None):
    """From flat rows to peaked ones, with bans. With a `step`, they are full of ties."""
    generator = torch.Generator().manual_seed(width)
    logits = torch.randn(rows, width, generator=generator) * torch.linspace(0, 5, rows)[:, None]
    logits = (logits / step).round() * step if step else logits
    return logits.index_fill(1, torch.arange(1, width, 9), -1e30)


def test_c_has_every_cutoff_in_the_options_order():
    names = [name for name, option in SAMPLING_OPTIONS.items() if option.is_cutoff]
    assert names == [kind.name.lower() for kind in abi.CutoffKind] == list(WARPERS)


@pytest.mark.parametrize("step", [None, 0.5], ids=["distinct", "ties"])
def test_every_combination_picks_what_transformers_processors_leave(backend, step):
    logits = random_logits(200, 77, step)
    for cutoffs in COMBINATIONS:
        tokens, expected = sample(backend, logits, 1.3, cutoffs)
        assert tokens == expected, cutoffs


@pytest.mark.parametrize("cutoffs", [{}, {"top_p": 0.95}, {"top_k": 3000, "top_p": 0.3}, {"typical_p": 0.2}], ids=str)
def test_a_large_vocabulary_in_bf16(native, cutoffs):
    tokens, expected = sample(native, random_logits(6, 128_256).bfloat16().float(), 0.8, cutoffs)
    assert tokens == expected


@pytest.mark.parametrize("cutoffs", [{}, *({name: value} for name, value in VALUES.items()), VALUES], ids=str)
def test_the_tokens_have_the_processors_distribution(backend, cutoffs):
    logits = random_logits(5, 40, step=0.5)[1:2]
    probabilities = warp(logits, 1.3, cutoffs)[0].double().softmax(dim=0)
    tokens, _ = sample(backend, logits.expand(4000, -1), 1.3, cutoffs)
    counts = torch.tensor(tokens).bincount(minlength=40)
    assert torch.equal(counts > 0, probabilities > 0)
    assert chisquare(counts[counts > 0], 4000 * probabilities[counts > 0]).pvalue > 0.001


@pytest.mark.parametrize(
    "cutoffs",
    [{"top_k": 10**6}, {"top_p": 1e-12}, {"min_p": 1.0}, {"typical_p": 1e-12}, {"epsilon_cutoff": 0.999}],
    ids=str,
)
@pytest.mark.parametrize("width", [1, 2, 16, 333])
def test_the_ends_of_each_range(backend, cutoffs, width):
    tokens, expected = sample(backend, random_logits(40, width), 0.7, cutoffs)
    assert tokens == expected


def test_extreme_temperatures_respect_bans(backend):
    logits = random_logits(40, 99)[1:]
    scores = logits.index_fill(1, torch.arange(50), -math.inf)
    for temperature in (1e-300, 1e-9, 1e300):
        sampler = Sampler(temperature, SamplingParams(top_k=70, top_p=0.9))
        sampler.run_on(backend)
        tokens = [pick.token for pick in read_picks([sampler.picks(logits, scores, range(39))])[0]]
        assert min(tokens) >= 50 and (tokens == scores.argmax(dim=1).tolist()) == (temperature < 1)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_scores_that_are_not_finite_raise(native, bad):
    sampler = Sampler(1.0, SamplingParams(**VALUES))
    sampler.run_on(native)
    good = random_logits(2, 50)[1:]
    spoilt = good.index_fill(1, torch.arange(50) if bad < 0 else torch.tensor(49), bad)
    with pytest.raises(RuntimeError, match="non-finite logits"):
        _ = sampler.pick(spoilt, spoilt, 0).token
    with pytest.raises(ValueError, match="No token has a finite score"):
        _ = sampler.pick(good, spoilt, 0).token
