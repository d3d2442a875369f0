"""Published drafters give the drafts that their own code gives."""

import json
import shutil
from itertools import takewhile

import pytest
import torch
from diffusion_lfm.engine.backends.native import backend as native
from diffusion_lfm.engine.backends.native.abi import Format
from diffusion_lfm.engine.backends.torch_backend import TorchBackend
from diffusion_lfm.engine.drafters.draft import Draft
from diffusion_lfm.engine.hub.drafters import dspark
from helpers import (
    CONFORMANCE,
    EOS,
    ROOT,
    backbone_tokens,
    batch,
    load,
    new_tokens,
    rows_of,
    run,
    save_backbone,
    tiny_backbone,
)

DRAFTERS = CONFORMANCE / "drafters"


def with_drafter(drafter, base=CONFORMANCE / "lfm2"):
    return load(ROOT / "tests/format-1/repository", base_model=base, drafter=drafter)


@pytest.mark.parametrize("path", ["reference", "cached", "tuned", "compiled"])
@pytest.mark.parametrize("name", ["dflash", "dspark", "liquid"])
def test_drafts_and_confidences(name, path, monkeypatch):
    model, seen, follow = with_drafter(DRAFTERS / name), [], Draft.follow
    if path == "cached":
        monkeypatch.setattr(TorchBackend, "obstacle", lambda backbone: "the test wants the cached path")
    engine = model.engine(use_cache=path != "reference", compile=path == "compiled")
    assert engine.backend.name == path
    monkeypatch.setattr(model, "engine", lambda *args: engine)
    monkeypatch.setattr(Draft, "follow", lambda self, block: seen.append((self.context, block)) or follow(self, block))
    for case in json.loads((DRAFTERS / name / "expected.json").read_text())["cases"]:
        assert new_tokens(model, case["prompt"], pacing=False) == case["greedy"]
        in_passing = {len(context): [int(cache[0][0]) for cache in block] for context, block in seen}
        for expected in case["drafts"]:
            assert model.draft(expected["context"]) == expected["draft"]
            assert in_passing.get(len(expected["context"]), expected["draft"]) == expected["draft"]
            if "confidence" in expected:
                assert [cache[1][0] for cache in seen[-1][1]] == pytest.approx(expected["confidence"], abs=1e-4)
        assert sum(len(one["context"]) in in_passing for one in case["drafts"]) >= 2
        seen.clear()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 1}], ids=["greedy", "sampled"])
def test_the_text_never_depends_on_the_drafter(sampling, tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["conv", "full_attention"] * 3}
    base = save_backbone(tiny_backbone("lfm2_moe", hidden_size=48, **layers), tmp_path)
    model, inputs = with_drafter(DRAFTERS / "liquid", base), batch([[1, 38, 190], [9], [5] * 8])
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, **inputs, **sampling}
    drafted, plain = model.generate(**options, pacing=False), model.generate(**options, method="autoregressive")
    assert rows_of(drafted, inputs) == rows_of(plain, inputs)
    assert (drafted.stats["drafter"], plain.stats["drafter"]) == ("dspark", None) and drafted.stats["drafted"] > 30


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["dflash", "dspark", "liquid"])
def test_a_large_one_is_trimmed_and_held_in_8_bits(name, monkeypatch):
    contexts = [
        case["context"] for case in json.loads((DRAFTERS / name / "expected.json").read_text())["cases"][0]["drafts"]
    ]
    whole = [with_drafter(DRAFTERS / name).draft(context) for context in contexts]
    monkeypatch.setattr(dspark, "DRAFTED_IDS", 200)
    model = with_drafter(DRAFTERS / name)
    trimmed = [model.draft(context) for context in contexts]
    assert max(map(max, trimmed)) < 200 <= max(map(max, whole))
    for ours, theirs in zip(trimmed, whole, strict=True):
        common = list(takewhile(lambda token: token < 200, theirs))
        assert ours[: len(common)] == common

    monkeypatch.setattr(native, "MIN_CACHED_PARAMETERS", 1)
    model = with_drafter(DRAFTERS / name)
    assert model.engine().drafter.trained._features.struct.format == Format.Q8_0
    assert (
        sum(model.draft(context)[0] == own[0] for context, own in zip(contexts, trimmed, strict=True))
        >= len(contexts) - 1
    )
    sampled = {"temperature": 0.8, "seed": 1}
    assert new_tokens(model, pacing=False, **sampled) == new_tokens(model, method="autoregressive", **sampled)


def test_a_prefix_that_the_drafter_never_saw_is_read_again():
    model = with_drafter(DRAFTERS / "dflash")
    for method, read in (("autoregressive", 12), ("speculative", 2)):
        first = run(model, method=method, max_new_tokens=4, suppress_tokens=[EOS])
        again = run(model, [*first.sequences[0].tolist(), 7], past_key_values=first.past_key_values)
        assert again.stats["prefill_tokens"] == read


def test_a_saved_repository_remembers_its_drafter(tmp_path):
    model = with_drafter(DRAFTERS / "dspark")
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert again.draft(torch.tensor([[1, 5, 9]])) == model.draft([1, 5, 9]) and new_tokens(again) == backbone_tokens(
        model
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "hidden_size=64, and this backbone needs 48"),
        ({"vocab_size": 999}, "vocab_size=999"),
        ({"num_target_layers": 16}, "num_target_layers=16"),
        ({"target_layer_ids": [0, 2, 9]}, "target_layer_ids"),
        ({"markov_head_type": "gated"}, "markov_head_type"),
        ({"architectures": ["LlamaForCausalLM"]}, "is a LlamaForCausalLM"),
        ({"intermediate_size": 8}, "wrong shape: layers.0.mlp"),
        ({"block_size": None}, "can't be downloaded or read"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tmp_path, change, message):
    file = shutil.copytree(DRAFTERS / "dspark", tmp_path / "drafter") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises((ValueError, OSError), match=message):
        with_drafter(file.parent)


def test_a_plain_backbone_drafts_with_it(tmp_path, recwarn):
    base = save_backbone(tiny_backbone("llama", hidden_size=48, num_hidden_layers=6), tmp_path)
    model = with_drafter(DRAFTERS / "liquid", base)
    assert new_tokens(model) == backbone_tokens(model) and run(model).stats["denoising_steps"]
    assert not any("not trained for" in str(warning.message) for warning in recwarn)
