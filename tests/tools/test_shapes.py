"""The benchmark on random weights."""

import json
from dataclasses import replace

import pytest
import torch
from diffusion_lfm.engine.architectures.registry import fix_config
from diffusion_lfm.engine.hub.drafters.dspark import BlockWeights
from diffusion_lfm.tools.benchmarks.models import backbone_config, random_model
from diffusion_lfm.tools.benchmarks.shapes import SHAPES, Shape
from diffusion_lfm.tools.benchmarks.sizes import pass_bytes
from diffusion_lfm.tools.benchmarks.suites import SUITES
from diffusion_lfm.tools.cli.main import main
from helpers import ARCHITECTURES, DEVICE, ROOT
from transformers import AutoConfig, AutoModelForCausalLM

REAL = ("lfm2.5-1.2b", "lfm2-24b-a2b")
SMALL = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 32, "moe_intermediate_size": 16}


def test_the_shapes_have_their_published_sizes():
    with torch.device("meta"):
        models = [AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name].backbone)) for name in REAL]
        models.append(BlockWeights(SHAPES[REAL[0]].drafter))
    sizes = [sum(weight.numel() for weight in model.parameters()) for model in models]
    assert sizes == pytest.approx([1.17e9, 24e9, 296e6], rel=0.01)


def test_the_small_mixture_has_its_published_total_and_active_sizes():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["lfm2-8b-a1b"].backbone))
    assert model.num_parameters() == pytest.approx(8.3e9, rel=0.01)
    assert pass_bytes(model, 1) == pytest.approx(1.5e9, rel=0.05)


@pytest.mark.skipif("lfm3" not in ARCHITECTURES, reason="this transformers has no lfm3")
def test_lfm3_has_its_published_config():
    config = backbone_config(SHAPES["lfm3-1.7b"])
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() == pytest.approx(1.7e9, rel=0.03)
    assert config.rope_parameters["full_attention"]["rope_type"] == "proportional"
    file = ROOT.parent / "shared/data/published/LFM3-1.7B.config.json"
    if file.exists():
        published = fix_config(AutoConfig.for_model(**json.loads(file.read_text()))).to_dict()
        differing = {name for name, value in config.to_dict().items() if published[name] != value}
        assert differing <= {"architectures", "dtype", "bos_token_id", "eos_token_id", "pad_token_id"}


@pytest.mark.cpu
def test_random_weights_lie_in_files_and_no_two_rows_are_the_same(tmp_path):
    shape = Shape(SHAPES["lfm2-24b-3-layers"].backbone | SMALL | {"vocab_size": 1 << 18, "num_experts": 4})
    backbone = random_model(shape, torch.bfloat16, torch.device("cpu"), tmp_path).backbone
    weight = backbone.get_input_embeddings().weight
    assert backbone.lm_head.weight is weight and weight.float().std().item() == pytest.approx(0.02, rel=0.02)
    assert len((weight.double() @ torch.randn(32, dtype=torch.float64)).unique()) == len(weight)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == 2 * backbone.num_parameters()
    with (tmp_path / "backbone.model.embed_tokens.weight").open("rb+") as file:
        file.write(bytes(64))
    assert not weight[0].any()


@pytest.mark.slow
def test_one_command_times_both_shapes(monkeypatch, tmp_path, capsys):
    for name in REAL:
        shape = SHAPES[name]
        drafter = shape.drafter and shape.drafter | SMALL | {"head_dim": 8, "markov_rank": 8}
        monkeypatch.setitem(SHAPES, name, replace(shape, backbone=shape.backbone | SMALL, drafter=drafter))
        # Compiling transformers takes minutes.
        monkeypatch.setitem(
            SUITES, shape.suite, [one for one in SUITES[shape.suite] if one != "transformers,compile=true"]
        )
    options = ["--prompt-tokens", 5, "--max-new-tokens", 6, "--dtype", "float32", "--device-map", DEVICE]
    assert main(list(map(str, ["bench", "--shape", *REAL, *options, "--output", tmp_path]))) == 0
    dense, sparse = (json.loads((tmp_path / f"{name}.json").read_text())["contenders"] for name in REAL)
    assert [(entry["runs"][0]["same"], entry["runs"][0]["denoising"] > 0) for entry in dense] == [(1, False)] * 3 + [
        (1, True)
    ] * 2
    assert sparse[-1]["runs"][0]["denoising"] == 3 and capsys.readouterr().out.count("| Round |") == 2
