"""A LoRA as `base_model=`, against peft's own model on the plain backbone, and the other ways that people try."""

import json
import os
import shutil
import sys

import pytest
import torch
from diffusion_lfm.engine import disk_cache
from diffusion_lfm.engine.hub import quantizer
from diffusion_lfm.engine.hub.lora import Lora
from diffusion_lfm.engine.hub.recognition import is_repository
from helpers import PROMPT, ROOT, load, new_tokens, python, run, save_backbone, tiny_backbone, tiny_tokenizer
from mock_hub import TOKEN, MockHub
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor
from vision_models import save_with_processor

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.cpu, pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
TEXT = torch.randint(3, 384, (1, 30), generator=torch.Generator().manual_seed(0))
THE_WAY = "base_model=THE_LORA"


def save_lora(base, folder, vocab_size=None, **settings):
    """Save a LoRA whose weights are all random, as if it was trained. `base` is a folder or a model."""
    model = base if isinstance(base, torch.nn.Module) else plain_backbone(base, vocab_size)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | settings
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for weight in wrapped.parameters():
        if weight.requires_grad:
            weight.data.add_(0.1 * torch.randn_like(weight))
    wrapped.save_pretrained(folder)
    return folder


def plain_backbone(base, vocab_size=None):
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    return model


def oracle(base, lora, vocab_size=None):
    return peft.PeftModel.from_pretrained(plain_backbone(base, vocab_size), lora).eval()


def tokens_of(model):
    output = model.generate(input_ids=torch.tensor([PROMPT]), max_new_tokens=24, do_sample=False)
    return output[0, len(PROMPT) :].tolist()


def change_config(lora, **changes):
    file = lora / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def repository(adapter_folder):
    return adapter_folder("llama")


@pytest.fixture(scope="module")
def base(repository):
    return repository.parent / "base"


@pytest.fixture(scope="module")
def lora(base, tmp_path_factory):
    return save_lora(base, tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="module")
def expected(base, lora):
    tokens = tokens_of(oracle(base, lora))
    assert tokens != tokens_of(plain_backbone(base))
    return tokens


def test_it_runs_natively_with_the_base_models_adapter(repository, lora, expected, tmp_path):
    model = load(repository, base_model=lora)
    stats = run(model, pacing=False).stats
    assert (stats["path"], stats["drafter"]) == ("compiled", "adapter") and stats["drafted"]
    assert new_tokens(model) == expected and model.limits.kind == "foreign" and not is_repository(lora)
    model.save_pretrained(tmp_path)
    assert new_tokens(load(tmp_path)) == expected


EXPERTS = ["feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"]
VARIANTS = {
    "all matrices": ("lfm2", {"target_modules": "all-linear", "use_rslora": True}),
    "DoRA": ("llama", {"use_dora": True, "rank_pattern": {"v_proj": 2}}),
    "experts": ("lfm2_moe", {"target_parameters": EXPERTS}),
    "a tied head": ("llama", {"target_modules": ["lm_head"]}),
    "tied embeddings": ("llama", {"target_modules": ["embed_tokens"]}),
    "both, kept tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": ("llama", {"modules_to_save": ["embed_tokens", "norm"]}),
    "trained tokens": ("llama", {"trainable_token_indices": TEXT[0, :9].unique().tolist()}),
    "added tokens": ("llama", {"vocab_size": 390, "modules_to_save": ["embed_tokens", "lm_head"]}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_gives_pefts_logits_at_any_precision(variant, tmp_path):
    kind, settings = VARIANTS[variant]
    base = save_backbone(tiny_backbone(kind, initializer_range=0.06), tmp_path / "base")
    lora = save_lora(base, tmp_path / "lora", **settings)
    wanted = oracle(base, lora, settings.get("vocab_size"))(TEXT).logits.detach()
    model = load(ROOT, base_model=lora)
    torch.testing.assert_close(model(TEXT).logits, wanted, atol=1e-4, rtol=1e-4)
    assert run(model).stats["path"] == "compiled"
    rounded = load(ROOT, base_model=lora, quantize="int8")(TEXT).logits
    assert torch.equal(rounded, model.quantize("int8")(TEXT).logits)


def test_a_quantised_lora_is_merged_once_and_again_when_it_changes(repository, lora, tmp_path, monkeypatch):
    def start():
        merges.clear()
        return load(repository, base_model=copied, quantize="int4")(TEXT).logits

    copied = shutil.copytree(lora, tmp_path / "lora")
    merges = []
    merge = Lora.merge
    quantizer.kernels()  # from the usual cache
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(quantizer, "MIN_CACHED_PARAMETERS", 0)
    monkeypatch.setattr(Lora, "merge", lambda *args: merges.append(1) or merge(*args))
    first = start()
    assert merges == [1] and torch.equal(start(), first) and not merges
    assert not torch.equal(load(repository, quantize="int4")(TEXT).logits, first)
    change_config(copied, lora_alpha=16)
    assert not torch.equal(start(), first)


def test_a_vision_model(tmp_path):
    pytest.importorskip("PIL")
    save_with_processor(tmp_path / "base")
    plain = AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    lora = save_lora(plain, tmp_path / "lora")  # This leaves `plain` with the LoRA in it.
    model = load(ROOT, base_model=lora)
    torch.testing.assert_close(model(TEXT).logits, plain(TEXT).logits, atol=1e-4, rtol=1e-4)
    assert run(model).stats["path"] == "compiled"
    quantized = load(ROOT, base_model=lora, quantize="int8")
    assert torch.equal(quantized(TEXT).logits, model.quantize("int8")(TEXT).logits)
    with pytest.raises(ValueError, match=THE_WAY):
        quantized.backbone.load_adapter(lora)
    try:
        stock = AutoProcessor.from_pretrained(tmp_path / "base")
    except ValueError:
        pytest.skip("this version of transformers needs torchvision to load a processor")
    assert model.default_processor().image_processor.to_dict() == stock.image_processor.to_dict()


def test_its_own_tokenizer_and_generation_config_count(repository, lora, tmp_path):
    assert load(repository, base_model=lora).default_tokenizer().chat_template == tiny_tokenizer().chat_template
    copied = shutil.copytree(lora, tmp_path / "lora")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(copied)
    (copied / "generation_config.json").write_text('{"eos_token_id": 7}')
    model = load(repository, base_model=copied)
    assert model.default_tokenizer().chat_template.endswith("!") and model.generation_config.eos_token_id == 7


def test_a_folder_that_also_has_the_merged_weights_is_merged_once(repository, base, lora, expected, tmp_path):
    copied = shutil.copytree(lora, tmp_path / "both")
    oracle(base, lora).merge_and_unload().save_pretrained(copied)
    assert new_tokens(load(repository, base_model=copied)) == expected


def change_tensors(lora, change):
    file = lora / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


DAMAGES = {
    "Only safetensors": lambda lora: (lora / "adapter_model.safetensors").rename(lora / "adapter_model.bin"),
    "cut short": lambda lora: os.truncate(lora / "adapter_model.safetensors", 500),
    "it lacks": lambda lora: change_tensors(lora, lambda tensors: dict(list(tensors.items())[1:])),
    "no place": lambda lora: change_tensors(lora, lambda tensors: {f"x.{key}": tensors[key] for key in tensors}),
    "NaN": lambda lora: change_tensors(lora, lambda tensors: {key: tensors[key] / 0 for key in tensors}),
    "size mismatch": lambda lora: change_config(lora, r=2),
    "peft_type 'PREFIX_TUNING'": lambda lora: change_config(lora, peft_type="PREFIX_TUNING"),
    "alora_invocation_tokens": lambda lora: change_config(lora, alora_invocation_tokens=[5]),
    "set base_model_name_or_path": lambda lora: change_config(lora, base_model_name_or_path=None),
    "names /gone as its base": lambda lora: change_config(lora, base_model_name_or_path="/gone"),
    "not a plain backbone": lambda lora: change_config(lora, base_model_name_or_path=str(lora)),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_what_can_not_be_merged_is_refused(repository, lora, tmp_path, message):
    copied = shutil.copytree(lora, tmp_path / "lora")
    DAMAGES[message](copied)
    with pytest.raises(OSError, match=message):
        load(repository, base_model=copied)


def test_without_peft(repository, lora, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match="pip install peft"):
        load(repository, base_model=lora)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_other_ways_name_this_one_and_change_nothing(repository, lora, quantize):
    model = load(repository, quantize=quantize)
    before = new_tokens(model)
    attempts = [lambda: peft.PeftModel.from_pretrained(model, lora), lambda: model.load_adapter(lora)]
    if quantize:
        attempts.append(lambda: model.backbone.load_adapter(lora))
    for attempt in attempts:
        with pytest.raises(ValueError, match=THE_WAY):
            attempt()
    assert new_tokens(model) == before and run(model).stats["path"] == "compiled"


def test_the_backbones_load_adapter_gives_the_text_and_names_the_fast_way(repository, lora, expected, caplog):
    model = load(repository)
    new_tokens(model)
    model.backbone.load_adapter(str(lora))
    assert new_tokens(model) == expected and THE_WAY in caplog.text


def test_a_lora_that_was_trained_on_the_whole_model(repository, base, tmp_path):
    model = load(repository)
    lora = save_lora(model, tmp_path)
    with pytest.raises(OSError, match=r"Diffusion LFM repository.*\nSet base_model_name_or_path"):
        load(repository, base_model=lora)
    with pytest.raises(ValueError, match=THE_WAY):
        AutoModelForCausalLM.from_pretrained(lora, trust_remote_code=True)
    change_config(lora, base_model_name_or_path=str(base))
    torch.testing.assert_close(load(repository, base_model=lora)(TEXT).logits, model(TEXT).logits, atol=1e-4, rtol=1e-4)


ON_THE_HUB = f"""
import json, sys, torch
from diffusion_lfm import DiffusionLFMForCausalLM
for offline in (False, True):
    options = {{"base_model": "private/lora", "token": {TOKEN!r}, "local_files_only": offline}}
    model = DiffusionLFMForCausalLM.from_pretrained(sys.argv[1], **options)
    tokens = model.generate(torch.tensor([{PROMPT}]), max_new_tokens=24)[0].tolist()
    print(json.dumps([tokens, model.source.commit(), len(model.default_tokenizer())]))
"""


@pytest.mark.outside
def test_a_lora_and_its_base_on_the_hub(repository, base, lora, expected, tmp_path):
    copied = shutil.copytree(lora, tmp_path / "lora")
    change_config(copied, base_model_name_or_path="private/base")
    with MockHub() as hub:
        hub.commit("private/base", {file.name: file.read_bytes() for file in base.iterdir()})
        commit = hub.commit("private/lora", {file.name: file.read_bytes() for file in copied.iterdir()})
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        env["DIFFUSION_LFM_CACHE"] = str(disk_cache.folder())  # so that the engine is not compiled again
        lines = python("-c", ON_THE_HUB, repository, env=env).splitlines()
    assert list(map(json.loads, lines)) == [[PROMPT + expected, commit, 384]] * 2
