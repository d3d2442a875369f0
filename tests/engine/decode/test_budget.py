"""A memory budget bounds what is held, changes no text, and starves no request."""

import gc
import weakref
from bisect import bisect_left
from random import Random

import pytest
import torch
from diffusion_lfm.engine.decode.prefixes import PrefixCache
from diffusion_lfm.engine.decode.scheduler import Scheduler
from diffusion_lfm.engine.model import cache as cache_module
from helpers import EOS, PROMPT, new_tokens, run
from scheduling import finish, sequence_for

ENDLESS = {"suppress_tokens": [EOS]}


def text(seed, length):
    return Random(seed).choices(range(3, 384), k=length)


def scheduler_with(model, tokens):
    """The scheduler with the smallest budget that has this many KV slots."""

    def make(total):
        return Scheduler(model.engine(), prefixes=PrefixCache(1 << 30), memory_budget=total)

    return make(bisect_left(range(1 << 22), tokens, key=lambda total: make(total).budget.kv_slots))


def held_bytes(scheduler, sequences):
    """Counted from the tensors themselves."""
    caches = [sequence.cache for sequence in sequences if sequence.cache] + scheduler.prefixes.caches
    tensors = [tail for cache in caches for tail in cache.conv_checkpoints.values()]
    return scheduler.pool.nbytes + sum({id(tensor): tensor.nbytes for tensor in tensors}.values())


def test_a_crowd_stays_within_the_budget_and_keeps_its_texts(model, monkeypatch):
    scheduler = scheduler_with(model, 400)
    sequences = []

    def resized(store, capacity, resize=cache_module._resized):
        result = resize(store, capacity)
        assert held_bytes(scheduler, sequences) + result.nbytes <= scheduler.budget.total
        return result

    long = {"method": "speculative", "max_new_tokens": 200, **ENDLESS}
    jobs = [
        (text(0, 30), long),
        (text(1, 20), long | {"temperature": 0.8, "seed": 3}),
        (text(0, 130), {"steps": 2, "block_size": 8, "max_new_tokens": 24, "method": "steps"}),
        (text(2, 250), long | {"max_new_tokens": 3}),
    ]
    expected = [new_tokens(model, prompt, **options) for prompt, options in jobs]
    monkeypatch.setattr(cache_module, "_resized", resized)
    monkeypatch.setattr("diffusion_lfm.engine.decode.budget.SLOTS_AHEAD_UNDER_LIMIT", 0)  # admit as many as can start
    sequences += [sequence_for(model, prompt, **options) for prompt, options in jobs]
    settled = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.busy:
        for progress in scheduler.step():
            settled[progress.sequence] += progress.tokens
        assert held_bytes(scheduler, sequences) <= scheduler.budget.total
    assert list(settled.values()) == expected and scheduler.preemptions


def test_generous_limits_on_length_do_not_stop_requests_from_running_together(lfm):
    scheduler = scheduler_with(lfm, 2000)
    for seed in range(6):
        scheduler.add(sequence_for(lfm, text(seed, 10), max_new_tokens=1500, **ENDLESS))
    assert len(scheduler.step()) == 6


def test_the_longest_request_that_is_accepted_does_run(lfm):
    scheduler = scheduler_with(lfm, 300)
    most = scheduler.most_tokens(sequence_for(lfm, PROMPT))
    assert 250 < most < 300
    with pytest.raises(ValueError, match="memory budget"):
        scheduler.add(sequence_for(lfm, text(0, most - 19), max_new_tokens=20))
    for seed in range(2):  # the first one's prefix gives way to the second
        sequence = sequence_for(lfm, text(seed, most - 20), max_new_tokens=20, pacing=False, **ENDLESS)
        assert len(finish(scheduler, sequence).tokens) == 20
    recorded = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True, "block_size": 32}
    assert scheduler.most_tokens(sequence_for(lfm, PROMPT, **recorded)) == 0


def test_small_requests_pass_a_large_one_that_must_wait_but_never_starve_it(lfm):
    scheduler = scheduler_with(lfm, 600)
    options = {"method": "autoregressive", "max_new_tokens": 5, **ENDLESS}
    first, second = (sequence_for(lfm, text(seed, length), **options) for seed, length in ((0, 300), (1, 540)))
    scheduler.add(first)
    scheduler.add(second)
    small = []
    while not second.tokens:
        small.append(sequence_for(lfm, [9], **options))
        scheduler.add(small[-1])
        scheduler.step()
        assert small[0].tokens and len(small) <= 11


def test_an_idle_pool_shrinks_to_its_prefixes_which_stay_right(model):
    scheduler = scheduler_with(model, 2000)
    for prompt in (text(0, 400), text(1, 100)):
        finish(scheduler, sequence_for(model, prompt))
    scheduler.prefixes.evict_oldest()
    scheduler.release_memory()
    assert scheduler.pool.nbytes <= 150 * model.engine().footprint.kv_slot
    again = finish(scheduler, sequence_for(model, [*text(1, 100), 9]))
    assert again.reused == 100 and again.tokens == new_tokens(
        model, again.prompt, method="speculative", max_new_tokens=4
    )
    scheduler.prefixes.clear()
    scheduler.release_memory()
    assert scheduler.pool.capacity == 1


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_failed_pass_frees_its_memory_and_the_queue_goes_on(lfm, monkeypatch, no_collector):
    scheduler = scheduler_with(lfm, 600)
    finish(scheduler, sequence_for(lfm, PROMPT))
    failing, waiting = (sequence_for(lfm, text(seed, 400)) for seed in range(2))
    scheduler.add(failing)
    scheduler.add(waiting)

    def small_zeros(like, *shape):
        if shape[1] > 300:
            raise MemoryError
        return like.new_zeros(shape)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(cache_module, "_zeros", small_zeros)
        scheduler.step()
    assert failing.finish == "error" and scheduler.pool.nbytes == lfm.engine().footprint.kv_slot
    finish(scheduler)
    assert waiting.tokens == new_tokens(lfm, waiting.prompt, max_new_tokens=4)


def test_a_failed_sequence_holds_nothing_until_a_collection(lfm, monkeypatch, no_collector):
    backend = lfm.engine().backend
    outputs = []

    def forward(batch, forward=backend.forward):
        output = forward(batch)
        outputs.append((weakref.ref(output), weakref.ref(batch.pool)))
        return output

    monkeypatch.setattr(backend, "forward", forward)
    broken = {"logits_processor": [lambda ids, scores: scores * torch.nan]}
    try:
        run(lfm, **broken)
    except ValueError:
        assert outputs[0][1]() is not None
    assert outputs[0][1]() is None
    scheduler = Scheduler(lfm.engine())
    scheduler.add(sequence := sequence_for(lfm, PROMPT, **broken))
    scheduler.step()
    assert isinstance(sequence.error, ValueError) and outputs[1][0]() is None


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_under_a_tight_budget_gets_its_own_texts(lfm, monkeypatch, seed):
    random = Random(seed)
    scheduler = scheduler_with(lfm, 260)
    monkeypatch.setattr(scheduler.backend, "chunk", 32)
    monkeypatch.setattr("diffusion_lfm.engine.decode.budget.SLOTS_AHEAD_UNDER_LIMIT", 0)
    monkeypatch.setattr(cache_module, "SLOTS_AHEAD_UNDER_LIMIT", 4)
    kinds = [{}, {"temperature": 1.0, "seed": 0}, {"scaffold": ["A: ", 3, " and so on," * 6, 4, "."]}]
    jobs = {}
    while len(jobs) < 10 or scheduler.busy:
        if len(jobs) < 10 and random.random() < 0.5:
            prompt = text(0, random.choice([1, 70])) + text(random.random(), random.randrange(1, 40))
            options = {"method": "speculative", "max_new_tokens": 70, **random.choice(kinds)}
            recorded = {"output_logits": random.random() < 0.3, "return_dict_in_generate": True}
            sequence = sequence_for(lfm, prompt, random.choice("ab"), [70], **options, **recorded)
            jobs[sequence] = options
            scheduler.add(sequence)
        if scheduler.waiting and random.random() < 0.01:
            scheduler.abort(scheduler.waiting[0])
        for progress in scheduler.step():
            progress.sequence.records = []
        if random.random() < 0.1:
            scheduler.release_memory()
        assert held_bytes(scheduler, jobs) <= scheduler.budget.total
    assert scheduler.preemptions
    for sequence, options in jobs.items():
        alone = new_tokens(lfm, sequence.prompt, **options)
        assert sequence.tokens == (alone[: len(sequence.tokens)] if sequence.finish == "aborted" else alone)
