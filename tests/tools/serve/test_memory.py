"""The server's two memory budgets: the KV cache's and the requests'."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from crowd import alone, ask_together, make_requests
from diffusion_lfm.tools.serve.limits import Limits
from diffusion_lfm.tools.serve.memory import plan_memory
from helpers import ROOT, load, save_backbone, tiny_backbone
from servers import ENDLESS, failing_once, openai, serve, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MIB = 1 << 20


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """A Llama whose keys and values take 2 KiB a token in fp32, so that a MiB holds a small part of its context."""
    folder = save_backbone(tiny_backbone("llama", head_dim=32), tmp_path_factory.mktemp("heavy"))
    return load(ROOT, base_model=folder, drafter="context")


@pytest.fixture(autouse=True)
def soon_idle(monkeypatch):
    monkeypatch.setattr("diffusion_lfm.tools.serve.worker.IDLE_SECONDS", 0.05)


def test_the_defaults_follow_the_free_memory(monkeypatch):
    monkeypatch.setattr("diffusion_lfm.tools.serve.memory.available_memory", lambda device: 4000 * MIB)
    cpu = torch.device("cpu")
    assert plan_memory(Limits(), cpu, servers=1) == (2000 * MIB, 600 * MIB)
    assert plan_memory(Limits(), cpu, servers=2) == (1000 * MIB, 300 * MIB)
    assert plan_memory(Limits(kv_cache_mib=7, requests_mib=9), cpu, servers=2) == (7 * MIB, 9 * MIB)


def test_what_can_never_fit_is_refused_and_an_open_length_is_what_fits(heavy):
    with serve(heavy, kv_cache_mib=1) as served:
        with pytest.raises(openai.BadRequestError, match="--kv-cache-mib") as caught:
            served.complete([5] * 600, max_tokens=1)
        assert caught.value.code == "context_length_exceeded"
        assert 256 < served.complete([5], max_tokens=600, **ENDLESS).usage.total_tokens <= 512
        answer = served.chat(max_tokens=None, **ENDLESS)
        assert answer.choices[0].finish_reason == "length" and 256 < answer.usage.total_tokens <= 512
        assert served.chat(max_tokens=answer.usage.completion_tokens).choices


def test_a_mixed_crowd_waits_for_memory_and_the_cache_shrinks_afterwards(heavy, tok):
    requests = make_requests(30, seed=1)
    with serve(heavy, kv_cache_mib=2, prefix_cache_mib=0) as served, ThreadPoolExecutor(6) as threads:
        scheduler = served.server.worker.scheduler
        sizes = []

        def measured_step(step=scheduler.step):
            progress = step()
            sizes.append(scheduler.pool.nbytes)
            return progress

        scheduler.step = measured_step
        long_answers = [threads.submit(served.complete, [10 + index] * 500, max_tokens=4) for index in range(6)]
        answers = ask_together(served, requests)
        assert answers == [alone(served, heavy, tok, request) for request in requests]
        assert [answer.result().usage.prompt_tokens for answer in long_answers] == [500] * 6
        assert MIB < max(sizes) <= 2 * MIB and not served.metric("requests_total", status="500")
        until(lambda: served.metric("kv_cache_bytes") < MIB / 4 and not served.metric("request_bytes"), seconds=10)


def test_a_failed_pass_frees_its_memory_without_a_collection(heavy, caplog):
    prompt = [5] * 300
    with serve(heavy, kv_cache_mib=1) as served:
        scheduler = served.server.worker.scheduler
        expected = served.complete(prompt).choices[0].text
        tensors = []

        def watched_forward(batch, forward=scheduler.backend.forward):
            output = forward(batch)
            tensors.extend(map(weakref.ref, [output.states, *scheduler.pool.stores.values()]))
            return output

        gc.disable()
        try:
            with (
                mock.patch.object(scheduler.backend, "forward", watched_forward),
                failing_once(scheduler.backend, "forward"),
                pytest.raises(openai.InternalServerError),
            ):
                served.complete([6] * 300)
            assert tensors and not any(tensor() is not None for tensor in tensors)
        finally:
            gc.enable()
        assert "MemoryError" in caplog.text and not any(record.exc_info for record in caplog.records)
        assert served.complete(prompt).choices[0].text == expected


def test_waiting_requests_count_with_their_bodies_grammars_and_logprobs(lfm):
    with serve(lfm, requests_mib=4) as served, ThreadPoolExecutor(1) as threads:
        too_large = [
            {"metadata": {"note": "x" * 100_000}},
            {"response_format": {"type": "json_object"}, "n": 8},
            {"logprobs": True, "top_logprobs": 20, "max_tokens": 1000},
        ]
        for options in too_large:
            with pytest.raises(openai.BadRequestError, match="--requests-mib"):
                served.chat(**options)
        over_half = {"response_format": {"type": "json_object"}, "n": 2}
        with served.rounds_held():
            first = threads.submit(served.chat, **over_half)
            until(lambda: served.metric("request_bytes") > 2 * MIB)
            with pytest.raises(openai.RateLimitError, match="memory"):
                served.chat(**over_half)
        assert first.result().choices and served.chat(**over_half).choices
        until(lambda: not served.metric("request_bytes"))
