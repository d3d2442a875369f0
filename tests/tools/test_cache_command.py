"""Which entries `diffusion-lfm cache clear MODEL` removes, and which go by themselves."""

import os
import time

import pytest
from diffusion_lfm.engine import disk_cache
from diffusion_lfm.tools.cli.main import main

LABELS = {
    "hub": "owner/Tiny, bfloat16",
    "drafter": "the drafter of owner/Tiny, bfloat16",
    "chat": "owner/Tiny-Chat, int4",
    "q3": "owner/Tiny-GGUF/Tiny-Q3_K_M.gguf, Q3_K",
    "converted": "owner/Tiny-GGUF/Tiny-Q3_K_M.gguf, Q8_0",
    "q8": "owner/Tiny-GGUF/Tiny-Q8_0.gguf, Q8_0",
    "local": "{here}/models/a-Q8_0.gguf, Q8_0",
    "other": "{here}/models/a-F16.gguf, F16",
    "sibling": "{here}/models-2/a-Q8_0.gguf, Q8_0",
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def keep(kind, label, key):
    entry = disk_cache.Entry(kind, label, key)
    assert entry.write(True, [b"weights"])
    return entry


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("owner/Tiny", "hub drafter"),
        ("owner/Tiny-GGUF", "q3 converted q8"),
        ("owner/Tiny-GGUF/Tiny-Q3_K_M.gguf", "q3 converted"),
        ("owner/Tiny-GGUF:q3_k_m", "q3 converted"),
        ("hf.co/owner/Tiny-GGUF:Q8_0", "q8"),
        ("models/", "local other"),
        ("models:Q8_0", "local"),
        ("./models/a-F16.gguf", "other"),
        (".", "local other sibling"),
        ("chat", "chat"),
        ("{here}/mod", ""),
        ("owner/Tiny-GGUF:Q4_0", ""),
        ("", ""),
    ],
)
def test_a_model_is_cleared_by_any_name_that_loads_it(name, removed, tmp_path):
    (tmp_path / "models").mkdir()
    entries = {key: keep("packed", label.format(here=tmp_path), key) for key, label in LABELS.items()}
    assert main(["cache", "clear", name.format(here=tmp_path)]) == (0 if removed else 1)
    assert {key for key, entry in entries.items() if not entry.payload.exists()} == set(removed.split())


def test_a_replaced_entry_goes_after_a_few_days():
    cases = [("packed", "a", 0), ("packed", "a", 2), ("packed", "a", 4), ("packed", "b", 4), ("converted", "a", 4)]
    entries = [keep(kind, label, (label, days)) for kind, label, days in cases]
    for entry, (_, _, days) in zip(entries, cases, strict=True):
        then = time.time() - days * 24 * 3600
        for file in (entry.manifest, entry.payload):
            os.utime(file, (then, then))
    assert entries[0].read()
    assert [entry.payload.exists() for entry in entries] == [True, True, False, True, True]
