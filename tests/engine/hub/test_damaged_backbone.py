"""A damaged backbone is refused with its cause before it loads, and a sound one is not, however it is stored."""

import json
import random
import shutil

import pytest
import torch
from diffusion_lfm.engine.hub import backbone_weights, quantizer
from diffusion_lfm.engine.hub.loading import Source
from helpers import PROMPT, save_backbone, tiny_backbone
from safetensors.torch import load_file, save_file
from vision_models import FAMILIES, save_with_processor, tiny_vision_backbone

WRONG_ADVICE = ("network", "ignore_mismatched_sizes", "sentencepiece")
INDEX = "model.safetensors.index.json"
IDS = torch.tensor([PROMPT])


def edit_json(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


def edit_config(**changes):
    return edit_json("config.json", **changes)


def edit_tensors(change):
    def edit(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return edit


def without(part):
    return edit_tensors(lambda tensors: tensors.pop(next(name for name in sorted(tensors) if part in name)))


def storing(name, tensor):
    return edit_tensors(lambda tensors: tensors.update({name: tensor}))


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def written(name, text):
    return lambda folder: (folder / name).write_text(text, encoding="utf-8")


def removed(name):
    return lambda folder: (folder / name).unlink()


def dangling(name):
    return lambda folder: removed(name)(folder) or (folder / name).symlink_to("gone")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    save_backbone(tiny_backbone("llama", tie_word_embeddings=False), folder / "untied")
    for kind in ("lfm2", "lfm2_moe"):
        save_backbone(tiny_backbone(kind), folder / kind)
    tiny_backbone("llama").save_pretrained(folder / "sharded", max_shard_size="40KB")
    save_with_processor(folder / "vision")
    return folder


@pytest.fixture
def copy_of(sound, tmp_path):
    def copy(name, *edits):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        folder = shutil.copytree(sound / name, tmp_path / "copy")
        for edit in edits:
            edit(folder)
        return Source.at(folder, None, {})

    return copy


def refusal(function, **options):
    with pytest.raises((OSError, ValueError)) as caught:
        function(**options)
    assert not any(advice in str(caught.value) for advice in WRONG_ADVICE)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("untied", without("lm_head"), "no lm_head.weight"),
        ("untied", without("embed_tokens"), "no model.embed_tokens.weight"),
        ("untied", without("2.mlp.up_proj"), "no model.layers.2.mlp.up_proj.weight"),
        ("untied", edit_config(tie_word_embeddings=True), '"tie_word_embeddings": false'),
        ("untied", edit_config(num_hidden_layers=3), "have model.layers.3."),
        ("untied", edit_config(num_hidden_layers=5), "no model.layers.4."),
        ("untied", edit_config(num_hidden_layers=10**9), "num_hidden_layers must be from 1 to 1024"),
        ("untied", edit_config(vocab_size=10**10), "[384, 32], but config.json describes [10000000000, 32]"),
        ("untied", edit_config(num_attention_heads=0), "config.json, num_attention_heads must be at least 1"),
        ("untied", edit_config(num_key_value_heads=3), "multiple of num_key_value_heads"),
        ("untied", edit_config(hidden_size="48"), "config.json, hidden_size must be an integer"),
        ("untied", edit_config(attention_bias="no"), "attention_bias"),
        ("untied", edit_config(dtype="bf16"), "dtype must be the name of a dtype"),
        ("untied", edit_config(model_type="lama"), "model_type 'lama'"),
        ("untied", storing("model.layers.0.self_attn.q_proj.bias", torch.ones(32)), "q_proj.bias"),
        ("untied", storing("model.norm.weight", torch.ones(31)), "model.norm.weight has the shape [31]"),
        ("untied", storing("model.norm.weight", torch.ones(32, dtype=torch.int8)), "holds torch.int8"),
        ("untied", cut("model.safetensors"), "model.safetensors is cut short"),
        ("untied", written("model.safetensors", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        ("untied", cut("config.json"), "config.json is cut short"),
        ("untied", removed("config.json"), "config.json is missing"),
        ("untied", cut("generation_config.json"), "generation_config.json is cut short"),
        ("untied", written("generation_config.json", "\ufeff{}"), "BOM"),
        ("untied", written("generation_config.json", "[]"), "generation_config.json must hold a JSON object"),
        ("untied", dangling("generation_config.json"), "generation_config.json is a link"),
        ("untied", edit_json("generation_config.json", eos_token_id=[2, "3"]), "eos_token_id must be an integer"),
        ("lfm2", edit_config(tie_word_embeddings=False), '"tie_word_embeddings": true'),
        ("lfm2", edit_config(num_hidden_layers=3), "num_hidden_layers is 3, but layer_types lists 4"),
        ("lfm2", edit_config(conv_bias=False), "conv.bias"),
        ("lfm2_moe", without("experts.3.w2"), "experts"),
        ("lfm2_moe", without("experts.3.w1"), "experts"),
        ("lfm2_moe", edit_config(num_experts_per_tok=9), "num_experts_per_tok must be from 1 to 8"),
        ("sharded", written(INDEX, '{"metadata": {}}'), "has no weight_map"),
        ("sharded", cut(INDEX), f"{INDEX} is cut short"),
        ("sharded", lambda folder: next(folder.glob("model-00002-*")).unlink(), f"though {INDEX} lists it"),
        ("vision", without("lm_head"), "no lm_head.weight"),
        ("vision", without("vision_model.encoder.layers.1"), "no model.vision_model.encoder.layers.1"),
        ("vision", edit_config(tie_word_embeddings=True), '"tie_word_embeddings": false'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_backbone_is_refused_before_it_loads(copy_of, monkeypatch, name, damage, cause):
    source = copy_of(name, damage)
    for method in ("load", "load_quantized"):
        monkeypatch.setattr(backbone_weights.StoredBackbone, method, lambda *args, **options: pytest.fail("it loads"))
    assert cause in refusal(source.model)
    assert cause in refusal(source.model, quantize="int8")


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_vision_model_may_drop_no_layer(kind, tmp_path):
    tiny_vision_backbone(kind).save_pretrained(tmp_path)
    source = Source.at(tmp_path, None, {})
    assert source.model().config.model_type == kind
    config = json.loads((tmp_path / "config.json").read_text())
    for part in ("text_config", "vision_config"):
        shorter = config[part] | {"num_hidden_layers": config[part]["num_hidden_layers"] - 1}
        if "layer_types" in shorter:
            shorter["layer_types"] = shorter["layer_types"][:-1]
        edit_config(**config | {part: shorter})(tmp_path)
        assert "has no place" in refusal(source.model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (written("tokenizer.json", "{}"), "tokenizer.json does not describe a tokenizer"),
        (cut("tokenizer.json"), "tokenizer.json is cut short"),
        (removed("tokenizer.json"), "tokenizer.json is missing"),
        (cut("tokenizer_config.json"), "tokenizer_config.json is cut short"),
        (edit_json("tokenizer_config.json", eos_token=2), "eos_token"),
        (edit_json("tokenizer_config.json", model_max_length="8"), "model_max_length must be a number"),
        (lambda folder: (folder / "tokenizer.json").rename(folder / "vocab.json"), "tokenizer.json is missing"),
        (written("special_tokens_map.json", '{"eos'), "special_tokens_map.json is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_tokenizer_is_named(copy_of, damage, cause):
    assert cause in refusal(copy_of("lfm2", damage).tokenizer)
    assert cause in refusal(copy_of("vision", damage).processor)


def test_a_damaged_processor_is_named(copy_of):
    assert "processor_config.json is cut short" in refusal(copy_of("vision", cut("processor_config.json")).processor)


def test_a_wrong_path_does_not_blame_the_network(sound):
    assert "no such folder" in refusal(Source.at(sound / "absent", None, {}).model)
    assert "Give the folder" in refusal(Source.at(sound / "lfm2/model.safetensors", None, {}).tokenizer)


def test_a_check_is_remembered_only_for_the_same_files_and_config(copy_of, tmp_path, monkeypatch):
    trials = []
    check = backbone_weights.check_by_trial_load
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backbone_weights, "MIN_CACHED_PARAMETERS", 0)
    monkeypatch.setattr(backbone_weights, "check_by_trial_load", lambda *args: trials.append(1) or check(*args))
    source = copy_of("lfm2")
    source.model()
    source.model()
    assert len(trials) == 1
    for _ in range(2):
        assert "conv.bias" in refusal(source.model, conv_bias=False)
    assert len(trials) == 3


def test_an_engine_that_can_not_be_loaded_does_not_blame_the_backbone(copy_of, monkeypatch):
    def fail():
        raise OSError("failed to map segment from shared object")

    monkeypatch.setattr(quantizer, "kernels", fail)
    assert "backbone" not in refusal(copy_of("lfm2").model, quantize="int8")


def stack_experts(tensors):
    for path in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, down, up = (torch.stack([tensors.pop(f"{path}.{i}.w{n}.weight") for i in range(8)]) for n in (1, 2, 3))
        tensors |= {f"{path}.gate_up_proj": torch.cat([gate, up], dim=1), f"{path}.down_proj": down}


EMBEDDINGS = "model.embed_tokens.weight"
SOUND = {
    "rotary buffers": ("untied", storing("model.layers.1.self_attn.rotary_emb.inv_freq", torch.ones(4))),
    "a value head": ("untied", storing("v_head.layers.0.weight", torch.ones(1, 32))),
    "a mask embedding": ("lfm2", storing("mask_embedding", torch.ones(32))),
    "a head stored twice": ("lfm2", edit_tensors(lambda t: t.update({"lm_head.weight": t[EMBEDDINGS].clone()}))),
    "only the head": ("lfm2", edit_tensors(lambda t: t.update({"lm_head.weight": t.pop(EMBEDDINGS)}))),
    "no prefix": ("lfm2", edit_tensors(lambda t: t.update({name[6:]: t.pop(name) for name in list(t)}))),
    "stacked experts": ("lfm2_moe", edit_tensors(stack_experts)),
    "no generation config": ("lfm2", removed("generation_config.json")),
}


@pytest.mark.cpu
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("variant", SOUND)
def test_a_sound_backbone_loads_however_it_is_stored(sound, copy_of, variant, quantize):
    name, edit = SOUND[variant]
    expected = Source.at(sound / name, None, {}).model(quantize=quantize)
    model = copy_of(name, edit).model(quantize=quantize)
    assert torch.allclose(model(IDS).logits, expected(IDS).logits, atol=1e-5)
    assert model.generation_config.eos_token_id == expected.generation_config.eos_token_id


def test_an_option_overrides_the_configs_setting(copy_of):
    source = copy_of("untied", edit_config(tie_word_embeddings=True))
    model = source.model(tie_word_embeddings=False, max_position_embeddings=77)
    assert (model.config.max_position_embeddings, model.name_or_path) == (77, source.name)


@pytest.mark.parametrize("name", ["untied", "lfm2_moe"])
def test_any_wrong_value_is_refused_by_name_or_runs(sound, copy_of, name):
    values = [0, -1, 3, 2.5, "48", None, [], {}, True, float("nan")]
    files = ("config.json", "generation_config.json", "tokenizer_config.json")
    cases = [(file, key) for file in files for key in json.loads((sound / name / file).read_text())]
    rng = random.Random(name)
    for file, key in cases:
        value = rng.choice(values)
        source = copy_of(name, edit_json(file, **{key: value}))
        try:
            loaded = source.tokenizer() if file == "tokenizer_config.json" else source.model()
        except (OSError, ValueError) as error:
            assert source.name in str(error) and not any(advice in str(error) for advice in WRONG_ADVICE)
            continue
        if file == "tokenizer_config.json":
            assert loaded.encode("Hello"), (key, value)
        else:
            assert loaded(IDS).logits.isfinite().all(), (key, value)
