"""GGUF files give the weights that transformers reads from them, however they are named."""

import copy
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from diffusion_lfm.engine.hub import gguf_file, gguf_tensors
from diffusion_lfm.engine.hub.loading import GGUFSource, Source
from diffusion_lfm.engine.model.backbone import Backbone
from diffusion_lfm.tokenization_diffusion_lfm import DiffusionLFMTokenizer
from diffusion_lfm.tools.cli.main import main
from diffusion_lfm.tools.training.recipe import Recipe
from diffusion_lfm.tools.training.run import train
from gguf_files import IDS, MIXED, REPOSITORY, Type, error, gguf, load_gguf, scaled, small_backbone, write
from helpers import EOS, PROMPT, ROOT, backbone_tokens, load, new_tokens, python, run
from mock_hub import TOKEN, MockHub
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore:.*was not trained for the backbone"),
    pytest.mark.slow,
]
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "tiny.gguf", small_backbone("lfm2"), MIXED)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 8}),
        ("lfm2", {}),
        ("lfm2", {"tie_word_embeddings": False, "conv_bias": True, "conv_L_cache": 4}),
    ],
)
def test_floats_keep_their_values_and_their_size(tmp_path, architecture, changes, kind):
    original = small_backbone(architecture, **changes)
    model = load_gguf(write(tmp_path / "a.gguf", original, kind)).backbone
    torch.testing.assert_close(model(IDS).logits, original(IDS).logits, atol=1e-4, rtol=1e-4)
    assert model.dtype == torch.float32
    assert {one.dtype for one in model.state_dict().values() if one.ndim == 2} == {DTYPES[kind]}
    ours, theirs = Backbone(model), Backbone(original)
    assert ours.active_parameters == theirs.active_parameters
    torch.testing.assert_close(ours.head_rows(IDS[0]), theirs.head_rows(IDS[0]))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q5_0"])
@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_blocks_have_exactly_the_weights_that_transformers_reads(tmp_path, architecture, kind):
    expected = small_backbone(architecture, tie_word_embeddings=False)
    file = write(tmp_path / "a.gguf", expected, kind)
    expected.load_state_dict(load_gguf_checkpoint(str(file), True, expected)["tensors"])
    model = load_gguf(file).backbone
    for name, weight in expected.named_parameters():
        if weight.ndim == 2:
            blocks = model.get_submodule(name.removesuffix(".weight")).blocks
            assert blocks.kind == kind.lower() and torch.equal(blocks.dense(), weight), name
    assert error(model(IDS).logits, expected(IDS).logits) < 0.05


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "F16"])
def test_matrices_are_views_of_the_file(tmp_path, kind):
    file = write(tmp_path / "a.gguf", small_backbone("lfm2"), kind)
    model = load_gguf(file).backbone
    stored = gguf.GGUFReader(file, "r+")
    for tensor in stored.tensors:
        tensor.data[...] = 0
    stored.data.flush()
    matrices = [one for one in model.buffers() if one.ndim > 1]
    assert len(matrices) == 25 and not any(one.any() for one in matrices)  # the head shares the embedding's


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_1", "Q5_1", "IQ4_NL", "IQ4_XS", "TQ2_0"])
def test_other_types_are_held_in_8_bits(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "_WEIGHTS_PER_STEP", 768)
    count, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (256 * 1024 // count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, Type[kind])).max(axis=1)
    data = np.resize(blocks[(peaks > 0.05) & (peaks < 50)], (64, 256 // count * size))
    name, original = "blk.0.ffn_down.weight", small_backbone("llama", intermediate_size=256, num_hidden_layers=1)
    model = load_gguf(write(tmp_path / "a.gguf", original, tensors={name: (data, Type[kind])})).backbone
    expected = torch.from_numpy(gguf.dequantize(data, Type[kind])).view(-1, 32)
    off = (model.model.layers[0].mlp.down_proj.blocks.dense().view(-1, 32) - expected).abs()
    half_a_step = expected.abs().amax(dim=1, keepdim=True) / 254 * 1.01 + 4e-6
    assert (off <= (0 if kind == "IQ4_NL" else half_a_step)).all()


@pytest.mark.parametrize("name", ["llama3", "linear", "yarn"])
def test_a_scaled_rotary_embedding(tmp_path, name):
    original, told = scaled(name)
    model = load_gguf(write(tmp_path / "a.gguf", original, **told))
    torch.testing.assert_close(model(IDS).logits, original(IDS).logits, atol=1e-4, rtol=1e-4)
    assert new_tokens(model) == backbone_tokens(model)


def test_a_mixed_file_decodes_and_survives_a_copy(file):
    model = load_gguf(file)
    assert model.self_test() and model.generation_config.eos_token_id == [EOS, 4]  # 4 is <|endoftext|>
    assert new_tokens(model, use_cache=False) == backbone_tokens(model)
    pickled = pickle.dumps(model.backbone)
    assert len(pickled) < 2 * file.stat().st_size
    assert torch.equal(pickle.loads(pickled)(IDS).logits, model.backbone(IDS).logits)
    for other in (copy.deepcopy(model), load_gguf(file, device_map="auto").to("cpu")):
        assert torch.equal(other(IDS).logits, model(IDS).logits)


def test_a_tied_head_is_held_once(tmp_path):
    model = load_gguf(write(tmp_path / "a.gguf", small_backbone("llama"), "Q5_0"))
    assert model.get_output_embeddings().blocks is model.get_input_embeddings().blocks
    model = load_gguf(write(tmp_path / "b.gguf", small_backbone("llama"), "F32"))
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_every_way_to_name_a_file(file, tmp_path, tok, monkeypatch):
    blob = shutil.copy(file, tmp_path / "0123abcd")  # as the Hub's cache has it
    (tmp_path / "link.GGUF").symlink_to(blob)
    monkeypatch.chdir(tmp_path)
    expected = load_gguf(file)(IDS).logits
    for names in ({"base_model": file.parent, "gguf_file": file.name}, {"base_model": "link.GGUF"}):
        assert torch.equal(load(REPOSITORY, **names)(IDS).logits, expected)
        tokenizer = DiffusionLFMTokenizer.from_pretrained(REPOSITORY, **names)
        assert tokenizer.apply_chat_template(CHAT) == tok.apply_chat_template(CHAT)


def test_a_load_parses_the_header_once_and_hashes_nothing(file, tmp_path, monkeypatch):
    calls, parse, own = [], gguf_file._parse, shutil.copy(file, tmp_path)
    monkeypatch.setattr(gguf_file, "_parse", lambda *args: calls.append(args) or parse(*args))
    monkeypatch.setattr(GGUFSource, "fingerprint", None)
    load_gguf(own).default_tokenizer()
    assert len(calls) == 1
    write(own, small_backbone("llama"))
    assert load_gguf(own).backbone.config.model_type == "llama"


def test_a_saved_repository_remembers_the_file(file, tmp_path):
    model = load_gguf(file.parent, gguf_file=file.name)
    model.save_pretrained(tmp_path)
    assert new_tokens(load(tmp_path)) == new_tokens(model)
    shutil.copy(file, tmp_path / "beside.gguf")
    facts = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(facts | {"base_model_name_or_path": "beside.gguf"}))
    assert load(tmp_path).source.name == str(tmp_path / "beside.gguf")


def test_the_command_line(file, capsys):
    main(["generate", "Hello", "--model", str(REPOSITORY), "--base-model", str(file), "--max-new-tokens", "8"])
    model = load_gguf(file)
    tokenizer = model.default_tokenizer()
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    expected = new_tokens(model, prompt["input_ids"], max_new_tokens=8)
    assert capsys.readouterr().out.strip() == tokenizer.decode(expected, skip_special_tokens=True).strip()


def test_an_adapter_can_be_trained_for_a_file(file, tmp_path):
    recipe = Recipe(write_prompts=8, max_new_tokens=12, steps=4, batch_tokens=96, draft_vocabulary=200)
    train(Source.at(file, None, {}), tmp_path / "adapter", recipe, [])
    model = load(tmp_path / "adapter")
    assert run(model).stats["drafter"] == "adapter" and len(new_tokens(model, steps=2, min_new_tokens=24)) == 24
    other = write(tmp_path / "other.gguf", small_backbone("lfm2"), "Q8_0")
    assert load(tmp_path / "adapter", base_model=other).limits.kind == "foreign"


ON_THE_HUB = f"""
import json, sys, torch
from transformers import AutoModel, AutoTokenizer
from diffusion_lfm import DiffusionLFMForCausalLM
repo, trust, name = sys.argv[1], {{"trust_remote_code": True, "token": {TOKEN!r}}}, "private/tiny/q4/tiny.gguf"
models = [
    AutoModel.from_pretrained(repo, base_model=name, **trust),
    DiffusionLFMForCausalLM.from_pretrained(repo, base_model="private/tiny", gguf_file="q4/tiny.gguf", **trust),
]
models[0].save_pretrained("saved")
models.append(AutoModel.from_pretrained("saved", **trust))
found = {{"answers": [model.generate(torch.tensor([{PROMPT}]), max_new_tokens=24)[0].tolist() for model in models]}}
found["eos"] = [AutoTokenizer.from_pretrained(repo, base_model=name, **trust).eos_token_id]
found["eos"].append(AutoTokenizer.from_pretrained("saved", **trust).eos_token_id)
found["commit"], found["errors"] = models[1].source.commit(), []
for name in ("private/tiny/absent.gguf", "private/tiny/big-00001-of-00002.gguf", "org/absent/tiny.gguf"):
    try:
        AutoModel.from_pretrained(repo, base_model=name, **trust)
    except OSError as error:
        found["errors"].append(str(error))
print(json.dumps(found))
"""


@pytest.mark.outside
def test_a_file_on_the_hub(file, tmp_path):
    content = file.read_bytes()
    with MockHub() as hub:
        commit = hub.commit("private/tiny", {"q4/tiny.gguf": content, "big-00001-of-00002.gguf": content})
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        found = json.loads(python("-c", ON_THE_HUB, ROOT, env=env, cwd=tmp_path))
    assert found["answers"] == [PROMPT + new_tokens(load_gguf(file))] * 3 and found["eos"] == [EOS, EOS]
    assert found["commit"] == commit and hub.downloads == {("private/tiny", "q4/tiny.gguf")}
    for message, cause in zip(found["errors"], ["no such file", "split file", "can't be downloaded"], strict=True):
        assert cause in message
    assert 'base_model: "private/tiny"\n' in (tmp_path / "saved/README.md").read_text()
