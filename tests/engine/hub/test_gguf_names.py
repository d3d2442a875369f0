"""Split files, files of any name, and tags such as owner/repository:Q4_K_M all lead to the same model."""

import json
import os
import shutil
import struct
import sys

import numpy as np
import pytest
import torch
from diffusion_lfm.engine import disk_cache
from diffusion_lfm.engine.hub.gguf_file import GGUFError
from diffusion_lfm.engine.hub.gguf_names import choose_file, is_gguf, parse_tag
from diffusion_lfm.engine.hub.gguf_types import TensorType
from diffusion_lfm.engine.hub.loading import Source
from diffusion_lfm.engine.hub.recognition import is_repository
from gguf_files import IDS, MIXED, REPOSITORY, gguf, load_gguf, small_backbone, split, write
from helpers import CONFORMANCE, PROMPT, ROOT, load, new_tokens, python
from mock_hub import TOKEN, MockHub

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:.*was not trained for the backbone")]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "tiny.gguf", small_backbone("lfm2"), MIXED)


def logits(name):
    return Source.at(name, None, {}).model()(IDS).logits


def test_the_types_are_those_of_the_gguf_package():
    ours = {(kind.name, kind.value, kind.block_size, kind.block_bytes) for kind in TensorType}
    theirs = {(kind.name, kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert ours <= theirs and len(ours) > 30


@pytest.mark.parametrize("options", [{"tensors_each": 13}, {"tensors_each": 30, "first_is_empty": True}], ids=str)
def test_splits_give_the_whole_file(file, tmp_path, options):
    first, *others = split(file, tmp_path, **options)
    assert len(others) >= 2 and torch.equal(logits(first), logits(file))
    stamp = Source.at(first, None, {}).fingerprint()
    with others[-1].open("rb+") as last:
        last.seek(-40, os.SEEK_END)
        last.write(b"\x01\x02")
    assert not Source.at(first, None, {}).has_fingerprint(stamp)


def test_a_file_that_was_merged_from_splits_is_whole(file, tmp_path):
    metadata = {"split.no": 0, "split.count": 0, "split.tensors.count": 5}
    assert torch.equal(logits(write(tmp_path / "a.gguf", small_backbone("lfm2"), MIXED, metadata)), logits(file))


def test_wrong_splits_are_refused(file, tmp_path):
    def refused(name, message):
        with pytest.raises(OSError, match=rf"can't be used\. .*{message}"):
            Source.at(name, None, {}).config()

    first, second, third = split(file, tmp_path, tensors_each=15)
    refused(second, f"Give the first part, {first.name}")
    refused(shutil.copy(first, tmp_path / "renamed.gguf"), "a name that ends in -00001-of-00003.gguf")
    content = third.read_bytes()
    third.write_bytes(content[:-100])
    refused(first, f"{third.name}.*cut short.*again")
    shutil.copy(second, third)
    refused(first, f"{third.name} is not part 3")
    third.write_bytes(content[:8] + struct.pack("<Q", 0) + content[16:])
    refused(first, r"its parts have 30 tensors, and should have \d+")
    third.unlink()
    refused(first, f"{third.name} is missing. Put all")


@pytest.mark.parametrize("name", ["sha256-0f3a", "sha256:0f3a", "model.bin", "model.safetensors"])
def test_a_file_is_known_by_its_start(file, tmp_path, name):
    blob = shutil.copy(file, tmp_path / name)
    load_gguf(blob).save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved").backbone(IDS).logits, logits(file))
    assert not is_repository(blob)


def test_what_is_a_repository_and_what_is_gguf(file, tmp_path):
    (tmp_path / "folder.gguf").mkdir()
    backbones = [CONFORMANCE / "lfm2", tmp_path / "folder.gguf", tmp_path / "absent", ROOT / "LICENSE"]
    files = [file, "owner/name:Q4_K_M", "owner/name/a.GGUF", f"{tmp_path}:q8_0"]
    assert is_repository(ROOT) and is_repository(REPOSITORY) and not any(map(is_repository, backbones + files))
    assert all(map(is_gguf, files)) and not any(map(is_gguf, [*backbones, "owner/name", "C:model", r"C:\a\b"]))


PUBLISHED = [
    "README.md",
    "Tiny-BF16.gguf",
    "Tiny-F16.gguf",
    "mmproj-Tiny-F16.gguf",
    "mmproj-Tiny-F32.gguf",
    "Tiny.Q4_K.gguf",
    "Tiny-Q4_K_M.gguf",
    "._Tiny-Q4_K_M.gguf",
    ".Trash/Tiny-Q4_K_M.gguf",
    "Tiny-Q5_0-00002-of-00002.gguf",
    "Tiny-Q4_0_4_4.gguf",
    "tiny_q4_0.GGUF",
    "Tiny-UD-Q4_K_XL.gguf",
    "Tiny-IQ4_XS-imatrix.gguf",
    "Q8_0/Tiny-00002-of-00002.gguf",
    "Q8_0/Tiny-00001-of-00002.gguf",
    "Tiny-Q6_K.gguf",
    "old/Tiny-Q6_K.gguf",
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("F16", "Tiny-F16.gguf"),
        ("bf16", "Tiny-BF16.gguf"),
        ("Q4_K", "Tiny.Q4_K.gguf"),
        ("q4_k_m", "Tiny-Q4_K_M.gguf"),
        ("Q4_0", "tiny_q4_0.GGUF"),
        ("UD-Q4_K_XL", "Tiny-UD-Q4_K_XL.gguf"),
        ("IQ4_XS", "Tiny-IQ4_XS-imatrix.gguf"),
        ("Q8_0", "Q8_0/Tiny-00001-of-00002.gguf"),
        ("Tiny-F16.gguf", "Tiny-F16.gguf"),
    ],
)
def test_a_tag_picks_one_file(tag, chosen):
    assert choose_file(PUBLISHED, tag) == chosen


@pytest.mark.parametrize(
    ("files", "tag", "message"),
    [
        (PUBLISHED, "Q6_K", "Several.*: Tiny-Q6_K.gguf, old/Tiny-Q6_K.gguf$"),
        (PUBLISHED, "F32", "None of its files is a F32.*Tiny-BF16.gguf"),
        (PUBLISHED, "Q5_0", "Tiny-Q5_0-00001-of-00002.gguf is missing"),
        (PUBLISHED, "Q4", "None of its files"),
        (["model.safetensors"], "Q4_0", "no GGUF file.*Leave out :Q4_0"),
    ],
)
def test_a_tag_that_picks_none_or_several(files, tag, message):
    with pytest.raises(GGUFError, match=message):
        choose_file(files, tag)


def test_names_as_ollama_has_them():
    for host in ("", "hf.co/", "huggingface.co/"):
        assert parse_tag(f"{host}owner/name:Q4_K_M") == ("owner/name", "Q4_K_M")
    assert not is_repository("llama3.2:3b")
    with pytest.raises(OSError, match="ollama show --modelfile"):
        load_gguf("llama3.2:3b")


def test_a_folder_of_files_takes_a_tag(file, tmp_path):
    shutil.copy(file, tmp_path / "tiny-Q4_0.gguf")
    assert torch.equal(logits(f"{tmp_path}:q4_0"), logits(file))
    with pytest.raises(OSError, match=r"It holds GGUF files\. Add a tag.*tiny-Q4_0\.gguf"):
        load_gguf(tmp_path)


def test_common_types_need_no_package(tmp_path, monkeypatch):
    original = small_backbone("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    tensors = {}
    for name, kind in {"ffn_up": "Q4_K", "ffn_gate": "Q5_K", "ffn_down": "Q6_K"}.items():
        blocks = np.random.default_rng(0).integers(0, 32, (256, TensorType[kind].block_bytes), dtype=np.uint8)
        tensors[f"blk.0.{name}.weight"] = blocks, gguf.GGMLQuantizationType[kind]
    common = write(tmp_path / "a.gguf", original, ["Q4_0", "Q5_0", "Q8_0", "F16", "BF16"], tensors=tensors)
    rare = write(tmp_path / "b.gguf", original, "TQ2_0")
    expected = logits(common)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert torch.equal(logits(common), expected) and Source.at(common, None, {}).tokenizer()
    with pytest.raises(ImportError, match="pip install gguf"):
        logits(rare)


def test_the_publishers_sampling_reaches_the_backbone_and_not_generate(tmp_path):
    advice = {"temp": 0.6, "top_p": 0.95, "top_k": 0, "min_p": float("nan"), "penalty_last_n": 64}
    metadata = {f"general.sampling.{key}": value for key, value in advice.items()}
    model = load_gguf(write(tmp_path / "a.gguf", small_backbone("llama"), metadata=metadata))
    settings = model.backbone.generation_config.to_diff_dict()
    assert settings.items() >= {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "repetition_window": 64}.items()
    assert not settings.keys() & {"top_k", "min_p"} and not model.generation_config.do_sample


ON_THE_HUB = f"""
import json, sys, torch
from diffusion_lfm import DiffusionLFMForCausalLM
from diffusion_lfm.engine.hub.recognition import is_repository

def attempt(repository=sys.argv[1], **options):
    try:
        model = DiffusionLFMForCausalLM.from_pretrained(repository, token={TOKEN!r}, **options)
    except OSError as error:
        return str(error)
    model.save_pretrained("saved")
    return model.generate(torch.tensor([{PROMPT}]), max_new_tokens=24)[0].tolist()

answers = [attempt(base_model="private/tiny:q4_k_m"), attempt("saved")]
answers += [attempt(base_model="private/tiny:Q4_K_M", local_files_only=True), attempt("saved", local_files_only=True)]
names = ["private/tiny:Q2_K", "private/tiny:F16", "private/tiny", "org/absent:Q4_0"]
errors = [attempt(base_model=name) for name in names] + [attempt(base_model="private/tiny:Q8_0", local_files_only=True)]
kinds = [is_repository(name, token={TOKEN!r}) for name in ("org/ours", "private/tiny")]
print(json.dumps([answers, errors, kinds]))
"""


@pytest.mark.outside
def test_a_tag_on_the_hub(file, tmp_path):
    splits = {f"Q4_K_M/{part.name}": part.read_bytes() for part in split(file, tmp_path, tensors_each=20)}
    others = dict.fromkeys(["tiny-Q8_0.gguf", "mmproj-Q4_K_M.gguf", "F16-00001-of-00002.gguf"], file.read_bytes())
    with MockHub() as hub:
        hub.commit("private/tiny", splits | others)
        hub.commit("org/ours", {"config.json": (ROOT / "config.json").read_bytes()})
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        env["DIFFUSION_LFM_CACHE"] = str(disk_cache.folder())  # so that the engine is not compiled again
        answers, errors, kinds = json.loads(python("-c", ON_THE_HUB, REPOSITORY, env=env, cwd=tmp_path))
    assert answers == [PROMPT + new_tokens(load_gguf(file))] * 4 and kinds == [True, False]
    assert {path for _, path in hub.downloads} == {*splits, "F16-00001-of-00002.gguf", "config.json"}
    causes = ["is a Q2_K", "00002-of-00002.gguf is missing", "Add a tag", "can't be downloaded", "local_files_only"]
    for message, cause in zip(errors, causes, strict=True):
        assert cause in message
    saved = json.loads((tmp_path / "saved/config.json").read_text())
    assert saved["base_model_name_or_path"] == "private/tiny/Q4_K_M/tiny-00001-of-00002.gguf"
