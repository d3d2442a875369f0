"""Saving, loading again, and telling one backbone from another."""

import json
import shutil
import warnings

import pytest
import torch
from diffusion_lfm.engine.hub import backbone_weights
from diffusion_lfm.engine.hub.loading import Source
from helpers import ROOT, backbone_tokens, load, new_tokens, run, save_backbone, tiny_backbone


def test_reloaded_equals_original(every_model, tmp_path):
    every_model.save_pretrained(tmp_path)
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["diffusion.safetensors"]
    assert "pipeline_tag: text-generation" in (tmp_path / "README.md").read_text()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        again = load(tmp_path)
    assert again.state_dict().keys() == every_model.state_dict().keys()
    assert all(map(torch.equal, again.state_dict().values(), every_model.state_dict().values()))
    assert new_tokens(again, steps=2) == new_tokens(every_model, steps=2)
    again.generation_config.max_new_tokens = 3
    again.save_pretrained(tmp_path)  # over the files that it came from
    assert len(new_tokens(load(tmp_path), max_new_tokens=None)) == 3


@pytest.mark.parametrize(
    "options", [{"temperature": 0.9, "do_sample": True, "seed": 3}, {"frequency_penalty": 2.0, "min_p": 0.1}]
)
def test_defaults_that_transformers_does_not_know_are_loaded_too(lfm, tmp_path, options):
    lfm.save_pretrained(tmp_path)
    model = load(tmp_path)
    expected = new_tokens(model, **options)
    assert expected != new_tokens(model)
    for name, value in options.items():
        setattr(model.generation_config, name, value)
    model.save_pretrained(tmp_path)
    assert new_tokens(load(tmp_path)) == expected


def test_saving_spares_another_model(lfm, tmp_path):
    before = (save_backbone(tiny_backbone("llama"), tmp_path) / "config.json").read_bytes()
    with pytest.raises(OSError, match="another model"):
        lfm.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_bytes() == before


def test_a_recast_and_resharded_copy_is_recognised(adapter_folder, tmp_path):
    tiny_backbone("lfm2").bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert load(adapter_folder("lfm2"), base_model=tmp_path, dtype=torch.float16).denoiser is not None


@pytest.mark.parametrize("owner", ["lfm2", "merged"])
def test_one_changed_weight_makes_a_foreign_backbone(shared_model, tmp_path, owner):
    shared_model(owner).save_pretrained(tmp_path / "repo")
    file = tmp_path / "repo/config.json"  # Without a profile, the adapter is not lent to the backbone's relatives.
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_profile": None}))
    backbone = load(tmp_path / "repo").backbone
    backbone.model.layers[1].feed_forward.w1.weight.data[7, 5] += 1e-3
    with pytest.warns(UserWarning, match="diffusion-lfm train") as caught:
        model = load(tmp_path / "repo", base_model=save_backbone(backbone, tmp_path / "base"))
    assert len(caught) == 1
    assert (
        new_tokens(model) == backbone_tokens(model) and run(model, method="speculative").stats["denoising_steps"] == 0
    )
    for options in ({"steps": 2}, {"threshold": 0.5}):
        with pytest.raises(ValueError, match="diffusion-lfm train"):
            run(model, **options)
    model.save_pretrained(tmp_path / "again")
    with pytest.warns(UserWarning, match="not trained for"):
        load(tmp_path / "again")


@pytest.mark.parametrize(
    ("has_bf16", "small", "expected"),
    [(False, True, torch.float32), (True, True, torch.bfloat16), (False, False, torch.bfloat16)],
)
@pytest.mark.cpu
def test_the_default_dtype(adapter_folder, tmp_path, monkeypatch, has_bf16, small, expected):
    tiny_backbone("llama").bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(backbone_weights, "cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setattr(backbone_weights, "MAX_WIDENED_PARAMETERS", 10**9 * small)
    assert load(adapter_folder("llama"), base_model=tmp_path).dtype == expected


def test_device_0_is_no_cpu(tmp_path, monkeypatch):
    tiny_backbone("llama").bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(backbone_weights, "cpu_has_bf16", lambda: False)
    auto_class = backbone_weights.AutoModelForCausalLM
    monkeypatch.setattr(auto_class, "from_pretrained", lambda name, dtype, **options: (dtype, {}))
    for name in ("map_converted", "check_by_trial_load", "check_report"):
        monkeypatch.setattr(backbone_weights, name, lambda *args: None)
    source = Source.at(tmp_path, None, {})
    assert [source.model(device_map=place) for place in (0, {"": 0}, "cpu")] == ["auto", "auto", torch.float32]


def test_format_version_1_always_loads():
    folder = ROOT / "tests/format-1"
    model = load(folder / "repository", dtype=torch.float32)
    assert model.denoiser is not None and new_tokens(model) == backbone_tokens(model)
    assert new_tokens(model, steps=2) == json.loads((folder / "steps.json").read_text())


def test_saving_over_format_2_loses_nothing(tmp_path):
    folder = shutil.copytree(ROOT / "tests/format-2", tmp_path / "copy") / "repository"
    (folder / "engine").mkdir()
    users_files = [folder / name for name in ("README.md", "notes.py", "engine/scratch.py")]
    for file in users_files:
        file.write_text("mine")
    stored = load(folder)
    stored.save_pretrained(folder)
    again = load(folder)
    assert again.denoiser is not None and again.metadata == stored.metadata
    assert all(map(torch.equal, again.state_dict().values(), stored.state_dict().values()))
    assert [file.read_text() for file in users_files] == ["mine"] * 3


@pytest.mark.outside
def test_the_shipped_configs_are_what_saving_writes(shipped, tmp_path):
    shipped.save_pretrained(tmp_path)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        saved, kept = (json.loads((folder / name).read_text()) for folder in (tmp_path, ROOT))
        assert kept.items() <= saved.items()
    assert (ROOT / "diffusion.safetensors").stat().st_size <= 20_000_000
