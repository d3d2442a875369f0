"""The cost model's choices, against a search through all of them."""

from functools import partial
from itertools import combinations, count
from random import Random

import pytest
from diffusion_lfm import DiffusionLFM
from diffusion_lfm.engine.backends.base import TILE, PassCosts
from diffusion_lfm.engine.drafters.pacing import ALLOWANCE, FIRST_CREDIT, DraftCosts, Pacer
from diffusion_lfm.engine.drafters.timing import TimedPass, Timings
from helpers import DEVICE, EOS, run, tiny_backbone
from hypothesis import given
from hypothesis import strategies as st

CPU, ADAPTER = PassCosts.estimate(near=0.05, sweep=0.14, far=0.08), DraftCosts(denoise=0.1, head=0.075)


@given(chances=st.lists(st.floats(0.01, 1), max_size=9, unique=True), sequences=st.integers(1, 8))
def test_no_other_choice_of_tokens_gains_more(chances, sequences):
    pacer = Pacer(CPU, ADAPTER)

    def gain(chosen):
        return sum(chosen) - pacer._price(sequences) * CPU.full_pass(sequences + len(chosen))

    best = max(gain(chosen) for size in range(len(chances) + 1) for chosen in combinations(chances, size))
    promised, least = pacer.best_cut(sequences, chances)
    kept = [chance for chance in chances if chance >= least]
    assert promised == pytest.approx(best) == gain(kept)


def test_a_doubtful_token_does_not_start_a_second_tile():
    pacer, full = Pacer(CPU, ADAPTER), [0.9] * (TILE - 1)
    assert pacer.best_cut(1, [*full[1:], 0.2])[1] == 0.2
    assert pacer.best_cut(1, [*full, 0.2])[1] == 0.9


def play(pacer, rounds, chances, rng, sequences=1):
    """Drafts whose chances are true. Returns the speed over plain decoding, and the rounds that had drafts."""
    plain, own, tokens, spent, drafted = pacer.costs.full_pass(sequences), pacer.drafting, 0, 0, 0
    for _ in range(rounds):
        kept = []
        if pacer.should_draft(sequences):
            kept = [chance for chance in chances if chance >= pacer.best_cut(sequences, chances)[1]]
            luck = rng.random()
            pacer.record(sequences, 0, kept, accepted := sum(luck < chance for chance in kept))
            spent += own.denoise * pacer.costs.products(own.rows * sequences)
            tokens, drafted = tokens + accepted, drafted + 1
        tokens, spent = tokens + sequences, spent + pacer.costs.full_pass(sequences + len(kept))
    return tokens / sequences * plain / spent, drafted


@given(denoise=st.floats(0.01, 0.4), sequences=st.integers(1, 4))
def test_useless_drafts_lose_little_and_good_ones_resume(denoise, sequences):
    pacer, rng = Pacer(CPU, DraftCosts(denoise)), Random(0)
    speed, drafted = play(pacer, 128, [0.02], rng, sequences)
    assert speed > 0.98 and drafted
    assert play(pacer, 600, [0.9, 0.8, 0.7] * sequences, rng, sequences)[1] > 450


def test_losing_drafts_pause_ever_longer_and_winning_ones_resume():
    pacer = Pacer(CPU, ADAPTER)

    def drafted_rounds(accepted):
        count = 0
        for _ in range(300):
            if pacer.should_draft(1):
                pacer.record(1, 2, [0.6, 0.3], accepted)
                count += 1
        return count

    assert drafted_rounds(accepted=0) < 30
    assert drafted_rounds(accepted=2) > 200


def test_bad_luck_does_not_stop_good_drafts():
    for seed in range(50):
        assert play(Pacer(CPU, ADAPTER), 40, [0.6, 0.35, 0.2], Random(seed))[1] == 40


def test_drafts_that_cost_nothing_never_pause():
    assert play(Pacer(CPU, DraftCosts(denoise=0)), 200, [0.02], Random(0)) == (1, 200)
    pacer = Pacer(CPU, DraftCosts(denoise=0))
    for _ in range(50):
        assert pacer.should_draft(1)
        pacer.record(1, 0, [0.6, 0.3], 0)


def test_where_passes_were_timed_the_clock_prices_drafts(monkeypatch):
    """The estimate says that they are free, and each takes a tenth of a pass."""
    monkeypatch.setattr("diffusion_lfm.engine.drafters.timing.clock", partial(next, count(step=0.001)))
    pacer, drafted = Pacer(CPU, DraftCosts(denoise=0), Timings(CPU)), 0
    pacer.note_pass(TimedPass(1, 1, 0, 0.01))
    for _ in range(200):
        if pacer.should_draft(1):
            with pacer.working():
                drafted += 1
            pacer.record(1, 0, [], 0)
    assert drafted == pytest.approx((FIRST_CREDIT + 200 * ALLOWANCE) / 0.1, abs=1.5)


@given(rows=st.integers(1, 12))
def test_the_floor_is_the_price_of_the_cheapest_further_rows(rows):
    pacer = Pacer(costs := PassCosts(((1, 1.0), (3, 1.4), (6, 1.5), (7, 2.0), (12, 2.4), (32, 6.0))), ADAPTER)
    cheapest = min((costs.full_pass(end) - costs.full_pass(rows)) / (end - rows) for end in range(rows + 1, 33))
    assert pacer.floor(1, rows) == pytest.approx(cheapest * pacer._price(1))


def test_a_denoiser_as_dear_as_the_backbone_soon_stops_drafting():
    backbone = tiny_backbone("lfm2_moe").to(DEVICE)
    model = DiffusionLFM(backbone, backbone.get_input_embeddings().weight[5].detach()).model
    stats = run(model, method="speculative", block_size=4, max_new_tokens=200, suppress_tokens=[EOS]).stats
    assert 0 < stats["denoising_steps"] < 30
