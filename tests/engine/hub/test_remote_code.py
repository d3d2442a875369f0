"""Loading through the Auto classes with no installed package, from folders and from a Hub, and saving that code."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from diffusion_lfm.auto import read_code
from helpers import CONFORMANCE, PROMPT, ROOT, backbone_tokens, load, new_tokens, python
from mock_hub import TOKEN, MockHub
from transformers import AutoConfig, AutoTokenizer

FORMAT_1 = ROOT / "tests/format-1"
MERGED = CONFORMANCE / "lfm2"
STRAYS = dict.fromkeys(
    ["__init__.py", "train_diffusion_lfm.py", "engine/scratch.py", "tests/test_it.py", "tools/chat.py"],
    b"from .missing import nothing\nraise SystemExit('a stray file ran')\n",
)

# Starting a process is slow, so each user's script does many things, and reports them in `found`.
USER = f"""
import importlib, json, pathlib, sys, tempfile
sys.modules["diffusion_lfm"] = sys.modules["llguidance"] = sys.modules["jsonschema"] = None  # not installed
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline
prompt, merged, found = torch.tensor([{PROMPT}]), {str(MERGED)!r}, {{}}
trust = {{"trust_remote_code": True}}

def load(repo, **options):
    return AutoModel.from_pretrained(repo, **options, **trust)

def answer(model, **options):
    return model.generate(prompt, max_new_tokens=24, **options)[0, prompt.shape[1]:].tolist()

def edition(loaded):
    return importlib.import_module(type(loaded).__module__.rpartition(".")[0] + ".engine").EDITION

def refusal(function, *args, **options):
    try:
        function(*args, **options)
    except Exception as error:
        return f"{{type(error).__name__}}: {{error}}"

def tour(repo):
    model, saved = load(repo), tempfile.mkdtemp(dir=".")
    model.save_pretrained(saved)
    options = {{"base_model": merged, "shift_logits": True, "dtype": torch.float64}}
    options |= {{"device_map": "cpu", "attn_implementation": "eager"}}
    other = AutoModelForCausalLM.from_pretrained(repo, **options, **trust)
    pipe = pipeline("text-generation", repo, **trust)
    return {{
        "answers": [answer(model), answer(load(saved)), answer(other)],
        "backbone": [str(other.backbone.dtype), other.backbone.config._attn_implementation],
        "text": [AutoTokenizer.from_pretrained(place, **trust).decode([2]) for place in (repo, saved)],
        "swapped": AutoTokenizer.from_pretrained(repo, base_model=merged, **trust).name_or_path,
        "piped": [answer(pipe.model), len(pipe("Hello", max_new_tokens=2))],
    }}
"""

ONLINE = f"""
import concurrent.futures, multiprocessing
found["tour"] = tour("org/name")
first, second = load("org/name"), load("org/name", revision="second")
mixed = load("org/name", code_revision="second")
found["revisions"] = [[edition(model), model.config.block_size] for model in (first, second, mixed, load("org/name"))]
found["second"] = answer(second)
piped = pipeline("text-generation", "org/name", revision="second", **trust).model
found["pipeline"] = [edition(piped), piped.config.block_size]

config = AutoConfig.from_pretrained("org/name", block_size=3, **trust)
found["config="] = [[edition(model), model.config.block_size] for model in (
    load("org/name", config=config), load("org/parts", subfolder="small", config=config)
)]
found["from_config"] = refusal(AutoModel.from_config, config, **trust)
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    found["spawned"] = pool.submit(getattr, config, "block_size").result()

found["subfolder"] = load("org/parts", subfolder="small").config.block_size
found["subfolder's text"] = AutoTokenizer.from_pretrained("org/parts", subfolder="small", **trust).decode([2])
found["borrowed"] = edition(load("org/borrower", code_revision="second"))
own = {{"cache_dir": "own-cache", "token": {TOKEN!r}}}
found["private"] = [edition(load("private/name", **own)), edition(load("private/name", local_files_only=True, **own))]
next(pathlib.Path("hub").glob("*--parts/snapshots/*/engine/__init__.py")).write_text("EDITION = 'damaged'")
found["forced"] = edition(AutoConfig.from_pretrained("org/parts", subfolder="small", force_download=True, **trust))

first.push_to_hub("org/pushed", token={TOKEN!r})
second.push_to_hub("org/pushed", token={TOKEN!r}, revision="second")
found["pushed"] = [edition(load("org/pushed", revision=revision)) for revision in ("main", "second")]
"""

OFFLINE = """
found["tours"] = [tour(repo) for repo in ("folder", "org/name", "org/copied")]
found["second"] = edition(load("org/name", revision="second"))
found["incomplete"] = refusal(load, "org/incomplete")
found["incomplete folder"] = refusal(load, "incomplete")
load("folder").save_pretrained("again")
AutoConfig.from_pretrained("again", block_size=3, **trust).save_pretrained("again")
found["edited config"] = load("again").config.block_size
"""

UPGRADE = f"""
model = load("org/new")
model.save_pretrained("old")
model.push_to_hub("org/old", token={TOKEN!r})
found["answers"] = [answer(load(repo), steps=2) for repo in ("old", "org/old")]
found["text"] = [AutoTokenizer.from_pretrained(repo, **trust).decode([2]) for repo in ("old", "org/old")]
"""


def read_folder(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_folder(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def with_edition(files, edition, **settings):
    """A repository whose code says which it is, with other settings in its config."""
    config = json.dumps(json.loads(files["config.json"]) | settings).encode()
    return files | {"engine/__init__.py": f"EDITION = {edition!r}\n".encode(), "config.json": config}


def as_user(script, home, hub, offline=False):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_HOME": str(home), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": str(int(offline))}
    return json.loads(python("-c", f"{USER}{script}print(json.dumps(found))", env=env, cwd=home))


@pytest.fixture(scope="module")
def saved(shared_model, tmp_path_factory):
    """The files that saving writes."""
    folder = tmp_path_factory.mktemp("saved")
    shared_model("lfm2").save_pretrained(folder)
    return read_folder(folder)


@pytest.fixture(scope="module")
def flat():
    """A repository of format 1 whose config leads straight to root modules. These stand in for that code."""
    files = read_folder(FORMAT_1 / "repository")
    config = json.loads(files["config.json"]) | {"base_model_name_or_path": str(FORMAT_1 / "backbone")}
    assert "auto." not in str(config["auto_map"])
    names = [name for name in read_code() if "/" not in name and name != "auto.py"]
    return files | {"config.json": json.dumps(config).encode()} | dict.fromkeys([*names, "rows.py"], b"# flat\n")


@pytest.fixture(scope="module")
def hub():
    with MockHub() as server:
        yield server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def online(hub, home, saved):
    """What a user with an empty cache finds."""
    hub.commit("org/name", with_edition(saved, "first", block_size=4) | STRAYS)
    hub.commit("org/name", with_edition(saved, "second", block_size=5), "second")
    hub.commit("private/name", with_edition(saved, "private"))
    parts = with_edition(saved, "parts", block_size=6)
    hub.commit("org/parts", {name if name in read_code() else f"small/{name}": data for name, data in parts.items()})
    borrower = {name: data for name, data in saved.items() if name not in read_code()}
    borrower["config.json"] = borrower["config.json"].replace(b'"auto.', b'"org/name--auto.')
    hub.commit("org/borrower", borrower)
    return as_user(ONLINE, home, hub)


@pytest.fixture
def tour(lfm, adapter_folder):
    shifted = load(adapter_folder("lfm2"), base_model=MERGED, shift_logits=True)
    return {
        "answers": [backbone_tokens(lfm), backbone_tokens(lfm), new_tokens(shifted)],
        "backbone": ["torch.float64", "eager"],
        "text": ["<|im_end|>"] * 2,
        "swapped": str(MERGED),
        "piped": [backbone_tokens(lfm), 1],
    }


@pytest.mark.outside
def test_a_cold_load_downloads_only_what_it_needs(online, hub, saved, tour):
    assert online["tour"] == tour
    downloaded = {path for repo, path in hub.downloads if repo == "org/name"}
    assert downloaded - {"engine/scratch.py"} == saved.keys() - {"README.md"}


@pytest.mark.outside
def test_revisions_keep_their_own_code(online, lfm):
    assert online["revisions"] == [["first", 4], ["second", 5], ["second", 4], ["first", 4]]
    assert online["pipeline"] == ["second", 5]
    assert online["second"] == backbone_tokens(lfm)


@pytest.mark.outside
def test_a_config_brings_its_code(online):
    assert online["config="] == [["first", 3]] * 2
    assert online["spawned"] == 3
    assert online["from_config"].startswith("TypeError") and "Use from_pretrained" in online["from_config"]


@pytest.mark.outside
def test_the_hubs_options(online, home):
    assert (online["subfolder"], online["subfolder's text"]) == (6, "<|im_end|>")
    assert online["borrowed"] == "second"
    assert online["private"] == ["private"] * 2
    # With peft installed, the Auto classes look for a LoRA without `cache_dir`, and note that there is none.
    assert (home / "own-cache/models--private--name/snapshots").exists()
    assert not (home / "hub/models--private--name/snapshots").exists()
    assert online["forced"] == "parts"


@pytest.mark.outside
def test_push_to_hub(online, hub, adapter_folder, lfm, tmp_path):
    assert online["pushed"] == ["first", "second"]
    pushed = hub.files("org/pushed")
    assert pushed.keys() == {name for name in read_folder(adapter_folder("lfm2")) if not name.startswith("work/")}
    again = load(write_folder(tmp_path, pushed))
    assert new_tokens(again, steps=2, block_size=6) == new_tokens(lfm, steps=2, block_size=6)


@pytest.mark.outside
def test_offline(online, hub, home, saved, tour):
    incomplete = {name: content for name, content in saved.items() if name != "engine/hub/repository.py"}
    write_folder(home / "folder", saved | STRAYS)
    write_folder(home / "incomplete", incomplete)
    for name, files in {"copied": saved, "incomplete": incomplete}.items():  # caches with no list of the Hub's files
        write_folder(home / f"hub/models--org--{name}/snapshots" / ("a" * 40), files)
        write_folder(home / f"hub/models--org--{name}", {"refs/main": b"a" * 40})
    shutil.rmtree(home / "modules")
    found = as_user(OFFLINE, home, hub, offline=True)
    assert found["tours"] == [tour] * 3
    assert found["second"] == "second"
    assert "only part of the code of org/incomplete" in found["incomplete"]
    assert f"lacks {Path('engine/hub/repository.py')}" in found["incomplete folder"]
    assert read_folder(home / "again").keys() == saved.keys()
    assert found["edited config"] == 3


@pytest.mark.outside
def test_a_flat_repository_opens_and_is_replaced_without_loss(hub, saved, flat, lfm, tmp_path):
    own = {"README.md": b"Mine", "notes.py": b"mine = True\n", "ops.py": b"# edited\n"}
    stored = load(write_folder(tmp_path / "old", flat | own), dtype=torch.float32)
    assert new_tokens(stored, steps=2) == json.loads((FORMAT_1 / "steps.json").read_text())
    hub.commit("org/new", saved)
    hub.commit("org/old", flat | own)
    found = as_user(UPGRADE, tmp_path, hub)
    assert found["answers"] == [new_tokens(lfm, steps=2)] * 2
    assert found["text"] == ["<|im_end|>"] * 2
    for files in (read_folder(tmp_path / "old"), hub.files("org/old")):
        assert files.keys() == (flat | saved | own).keys()
        assert (read_code() | own).items() <= files.items()


@pytest.mark.parametrize("name", ["auto.py", "engine/__init__.py"])
def test_saving_over_a_flat_repository_spares_a_users_file_of_the_same_name(lfm, flat, tmp_path, name):
    files = flat | {name: b"mine = True\n"}
    with pytest.raises(OSError, match=f"its own {name}"):
        lfm.save_pretrained(write_folder(tmp_path, files))
    assert read_folder(tmp_path) == files


@pytest.mark.parametrize("earlier", ["saved", "flat"])
def test_a_mix_of_two_versions_never_loads(earlier, request, lfm, tmp_path, monkeypatch):
    """The save is stopped after each file in turn, as far as a reader can tell."""
    files = request.getfixturevalue(earlier)
    old = {name: content + b"# earlier\n" for name, content in files.items() if name.endswith(".py")}
    folder, new, replace, refused = write_folder(tmp_path / "repo", files | old), read_code(), Path.replace, []

    def replace_and_load(partial, target):
        replace(partial, target)
        now = read_folder(folder).items()
        if not (old.items() <= now or new.items() <= now):
            for auto in (AutoConfig, AutoTokenizer):
                with pytest.raises(OSError, match="did not finish"):
                    auto.from_pretrained(folder, trust_remote_code=True)
            refused.append(target)

    monkeypatch.setattr(Path, "replace", replace_and_load)
    lfm.save_pretrained(folder)
    assert refused and read_code(folder) == new


def test_a_stopped_save_can_be_repeated(lfm, saved, tmp_path):
    (tmp_path / "generation_config.json").mkdir()
    with pytest.raises(IsADirectoryError):
        lfm.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").rmdir()
    lfm.save_pretrained(tmp_path)
    assert read_folder(tmp_path).keys() == saved.keys() and read_code(tmp_path) == read_code()


@pytest.mark.parametrize("name", ["auto.py", "engine/__init__.py"])
def test_saving_spares_a_users_file_of_the_same_name(lfm, tmp_path, name):
    with pytest.raises(OSError, match=f"its own {name}"):
        lfm.save_pretrained(write_folder(tmp_path, {name: b"mine = True\n"}))
    assert read_folder(tmp_path) == {name: b"mine = True\n"}


def test_the_whole_engine_is_shipped(saved):
    engine = {f"engine/{name}" for name in read_folder(ROOT / "engine") if "__pycache__" not in name}
    assert engine == {name for name in saved if name.startswith("engine/")}, (
        "run: git ls-files engine > engine/files.txt"
    )


def test_a_missing_c_file_is_named(saved, tmp_path):
    name = next(name for name in saved if name.endswith(".c"))
    (write_folder(tmp_path, saved) / name).unlink()
    with pytest.raises(FileNotFoundError, match=Path(name).name):
        read_code(tmp_path)
