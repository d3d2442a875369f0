"""llama.cpp as an outside check of our logits, and as the benchmark's rival."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusion_lfm.engine.hub.gguf_file import read_header
from diffusion_lfm.tools.benchmarks.contenders import Case
from diffusion_lfm.tools.benchmarks.fidelity import compare
from diffusion_lfm.tools.benchmarks.judge import answer_logits
from diffusion_lfm.tools.benchmarks.llamacpp import LlamaCpp, Settings, gguf_file
from diffusion_lfm.tools.benchmarks.models import random_model
from diffusion_lfm.tools.benchmarks.shape_files import write_shape
from diffusion_lfm.tools.benchmarks.shapes import SHAPES, Shape
from diffusion_lfm.tools.cli.main import main
from helpers import ARCHITECTURES, CONFORMANCE, PROMPT, backbone_tokens, save_backbone, tiny_backbone, wrap

pytest.importorskip("llama_cpp", reason='it needs llama.cpp: pip install ".[bench]"')
gguf = pytest.importorskip("gguf", reason='it needs gguf: pip install ".[bench]"')
pytestmark = pytest.mark.cpu

ANSWER = list(range(40, 70))
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}  # K-quants have blocks of 256
PARTIAL_ROPE = SHAPES["lfm3-1.7b"].backbone["rope_parameters"]


def backbone(kind, **changes):
    if kind not in ARCHITECTURES:
        pytest.skip(f"this transformers has no {kind}")
    model = tiny_backbone(kind, **({"conv_bias": False} if kind == "lfm2" else {}) | deepcopy(changes))
    for name, bias in model.named_buffers():
        if name.endswith("expert_bias"):
            bias.normal_(std=0.2)
    return model


def rival(model, folder, **settings):
    return LlamaCpp.builder(model, Settings(**settings), [Case("all", [PROMPT], len(ANSWER))], folder, 1)()


@pytest.mark.parametrize("flash_attention", [True, False])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        ("lfm2", {}),
        ("lfm2", {"block_auto_adjust_ff_dim": True, "block_multiple_of": 16}),
        ("lfm2_moe", {}),
        ("lfm2_moe", {"tie_word_embeddings": False}),
        ("lfm3", {"use_sandwich_norm": False}),
        ("lfm3", {"use_sandwich_norm": True, "rope_parameters": PARTIAL_ROPE}),
    ],
)
def test_its_logits_are_ours(kind, changes, flash_attention, tmp_path):
    model = wrap(backbone(kind, **changes))
    contender = rival(model, tmp_path, type="F32", flash_attention=flash_attention)
    ours = answer_logits(model, PROMPT, ANSWER)
    stock = model.backbone(torch.tensor([PROMPT + ANSWER[:-1]])).logits[0, -len(ANSWER) :]
    limit = 0.02 * ours.norm(dim=1).min()  # its keys and values have 16 bits
    assert (contender.logits(PROMPT, ANSWER) - ours).norm(dim=1).max() < limit
    assert (contender.decoded_logits(PROMPT, ANSWER) - stock).norm(dim=1).max() < limit


@pytest.mark.parametrize("kind", ["llama", "lfm2", "lfm2_moe"])
def test_it_decodes_the_backbones_tokens_up_to_an_eos(kind, tmp_path):
    model, case = wrap(backbone(kind)), Case("all", [PROMPT], 8)
    expected, contender = backbone_tokens(model, max_new_tokens=8), rival(model, tmp_path)
    assert contender(case).tokens == contender(case).tokens == [expected]
    contender.eos = [expected[3]]
    assert contender(case).tokens == [expected[: expected.index(expected[3]) + 1]]


@pytest.mark.parametrize("kind", ["llama", "lfm2", "lfm2_moe"])
def test_fewer_bits_are_smaller_and_stray_further(kind, tmp_path):
    model = wrap(backbone(kind, **WIDE, **({"moe_intermediate_size": 256} if kind == "lfm2_moe" else {})))
    reference, sizes, errors = answer_logits(model, PROMPT, ANSWER), [], []
    for name, commonest in {"BF16": "BF16", "Q8_0": "Q8_0", "Q4_K_M": "Q4_K", "Q4_0": "Q4_0"}.items():
        contender, tensors = rival(model, tmp_path, type=name), gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors
        types = [one.tensor_type.name for one in tensors if len(one.shape) > 1]
        assert max(types, key=types.count) == commonest
        assert contender.weight_bytes == sum(one.n_bytes for one in tensors)
        sizes.append(contender.weight_bytes)
        errors.append(compare(reference, contender.logits(PROMPT, ANSWER))["kl"] / len(ANSWER))
    assert sizes == sorted(sizes, reverse=True)
    assert errors[0] < errors[1] < min(errors[2:]) and max(errors) < 0.2


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [("lfm2", {}, "conv_bias"), ("lfm2_moe", {"norm_topk_prob": False}, "norm_topk_prob"), ("qwen3", {}, "qwen3")],
)
def test_what_it_would_compute_differently_is_refused(kind, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        gguf_file(tiny_backbone(kind, **changes), "F16", tmp_path)
    assert not list(tmp_path.iterdir())


def test_it_prints_its_errors_and_nothing_else(tmp_path, capfd):
    rival(
        wrap(backbone("llama", intermediate_size=64)), tmp_path, type="Q4_K_M"
    )  # it would warn of every narrow matrix
    assert not capfd.readouterr().err
    with pytest.raises(RuntimeError, match="could not load"):
        LlamaCpp(tmp_path / "missing.gguf", [], 8, 1, True)
    assert "missing.gguf" in capfd.readouterr().err


@pytest.mark.slow
def test_the_fidelity_suite(cli, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo, longer\n3")
    base = save_backbone(backbone("lfm2", **WIDE), tmp_path / "base")
    options = ["--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 6, "--base-model", base, "--output", tmp_path]
    contenders = ["--contender", "llama.cpp,type=Q4_0", "--contender", "autoregressive"]
    out, err = cli("bench", "--suite", "fidelity", *options, *contenders)
    assert "not trained for" in err
    theirs, ours = (entry["runs"] for entry in json.loads((tmp_path / "fidelity.json").read_text())["contenders"])
    assert all(run["kl"] > 1e-3 for run in theirs)
    assert all(run["kl"] < 1e-6 and run["same_top"] == run["tokens"] for run in ours)
    assert "| 0.00000 (0.00x) | 100.0% |" in out and "18 tokens of 3 answers" in out


@pytest.mark.outside
@pytest.mark.parametrize("apart", [False, True])
def test_it_is_a_rival_at_a_shape(apart, monkeypatch, tmp_path):
    small = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    small |= {"intermediate_size": 32, "moe_intermediate_size": 32}
    monkeypatch.setitem(SHAPES, "lfm2-8b-a1b", Shape(SHAPES["lfm2-8b-a1b"].backbone | small, apart=apart))
    options = ["--prompt-tokens", 5, "--max-new-tokens", 4, "--repeats", 2, "--dtype", "float32", "--output", tmp_path]
    contenders = ["--contender", "llama.cpp,type=F32", "--contender", "autoregressive"]
    assert main(list(map(str, ["bench", "--shape", "lfm2-8b-a1b", *options, *contenders]))) == 0
    theirs, ours = json.loads((tmp_path / "lfm2-8b-a1b.json").read_text())["contenders"]
    assert theirs["peak_bytes"] and not ours["peak_bytes"]  # it had a process of its own
    assert [(run["same"], run["tokens"]) for run in ours["runs"]] == [(1, 4)] * 2


def test_it_samples_by_the_cases_seed(tmp_path):
    model = wrap(backbone("llama"))
    contender = rival(model, tmp_path)
    sampled = [Case("all", [PROMPT], 8, sampling={"temperature": 0.8, "top_p": 0.95, "seed": n}) for n in (1, 1, 2)]
    first, again, other = (contender(case).tokens for case in sampled)
    assert first == again != other


def small_shape(name):
    """The shape's first eight layers, twice as wide as its miniature."""
    settings = SHAPES[name].backbone
    small = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 8}
    small |= {"layer_types": settings["layer_types"][:8], "num_attention_heads": 8, "num_key_value_heads": 2}
    if "num_experts" in settings:
        small |= {"num_experts": 5, "moe_intermediate_size": 256}
    if settings["model_type"] not in ARCHITECTURES:
        pytest.skip(f"this transformers has no {settings['model_type']}")
    return replace(SHAPES[name], backbone=settings | small)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm3-1.7b", "lfm2-8b-a1b"])
def test_a_shapes_file_is_like_the_one_that_llama_cpp_would_quantise(name, tmp_path):
    shape = small_shape(name)
    write_shape(shape, "Q4_K_M", tmp_path / "drawn.gguf")
    model = random_model(shape, torch.bfloat16, torch.device("cpu"), tmp_path)
    drawn = gguf.GGUFReader(tmp_path / "drawn.gguf").tensors
    whole = {tensor.name: tensor for tensor in gguf.GGUFReader(gguf_file(model.backbone, "Q4_K_M", tmp_path)).tensors}
    assert {tensor.name for tensor in drawn} == whole.keys()
    assert {tensor.tensor_type.name for tensor in drawn} == {"F32", "Q4_K", "Q6_K"}
    for tensor in drawn:
        twin = whole[tensor.name]
        assert (tensor.tensor_type, tensor.data.shape) == (twin.tensor_type, twin.data.shape)
        values, expected = (gguf.dequantize(each.data, each.tensor_type) for each in (tensor, twin))
        if values.ndim == 1:
            assert values.tolist() == expected.tolist()
        else:
            assert values.std() == pytest.approx(expected.std(), rel=0.15)


@pytest.mark.outside
@pytest.mark.filterwarnings("ignore:.*not trained for")
def test_a_shapes_file_is_timed_at_several_lengths(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(SHAPES, "lfm2-8b-a1b", small_shape("lfm2-8b-a1b"))
    file = cli("bench", "--shape", "lfm2-8b-a1b", "--write-gguf", "Q4_0", "--output", tmp_path / "new").out.strip()
    options = ["--base-model", file, "--random-prompts", "--max-new-tokens", 3, "--output", tmp_path]
    out = cli("bench", *options, "--prompt-tokens", 5, 70, "--contender", "llama.cpp").out
    (theirs,) = json.loads((tmp_path / "speed.json").read_text())["contenders"]
    assert theirs["weight_bytes"] == sum(tensor.size for tensor in read_header(Path(file)).tensors.values())
    assert [run["prompt_tokens"] for run in theirs["runs"]] == [5, 70] and out.count("| Prompt tokens/s |") == 2
    assert "as it is" in cli("bench", *options, "--prompt-tokens", 5, "--suite", "int4", status=1).err


@pytest.mark.filterwarnings("ignore:.*not trained for")
def test_the_fidelity_suite_on_a_gguf_file(cli, tmp_path):
    file = CONFORMANCE / "llama_cpp/lfm2_moe-q8_0.gguf"
    options = ["--random-prompts", "--prompt-tokens", 9, "--max-new-tokens", 12, "--output", tmp_path]
    out = cli("bench", "--suite", "fidelity", "--base-model", file, *options).out
    first, *others = (entry["runs"][0] for entry in json.loads((tmp_path / "fidelity.json").read_text())["contenders"])
    assert first["kl_from_rival"] == 0 and "| KL from `llama.cpp` |" in out
    assert 0 < others[-1]["kl_from_rival"] < 0.12
    assert all(1e-5 < run["kl"] < 0.12 for run in (first, *others))  # the reference alone does not round its inputs
