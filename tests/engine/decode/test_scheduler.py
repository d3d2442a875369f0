"""A request's text is the same whenever others join, finish, fail or are aborted."""

import math

import pytest
import torch
from diffusion_lfm.engine.decode.calls import Call
from diffusion_lfm.engine.decode.scheduler import Scheduler
from helpers import EOS, PROMPT, VOCABULARY, new_tokens
from hypothesis import given
from hypothesis import strategies as st

OPTIONS = [
    {"method": "speculative"},
    {"method": "autoregressive", "repetition_penalty": 1.3},
    {"method": "speculative", "temperature": 0.8, "top_k": 5, "seed": 3},
    {"steps": 2, "block_size": 4, "prefix_window": 3},
    {"threshold": 0.2, "block_size": 5, "temperature": 0.5, "seed": 1},
    {"method": "speculative", "scaffold": ["A: ", 3, "."]},
]
requests = st.fixed_dictionaries(
    {
        "prompt": st.tuples(st.integers(0, 2), st.lists(st.integers(3, VOCABULARY - 1), min_size=1, max_size=9)),
        "options": st.sampled_from(OPTIONS),
        "joins": st.integers(0, 6),
        "aborted": st.none() | st.integers(0, 5),
    }
)


def request(model, prompt, **options):
    prompts, options, guide, _ = model._prepare(torch.tensor([prompt]), None, {"max_new_tokens": 10} | options)
    return Call(model.engine(), options).open(prompts, guide, options.temperature)[0]


@pytest.mark.slow
@given(crowd=st.lists(requests, min_size=2, max_size=4), most=st.integers(2, 4))
def test_a_request_is_the_same_alone_and_in_a_crowd(every_model, crowd, most):
    scheduler, step = Scheduler(every_model.engine(), max_running=most), 0
    prompts = [PROMPT * one["prompt"][0] + one["prompt"][1] for one in crowd]
    sequences = [request(every_model, prompt, **one["options"]) for prompt, one in zip(prompts, crowd, strict=True)]
    settled = {sequence: [] for sequence in sequences}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler.backend, "chunk", 8)
        while scheduler.busy or step <= 6:
            for one, sequence in zip(crowd, sequences, strict=True):
                if step == one["joins"]:
                    scheduler.add(sequence)
                if one["aborted"] is not None and step == one["joins"] + one["aborted"]:
                    scheduler.abort(sequence)
            for progress in scheduler.step():
                settled[progress.sequence] += progress.tokens
            step += 1
    for one, prompt, sequence in zip(crowd, prompts, sequences, strict=True):
        alone = new_tokens(every_model, prompt, **{"max_new_tokens": 10} | one["options"])
        assert settled[sequence] == (alone[: len(settled[sequence])] if sequence.finish == "aborted" else alone)
        assert sequence.cache is None and not sequence.error


def test_a_long_prompt_is_read_between_the_rounds_of_others(lfm, monkeypatch):
    scheduler, options = Scheduler(lfm.engine()), {"method": "autoregressive", "suppress_tokens": [EOS]}
    monkeypatch.setattr(scheduler.backend, "chunk", 16)
    short, long = request(lfm, [9], **options), request(lfm, PROMPT * 10, **options)
    scheduler.add(short)
    scheduler.step()
    scheduler.add(long)
    rounds = [[progress.sequence for progress in scheduler.step()] for _ in range(5)]
    assert rounds == [[short]] * 4 + [[short, long]]


def test_a_request_shares_the_prefix_of_a_running_one(lfm):
    scheduler = Scheduler(lfm.engine())
    for ending in (7, 8):
        scheduler.add(sequence := request(lfm, [*PROMPT * 10, *[ending] * 12], suppress_tokens=[EOS]))
        scheduler.step()
    while scheduler.busy:
        scheduler.step()
    assert scheduler.counts.prefill_tokens == 82 + 82 - 64
    assert sequence.tokens == new_tokens(lfm, sequence.prompt, suppress_tokens=[EOS], max_new_tokens=10)


def test_a_failing_request_ends_alone(model, method):
    def broken(ids, scores):
        return scores / math.nan if ids.shape[1] > len(PROMPT) + 2 else scores

    scheduler, options = Scheduler(model.engine()), {"suppress_tokens": [EOS], "max_new_tokens": 10, **method}
    failing = [request(model, PROMPT, logits_processor=[one], **options) for one in (broken, lambda *args: 1 / 0)]
    for sequence in (*failing, healthy := request(model, PROMPT, **options)):
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    assert [(one.finish, type(one.error)) for one in failing] == [("error", ValueError), ("error", ZeroDivisionError)]
    assert healthy.tokens == new_tokens(model, **options)


def test_the_time_limit_holds_inside_a_prompt_and_in_the_queue(lfm, monkeypatch):
    scheduler = Scheduler(lfm.engine(), max_running=1)
    monkeypatch.setattr(scheduler.backend, "chunk", 4)
    for sequence in (sequences := [request(lfm, PROMPT * 20, max_time=1e-9) for _ in range(2)]):
        scheduler.add(sequence)
    assert [progress.sequence for _ in range(2) for progress in scheduler.step()] == sequences and not scheduler.busy
    assert [(sequence.finish, sequence.tokens) for sequence in sequences] == [("time", [])] * 2


@pytest.fixture
def rows_read(lfm, monkeypatch):
    """The number of tokens in each pass, where a chunk has 64."""
    backend, rows = lfm.engine().backend, []
    monkeypatch.setattr(backend, "chunk", 64)
    monkeypatch.setattr(
        backend, "forward", lambda batch, run=backend.forward: rows.append(batch.offsets[-1]) or run(batch)
    )
    return rows


def test_a_short_request_behind_long_prompts_waits_about_one_chunk(lfm, rows_read):
    scheduler, options = Scheduler(lfm.engine()), {"method": "autoregressive", "suppress_tokens": [EOS]}
    for first in range(10, 14):
        scheduler.add(request(lfm, [first, *PROMPT * 30], **options))
    scheduler.step()
    scheduler.add(short := request(lfm, [9] * 10, **options | {"max_new_tokens": 4}))
    scheduler.step()
    assert len(short.tokens) == 1
    while not short.finish:
        scheduler.step()
    assert rows_read[0] == 64 and sum(rows_read[1:]) == 64 + 10 + 3


@pytest.mark.parametrize("length", [5, 20, 60])
def test_long_prompts_never_starve_under_a_stream_of_short_ones(lfm, rows_read, length):
    scheduler = Scheduler(lfm.engine())
    for long in (longs := [request(lfm, [first] * 96, max_new_tokens=1) for first in (10, 11)]):
        scheduler.add(long)
    for step in range(2 * 96 // 16):
        for first in (20 + step, 50 + step):
            scheduler.add(request(lfm, [first] * length, max_new_tokens=1))
        scheduler.step()
    assert all(long.finish for long in longs) and max(rows_read) <= 64
