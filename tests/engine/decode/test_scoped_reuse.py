"""Nothing crosses scopes, and within one, no request learns how far it matched another."""

from random import Random

import pytest
from diffusion_lfm.engine.decode.prefixes import PrefixCache
from diffusion_lfm.engine.decode.scheduler import Scheduler
from helpers import EOS, new_tokens
from scheduling import finish, sequence_for

RANDOM = Random(0)
SYSTEM = [*RANDOM.choices(range(10, 380), k=69), EOS]
SECRET = [*RANDOM.choices(range(10, 380), k=19), EOS]
HEADER = [5, 6, 7]  # of the assistant's turn
CHAT = SYSTEM + SECRET + HEADER
ENDS = [len(SYSTEM), len(SYSTEM + SECRET)]
ENDLESS = {"suppress_tokens": [EOS]}


@pytest.fixture(params=["llama", "lfm2"])
def model(request, shared_model):
    return shared_model(request.param)


def new_scheduler(model):
    return Scheduler(model.engine(), prefixes=PrefixCache(1 << 30))


def observe(model, victim, guess, together=False):
    """What the guess's owner can see: the tokens reused, and the steps up to its first token."""
    scheduler = new_scheduler(model)
    scheduler.add(victim)
    if not together:
        finish(scheduler)
    scheduler.add(guess)
    steps = 0
    while not guess.tokens:
        scheduler.step()
        steps += 1
    return guess.reused, steps


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("scope", ["b", None])
def test_another_scope_shares_nothing_and_waits_for_nothing(model, scope, together):
    victim = sequence_for(model, CHAT, "a", ENDS)
    assert observe(model, victim, sequence_for(model, CHAT, scope, ENDS), together) == (0, 1)


def test_the_drafter_is_told_the_scope(model, monkeypatch):
    drafter = model.engine().drafter
    scopes = []
    monkeypatch.setattr(drafter, "history", lambda sampled, private, scope: scopes.append(scope))
    finish(new_scheduler(model), sequence_for(model, CHAT, "a", pacing=False, **ENDLESS))
    assert scopes == ["a"]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("ends", "expected"), [(ENDS, len(SYSTEM)), ([], 64)], ids=["chat", "raw"])
def test_a_partial_match_looks_like_any_other(model, ends, expected, together):
    seen = set()
    for matched in (0, 1, 12, len(SECRET) - 1):
        for rest in ([], [9, EOS, *HEADER]):
            prompt = SYSTEM + SECRET[:matched] + rest if matched else [*SYSTEM, 9]
            guess = sequence_for(model, prompt, "a", range(len(prompt) + 1), max_new_tokens=1)
            seen.add(observe(model, sequence_for(model, CHAT, "a", ends, max_new_tokens=1), guess, together))
    assert seen == {(expected, 2 if together else 1)}


@pytest.mark.parametrize("new", [1, 5])
def test_a_guess_that_continues_a_cached_text_learns_nothing(model, new):
    for matched in range(new + 1):
        scheduler = new_scheduler(model)
        victim = finish(scheduler, sequence_for(model, CHAT, "a", max_new_tokens=new, **ENDLESS))
        guess = sequence_for(model, [*CHAT, *victim.tokens[:matched], 9], "a", max_new_tokens=1)
        assert finish(scheduler, guess).reused == 64


def test_a_short_prompt_is_not_waited_for(model):
    victim = sequence_for(model, SECRET[:9], "a")
    assert observe(model, victim, sequence_for(model, SECRET[:12], "a"), together=True) == (0, 1)


def test_a_planted_guess_is_not_pushed_out_by_a_prompt_that_continues_it(model):
    scheduler = new_scheduler(model)
    planted = SYSTEM + SECRET[:5]
    finish(scheduler, sequence_for(model, planted, "a", [len(planted) - 1], max_new_tokens=1))
    finish(scheduler, sequence_for(model, CHAT, "a", ENDS))
    assert finish(scheduler, sequence_for(model, planted, "a")).reused == len(planted) - 1


@pytest.mark.parametrize("ending", [ENDLESS, {"min_new_tokens": 2, "logit_bias": {EOS: 100}}], ids=["cut", "ended"])
def test_a_follow_up_turn_reads_only_what_is_new(model, ending):
    scheduler = new_scheduler(model)
    prompt, ends = CHAT, ENDS
    turn = finish(scheduler, sequence_for(model, prompt, "a", ends, **ending))
    for question in ([20, 21, EOS], [22, EOS]):
        already_read = len(prompt + turn.tokens) - 1
        history = [*prompt, *(token for token in turn.tokens if token != EOS), EOS]
        prompt, ends = history + question + HEADER, [*ends, len(history), len(history + question)]
        turn = finish(scheduler, sequence_for(model, prompt, "a", ends, **ending))
        assert turn.reused == already_read
        assert turn.tokens == new_tokens(model, prompt, max_new_tokens=4, **ending)
    assert len(scheduler.prefixes.caches) == 1
    for matched, end in ((len(prompt), ends[-1]), (ends[2] + 1, ends[2]), (ends[1] - 1, ends[0])):
        edited = finish(scheduler, sequence_for(model, [*prompt[:matched], 9], "a"))
        assert edited.reused == end and edited.tokens == new_tokens(model, edited.prompt, max_new_tokens=4)
