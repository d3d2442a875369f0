import math
from collections import Counter

import pytest
import torch
import transformers
from diffusion_lfm.engine.decode.params import SAMPLING_OPTIONS, SamplingParams, Stage
from diffusion_lfm.engine.decode.processors import apply_cutoffs
from diffusion_lfm.engine.decode.repetition import is_healthy, penalise, repeated_ngrams
from diffusion_lfm.engine.decode.sampling import Sampler, read_picks
from diffusion_lfm.engine.model.batch import MASK
from helpers import EOS, PROMPT, backbone_tokens, batch, new_tokens, on_device, rows_of, run
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import GenerationConfig, TopKLogitsWarper, TopPLogitsWarper


def assert_distributed_as(counts, probabilities):
    assert counts.keys() <= probabilities.keys()
    total, scale = sum(counts.values()), sum(probabilities.values())
    expected = [total * value / scale for value in probabilities.values()]
    assert chisquare([counts[key] for key in probabilities], expected).pvalue > 0.001


@pytest.mark.slow
def test_sampled_speculation_has_the_backbones_distribution(shared_model, monkeypatch):
    model, prompt, temperature = shared_model("llama"), PROMPT * 2, 0.8
    monkeypatch.setattr("diffusion_lfm.engine.drafters.pacing.Pacer._price", lambda self, rows: 0.0)  # always draft
    monkeypatch.setattr("diffusion_lfm.engine.drafters.pacing.MIN_REACH_PROBABILITY", 0.0)
    exact = {(): 1.0}
    for _ in range(4):
        logits = model(on_device([prompt + list(path) for path in exact])).logits[:, -1].detach()
        logits[:, EOS] = -math.inf
        top = logits.topk(2)
        choices = zip(exact, top.indices.tolist(), (top.values / temperature).softmax(-1).tolist(), strict=True)
        exact = {(*path, t): exact[path] * p for path, ids, ps in choices for t, p in zip(ids, ps, strict=True)}
    counts, passes = Counter(), 0
    for seed in range(500):
        output = run(
            model, prompt, max_new_tokens=4, temperature=temperature, top_k=2, suppress_tokens=[EOS], seed=seed
        )
        counts[tuple(output.sequences[0, -4:].tolist())] += 1
        passes += output.stats["forward_passes"]
    assert 2 * 500 < passes < 4 * 500 - 25  # drafts were both kept and rejected
    assert_distributed_as(counts, exact)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (6, 0.8)])
def test_the_sampler_equals_transformers_warpers(top_k, top_p):
    logits = torch.randn(12, generator=torch.Generator().manual_seed(0))
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, logits[None] / 1.3))[0]
    sampler = Sampler(1.3, params=SamplingParams(top_k=top_k, top_p=top_p))
    rows = on_device(logits).expand(3000, -1)
    counts = Counter(pick.token for pick in read_picks([sampler.picks(rows, rows, range(3000))])[0])
    assert_distributed_as(counts, {token: p for token, p in enumerate(warped.softmax(-1).tolist()) if p})


def test_a_seed_gives_the_same_text_with_and_without_drafts(model):
    options = {"temperature": 0.3, "top_p": 0.9, "seed": 4}
    assert new_tokens(model, method="speculative", **options) == new_tokens(model, method="autoregressive", **options)


def test_equal_prompts_differ_and_a_seed_repeats_them(model, method):
    inputs, state = batch([PROMPT] * 3), torch.get_rng_state()
    options = {"temperature": 1.0, "max_new_tokens": 10, **inputs, **method}
    first, second, other = (model.generate(seed=seed, **options) for seed in (1, 1, 2))
    assert len({tuple(row) for row in first.tolist()}) == 3
    assert torch.equal(first, second) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())
    unseeded = [torch.manual_seed(seed) and model.generate(**options).tolist() for seed in (1, 1, 2)]
    assert unseeded[0] == unseeded[1] != unseeded[2]


def test_a_temperature_for_each_row(model, method):
    inputs = batch([PROMPT] * 2)
    output = model.generate(
        **inputs, temperature=[0, 2.0], seed=0, max_new_tokens=24, return_dict_in_generate=True, **method
    )
    greedy, sampled = rows_of(output, inputs)
    assert greedy == new_tokens(model, **method) != sampled


def test_what_counts_as_greedy(model, method):
    greedy = new_tokens(model, **method)
    assert new_tokens(model, temperature=5.0, top_k=1, **method) == greedy
    assert new_tokens(model, temperature=5.0, do_sample=False, **method) == greedy
    assert new_tokens(model, temperature=1e-30, **method) == greedy
    assert new_tokens(model, generation_config=GenerationConfig(do_sample=True), seed=0, **method) != greedy


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 2, "seed": 0}], ids=["greedy", "sampled"])
def test_bans_always_hold(model, method, sampling):
    favourites = list(set(new_tokens(model, **method)) - {EOS})
    assert not set(new_tokens(model, suppress_tokens=favourites, **method, **sampling)) & set(favourites)
    tokens = new_tokens(model, eos_token_id=favourites, min_new_tokens=11, **method, **sampling)
    assert len(tokens) > 11 and not set(tokens[:11]) & set(favourites)


@pytest.mark.slow
@given(size=st.integers(1, 3), limit=st.integers(1, 3), window=st.none() | st.integers(4, 9), seed=st.integers(0, 9))
def test_repetition_limits_hold_in_the_final_text(model, method, size, limit, window, seed):
    options = {"repetition_window": window, "min_new_tokens": 16, "max_new_tokens": 16, **method}
    options |= {"temperature": float(seed % 2), "top_k": 2, "seed": seed}  # an exhausted top-k forces nothing
    tokens, reach = new_tokens(model, no_repeat_ngram_size=size, **options), window or 16
    for start in range(16):
        part = tokens[start : start + reach]
        grams = [tuple(part[i : i + size]) for i in range(len(part) - size + 1)]
        assert len(grams) == len(set(grams))
    tokens = new_tokens(model, max_repeat=limit, **options)
    assert all(max(Counter(tokens[start : start + reach]).values()) <= limit for start in range(16))


@given(sequences=st.lists(st.lists(st.sampled_from([MASK, 0, 1, 1]), min_size=1, max_size=9), min_size=40, max_size=40))
def test_ngram_bans_equal_brute_force(sequences):
    for sequence in sequences:
        for position in (at for at, token in enumerate(sequence) if token == MASK):
            for size in (2, 3):
                expected = set()
                for token in (0, 1):
                    filled = [*sequence[:position], token, *sequence[position + 1 :]]
                    grams = [filled[i : i + size] for i in range(len(filled) - size + 1)]
                    own = grams[max(0, position - size + 1) : position + 1]
                    if any(MASK not in gram and grams.count(gram) > 1 for gram in own):
                        expected.add(token)
                assert repeated_ngrams(sequence, position, size, None) == expected


def test_the_penalty_grows_with_the_count_up_to_its_cap():
    logits = torch.tensor([[8.0, 8.0, -1.0, 8.0]])
    penalise(logits, [0, 1, 1, 2, 2, 2, 2, MASK], penalty=2.0, cap=3)
    assert logits.tolist() == [[4.0, 2.0, -8.0, 8.0]]


def test_health():
    assert is_healthy([*range(50), *[7] * 8]) and is_healthy([])
    assert not is_healthy([*range(50), *[7] * 9]) and not is_healthy([1, 2, 3, 4, 5] * 4)


def test_a_logits_processor_sees_each_position(model, method):
    def count(ids, scores):
        return torch.full_like(scores, -math.inf).index_fill(1, on_device([100 + ids.shape[1]]), 0)

    assert new_tokens(model, logits_processor=[count], **method) == list(range(107, 131))


@pytest.mark.parametrize("copies", [{}, {"num_return_sequences": 2}, {"best_of": 3}], ids=str)
def test_with_a_seed_for_each_prompt_a_row_is_as_it_is_alone(lfm, method, copies):
    options = {"temperature": 1.0, "max_new_tokens": 6, "return_dict_in_generate": True, **method, **copies}
    prompts, seeds = [PROMPT, [9, 8], PROMPT], [7, 7, 2**70]

    def rows(prompts, seed):
        inputs = batch(prompts)
        return rows_of(lfm.generate(**inputs, seed=seed, **options), inputs)

    assert rows(prompts, seeds) == [
        row for prompt, seed in zip(prompts, seeds, strict=True) for row in rows([prompt], seed)
    ]


@pytest.mark.parametrize(
    ("name", "value", "warper"),
    [
        ("min_p", 0.2, transformers.MinPLogitsWarper),
        ("typical_p", 0.5, transformers.TypicalLogitsWarper),
        ("epsilon_cutoff", 0.03, transformers.EpsilonLogitsWarper),
        ("eta_cutoff", 0.2, transformers.EtaLogitsWarper),
    ],
)
def test_a_cutoff_keeps_the_tokens_that_transformers_keeps(name, value, warper):
    scores = torch.randn(200, 50, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 6, 200)[:, None]
    scores[:, 7] = -math.inf
    expected = warper(value)(None, scores.clone())
    apply_cutoffs(scores, SamplingParams(**{name: value}))
    assert torch.equal(scores, expected)


@pytest.mark.parametrize(
    ("frequency", "presence", "bias"), [(0.7, 0, {}), (0, -2, {}), (0, 0, {9: 4}), (-1, 2, {"9": 3})]
)
def test_penalties_and_biases_follow_openais_formula(lfm, frequency, presence, bias):
    def formula(ids, scores):
        counts = ids[0, len(PROMPT) :].bincount(minlength=scores.shape[1])
        scores = scores - frequency * counts - presence * (counts > 0)
        scores[0, 9] += sum(bias.values())
        return scores

    options = {"frequency_penalty": frequency, "presence_penalty": presence, "logit_bias": bias}
    expected = backbone_tokens(lfm, logits_processor=[formula], max_new_tokens=40)
    assert new_tokens(lfm, max_new_tokens=40, **options) == expected != new_tokens(lfm, max_new_tokens=40)


def test_every_option_that_changes_scores_leaves_the_fast_path():
    assert SamplingParams().keeps_the_best
    for name, option in SAMPLING_OPTIONS.items():
        changes_scores = option.stage not in (Stage.CUTOFF, Stage.SETTING)
        assert SamplingParams(**{name: 3}).keeps_the_best != changes_scores, name
