"""Prefixes that outlive their sequences change no text, and stay within their budget."""

import pytest
from diffusion_lfm.engine.decode.prefixes import PrefixCache
from diffusion_lfm.engine.decode.scheduler import Scheduler
from diffusion_lfm.engine.structure.guides import make_guide
from helpers import EOS, PROMPT, VOCABULARY, new_tokens
from hypothesis import given
from hypothesis import strategies as st
from test_scheduler import request

OPTIONS = {"method": "speculative", "max_new_tokens": 4}


def answer(model, scheduler, *prompts):
    sequences = [request(model, prompt, **OPTIONS) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    return sequences


prompts = st.builds(
    lambda n, end: PROMPT * n + end, st.sampled_from([1, 10, 20]), st.lists(st.integers(7, 8), max_size=2)
)


@given(waves=st.lists(st.lists(prompts, min_size=1, max_size=3), max_size=3), budget=st.integers(0, 150_000))
def test_kept_prefixes_change_no_text(model, waves, budget):
    scheduler = Scheduler(model.engine(), prefixes=(kept := PrefixCache(budget)))
    for wave in waves:
        for sequence in answer(model, scheduler, *wave):
            assert sequence.tokens == new_tokens(model, sequence.prompt, **OPTIONS)
        kv_slots = {cell for cache in kept.caches for cell in cache.kv_slots}
        assert len(kv_slots) * scheduler.pool.bytes_per_token() <= kept.bytes <= budget


def test_the_prefix_that_was_used_longest_ago_goes(lfm):
    scheduler = Scheduler(lfm.engine(), prefixes=(kept := PrefixCache(1 << 30)))
    a, b, c = ([first, *PROMPT * 10] for first in (7, 8, 9))
    answer(lfm, scheduler, a, b)
    kept.budget = kept.bytes * 5 // 4
    reused = [answer(lfm, scheduler, prompt)[0].reused for prompt in (a, c, a, PROMPT * 60, c, b)]
    assert reused == [70, 0, 70, 0, 70, 0]


def test_requests_that_arrive_together_read_their_common_part_once(lfm):
    scheduler = Scheduler(lfm.engine(), prefixes=PrefixCache(0))
    sequences = answer(lfm, scheduler, *([*PROMPT * 20, *[last] * 12] for last in (7, 7, 8)), [9, 9])
    assert [sequence.reused for sequence in sequences] == [0, 152, 128, 0]


def test_a_prompt_that_ends_where_another_has_only_borrowed(shared_model):
    model = shared_model("llama")
    scheduler = Scheduler(model.engine(), prefixes=PrefixCache(1 << 30))
    answer(model, scheduler, [*PROMPT, 7])
    assert answer(model, scheduler, [*PROMPT, 8], PROMPT)[1].tokens == new_tokens(model, PROMPT, **OPTIONS)


def test_a_grammar_that_fails_in_a_draft_only_ends_the_draft(tok):
    guide = make_guide({"type": "array"}, None, tok, (EOS,), VOCABULARY)
    guide.start(20)
    wrong, draft = int(guide.forbidden().nonzero()[-1]), guide.for_draft()
    draft.advance(wrong, None)
    assert draft.done and not guide.done
    with pytest.raises(ValueError, match="can't be followed"):
        guide.advance(wrong, 20)
