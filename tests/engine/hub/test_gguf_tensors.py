"""A GGUF type that the native engine can't run is converted once, and kept where only its owner can read it."""

import shutil
import stat

import pytest
import torch
from diffusion_lfm.engine import disk_cache
from diffusion_lfm.engine.hub import gguf_tensors
from diffusion_lfm.engine.hub.gguf_file import Header, StoredTensor
from diffusion_lfm.engine.hub.gguf_types import TensorType

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.cpu


@pytest.fixture
def conversions(tmp_path, monkeypatch):
    """The tensors that have been converted, with a cache that keeps even small ones."""
    gguf_tensors.working_kernels()  # They are compiled into the usual cache.
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(gguf_tensors, "MIN_CACHED_PARAMETERS", 0)
    converted = []
    convert = gguf_tensors._convert
    monkeypatch.setattr(gguf_tensors, "_convert", lambda stored: converted.append(stored) or convert(stored))
    return converted


def store(path, seed):
    """Write a matrix in Q4_1. Return a header for it, and its weights."""
    weights = torch.randn(8, 64, generator=torch.Generator().manual_seed(seed))
    blocks = gguf.quantize(weights.numpy(), TensorType.Q4_1)
    path.unlink(missing_ok=True)
    path.write_bytes(bytes(32 * seed) + blocks.tobytes())
    stored = StoredTensor(TensorType.Q4_1, (8, 64), 32 * seed, blocks.nbytes, path)
    return Header(path, {}, {"matrix": stored}), torch.from_numpy(gguf.dequantize(blocks, TensorType.Q4_1))


def assert_reads(header, expected):
    format, blocks = gguf_tensors.map_tensors(header, "owner/name/a.gguf")["matrix"]
    torch.testing.assert_close(format.decode(blocks).flatten(1), expected, rtol=0, atol=expected.abs().max() / 250)


def test_a_conversion_is_kept_until_its_file_changes_or_it_is_damaged(tmp_path, conversions):
    header, expected = store(tmp_path / "a.gguf", seed=0)
    for _ in range(2):
        assert_reads(header, expected)
    assert len(conversions) == 1
    (payload,) = (tmp_path / "cache").glob("converted-*.bin")
    assert disk_cache.label_of(payload.stem) == "owner/name/a.gguf, Q8_0"
    assert not payload.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)

    payload.write_bytes(bytes(payload.stat().st_size))
    assert_reads(header, expected)
    assert len(conversions) == 2
    assert_reads(*store(tmp_path / "a.gguf", seed=1))
    assert len(conversions) == 3


def test_on_a_full_disk_it_stays_in_memory(tmp_path, conversions, monkeypatch):
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    assert_reads(*store(tmp_path / "a.gguf", seed=0))
    assert len(conversions) == 1
    assert not list((tmp_path / "cache").glob("converted-*"))
