"""The shipped adapter on the real backbone, the docs' snippets, and installation."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.chat import user
from helpers import ROOT, backbone_tokens, load, python, run
from huggingface_hub import ModelCard

pytestmark = pytest.mark.outside
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def test_the_backbones_own_text_in_fewer_passes(shipped):
    tok, tokens, passes = shipped.default_tokenizer(), 0, 0
    for question in ("Why do cats purr?", "Write a Python function that reverses each word of a sentence."):
        prompt = prompt_ids(tok, user(question))
        expected = backbone_tokens(shipped, prompt, max_new_tokens=48)
        for compiled in (False, True):
            output = run(shipped, prompt, max_new_tokens=48, compile=compiled)
            assert output.sequences[0, len(prompt) :].tolist() == expected
            assert output.stats["path"] == ("compiled" if compiled else "tuned")
            tokens, passes = tokens + output.stats["tokens"], passes + output.stats["forward_passes"]
    assert tokens / passes > 1.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_path_passes_in_16_bits(dtype):
    assert [check.passed for check in load(ROOT, dtype=dtype).self_test(compile=True).checks] == [True] * 3


def test_the_readme_is_a_model_card(shipped):
    card = ModelCard.load(ROOT / "README.md").data
    assert card.base_model == shipped.config.base_model_name_or_path
    assert (card.pipeline_tag, card.library_name, card.license) == ("text-generation", "transformers", "apache-2.0")
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run(page, shipped, monkeypatch):
    """A page's snippets run in order, after the README's first. Those that need the outside world are marked ```py."""
    monkeypatch.chdir(ROOT)
    tok = shipped.default_tokenizer()
    inputs = tok.apply_chat_template(user("Why is the sky blue?"), add_generation_prompt=True, return_tensors="pt")
    names = {} if page.name == "README.md" else {"model": shipped, "tok": tok, "inputs": inputs}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(snippet, str(page), "exec"), names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installation_outside_the_checkout(source, tmp_path):
    """The new environment borrows this one's dependencies, which are gigabytes, and nothing of the checkout."""
    ignored = shutil.ignore_patterns(".*", "tests", "build", "dist", "*.egg-info", "__pycache__")
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=ignored)
    if source == "wheel":
        python("-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, copy)
        target = next(tmp_path.glob("*.whl"))
    else:
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
            subprocess.run(["git", *step], cwd=copy, check=True)
        target = f"git+{copy.as_uri()}"
    home = tmp_path / "venv"
    venv.create(home)
    packages = Path(sysconfig.get_path("purelib"))
    (home / packages.relative_to(sys.prefix) / "borrowed.pth").write_text(str(packages))
    pip = ["-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed", target]
    subprocess.run([home / "bin/python", *pip], check=True)
    shutil.rmtree(copy)
    installed = home / packages.relative_to(sys.prefix) / "diffusion_lfm"
    wanted = [
        *ROOT.glob("*.safetensors"),
        *ROOT.glob("adapters/**/*.*"),
        *ROOT.glob("engine/**/*.[ch]"),
        ROOT / "engine/files.txt",
    ]
    assert all((installed / file.relative_to(ROOT)).exists() for file in wanted)
    command = [home / "bin/diffusion-lfm", "generate", "What is the capital of France?", "--max-new-tokens", "12"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command, expected = (command, "Paris") if source == "wheel" else ([command[0], "--help"], "generate")
    assert expected in subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True).stdout
