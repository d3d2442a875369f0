"""What a start keeps on disk saves the next one its work, and never changes a token."""

import errno
import json
import os
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusion_lfm.engine import disk_cache
from diffusion_lfm.engine.backends.native.build import kernels
from diffusion_lfm.engine.backends.native.kernels import Kernels
from diffusion_lfm.engine.backends.selftest import SelfTest
from diffusion_lfm.engine.hub import fingerprint
from diffusion_lfm.engine.model import backbone
from helpers import PROMPT, backbone_tokens, load, new_tokens, python, run

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore:.*was not trained for the backbone"),
    pytest.mark.slow,
]

WORK = {"packed": "pack", "verdict": "_run_reference", "fingerprint": "_hash_values"}
"""For each kind of entry, the work that it saves."""


def flip(file):
    """A bit near the end of a manifest's digest, or in the middle of a payload."""
    content = bytearray(file.read_bytes())
    content[-5 if file.suffix == ".json" else len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGES = {
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "flipped": flip,
    "emptied": lambda file: os.truncate(file, 0),
    "deleted": Path.unlink,
}


@pytest.fixture
def site(adapter_folder, tmp_path, monkeypatch):
    """A tiny model that counts as large, and an empty cache. `start()` gives its tokens, and the work that was done."""
    kernels()  # from the usual folder
    repository, done = adapter_folder("lfm2"), Counter()
    base = shutil.copytree(repository.parent / "base", tmp_path / "base")
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    for module in (backbone, fingerprint):
        monkeypatch.setattr(module, "MIN_CACHED_PARAMETERS", 0)

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments):
            done[arguments[1] if owner is Kernels else name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    for spied in ((Kernels, "call"), (SelfTest, "_run_reference"), (fingerprint, "_hash_values")):
        count(*spied)

    def start(change=lambda model: None):
        done.clear()
        model = found.model = load(repository, base_model=base)
        change(model)
        output = run(model)
        assert output.stats["path"] == "compiled"
        done["pack"] -= drafter_packs
        return output.sequences[0, len(PROMPT) :].tolist(), {kind for kind, work in WORK.items() if done[work]}

    found = SimpleNamespace(start=start, cache=tmp_path / "cache", weights=base / "model.safetensors")
    # A drafter's own matrices are small, and are packed at every start.
    with monkeypatch.context() as patch:
        patch.setattr(backbone, "MIN_CACHED_PARAMETERS", 10**9)
        model = load(repository)
        backend = model.engine().backend
        done.clear()
        model.parts().engine(backend)
        drafter_packs, found.expected = done["pack"], backbone_tokens(model)
    return found


def test_a_warm_start_repeats_none_of_the_work(site):
    assert site.start() == (site.expected, set(WORK))
    assert site.start() == (site.expected, set())


@pytest.mark.parametrize("files", [*(f"{kind}-*.json" for kind in WORK), "packed-*.bin"])
def test_a_damaged_file_is_made_again(site, files):
    site.start()
    for name, damage in DAMAGES.items():
        for file in site.cache.glob(files):
            damage(file)
        assert site.start() == (site.expected, {files.split("-")[0]}), name
    assert site.start() == (site.expected, set())


@pytest.mark.parametrize("trouble", ["no folder", "nearly full", "full"])
def test_a_disk_that_takes_nothing_costs_only_time(site, trouble, monkeypatch, caplog):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.rmtree(site.cache, ignore_errors=True)
    if trouble == "no folder":
        site.cache.touch()  # unlike permissions, this also stops root
    elif trouble == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=-1))
    else:
        monkeypatch.setattr(os, "fsync", fail)
    assert site.start() == site.start() == (site.expected, set(WORK))
    assert caplog.text.count("DIFFUSION_LFM_CACHE") == 1 and not list(site.cache.glob("*"))


def test_weights_that_changed_in_their_file_are_packed_again(site):
    """The file keeps its name, its size and the time of its last change."""
    site.start()
    before, content = site.weights.stat(), bytearray(site.weights.read_bytes())
    torch.frombuffer(content, dtype=torch.float32, offset=len(content) - 8000).neg_()
    with site.weights.open("rb+") as file:
        file.write(content)
    os.utime(site.weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    tokens, work = site.start()
    assert site.expected != tokens == backbone_tokens(site.model) and work >= {"packed", "verdict", "fingerprint"}


def test_weights_that_changed_in_memory_are_used_and_kept(site):
    def weight(model):
        return model.backbone.model.layers[0].feed_forward.w2.weight.data

    site.start()
    original = weight(site.model).clone()
    tokens, work = site.start(lambda model: weight(model).neg_())
    assert torch.equal(weight(site.model), -original)
    assert site.expected != tokens == backbone_tokens(site.model) and "packed" in work
    assert site.start()[0] == site.expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are resident")
def test_the_original_weights_leave_memory(site):
    def resident():
        mappings = Path("/proc/self/smaps").read_text().split(f"{site.weights}\n")[1:]
        assert mappings
        return sum(int(one.partition("\nRss:")[2].split()[0]) for one in mappings)

    for _ in ("cold", "warm"):
        assert site.start()[0] == new_tokens(site.model) and resident() == 0
    assert backbone_tokens(site.model) == site.expected and resident() > 0


def test_an_entry_does_not_answer_for_another(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path))
    one, other = (disk_cache.Entry("test", "a label", key) for key in (1, 2))
    assert one.write([7]) and one.read() == [7]
    shutil.copy(one.manifest, other.manifest)
    one.manifest.write_text(json.dumps(json.loads(one.manifest.read_text()) | {"facts": [8]}))
    assert one.read() is None and other.read() is None


def start_apart(repository, cache, damages=()):
    """In another process, the tokens and the number of builds. Before each further start, a file is damaged."""
    environment = os.environ | {"DIFFUSION_LFM_CACHE": str(cache), "CC": "cc -O0 -DPORTABLE"}  # compiles quickly
    arguments = Path(__file__).with_name("cached_start.py"), repository, *damages
    return [json.loads(line) for line in python(*arguments, env=environment).splitlines()]


@pytest.mark.outside
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="it needs Linux and cc")
def test_processes_share_a_cache_and_rebuild_a_damaged_library(adapter_folder, tmp_path):
    repository = adapter_folder("lfm2")
    tokens = backbone_tokens(load(repository))
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(start_apart, [repository] * 2, [tmp_path] * 2))
    assert [found for ((found, _),) in both] == [tokens] * 2 and not list(tmp_path.glob(".*"))
    harms = [*(f"{name}:.so" for name in DAMAGES), "flipped:.json"]
    first, *later = start_apart(repository, tmp_path, harms)
    assert first[0] == tokens and later == [[tokens, 1]] * len(harms)


@pytest.fixture
def permissive():
    """With this umask, a file is open to everyone unless its writer prevents that."""
    before = os.umask(0)
    yield
    os.umask(before)


def shared(folder):
    return [file.name for file in (folder, *folder.iterdir()) if file.stat().st_mode & 0o077]


@pytest.mark.skipif(os.name != "posix", reason="it is about POSIX permissions")
def test_only_the_owner_can_read_what_is_kept(permissive, site):
    def payload():
        yield b"weights"
        assert list(site.cache.glob(".*.partial")) and not shared(site.cache)

    site.weights.chmod(0o600)
    site.start()
    assert disk_cache.Entry("test", "a label").write([], payload())
    assert list(site.cache.glob("packed-*.bin")) and not shared(site.cache)
    (site.cache / "notes.txt").touch()
    for file in site.cache.iterdir():
        file.chmod(0o644)
    assert site.start() == (site.expected, set())
    assert shared(site.cache) == ["notes.txt"]


def test_what_a_killed_process_left_expires_while_its_model_is_in_use(site):
    def leave(name, days):
        (site.cache / name).write_bytes(b"left")
        os.utime(site.cache / name, (time.time() - days * 86400,) * 2)
        return site.cache / name

    site.start()
    (packed,) = site.cache.glob("packed-*.bin")
    expired = [leave(f".{packed.name}.0123abcd.partial", 0.1), leave(f"quantised-{'0' * 24}.bin", 31)]
    kept = [leave(f".{packed.name}.4567abcd.partial", 0.001), leave(".mine.partial", 99), leave(f"{'0' * 24}.jpg", 99)]
    assert site.start() == (site.expected, set())
    assert not any(file.exists() for file in expired) and all(file.exists() for file in kept)
