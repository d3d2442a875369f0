"""The native backend among threads, forks, bad batches and missing compilers."""

import importlib.util
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from diffusion_lfm.engine import runtime
from diffusion_lfm.engine.backends.native.backend import NativeBackend
from diffusion_lfm.engine.model.backbone import Backbone
from diffusion_lfm.engine.model.batch import MASK, ROOT, Segment
from helpers import PROMPT, VOCABULARY, backbone_tokens, load, new_tokens, python, run, tiny_backbone, wrap

pytestmark = pytest.mark.cpu

THREADS = Path("/proc/self/task")


@pytest.fixture(scope="module")
def wide():
    """Its jobs are shared among threads."""
    model = wrap(tiny_backbone("lfm2", hidden_size=256, initializer_range=0.05))
    assert run(model).stats["path"] == "compiled"
    return model


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("tokens", "parents", "canvas"),
    [
        ([VOCABULARY], None, 0),
        ([MASK], None, 0),  # only a merged checkpoint has a mask
        ([MASK - 1], None, 0),
        ([], None, 0),
        ([5, 6], [ROOT], 0),
        ([5, 6], [ROOT, 0, 1], 0),
        ([5, 6], [ROOT, 1], 0),
        ([5, 6], [ROOT, -2], 0),
        ([5, 6], [ROOT, ROOT], 2),
        ([5, 6], None, 3),
        ([5, 6], None, -1),
    ],
)
def test_a_bad_segment_is_refused(lfm, three_threads, tokens, parents, canvas):
    backend = lfm.engine().backend
    pool = backend.kv_pool()
    segments = [Segment(pool.open([]), PROMPT), Segment(pool.open([]), tokens, parents, canvas)]
    with pytest.raises(ValueError), backend.running():
        backend.forward(backend.batch(segments))
    assert torch.get_num_threads() == 3
    assert new_tokens(lfm) == backbone_tokens(lfm) and torch.get_num_threads() == 3


@pytest.mark.parametrize(
    "spoil",
    [
        lambda segment: segment.cache.trim(),
        lambda segment: segment.cache.kv_slots.fill(segment.cache.pool.capacity),
        lambda segment: segment.cache.kv_slots.fill(-1),
        lambda segment: segment.tokens.append(5),
        lambda segment: segment.tokens.pop(),
        lambda segment: setattr(segment.cache, "tail", segment.cache.tail[:, 1:]),
        lambda segment: setattr(segment.cache, "tail", segment.cache.tail.half()),
        lambda segment: segment.cache.pool.stores.update(dict.fromkeys(range(4), torch.zeros(1, 999, 1))),
    ],
)
def test_a_batch_that_was_spoilt_is_refused(lfm, spoil):
    backend = lfm.engine().backend
    batch = backend.batch([Segment(backend.kv_pool().open([]), list(PROMPT))])
    spoil(batch.segments[0])
    with pytest.raises(ValueError), backend.running():
        backend.forward(batch)


@pytest.mark.parametrize("hidden", [torch.zeros(2, 31), torch.zeros(32), torch.zeros(2, 32).half()])
def test_the_head_refuses_other_rows(lfm, hidden):
    with pytest.raises(ValueError, match="rows of 32"):
        lfm.engine().backend.logits(hidden)


@pytest.mark.slow
def test_idle_workers_sleep(wide, three_threads):
    """Two spinning workers would use all the time that they can get. On a busy machine they take longer to give up."""

    def used_while_waiting():
        before = time.process_time()
        time.sleep(0.3)
        return time.process_time() - before

    new_tokens(wide)
    assert any(used_while_waiting() < 0.0005 for _ in range(100))


@pytest.mark.skipif(not THREADS.is_dir(), reason="this system does not list a process's threads")
@pytest.mark.parametrize("operation", [torch.relu, torch.log, lambda x: x @ x], ids=["openmp", "vector", "blas"])
def test_torch_starts_no_threads_beside_the_engine(lfm, three_threads, operation):
    """They would spin on its cores. A thread gets a team of its own at its first parallel operation."""
    backend, x = lfm.engine().backend, torch.ones(512, 512)

    def threads_started():
        before = set(THREADS.iterdir())
        operation(x)
        return set(THREADS.iterdir()) - before

    def within_and_after():
        with backend.running():
            with backend.running():
                nested = threads_started()
            within = nested | threads_started()
        return within, threads_started()

    with ThreadPoolExecutor(1) as pool:
        within, after = pool.submit(within_and_after).result()
    assert not within and after


def test_python_threads_share_the_pool(wide, three_threads):
    prompts = [PROMPT * count for count in (1, 9, 3, 80, 2, 5)]
    expected = [new_tokens(wide, prompt, max_new_tokens=6) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: new_tokens(wide, prompt, max_new_tokens=6), prompts)) == expected


FORK = """
import os, signal, sys, torch
sys.path.insert(0, sys.argv[1])
from helpers import new_tokens, run, tiny_backbone, wrap
model = wrap(tiny_backbone("lfm2", hidden_size=256, initializer_range=0.05))
assert run(model).stats["path"] == "compiled"
torch.set_num_threads(3)
expected = new_tokens(model)
if not os.fork():
    signal.alarm(120)
    os._exit(int(new_tokens(model) != expected))
print(os.wait()[1], new_tokens(model) == expected)
"""


@pytest.mark.outside
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_a_forked_child_generates(pytestconfig):
    assert python("-c", FORK, pytestconfig.rootpath / "tests").split() == ["0", "True"]


def test_without_a_compiler_the_torch_path_runs_and_one_message_names_the_cure(adapter_folder, monkeypatch, caplog):
    folder = adapter_folder("llama")
    monkeypatch.setenv("CC", "no-such-compiler")
    runtime._miss_compiler.cache_clear()
    caplog.clear()
    for model in (load(folder), load(folder)):
        assert run(model).stats["path"] == "tuned" and new_tokens(model) == backbone_tokens(model)
    (message,) = [record.getMessage() for record in caplog.records if record.name == "diffusion_lfm"]
    assert "pip install ziglang" in message


@pytest.mark.outside
@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="ziglang is not installed")
def test_ziglang_alone_builds_the_engine(adapter_folder, monkeypatch, tmp_path):
    model = load(adapter_folder("lfm2_moe"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run(model).stats["path"] == "compiled" and new_tokens(model) == backbone_tokens(model)


def test_a_pool_that_shrinks_and_grows_back_to_its_old_capacity_keeps_its_keys():
    backend = NativeBackend(Backbone(tiny_backbone("lfm2")))

    def read(cache, tokens):
        with backend.running():
            output = backend.forward(backend.batch([Segment(cache, tokens)]))
            output.commit([range(len(tokens))])
        return output.hidden(0)[-1]

    pool = backend.kv_pool()
    scrap = pool.open([], expected=200)
    read(scrap, [7, 8, 9])
    cache = pool.open([], expected=200)
    read(cache, list(PROMPT))
    capacity = pool.capacity
    old_stores = list(pool.stores.values())  # They stay allocated, so a stale address would read their NaNs.
    del scrap
    with backend.running():
        pool.shrink()
    assert pool.capacity < capacity
    other = pool.open([], expected=capacity - pool.capacity)
    pool.reserve(other, capacity - pool.capacity)
    assert pool.capacity == capacity
    with backend.running():
        for store in old_stores:
            store.fill_(torch.nan)
    assert torch.equal(read(cache, [5]), read(backend.kv_pool().open([]), [*PROMPT, 5]))
