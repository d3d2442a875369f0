"""Servers as the benchmark's rivals, with a stand-in for llama-server, and sampled cases."""

import json
import shlex

import pytest
from benchmarking import MACHINE, bench, entry, stand_in_server
from diffusion_lfm.tools.benchmarks.cases import sampled_cases
from diffusion_lfm.tools.benchmarks.contenders import Case
from diffusion_lfm.tools.benchmarks.in_torch import torch_contender
from diffusion_lfm.tools.benchmarks.report import tables
from helpers import PROMPT, new_tokens


def test_ratios_are_to_the_best_of_all_leading_rivals():
    server = entry("fork", 1, 3, passes=0, command=["server"])
    entries = [server, entry("llama.cpp", 1, 5), entry("speculative", 1, 2), entry("llama.cpp,type=Q4_0", 1, 1)]
    text = tables({"contenders": entries, **MACHINE})
    assert "| `speculative` | 5.5 | 1.50x |" in text
    assert "| `fork` | 3.7 | 1.00x | 1.00x | 1000 ms |  |  |  | 1/1 |" in text


def test_a_sampled_case_is_sampled_from_an_empty_draft_memory(lfm, monkeypatch):
    forgotten = []
    monkeypatch.setattr(lfm.engine().drafter, "forget", lambda: forgotten.append(True))
    cases = [Case("code", [PROMPT], 12), Case("chat", [PROMPT], 12)]
    (case,) = sampled_cases(cases, ["chat"])
    expected = new_tokens(lfm, max_new_tokens=12, temperature=0.8, top_p=0.95, seed=1)
    assert case.category == "sampled chat" and expected != new_tokens(lfm, max_new_tokens=12)
    assert torch_contender(lfm, "speculative")(case).tokens == [expected] and forgotten
    with pytest.raises(ValueError, match="categories are chat, code"):
        sampled_cases(cases, ["math"])


@pytest.mark.parametrize(("rival", "cause"), [("llama-server", "NAME=COMMAND"), ("a=./missing -m x", "no program")])
def test_a_bad_rival_is_refused_before_anything_loads(rival, cause, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        bench(tmp_path, "--random-prompts", "--rival", rival)


@pytest.mark.outside
def test_a_server_gets_the_same_cases(adapter_folder, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"category": "chat", "prompt": "One"}\n')
    command = [str(stand_in_server(tmp_path)), "-m", "a model.gguf"]
    options = ["--prompts", tmp_path / "prompts.jsonl", "--sampled", "chat", "--max-new-tokens", 5]
    contenders = ["--rival", f"fork={shlex.join(command)}", "--contender", "autoregressive"]
    text = bench(adapter_folder("llama"), *options, *contenders, "--output", tmp_path)
    theirs, ours = json.loads((tmp_path / "speed.json").read_text())["contenders"]
    *_, greedy, sampled = map(json.loads, (tmp_path / "requests.jsonl").read_text().splitlines())
    assert (greedy["temperature"], sampled["temperature"], sampled["top_p"]) == (0, 0.8, 0.95)
    assert len(greedy["prompt"]) == ours["runs"][0]["prompt_tokens"] and not greedy["cache_prompt"]
    assert theirs["command"] == command and [run["tokens"] for run in theirs["runs"]] == [5, 5]
    assert [run["same"] for run in theirs["runs"] + ours["runs"]] == [1, 1, 0, 0] and "| sampled chat |" in text
