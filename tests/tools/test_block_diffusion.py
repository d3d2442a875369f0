"""Liquid's block-diffusion checkpoint in the commands, the demo and the benchmark."""

import io
import json
import sys
from dataclasses import replace

import pytest
import torch
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.benchmarks.models import backbone_config
from diffusion_lfm.tools.benchmarks.shapes import SHAPES
from diffusion_lfm.tools.chat import user
from diffusion_lfm.tools.cli.main import main
from diffusion_lfm.tools.demo.recorder import Recorder
from helpers import CONFORMANCE, ROOT, load, new_tokens
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.cpu

FOLDER = CONFORMANCE / "lfm2_diffusion"
SHAPE = "lfm2.5-350m-diffusion"
SMALL = {"vocab_size": 96, "real_vocab_size": 90, "hidden_size": 64, "intermediate_size": 32}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def liquid():
    return load(ROOT, base_model=FOLDER)


@pytest.mark.parametrize("command", [["generate", "Hi"], ["generate", "Hi", "--show-steps"], ["chat"]], ids=" ".join)
def test_a_command_writes_what_generate_does(liquid, command, capsys, monkeypatch):
    tokenizer = liquid.default_tokenizer()
    tokens = new_tokens(liquid, prompt_ids(tokenizer, user("Hi")), steps=4, seed=1, max_new_tokens=12)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    assert main([*command, "--model", str(FOLDER), "--steps", "4", "--seed", "1", "--max-new-tokens", "12"]) == 0
    assert tokenizer.decode(tokens, skip_special_tokens=True) in capsys.readouterr().out


def test_a_command_refuses_a_temperature(capsys):
    assert main(["generate", "Hi", "--model", str(FOLDER), "--temperature", "0"]) != 0
    assert "can't decode greedily" in capsys.readouterr().err


def test_the_demos_canvas_commits_whole_blocks(liquid):
    frames = []
    recorder = Recorder(frames.append, show_reading=lambda *_: None)
    tokens = new_tokens(liquid, steps=3, seed=0, max_new_tokens=16, eos_token_id=[], streamer=recorder)
    assert [position.committed for position in frames[0].canvas] == [None] * 8
    assert [position.token for position in frames[-1].canvas] == tokens
    assert [position.committed for position in frames[-1].canvas] == [3] * 8 + [6] * 8


def test_the_shape_has_its_parents_size_and_the_conditioning():
    with torch.device("meta"):
        models = [AutoModelForCausalLM.from_config(backbone_config(SHAPES[name])) for name in (SHAPE, "lfm2-350m")]
    diffusion, parent = (model.num_parameters() for model in models)
    assert (parent, diffusion - parent) == pytest.approx((354e6, 3.07e6), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "passes"), [("diffusion", [17, 17]), ("diffusion-step", [17, 17]), ("diffusion-int8", [40, 40, 9, 17])]
)
def test_the_suites_run(suite, passes, monkeypatch, tmp_path):
    if suite == "diffusion-int8":
        pytest.importorskip("llama_cpp")
    monkeypatch.setitem(SHAPES, SHAPE, replace(SHAPES[SHAPE], backbone=SHAPES[SHAPE].backbone | SMALL))
    options = ["--suite", suite, "--prompt-tokens", "5", "--max-new-tokens", "40", "--output", str(tmp_path)]
    assert main(["bench", "--shape", SHAPE, *options]) == 0
    entries = json.loads((tmp_path / f"{SHAPE}.json").read_text())["contenders"]
    assert [(entry["runs"][0]["tokens"], entry["runs"][0]["passes"]) for entry in entries] == [(40, n) for n in passes]
