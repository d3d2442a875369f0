"""`drafter=` as a Diffusion LFM repository."""

import json
import shutil

import pytest
import torch
from helpers import CONFORMANCE, PROMPT, backbone_tokens, load, new_tokens, run, save_backbone, tiny_backbone
from safetensors.torch import load_file


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    model = tiny_backbone("lfm2")
    with torch.no_grad():
        model.model.embedding_norm.weight.mul_(2)  # other weights and, as states are normalised, the same drafts
    return save_backbone(model, tmp_path_factory.mktemp("fine-tune"))


@pytest.mark.filterwarnings("error:.*was not trained for the backbone")
def test_it_drafts_for_a_fine_tune_and_is_saved(adapter_folder, fine_tune, lfm, tmp_path):
    model = load(adapter_folder("llama"), base_model=fine_tune, drafter=adapter_folder("lfm2"))
    stats = run(model).stats
    assert stats["drafter"] == "adapter" and stats["accepted"] > 0 and new_tokens(model) == backbone_tokens(model)
    assert model.draft(PROMPT)[:2] == lfm.draft(PROMPT)[:2]
    for options in ({"steps": 2}, {"threshold": 0.5}):
        with pytest.raises(ValueError, match="not trained for this backbone"):
            run(model, **options)
    model.save_pretrained(tmp_path)
    assert load(tmp_path).draft(PROMPT) == model.draft(PROMPT)
    saved, own = (load_file(folder / "diffusion.safetensors") for folder in (tmp_path, adapter_folder("llama")))
    torch.testing.assert_close(saved, own, atol=0, rtol=0)


def test_on_its_own_backbone_it_also_denoises(adapter_folder, lfm):
    model = load(adapter_folder("llama"), base_model=lfm.source.name, drafter=adapter_folder("lfm2"))
    assert model.draft(PROMPT) == lfm.draft(PROMPT) and new_tokens(model, steps=3) == new_tokens(lfm, steps=3)


@pytest.mark.cpu
def test_it_drafts_for_a_gguf_file(adapter_folder, tmp_path):
    from gguf_files import write

    file = write(tmp_path / "a.gguf", tiny_backbone("lfm2"), "F16")
    assert run(load(adapter_folder("lfm2"), base_model=file)).stats["drafter"] == "adapter"  # by what `train` recorded
    config = shutil.copytree(adapter_folder("lfm2"), tmp_path / "unprofiled") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_profile": None}))
    with pytest.warns(UserWarning, match="a fine-tune or a GGUF file of .*, pass drafter="):
        plain = load(config.parent, base_model=file)
    model = load(adapter_folder("lfm2"), base_model=file, drafter=adapter_folder("lfm2"))
    assert run(model).stats["accepted"] > 0 and new_tokens(model) == backbone_tokens(plain)


def test_one_that_can_not_draft_is_refused(adapter_folder, fine_tune, tmp_path):
    adapter, wide = adapter_folder("lfm2"), save_backbone(tiny_backbone("lfm2", hidden_size=64), tmp_path / "wide")
    with pytest.raises(ValueError, match="does not fit this backbone's shape"):
        load(adapter, base_model=wide, drafter=adapter)
    load(adapter, base_model=CONFORMANCE / "lfm2").save_pretrained(tmp_path / "merged")
    with pytest.raises(ValueError, match="merged checkpoint, and has no adapter"):
        load(adapter, base_model=fine_tune, drafter=tmp_path / "merged")
    file = shutil.copytree(adapter, tmp_path / "broken") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"block_size": 0}))
    with pytest.raises(OSError, match="valid block_size"):
        load(adapter, base_model=fine_tune, drafter=file.parent)
