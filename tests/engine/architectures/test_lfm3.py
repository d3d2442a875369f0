"""An LFM3 whose config is written as the published one is rotates only the first pairs of each head."""

import copy
import json
import shutil

import pytest
import torch
from diffusion_lfm import DiffusionLFMForCausalLM
from diffusion_lfm.configuration_diffusion_lfm import DiffusionLFMConfig
from diffusion_lfm.engine.architectures.registry import fix_config
from diffusion_lfm.engine.model.backbone import Backbone
from helpers import ARCHITECTURES, CONFORMANCE, PATHS, ROOT, load, new_tokens, run, tiny_backbone, wrap
from transformers import AutoConfig, AutoModelForCausalLM
from vision_models import FAMILIES, inputs, tiny_vision_backbone

pytestmark = [
    pytest.mark.skipif("lfm3" not in ARCHITECTURES, reason="this transformers has no lfm3"),
    pytest.mark.filterwarnings("ignore:.*was not trained for the backbone"),
]
FOLDER = CONFORMANCE / "lfm3"
REPOSITORY = ROOT / "tests/format-1/repository"
CASES = json.loads((FOLDER / "expected.json").read_text())["cases"]
SLIDING = {"rope_type": "default", "rope_theta": 50.0}


def ropes(rope_type, **more):
    full = {"rope_type": rope_type, "rope_theta": 200.0, "partial_rotary_factor": 0.5, **more}
    return {"full_attention": full, "sliding_attention": dict(SLIDING)}


def check_cases(model, **options):
    for case in CASES:
        output = run(model, case["prompt"], output_logits=True, **options)
        assert output.sequences[0, len(case["prompt"]) :].tolist() == case["greedy"]
        assert [float(logits.max()) for logits in output.logits] == pytest.approx(case["top_logits"], abs=1e-3)


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_the_conformance_checkpoint(path):
    check_cases(load(REPOSITORY, base_model=FOLDER, dtype=torch.float32), **path)


def test_backbones_that_the_user_loaded_and_that_share_a_config():
    loaded = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
    twin = copy.deepcopy(loaded, {id(loaded.config): loaded.config})
    for backbone in (loaded, twin):
        model = DiffusionLFMForCausalLM(DiffusionLFMConfig(), backbone)
        prompt, greedy = CASES[0]["prompt"], CASES[0]["greedy"]
        assert model(torch.tensor([prompt + greedy[:-1]])).logits[0, len(prompt) - 1 :].argmax(-1).tolist() == greedy
        check_cases(model)


@pytest.mark.cpu
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_it_equals_a_checkpoint_that_transformers_reads_rightly(tmp_path, precision):
    relabelled = shutil.copytree(FOLDER, tmp_path / "relabelled")
    settings = json.loads((FOLDER / "config.json").read_text()) | {"rope_parameters": ropes("proportional")}
    (relabelled / "config.json").write_text(json.dumps(settings))
    models = [load(REPOSITORY, base_model=folder, quantize=precision) for folder in (FOLDER, relabelled)]
    ids = torch.tensor([CASES[2]["prompt"]])
    assert torch.equal(models[0](ids).logits, models[1](ids).logits)


@pytest.mark.skipif("lfm3_vl" not in FAMILIES, reason="this transformers has no lfm3_vl")
def test_the_language_model_of_a_vision_model(tmp_path):
    stock = tiny_vision_backbone("lfm3_vl", rope_parameters=ropes("proportional"))
    as_published = tiny_vision_backbone("lfm3_vl", rope_parameters=ropes("default"))
    as_published.save_pretrained(tmp_path)
    prompt = inputs("lfm3_vl", [1, 2])
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = stock.generate(**prompt, **options).tolist()
    assert as_published.generate(**prompt, **options).tolist() != expected
    for model in (load(REPOSITORY, base_model=tmp_path), DiffusionLFMForCausalLM(DiffusionLFMConfig(), as_published)):
        assert model.generate(**prompt, **options).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "rope", "rotating_pairs", "slowdown"),
    [
        ("full_attention", {"rope_type": "default", "partial_rotary_factor": 0.25}, 2, 1),
        ("full_attention", {"rope_type": "default", "partial_rotary_factor": 0.5, "factor": 4.0}, 4, 1),
        ("full_attention", {"rope_type": "linear", "partial_rotary_factor": 0.5, "factor": 4.0}, 4, 4),
        ("full_attention", {"rope_type": "default", "partial_rotary_factor": 1.0}, 8, 1),
        ("sliding_attention", {"rope_type": "default", "partial_rotary_factor": 0.75}, 6, 1),
    ],
)
def test_the_angles_of_other_factors_and_layers(kind, rope, rotating_pairs, slowdown):
    settings = ropes("default") | {kind: rope | {"rope_theta": 200.0}}
    backbone = Backbone(tiny_backbone("lfm3", rope_parameters=settings))
    _, sin = backbone.rotary.angles(torch.tensor([3]), kind)
    frequencies = [200.0 ** (-pair / 8) / slowdown if pair < rotating_pairs else 0.0 for pair in range(8)]
    torch.testing.assert_close(sin[0, :8], (3 * torch.tensor(frequencies)).sin())


def test_a_scaling_that_cannot_be_partial_is_refused():
    settings = ropes("yarn", factor=4.0, original_max_position_embeddings=64)
    with pytest.raises(ValueError, match=r"partial_rotary_factor and the rope_type 'yarn'"):
        fix_config(AutoConfig.for_model("lfm3", rope_parameters=settings))


@pytest.mark.parametrize("switch", ["use_sandwich_norm", "use_attention_gate"])
def test_parts_that_a_config_switches_off(switch):
    model = wrap(tiny_backbone("lfm3", **{switch: False}))
    assert new_tokens(model, method="autoregressive") == new_tokens(model, method="autoregressive", use_cache=False)
    assert model.runtime.report.checks[0].passed
