"""The shipped adapter on the real backbone, and the docs' snippets."""

import re

import pytest
import torch
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.chat import user
from helpers import ROOT, backbone_tokens, load, run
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
