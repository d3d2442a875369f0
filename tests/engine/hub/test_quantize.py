"""`quantize=`, against the fp32 backbone, and against transformers running the same blocks."""

import copy
import logging
import pickle
from pathlib import Path

import pytest
import torch
from diffusion_lfm.engine import disk_cache
from diffusion_lfm.engine.backends.native.build import kernels
from diffusion_lfm.engine.backends.native.rounding import round_matrix
from diffusion_lfm.engine.hub import backbone_weights, quantizer, tensor_cache
from diffusion_lfm.engine.model import backbone as backbone_module
from diffusion_lfm.engine.model.memory import MappedFiles
from diffusion_lfm.engine.model.quantized import Blocks
from diffusion_lfm.tools.cli import cache
from diffusion_lfm.tools.cli.main import main
from helpers import (
    ARCHITECTURES,
    CONFORMANCE,
    EOS,
    PROMPT,
    ROOT,
    backbone_tokens,
    batch,
    load,
    new_tokens,
    rows_of,
    run,
    save_backbone,
    tiny_backbone,
    wrap,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModel

pytestmark = [pytest.mark.cpu, pytest.mark.slow]
PRECISIONS = ("int8", "int4")
TEXT = torch.randint(3, 384, (2, 40), generator=torch.Generator().manual_seed(0))


def blocks_of(model):
    return {name: one for name, one in model.backbone.state_dict().items() if ".blocks." in name or "experts." in name}


def same_blocks(one, other):
    a, b = blocks_of(one), blocks_of(other)
    return bool(a) and a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def distance(logits, wanted):
    """The median, since rounding may send a token to other experts."""
    return float(((logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


@pytest.fixture
def kept(monkeypatch, tmp_path):
    """Tiny models count as large, and go to an empty cache."""
    kernels()
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    for module in (quantizer, tensor_cache, backbone_module):
        monkeypatch.setattr(module, "MIN_CACHED_PARAMETERS", 0)
    monkeypatch.setattr("diffusion_lfm.engine.hub.calibration.TOKENS", 8)
    return tmp_path / "cache"


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_drafts_batches_and_the_forward_agree(adapter_folder, kind, precision):
    model, options = load(adapter_folder(kind), quantize=precision), {"suppress_tokens": [EOS], "max_new_tokens": 24}
    plain = run(model, method="autoregressive", output_logits=True, **options)
    drafted, inputs = run(model, pacing=False, **options), batch([[9, 77], PROMPT])
    assert plain.stats["path"] == "compiled" and drafted.stats["drafter"] == "adapter" and drafted.stats["drafted"]
    assert torch.equal(drafted.sequences, plain.sequences)
    together = model.generate(**inputs, **options, return_dict_in_generate=True)
    assert rows_of(together, inputs)[1] == plain.sequences[0, len(PROMPT) :].tolist()
    assert torch.equal(model(plain.sequences).logits[0, len(PROMPT) - 1 : -1], torch.cat(plain.logits))
    assert {store.dtype for store in plain.past_key_values.caches[0].pool.stores.values()} == {torch.float16}


@pytest.mark.parametrize("kind", [*ARCHITECTURES, "qwen2"])
def test_fewer_bits_are_smaller_and_further_from_the_backbone(kind, tmp_path):
    original = tiny_backbone(
        kind, hidden_size=64, intermediate_size=96, initializer_range=0.06, tie_word_embeddings=False
    )
    base, wanted = save_backbone(original, tmp_path), original(TEXT).logits.detach()
    models = [load(ROOT, base_model=base, quantize=precision) for precision in (None, *PRECISIONS)]
    errors = [distance(model(TEXT).logits.detach(), wanted) for model in models]
    assert errors[0] < 1e-5 < errors[1] < errors[2] / 4 and errors[2] < 0.5
    sizes = [model.get_memory_footprint() for model in models]
    assert sizes[1] < 0.65 * sizes[0] and sizes[2] < 0.85 * sizes[1]
    for model in models[1:]:  # transformers' own forward, over the blocks
        assert distance(model(TEXT).logits, model.backbone(TEXT).logits) < 2 * errors[1]
    assert same_blocks(models[0].quantize("int4"), models[2])


def test_the_forward_takes_padding_and_labels(adapter_folder):
    model, inputs = load(adapter_folder("lfm2"), quantize="int8"), batch([PROMPT, [9, 77, 5]])
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) < 2, -100)
    ours, theirs = model(**inputs, labels=labels), model.backbone(**inputs, labels=labels)
    assert torch.equal(ours.logits[1, -3:], model(torch.tensor([[9, 77, 5]])).logits[0])
    assert float(ours.loss) == pytest.approx(float(theirs.loss), rel=0.02)
    assert len(model(**inputs, output_hidden_states=True).hidden_states) == 5


def test_calibration_pays_where_a_few_inputs_are_large(monkeypatch):
    backbone = tiny_backbone("llama", hidden_size=64, initializer_range=0.05)
    for layer in backbone.model.layers:
        layer.input_layernorm.weight.data[::16] *= 16  # and their weights small, so that the function stays
        for name in ("q_proj", "k_proj", "v_proj"):
            getattr(layer.self_attn, name).weight.data[:, ::16] /= 16
    wanted, calibrated = backbone(TEXT).logits.detach(), wrap(backbone).quantize("int4")
    monkeypatch.setattr(quantizer, "mean_squares", lambda model: {})
    assert distance(calibrated(TEXT).logits, wanted) < 0.7 * distance(
        wrap(backbone).quantize("int4")(TEXT).logits, wanted
    )


@pytest.mark.parametrize(("kind", "steps"), [("q8_0", 254), ("int4", 15)])
def test_the_search_beats_rounding_over_the_whole_range(kind, steps):
    torch.manual_seed(0)
    weight = torch.randn(37, 96) * torch.logspace(-3, 1, 37)[:, None]
    blocks = weight.view(37, 3, 32)
    high = blocks.abs().amax(2, keepdim=True) if kind == "q8_0" else blocks.amax(2, keepdim=True)
    low = -high if kind == "q8_0" else blocks.amin(2, keepdim=True)
    naive = ((blocks - low) / (high - low) * steps).round() * (high - low) / steps + low
    found = Blocks(kind, round_matrix(kernels(), weight, kind), 96).dense()
    assert ((found - weight).norm(dim=1) / (naive.flatten(1) - weight).norm(dim=1)).mean() < 0.97


def test_it_repeats_on_any_number_of_threads():
    model, found = wrap(tiny_backbone("lfm2_moe", hidden_size=128, moe_intermediate_size=96)), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        found.append(model.quantize("int4"))
    assert same_blocks(*found)


def test_a_saved_a_copied_and_a_pickled_model_are_the_same(adapter_folder, tmp_path):
    model = load(adapter_folder("lfm2"), quantize="int4")
    model.save_pretrained(tmp_path)
    for again in (load(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(again(TEXT).logits, model(TEXT).logits)
    assert new_tokens(load(tmp_path, quantize=None)) == backbone_tokens(load(adapter_folder("lfm2")))


@pytest.mark.outside
def test_through_the_auto_class_and_the_command(adapter_folder, capsys):
    folder = adapter_folder("llama")
    model = AutoModel.from_pretrained(folder, trust_remote_code=True, quantize="int8")
    assert torch.equal(model(TEXT).logits, load(folder, quantize="int8")(TEXT).logits)
    assert main(["self-test", "--model", str(folder), "--quantize", "int4"]) == 0
    assert "compiled path" in (said := capsys.readouterr().out) and "quantised" in said


def test_a_published_drafter_and_a_merged_checkpoint(adapter_folder):
    base = {"base_model": CONFORMANCE / "lfm2", "quantize": "int8"}
    for model in (load(ROOT, **base), load(ROOT, **base, drafter=CONFORMANCE / "drafters/liquid")):
        output = run(model, method="speculative", block_size=4, pacing=False)
        assert output.stats["drafted"] and torch.equal(output.sequences, run(model, method="autoregressive").sequences)


@pytest.mark.parametrize("damage", [None, "flipped", "cut", "deleted"])
def test_the_result_is_kept_and_checked(adapter_folder, kept, monkeypatch, damage):
    first, rounded = load(adapter_folder("lfm2_moe"), quantize="int4"), []
    (file,) = kept.glob("quantised-*.bin")
    content = bytearray(file.read_bytes())
    content[1000] ^= damage == "flipped"
    file.unlink()
    if damage != "deleted":
        file.write_bytes(content[: len(content) // 2 if damage == "cut" else None])
    monkeypatch.setattr(quantizer, "round_matrix", lambda *args: rounded.append(1) or round_matrix(*args))
    assert same_blocks(load(adapter_folder("lfm2_moe"), quantize="int4"), first) and bool(rounded) == bool(damage)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_engine_reads_the_one_copy_that_is_kept(tmp_path, kept, kind, precision):
    base = save_backbone(tiny_backbone(kind), tmp_path / "base")
    for _ in ("cold", "warm"):
        model = load(ROOT, base_model=base, quantize=precision, drafter="context")
        assert run(model).stats["path"] == "compiled"
    (file,) = kept.glob("quantised-*.bin")
    routers = sum(packed.stat().st_size for packed in kept.glob("packed-*.bin"))
    assert routers < file.stat().st_size / 5 if kind == "lfm2_moe" else routers == 0
    assert file.stat().st_size < 1.1 * model.get_memory_footprint()


def test_another_layout_is_rounded_again_but_not_calibrated(adapter_folder, kept, monkeypatch):
    first = load(adapter_folder("lfm2"), quantize="int4")
    monkeypatch.setattr(quantizer, "layout_digest", lambda kernels, kind: "another CPU's")
    monkeypatch.setattr(quantizer, "mean_squares", None)
    assert same_blocks(load(adapter_folder("lfm2"), quantize="int4"), first)
    assert len(list(kept.glob("quantised-*.bin"))) == 2


def test_unpacked_rows_are_the_rounded_ones(adapter_folder):
    original = load(adapter_folder("lfm2_moe")).backbone.model.layers
    rounded = load(adapter_folder("lfm2_moe"), quantize="int8").backbone.model.layers
    value = original[1].self_attn.v_proj.weight
    expected = Blocks("q8_0", round_matrix(kernels(), value, "q8_0"), value.shape[1])
    packed = rounded[1].self_attn.v_proj.blocks
    rows = torch.tensor([15, 0, 3, 3, -1])
    assert torch.equal(packed.data, expected.data) and torch.equal(packed.dense(rows), expected.dense(rows))
    with pytest.raises(IndexError):
        packed.dense(torch.tensor([16]))
    ups = original[1].feed_forward.experts.gate_up_proj.chunk(2, dim=1)[1]
    expected_ups = torch.stack([round_matrix(kernels(), matrix, "q8_0") for matrix in ups])
    assert torch.equal(rounded[1].feed_forward.experts.up.data, expected_ups)


def test_only_a_first_start_names_its_slow_steps(adapter_folder, kept, caplog):
    folder = adapter_folder("llama")
    caplog.set_level(logging.INFO, "diffusion_lfm")
    load(folder, quantize="int4")
    assert [message.split()[0] for message in caplog.messages] == ["Calibrating,", "Quantising"]
    caplog.clear()
    load(folder, quantize="int4")
    assert not caplog.messages


def test_the_cache_names_precisions_and_clears_one_model(tmp_path, kept, capsys, monkeypatch):
    def labels():
        return {disk_cache.label_of(name) for name in disk_cache.entries()}

    base = save_backbone(tiny_backbone("llama"), tmp_path / "base")
    for precision in (None, *PRECISIONS):
        run(load(ROOT, base_model=base, quantize=precision, drafter="context"))
    disk_cache.Entry("packed", f"{base}-large, int4", "key").write([])
    assert labels() == {f"{base}, float32", f"{base}, int8", f"{base}, int4", f"{base}-large, int4"}
    assert cache.run(clear=False, model="INT8") == 0
    assert f"{base}, int8" in (listing := capsys.readouterr().out) and "int4" not in listing
    assert cache.run(clear=True, model="absent") == cache.run(clear=True, model="") == 1
    monkeypatch.chdir(base.parent)
    assert cache.run(clear=True, model="base") == 0 and labels() == {f"{base}-large, int4"}

    def refuse(path, missing_ok):  # as Windows does for a mapped file
        raise PermissionError(path)

    monkeypatch.setattr(Path, "unlink", refuse)
    assert cache.run(clear=True) == 1 and "in use" in capsys.readouterr().err and labels()


def test_without_a_disk_it_is_only_slower(adapter_folder, kept):
    kept.write_text("a file, where the folder should be")
    without = load(adapter_folder("lfm2"), quantize="int4")
    kept.unlink()
    assert same_blocks(load(adapter_folder("lfm2"), quantize="int4"), without)


@pytest.mark.parametrize("kind", ["llama", "lfm2_moe"])
def test_weights_that_loading_converts_are_mapped(kind, kept, tmp_path, monkeypatch):
    original = tiny_backbone(kind)
    base = save_backbone(copy.deepcopy(original).bfloat16(), tmp_path / "base")
    monkeypatch.setattr(backbone_weights, "cpu_has_bf16", lambda: kind != "llama")
    model = load(ROOT, base_model=base)
    files, weights = MappedFiles(), dict(model.backbone.named_parameters())
    if not files.mappings:
        pytest.skip("this system does not list its mapped files")
    assert "converted" in " ".join(disk_cache.entries())
    for name, weight in original.named_parameters():
        assert torch.equal(weights[name].float(), weight) and (weight.ndim == 1 or files.find(weights[name]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "int8.*int4"),
        ({"quantize": True}, "int8.*int4"),
        ({"quantize": "int4", "device_map": "cuda"}, "device_map='cpu'"),
        ({"quantize": "int4", "quantization_config": {"quant_method": "hqq"}}, "quantization_config.*Leave it out"),
    ],
    ids=str,
)
def test_a_wrong_request_is_refused(adapter_folder, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load(adapter_folder("llama"), **options)


def test_what_can_not_be_quantised_is_refused(adapter_folder, monkeypatch, tmp_path):
    folder = adapter_folder("llama")
    with pytest.raises(ValueError, match="already quantised"):
        load(folder, quantize="int8").quantize("int4")
    with pytest.raises(ValueError, match="'gemma' architecture"):
        load(folder, base_model=save_backbone(tiny_backbone("gemma", head_dim=8), tmp_path / "gemma"), quantize="int8")
    base = save_backbone(tiny_backbone("llama"), tmp_path / "base")
    weights = {name: one.clone() for name, one in load_file(base / "model.safetensors").items()}
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(weights, base / "model.safetensors")
    with pytest.raises(ValueError, match="not finite"):
        load(folder, base_model=base, quantize="int8")
    del weights["model.norm.weight"]
    save_file(weights, base / "model.safetensors")
    with pytest.raises(OSError, match=r"no model\.norm\.weight"):
        load(folder, base_model=base, quantize="int8")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ValueError, match="pip install ziglang"):
        load(folder, quantize="int8")


def test_the_default_dtype_changes_nothing():
    model = wrap(tiny_backbone("lfm2"))
    expected = model.quantize("int4")(TEXT).logits
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(model.quantize("int4")(TEXT).logits, expected)
    finally:
        torch.set_default_dtype(torch.float32)
