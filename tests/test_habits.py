"""What programs that were written for transformers' own models read from a model and its config."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from diffusion_lfm import DiffusionLFMConfig
from helpers import EOS, PROMPT, load, new_tokens, save_backbone, tiny_backbone
from transformers import AutoConfig

pytestmark = pytest.mark.slow


def test_the_config_answers_for_the_backbone(lfm):
    assert lfm.config.get_text_config() is lfm.backbone.config and lfm.lm_head is lfm.backbone.lm_head
    for config in (lfm.config, copy.deepcopy(lfm.config), pickle.loads(pickle.dumps(lfm.config))):
        assert (config.hidden_size, config.num_hidden_layers, config.eos_token_id) == (32, 4, EOS)
        assert not hasattr(config, "no_such_setting")
    assert not any(name.startswith("lm_head") for name in lfm.state_dict())


def test_a_config_without_a_model_fetches_the_backbones(adapter_folder, tmp_path):
    repository = adapter_folder("lfm2")
    config = AutoConfig.from_pretrained(repository, trust_remote_code=True)
    assert config.get_text_config().model_type == "lfm2" and config.hidden_size == 32
    other = save_backbone(tiny_backbone("llama", hidden_size=48), tmp_path)
    assert DiffusionLFMConfig.from_pretrained(repository, base_model=other).hidden_size == 48
    with pytest.warns(UserWarning, match="was not trained for the backbone"):
        model = load(repository, config=DiffusionLFMConfig.from_pretrained(repository), base_model=other)
    assert model.config.hidden_size == 48
    assert not hasattr(DiffusionLFMConfig(), "hidden_size")


def test_nothing_of_the_backbone_is_saved_and_saving_needs_no_backbone(lfm, adapter_folder, tmp_path):
    repository = shutil.copytree(adapter_folder("lfm2"), tmp_path / "repository")
    stored = json.loads((repository / "config.json").read_text())
    lfm.save_pretrained(tmp_path / "model")
    assert json.loads((tmp_path / "model/config.json").read_text()) == stored
    assert not lfm.config.to_dict().keys() & {"hidden_size", "eos_token_id", "_backbone_config", "_origin"}
    (repository / "config.json").write_text(json.dumps(stored | {"base_model_name_or_path": "/gone"}))
    config = DiffusionLFMConfig.from_pretrained(repository, token="secret")
    config.save_pretrained(tmp_path / "config")
    assert "secret" not in repr(config) + (tmp_path / "config/config.json").read_text()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_recomputes_the_layers_and_changes_nothing(adapter_folder):
    def gradient_and_calls():
        calls = []
        hook = layer.mlp.register_forward_pre_hook(lambda *args: calls.append(1))
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        hook.remove()
        return layer.mlp.up_proj.weight.grad, len(calls)

    model = load(adapter_folder("llama"))
    tokens = new_tokens(model)
    layer = model.backbone.model.layers[1]
    ids = torch.tensor([PROMPT], device=model.device)
    model.train()
    plain_gradient, plain_calls = gradient_and_calls()
    model.gradient_checkpointing_enable()
    gradient, calls = gradient_and_calls()
    assert model.is_gradient_checkpointing and (plain_calls, calls) == (1, 2)
    torch.testing.assert_close(gradient, plain_gradient)
    assert new_tokens(model) == tokens == new_tokens(model, use_cache=False)
