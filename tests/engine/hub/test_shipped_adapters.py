"""The adapters in adapters/, for other backbones than the repository's own."""

import json
import shutil

import pytest
import torch
from diffusion_lfm.engine.hub import shipped_adapters
from diffusion_lfm.engine.hub.checkpoint import read_weights
from diffusion_lfm.engine.hub.loading import Source
from diffusion_lfm.engine.model.denoiser import DenoiserShape
from helpers import PROMPT, ROOT, backbone_tokens, load, new_tokens, run, save_backbone, tiny_backbone

FILES = ("config.json", "diffusion.safetensors")


@pytest.fixture
def repository(adapter_folder, shared_model, tmp_path):
    folder = shutil.copytree(adapter_folder("llama"), tmp_path / "repository", ignore=shutil.ignore_patterns("work"))
    (folder / "adapters/hybrid").mkdir(parents=True)
    for name in FILES:
        shutil.copy(adapter_folder("narrow") / name, folder / "adapters/hybrid")
    entry = {"base_fingerprint": shared_model("narrow").source.fingerprint(), "base_hidden_size": 32}
    absent = {"base_fingerprint": "another", "base_hidden_size": 64}  # its files are never asked for
    index = {"format_version": 1, "vocab_size": 384, "adapters": {"absent": absent, "hybrid": entry}}
    (folder / shipped_adapters.INDEX).write_text(json.dumps(index))
    return folder


@pytest.mark.filterwarnings("error:.*was not trained for the backbone")
def test_the_fingerprint_picks_it_and_saving_makes_it_the_repositorys_own(repository, shared_model, tmp_path):
    narrow = shared_model("narrow")
    model = load(repository, base_model=narrow.source.name)
    assert model.draft(PROMPT) == narrow.draft(PROMPT) and new_tokens(model, steps=3) == new_tokens(narrow, steps=3)
    model.save_pretrained(tmp_path / "saved")
    assert load(tmp_path / "saved").draft(PROMPT) == narrow.draft(PROMPT)


def test_it_is_only_fetched_when_needed(repository, shared_model, monkeypatch):
    fetched, find = [], shipped_adapters.find_file
    monkeypatch.setattr(shipped_adapters, "find_file", lambda *args: fetched.append(args[1]) or find(*args))
    assert load(repository).draft(PROMPT) == shared_model("llama").draft(PROMPT)
    assert (
        run(load(repository, base_model=shared_model("narrow").source.name, drafter="context")).stats["drafter"]
        == "context"
    )
    with pytest.warns(UserWarning, match="not trained for the backbone"):
        load(repository, base_model=shared_model("lfm2_moe").source.name)
    assert fetched == [shipped_adapters.INDEX]


def test_a_fine_tune_borrows_it_by_shape(repository, tmp_path):
    model = load(
        repository, base_model=save_backbone(tiny_backbone("lfm2", seed=1), tmp_path / "other"), drafter=repository
    )
    assert model.drafter.denoiser.shape.hidden_size == 24 and new_tokens(model) == backbone_tokens(model)


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture
def profiled(repository, shared_model):
    """The same repository, with a profile for its main adapter and for the shipped one."""
    main, hybrid = (shipped_adapters.profile_of(shared_model(name).source) for name in ("llama", "narrow"))
    edit(repository / "config.json", lambda config: config.update(base_profile=main))
    edit(repository / shipped_adapters.INDEX, lambda index: index["adapters"]["hybrid"].update(base_profile=hybrid))
    return repository


def fine_tune(kind, folder, added_tokens=0):
    model = tiny_backbone(kind)
    with torch.no_grad():
        next(model.model.layers[0].parameters()).mul_(1.01)
    model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    return save_backbone(model, folder)


@pytest.mark.filterwarnings("error:.*was not trained for the backbone")
@pytest.mark.parametrize(
    "relative", ["fine-tune", "added tokens", "no tokenizer", pytest.param("gguf", marks=pytest.mark.cpu)]
)
@pytest.mark.parametrize("kind", ["llama", "lfm2"], ids=["main", "shipped"])
def test_a_relative_gets_the_adapter_without_asking_and_keeps_it_when_saved(
    profiled, shared_model, kind, relative, tmp_path
):
    if relative == "gguf":
        from gguf_files import write

        base = write(tmp_path / "base.gguf", tiny_backbone(kind), "F16")
    else:
        base = fine_tune(kind, tmp_path / "base", added_tokens=8 if relative == "added tokens" else 0)
    if relative == "no tokenizer":
        for file in base.glob("tokenizer*"):
            file.unlink()
    model = load(profiled, base_model=base)
    output = run(model)
    assert output.stats["drafter"] == "adapter" and output.stats["denoising_steps"]
    at_home = shared_model("narrow" if kind == "lfm2" else kind)
    assert model.draft(PROMPT)[:2] == at_home.draft(PROMPT)[:2] != []
    assert output.sequences[0, len(PROMPT) :].tolist() == backbone_tokens(model)
    with pytest.raises(ValueError, match="not trained for this backbone"):
        run(model, steps=2)
    model.save_pretrained(tmp_path / "saved")
    shutil.rmtree(profiled)
    assert load(tmp_path / "saved").draft(PROMPT) == model.draft(PROMPT)


@pytest.mark.parametrize(
    "difference", [{"num_hidden_layers": 5}, {"num_key_value_heads": 4}, {"vocab_size": 380}, "tokens"], ids=str
)
def test_a_stranger_gets_the_context(profiled, difference, tmp_path):
    def reverse_ids(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        tokens = sorted(vocabulary, key=vocabulary.get)[100:200]
        vocabulary.update(zip(tokens, range(199, 99, -1), strict=True))

    base = save_backbone(
        tiny_backbone("llama", seed=1, **{} if difference == "tokens" else difference), tmp_path / "base"
    )
    if difference == "tokens":
        edit(base / "tokenizer.json", reverse_ids)
    with pytest.warns(UserWarning, match="only the context drafts"):
        assert run(load(profiled, base_model=base), max_new_tokens=2).stats["drafter"] == "context"


def test_a_relative_still_loads_when_the_adapter_can_not_be_fetched(profiled, tmp_path):
    (profiled / "adapters/hybrid/diffusion.safetensors").unlink()
    with pytest.warns(UserWarning) as warned:
        model = load(profiled, base_model=fine_tune("lfm2", tmp_path / "base"))
    assert "adapters/hybrid can't be fetched" in str(warned[0].message)
    assert run(model, max_new_tokens=2).stats["drafter"] == "context"


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named_with_the_cure(repository, shared_model, name):
    (repository / "adapters/hybrid" / name).unlink()
    with pytest.raises(OSError, match=r"adapters/hybrid can't be .* drafter='context'"):
        load(repository, base_model=shared_model("narrow").source.name)


@pytest.mark.parametrize("listed", [["hybrid"], {"../hybrid": {}}, {"hybrid": 7}], ids=str)
def test_a_damaged_list_is_refused(repository, shared_model, listed):
    file = repository / shipped_adapters.INDEX
    file.write_text(json.dumps(json.loads(file.read_text()) | {"adapters": listed}))
    with pytest.raises(OSError, match=r"index\.json is damaged"):
        load(repository, base_model=shared_model("narrow").source.name)


def test_the_shipped_list_agrees_with_the_files():
    listed = shipped_adapters.ShippedAdapters.of(str(ROOT), {})
    assert sorted(listed.adapters) == sorted(file.parent.name for file in ROOT.glob("adapters/*/config.json"))
    for name, entry in listed.adapters.items():
        facts, file = listed.find("base_hidden_size", entry["base_hidden_size"].__eq__)
        weights, shape = read_weights(file), DenoiserShape(**facts["denoiser"])
        assert file.parent.name == name and weights.metadata["base_fingerprint"] == entry["base_fingerprint"]
        assert weights.tensors["lift.weight"].shape == (entry["base_hidden_size"], shape.hidden_size)
    assert sum(file.stat().st_size for file in (*ROOT.glob("*.safetensors"), *ROOT.glob("adapters/*/*"))) < 45e6


@pytest.mark.outside
def test_the_main_adapters_profile_is_that_of_its_real_backbone():
    config = json.loads((ROOT / "config.json").read_text())
    backbone = Source.at(config["base_model_name_or_path"], config["base_model_revision"], {})
    assert shipped_adapters.profile_of(backbone) == config["base_profile"]
