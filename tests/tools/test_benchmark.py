"""The benchmark's arithmetic, its contenders' options, and random prompts for a stored model."""

import json
from functools import partial
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from benchmarking import MACHINE, bench, entry
from diffusion_lfm.tools.benchmarks import machine
from diffusion_lfm.tools.benchmarks.contenders import Case, parse
from diffusion_lfm.tools.benchmarks.fidelity import compare
from diffusion_lfm.tools.benchmarks.in_torch import torch_contender
from diffusion_lfm.tools.benchmarks.judge import Judge
from diffusion_lfm.tools.benchmarks.llamacpp import Settings
from diffusion_lfm.tools.benchmarks.models import stored_model
from diffusion_lfm.tools.benchmarks.report import fidelity_table, tables
from diffusion_lfm.tools.benchmarks.suites import GGUF_SUITES, SUITES
from diffusion_lfm.tools.benchmarks.workers import load_contender
from helpers import CONFORMANCE, PROMPT, VOCABULARY, load, new_tokens, save_backbone, tiny_backbone
from scipy.stats import entropy


def test_divergence_is_from_the_reference():
    torch.manual_seed(0)
    reference = 3 * torch.randn(20, 50)
    other = reference + torch.randn(20, 50)
    expected = entropy(reference.softmax(-1), other.softmax(-1), axis=1).sum()
    same = sum(row.index(max(row)) == at for row, at in zip(reference.tolist(), other.argmax(1).tolist(), strict=True))
    assert compare(reference, other + 7) == {"tokens": 20, "kl": pytest.approx(expected, rel=1e-4), "same_top": same}


def test_reading_and_decoding_are_told_apart():
    start = {"import_seconds": 3, "import_peak_bytes": 3e8, "startup_seconds": 5, "startup_peak_bytes": 1.5e9}
    entries = [entry("llama.cpp", 2, 4), entry("speculative", 0.5, 1, passes=6, **start), entry("steps", 1, 1)]
    text = tables({"contenders": entries, **MACHINE})
    assert "| `llama.cpp` | 50.0 (1.00x) | 5.0 (1.00x) | 200.00 ms | 25% |" in text
    assert "| `speculative` | 200.0 (4.00x) | 20.0 (4.00x) | 100.00 ms | 50% |" in text
    assert "| 5.0 s, 1.50 GB | 2.0 s, 1.20 GB |" in text
    assert text.count("`steps`") == text.count("`speculative`") - 1
    assert "reads 20.0 GB/s at best, and 12.0 on average" in text


def test_a_burst_before_a_run_does_not_hide_a_slow_machine(monkeypatch):
    seconds = [2] * (machine.TRIES - 1) + [1] + [4, 12] + [2] * machine.TRIES
    clock = chain.from_iterable((0, one) for one in seconds)
    monkeypatch.setattr(machine, "time", SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(machine, "SIZE", 64)
    rates = machine.ReadRates(torch.device("cpu"))
    rates.sample()
    rates.sample()
    assert rates.finish() == {"bandwidth": 64, "mean_bandwidth": pytest.approx(2 * 64 / (4 + 12))}


def test_ratios_are_to_the_faster_of_llama_cpps_attentions():
    entries = [entry("llama.cpp", 1, 5), entry("llama.cpp,flash_attention=false", 2, 4), entry("autoregressive", 1, 2)]
    text = tables({"contenders": entries, **MACHINE})
    assert "| `autoregressive` | 5.5 | 2.00x |" in text
    assert "| `autoregressive` | 100.0 (1.00x) | 10.0 (2.00x) |" in text


def test_each_length_of_prompt_has_its_own_ratios():
    entries = [entry("llama.cpp", 2, 4), entry("autoregressive", 1, 2)]
    for contender, first_token in zip(entries, (8, 1), strict=True):
        contender["runs"].append(entry("", first_token, first_token + 2)["runs"][0] | {"category": "long"})
    short, long = tables({"contenders": entries, "prompt_lengths": [1, 2], **MACHINE}).split("long:")
    assert "| `autoregressive` | 100.0 (2.00x) | 10.0 (2.00x) |" in short
    assert "| `autoregressive` | 100.0 (8.00x) | 5.0 (1.00x) |" in long


def test_one_token_has_no_decoding():
    text = tables({"contenders": [entry("autoregressive", 2, 2, 1, 1)], **MACHINE})
    assert "| `autoregressive` | 50.0 (1.00x) |\n" in text and "Decoding" not in text


def test_each_quantised_model_is_divided_by_its_own_rival():
    entries = [
        {"spec": spec, "weight_bytes": size * 1e6, "runs": [{"tokens": 10, "kl": kl, "same_top": 9}]}
        for spec, kl, size in zip(SUITES["fidelity"], (1, 2, 3, 8, 4), (100, 90, 70, 50, 55), strict=True)
    ]
    text = fidelity_table({"contenders": entries})
    assert "int8` | 0.20000 (2.00x) | 90.0% | 90.0 (0.90x) |" in text
    assert "int4` | 0.40000 (0.50x) | 90.0% | 55.0 (1.10x) |" in text


def test_every_suite_names_valid_contenders():
    parsed = [parse(spec) for specs in (*SUITES.values(), *GGUF_SUITES.values()) for spec in specs]
    types = {Settings.of(options).type for name, options in parsed if name == "llama.cpp"}
    assert types == {None, "F16", "BF16", "Q8_0", "Q4_K_M", "Q4_0"}


@pytest.mark.parametrize(
    "spec", ["llama.cpp,type=Q3", "llama.cpp,threads=2", "llama.cpp,quantize=int8", "speculative,quantize=int3"]
)
def test_a_bad_contender_is_refused_before_anything_loads(spec, tmp_path):
    with pytest.raises(ValueError, match="takes type"):
        bench(tmp_path, "--random-prompts", "--contender", spec)


def test_quantize_goes_to_the_loader(lfm):
    asked = []
    contender = load_contender(lambda quantize: asked.append(quantize) or lfm, "autoregressive,quantize=int4")
    assert contender(Case("all", [PROMPT], 4)).tokens == [new_tokens(lfm, max_new_tokens=4)] and asked == ["int4"]


def test_each_contender_can_have_its_own_drafter(adapter_folder):
    load = partial(stored_model, adapter_folder("lfm2"), {"drafter": None}, True)
    case = Case("all", [PROMPT], 6)
    adapter = load_contender(load, "speculative,pacing=false")(case)
    context = load_contender(load, "speculative,pacing=false,drafter=context")(case)
    assert adapter.denoising_passes > 0 == context.denoising_passes and adapter.tokens == context.tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--random-prompts", "--contender", "transformers,drafter=context"], "only our methods"),
        (["--shape", "lfm2.5-1.2b", "--contender", "speculative,drafter=2nd-try"], "brings its own drafter"),
    ],
)
def test_a_drafter_that_would_not_apply_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bench(tmp_path, *options)


@pytest.mark.filterwarnings("ignore:.*not trained for")
@pytest.mark.parametrize("spec", ["transformers", "autoregressive"])
def test_no_eos_ends_an_answer_to_a_random_prompt(spec, adapter_folder, tmp_path):
    loading = {"base_model": save_backbone(tiny_backbone("lfm2", 1, eos_token_id=list(range(VOCABULARY))), tmp_path)}
    for endless, length in ((False, 1), (True, 5)):
        model = stored_model(adapter_folder("lfm2"), loading, endless)
        assert len(torch_contender(model, spec)(Case("all", [PROMPT], 5)).tokens[0]) == length


def test_a_random_prompt_must_fit_the_context(adapter_folder):
    with pytest.raises(ValueError, match="Lower --prompt-tokens"):
        bench(adapter_folder("llama"), "--random-prompts", "--prompt-tokens", 2000, "--max-new-tokens", 49)


@pytest.mark.outside
def test_a_stored_model_on_random_prompts_starts_twice(adapter_folder, tmp_path):
    options = ["--random-prompts", "--prompt-tokens", 70, "--max-new-tokens", 3, "--repeats", 2, "--output", tmp_path]
    text = bench(adapter_folder("lfm2"), *options, "--contender", "autoregressive")
    (found,) = json.loads((tmp_path / "speed.json").read_text())["contenders"]
    assert [(run["prompt_tokens"], run["tokens"]) for run in found["runs"]] == [(70, 3)] * 2
    assert 1e8 < found["import_peak_bytes"] < found["startup_peak_bytes"] <= found["peak_bytes"]
    assert "| Beyond imports | First start, beyond imports |" in text


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*not trained for")
def test_a_pass_over_a_dense_gguf_file_reads_all_its_bytes(adapter_folder):
    model = load(adapter_folder("llama"), base_model=CONFORMANCE / "llama_cpp/smollm3-q8_0.gguf")
    case = Case("all", [PROMPT], 3)
    result = torch_contender(model, "autoregressive")(case)
    run = Judge(model, with_logprobs=False)(case, result, result)
    assert run["bytes_read"] == pytest.approx(3 * model.get_memory_footprint())
