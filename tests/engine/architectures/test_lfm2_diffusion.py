"""Loading Liquid's block-diffusion checkpoint in its variants and precisions, and the self-test's hold on it."""

import json
import shutil

import pytest
import torch
from diffusion_lfm.engine import runtime
from diffusion_lfm.engine.backends import beliefs
from diffusion_lfm.engine.backends.graphs import GraphBackend
from diffusion_lfm.engine.backends.native import beliefs as native_beliefs
from diffusion_lfm.engine.model.conditioning import Modulation
from helpers import CONFORMANCE, PATHS, ROOT, load, new_tokens, run
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

FOLDER = CONFORMANCE / "lfm2_diffusion"
EMBEDDINGS = "model.embed_tokens.weight"


def variant(folder, change_tensors=dict, **settings):
    """A copy of the stand-in checkpoint with other settings and tensors."""
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    config = json.loads((FOLDER / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    save_file(change_tensors(load_file(FOLDER / "model.safetensors")), folder / "model.safetensors")
    return folder


def without(*parts):
    return lambda tensors: {name: value for name, value in tensors.items() if not any(part in name for part in parts)}


def zeroing(*parts):
    return lambda tensors: {
        name: 0 * value if any(part in name for part in parts) else value for name, value in tensors.items()
    }


def answer(base_model, **options):
    return new_tokens(load(ROOT, base_model=base_model), seed=0, steps=4, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("trusted", [False, True])
def test_the_repositorys_code_is_never_run(tmp_path, trusted):
    auto_map = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    variant(tmp_path, auto_map=auto_map, some_later_setting=3)
    (tmp_path / "modeling.py").write_text("raise SystemExit('The code ran.')")
    model = load(ROOT, base_model=tmp_path, trust_base_code=trusted)
    assert new_tokens(model, seed=0, steps=4) == answer(FOLDER)
    assert model.default_tokenizer().eos_token_id == 2
    assert "lfm2_diffusion" not in CONFIG_MAPPING


def test_a_last_block_may_reach_past_the_context(tmp_path):
    assert answer(variant(tmp_path, max_position_embeddings=10), max_new_tokens=3) == answer(FOLDER)[:3]


def test_a_saved_repository_gives_the_same_text(tmp_path):
    load(ROOT, base_model=FOLDER).save_pretrained(tmp_path)
    assert new_tokens(load(tmp_path), seed=0, steps=4) == answer(FOLDER)


@pytest.mark.parametrize(
    ("flag", "removed", "zeroed"),
    [
        ("adaln_conditioning", ("adaln", "sigma_embed"), ("adaln",)),
        ("self_conditioning", ("selfcond",), ("selfcond_ffn.2",)),
        ("selfcond_ffn_bias", ("selfcond_ffn.0.bias",), ("selfcond_ffn.0.bias",)),
    ],
)
def test_a_false_flag_removes_its_term(tmp_path, flag, removed, zeroed):
    expected = answer(variant(tmp_path / "zeroed", zeroing(*zeroed)))
    model = load(ROOT, base_model=variant(tmp_path / "removed", without(*removed), **{flag: False}))
    for path, options in PATHS.items():
        assert run(model, max_new_tokens=1, **options).stats["path"] == path
        assert new_tokens(model, seed=0, steps=4, **options) == expected


@pytest.mark.parametrize("says_tied", [False, True])
def test_the_head_is_the_stored_one_or_else_the_embeddings(tmp_path, says_tied):
    assert answer(variant(tmp_path / "tied", tie_word_embeddings=says_tied)) == answer(FOLDER)

    def with_head(tensors):
        return tensors | {"lm_head.weight": tensors[EMBEDDINGS].roll(1, 0)}

    model = load(ROOT, base_model=variant(tmp_path / "untied", with_head, tie_word_embeddings=says_tied))
    assert torch.equal(model.backbone.lm_head.weight, model.get_input_embeddings().weight.roll(1, 0))
    assert all(check.passed for check in model.self_test().checks)


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (without("adaln_block_emb"), {}, "adaln_block_emb"),
        (without("selfcond_norm"), {}, "selfcond_norm"),
        (dict, {"selfcond_ffn_bias": False}, "selfcond_ffn.0.bias"),
        (dict, {"sigma_cond_dim": 25}, "shape"),
        (dict, {"real_vocab_size": 401}, "real_vocab_size"),
        (dict, {"diffusion_block_size": 0}, "diffusion_block_size"),
        (dict, {"self_conditioning": "yes"}, "self_conditioning"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, settings, cause):
    with pytest.raises((OSError, ValueError), match=cause):
        load(ROOT, base_model=variant(tmp_path, change, **settings))


@pytest.mark.cpu
@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"quantize": "int8"}, {"quantize": "int4"}],
    ids=str,
)
def test_every_precision_passes_the_self_test_and_writes(options, monkeypatch):
    for module in (beliefs, native_beliefs):
        monkeypatch.setattr(module, "TOKENS_AT_ONCE", 100)  # several pieces, which end inside a vector
    model = load(ROOT, base_model=FOLDER, **options)
    assert not any(check.outcome == "FAILED" for check in model.self_test().checks)
    output = run(model, seed=0, min_new_tokens=24)
    assert (output.stats["path"], output.stats["tokens"]) == ("compiled", 24)
    assert model.backbone.model.adaln_proj[1].weight.is_floating_point()


@pytest.mark.cpu
def test_an_offloaded_backbone_gives_the_same_text(tmp_path):
    parts = ("sigma_embed", "adaln_proj", "adaln_block_emb", "selfcond_norm", "embedding_norm", "rotary_emb")
    device_map = {f"model.{name}": "cpu" for name in (*parts, "embed_tokens")}
    device_map |= {"lm_head": "cpu", "model.layers": "disk", "model.selfcond_ffn": "disk"}
    model = load(ROOT, base_model=FOLDER, device_map=device_map, offload_folder=tmp_path)
    assert run(model, max_new_tokens=1).stats["path"] == "cached"
    assert new_tokens(model, seed=0, steps=4) == answer(FOLDER)


@pytest.mark.cpu
def test_padded_shapes_give_the_same_text(monkeypatch):
    expected = answer(FOLDER)
    monkeypatch.setitem(runtime.COMPILED, "cpu", GraphBackend)
    monkeypatch.setattr(GraphBackend, "record", lambda self, function, inputs: function)
    model = load(ROOT, base_model=FOLDER)
    assert isinstance(model.engine(compile=True).backend, GraphBackend)
    assert new_tokens(model, seed=0, steps=4, compile=True) == expected


def _ignore_sigma(modulation):
    at = modulation.at
    modulation.at = lambda sigma: at(0.0)


def _leave_the_prefix_unmodulated(modulation):
    at = modulation.at
    modulation.at = lambda sigma: at(sigma) if sigma else 0 * at(sigma)


def _lose_the_last_gate(modulation):
    modulation.layer_offsets = modulation.layer_offsets.clone()
    modulation.layer_offsets[-1].chunk(3)[2].zero_()


@pytest.mark.cpu
@pytest.mark.parametrize("fault", [_ignore_sigma, _leave_the_prefix_unmodulated, _lose_the_last_gate])
def test_the_self_test_catches_a_wrong_modulation(fault, monkeypatch):
    build = Modulation.__init__
    monkeypatch.setattr(Modulation, "__init__", lambda self, *args: build(self, *args) or fault(self))
    report = load(ROOT, base_model=FOLDER).self_test()
    assert [check.outcome for check in report.checks] == ["FAILED", "FAILED", "passed"]


@pytest.mark.cpu
def test_the_self_test_catches_wrong_feedback(monkeypatch):
    feedback = native_beliefs.NativeBeliefs.feedback
    monkeypatch.setattr(native_beliefs.NativeBeliefs, "feedback", lambda self, logits, _: feedback(self, logits, 1.0))
    report = load(ROOT, base_model=FOLDER).self_test()
    assert report.path == "tuned"
    assert "the feedback differs" in report.checks[0].reason
