"""Any common prefix is shared, by its content."""

import copy
import pickle
from random import Random

import pytest
import torch
from diffusion_lfm.engine.model.cache import INTERVAL, KVPool
from helpers import ARCHITECTURES, EOS, PATHS, PROMPT, backbone_tokens, new_tokens, on_device, run
from hypothesis import given
from hypothesis import strategies as st

DOCUMENT = Random(0).choices(range(3, 384), k=250)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_same_document_under_another_question(shared_model, kind):
    model = shared_model(kind)
    past = run(model, [*DOCUMENT, *range(10, 30)], max_new_tokens=4).past_key_values
    for common in (250, 192, 191, 63):
        prompt = [*DOCUMENT[:common], *range(40, 50)]
        output = run(model, prompt, past_key_values=past, max_new_tokens=6)
        assert output.sequences[0, len(prompt) :].tolist() == backbone_tokens(model, prompt, max_new_tokens=6)
        assert output.stats["prefill_tokens"] == 10 + (0 if kind == "llama" else common % INTERVAL)
        shared = len(prompt) - output.stats["prefill_tokens"]
        assert (
            output.cache.caches[0].kv_slots[:shared].tolist() == past.caches[0].kv_slots[:shared].tolist()
        )  # not copied


@given(moves=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 90)), min_size=30, max_size=30))
def test_no_cell_is_lent_twice_and_dropped_ones_come_back(moves):
    pool, caches = KVPool(torch.zeros(0, 0, 1)), {}
    for owner, end in moves:
        if end % 3 and owner in caches:
            caches[owner].lend(end)
        else:
            caches[owner] = pool.open([], expected=end)
        kv_slots = [0, *(cell for cache in caches.values() for cell in cache.kv_slots)]
        assert len(kv_slots) == len(set(kv_slots)) and max(kv_slots) < pool.capacity <= 1 + 4 * (90 + INTERVAL)


def test_a_kept_prefix_can_be_copied_and_pickled(lfm):
    first = run(lfm, suppress_tokens=[EOS])
    prompt = [*first.sequences[0].tolist(), 7]
    for past, read in ((copy.deepcopy(first.cache), 2), (pickle.loads(pickle.dumps(first.cache)), len(prompt))):
        output = run(lfm, prompt, cache=past)
        assert output.stats["prefill_tokens"] == read and past.get_seq_length() == len(prompt) - 2
        assert output.sequences[0, len(prompt) :].tolist() == new_tokens(lfm, prompt)


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@torch.no_grad()
def test_embeddings_enter_the_prefix(model, path):
    embeds = model.get_input_embeddings()(on_device([PROMPT * 2, PROMPT[::-1] * 2])) * 1.5
    mask = on_device([[0] * 3 + [1] * 11, [1] * 14])
    for extra in ({"attention_mask": mask}, {"repetition_penalty": 1.3}):
        options = {"inputs_embeds": embeds, "max_length": 14 + 9, **extra}
        expected = model.backbone.generate(**options, do_sample=False)
        assert torch.equal(model.generate(**options, method="speculative", **path), expected)


@torch.no_grad()
def test_embeddings_are_known_by_their_content(shared_model):
    model = shared_model("llama")
    embeds = model.get_input_embeddings()(on_device([PROMPT * 2]))
    options = {"max_new_tokens": 5, "return_dict_in_generate": True}
    past = model.generate(inputs_embeds=embeds, **options).past_key_values
    embeds[0, 9, 0] += 0.5
    again = model.generate(inputs_embeds=embeds.clone(), past_key_values=past, **options)
    assert again.stats["prefill_tokens"] == 5
    assert torch.equal(again.sequences, model.generate(inputs_embeds=embeds, **options).sequences)
