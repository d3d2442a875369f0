"""LFM2.5 gets its publisher's drafter without asking, and the context if anything is wrong with that."""

import json
import shutil
import warnings

import pytest
from diffusion_lfm.engine.hub.drafters import context
from diffusion_lfm.engine.hub.drafters.publisher import PUBLISHERS_DRAFTERS, publishers_drafter
from helpers import CONFORMANCE, ROOT, backbone_tokens, load, new_tokens, run, save_backbone, tiny_backbone
from huggingface_hub import constants
from mock_hub import MockHub, _Handler

REPOSITORY = ROOT / "tests/format-1/repository"
MODEL = "LiquidAI/LFM2.5-1.2B-Instruct"
DRAFTER = f"{MODEL}-DSpark"


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def tiny_lfm():
    return tiny_backbone("lfm2", hidden_size=48, num_hidden_layers=6, layer_types=["conv", "full_attention"] * 3)


@pytest.fixture(scope="module")
def local_copy(tmp_path_factory):
    return save_backbone(tiny_lfm(), tmp_path_factory.mktemp("models") / "LFM2.5-1.2B-Instruct")


@pytest.fixture
def hub(monkeypatch, tmp_path, local_copy):
    """A Hub that has the backbone and its drafter, and an empty cache."""
    with MockHub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        # Both libraries keep a client that remembers its endpoint.
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.commit(MODEL, files_of(local_copy))
        server.commit(DRAFTER, files_of(CONFORMANCE / "drafters/liquid"))
        yield server


def drafter_of(model):
    return run(model, max_new_tokens=3).stats["drafter"]


def notices(caplog):
    return [message for message in caplog.messages if DRAFTER in message]


@pytest.mark.parametrize("model", PUBLISHERS_DRAFTERS)
def test_copies_are_recognised_by_name_and_other_models_are_not(model):
    copies = [
        f"LiquidAI/{model}",
        f"liquidai/{model.lower()}",
        f"LiquidAI/{model}-GGUF:Q4_K_M",
        f"LiquidAI/{model}-GGUF/any.gguf",
        f"someone/quants/LiquidAI_{model}-IQ4_XS.gguf",
        f"/models/{model}",
        f"/models/{model}.Q8_0.gguf",
        f"/models/{model}-BF16-00001-of-00002.gguf",
        f"/cache/models--LiquidAI--{model}/snapshots/0a1b",
    ]
    assert {publishers_drafter(name) for name in copies} == {f"LiquidAI/{model}-DSpark"}
    others = [f"LiquidAI/{model}-Base", f"me/my-{model}", f"/{model}/checkpoint-5", f"/{model}-Thinking-Q4_0.gguf"]
    assert {publishers_drafter(name) for name in [*others, f"{model}/other", "LiquidAI/LFM2-2.6B", ""]} == {None}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", ["hub id", "folder", pytest.param("gguf", marks=pytest.mark.cpu)])
def test_it_is_fetched_once_after_one_line(hub, local_copy, form, caplog, tmp_path):
    base = MODEL if form == "hub id" else local_copy
    if form == "gguf":
        from gguf_files import write

        hub.commit(f"{MODEL}-GGUF", {"a-F16.gguf": write(tmp_path / "a.gguf", tiny_lfm(), "F16").read_bytes()})
        base = f"{MODEL}-GGUF/a-F16.gguf"
    model = load(REPOSITORY, base_model=base)
    assert drafter_of(model) == "dspark" and new_tokens(model) == backbone_tokens(model)
    assert {path for repository, path in hub.downloads if repository == DRAFTER} == {"config.json", "model.safetensors"}

    model.save_pretrained(tmp_path / "saved")  # It is chosen anew, so that a failure later on stays harmless.
    assert "drafter_name_or_path" not in json.loads((tmp_path / "saved/config.json").read_text())
    assert drafter_of(load(tmp_path / "saved")) == "dspark"
    assert drafter_of(load(tmp_path / "saved", local_files_only=True)) == "dspark"
    (notice,) = notices(caplog)
    assert notice.startswith("Downloading") and "\n" not in notice


def test_a_lora_gets_its_base_models(hub, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.get_peft_model(tiny_lfm(), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    lora.peft_config["default"].base_model_name_or_path = MODEL
    lora.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    assert drafter_of(load(REPOSITORY, base_model=tmp_path / "lora")) == "dspark"


@pytest.mark.parametrize("fault", ["offline", "absent", "403", "cut short", "bad json", "other layout", "other shape"])
def test_the_context_drafts_if_it_can_not_be_used(hub, local_copy, fault, caplog, monkeypatch):
    files = hub.files(DRAFTER)
    settings = json.loads(files["config.json"])
    if fault == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif fault == "absent":
        del hub.branches[DRAFTER, "main"]
    elif fault == "403":
        monkeypatch.setattr(_Handler, "resolve", lambda handler: handler.refuse(403, "GatedRepo"))
    elif fault == "cut short":
        files["model.safetensors"] = files["model.safetensors"][:-9]
    elif fault == "bad json":
        files["config.json"] = b"[1"
    else:
        change = {"architectures": ["New"]} if fault == "other layout" else {"hidden_size": 2048}
        files["config.json"] = json.dumps(settings | change).encode()
    with pytest.warns(UserWarning, match=f"The context drafts.*{DRAFTER}") as warned:
        model = load(REPOSITORY, base_model=local_copy)
    assert len(warned) == 1 and drafter_of(model) == "context" and len(notices(caplog)) == (fault != "offline")
    assert ((DRAFTER, "model.safetensors") in hub.downloads) == (fault == "cut short")


def test_nothing_is_fetched_for_another_choice_or_by_what_a_file_says(hub, local_copy, tmp_path):
    assert drafter_of(load(REPOSITORY, base_model=local_copy, drafter="context")) == "context"
    file = shutil.copytree(local_copy, tmp_path / "mine") / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"_name_or_path": MODEL, "drafter_name_or_path": DRAFTER})
    )
    with pytest.warns(UserWarning, match="only the context drafts"):
        assert drafter_of(load(REPOSITORY, base_model=file.parent)) == "context"
    assert not hub.downloads


def test_a_backbone_without_a_drafter_is_told_so_once(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(context, "MIN_CACHED_PARAMETERS", 1)
    first, second = (save_backbone(tiny_lfm(), tmp_path / name) for name in ("first", "second"))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for base in (first, first, second, first):
            load(REPOSITORY, base_model=base)
    assert [str(first) in str(warning.message) for warning in warned] == [True, False]
