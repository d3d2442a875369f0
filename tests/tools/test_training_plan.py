"""What lets a user plan a run: the estimate, `--minutes`, reports and early repositories, and a head start."""

import json
import re
import shutil
from random import Random
from statistics import mean
from types import SimpleNamespace

import pytest
import torch
from diffusion_lfm.engine.hub.eight_bits import from_bytes, rounded, to_bytes
from diffusion_lfm.engine.hub.shipped_adapters import profile_of
from diffusion_lfm.engine.model.backbone import Backbone
from diffusion_lfm.engine.model.batch import MASK
from diffusion_lfm.tools.cli.main import main
from diffusion_lfm.tools.training import budget, estimate, run, start
from diffusion_lfm.tools.training import traces as traces_module
from diffusion_lfm.tools.training.batches import Canvas, collate
from diffusion_lfm.tools.training.corpus import Corpus
from diffusion_lfm.tools.training.example import Example
from diffusion_lfm.tools.training.held_out import DRAFT, comparison, context_tokens_per_pass, evaluate
from diffusion_lfm.tools.training.objective import Objective
from diffusion_lfm.tools.training.optimizer import RotatedAdam
from diffusion_lfm.tools.training.prompts import without_thinking
from diffusion_lfm.tools.training.recipe import Recipe
from diffusion_lfm.tools.training.start import Saved, plan_shape, random_denoiser
from diffusion_lfm.tools.training.traces import Tracer, Traces
from diffusion_lfm.tools.training.trainer import Trainer
from diffusion_lfm.tools.training.transfer import transfer
from helpers import EOS, PROMPT, VOCABULARY, backbone_tokens, load, new_tokens, save_backbone, tiny_backbone
from helpers import run as generate
from safetensors import safe_open
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

SMALL = ["--max-new-tokens", 12, "--batch-tokens", 96]
STEPS = [*SMALL, "--write-prompts", 60, "--steps", 6]


def train(base, output, *options):
    return main(list(map(str, ["train", "--base-model", base, "--output", output, *options])))


def recipe_of(folder):
    return json.loads(load(folder).metadata["recipe"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_backbone(tiny_backbone("llama", hidden_size=48), tmp_path_factory.mktemp("base"))


@pytest.fixture
def costs(monkeypatch):
    """Each run's estimate, in order."""
    made, original = [], run.estimate
    monkeypatch.setattr(run, "estimate", lambda *args: made.append(original(*args)) or made[-1])
    return made


def test_the_estimate_comes_first_and_a_small_disk_is_refused(base, tmp_path, costs, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
        assert train(base, tmp_path, *STEPS) == 1
    text = capsys.readouterr().err
    assert re.search(r"Estimate: .* 60 answers .* of disk", text) and "--trace-dir" in text and "Answers" not in text
    assert train(base, tmp_path, *STEPS, "--seed", 1) == 0  # a refusal leaves the folder free for other settings
    written = sum(file.stat().st_size for file in tmp_path.glob("work/traces/*/*"))
    assert 0.4 < 60 * costs[-1].trace_bytes / written < 2.5
    assert len(re.findall(r"held out: [\d.]+ tokens per pass", capsys.readouterr().err)) > 3


def test_the_estimate_knows_that_longer_answers_make_longer_prompts(base, tmp_path, trained_on, monkeypatch):
    expected, mean_lengths = [], Corpus.mean_lengths
    monkeypatch.setattr(Corpus, "mean_lengths", lambda corpus: expected.append(mean_lengths(corpus)) or expected[-1])
    for limit in (8, 40):
        assert train(base, tmp_path / str(limit), "--max-new-tokens", limit, "--write-prompts", 40, "--steps", 1) == 0
    short, long = (mean(example.start for example in examples) for examples in trained_on)
    assert 1 / 3 < (expected[1].prompt - expected[0].prompt) / (long - short) < 3


def test_one_slow_try_does_not_mislead_the_estimate(base, tmp_path, costs, monkeypatch):
    for seconds in ([1, 1, 1], [50, 1, 1]):
        monkeypatch.setattr("diffusion_lfm.tools.training.estimate.repeat", lambda *_, s=seconds, **__: s)
        assert train(base, tmp_path / str(seconds[0]), *STEPS) == 0
    assert costs[0] == costs[1]


def test_neither_smaller_batches_nor_more_processes_shorten_the_optimisers_step(base, tmp_path, costs, monkeypatch):
    monkeypatch.setattr(estimate, "repeat", lambda *_, **__: [1])

    def step_seconds(tokens, workers):
        monkeypatch.setattr(estimate, "processes", lambda: SimpleNamespace(num_processes=workers))
        options = ["--max-new-tokens", 12, "--write-prompts", 4, "--steps", 1, "--batch-tokens", tokens]
        assert train(base, tmp_path / f"{tokens}-{workers}", *options) == 0
        return tokens * costs[-1].token_seconds

    whole, half, shared = step_seconds(192, 1), step_seconds(96, 1), step_seconds(192, 2)
    assert shared == pytest.approx(half) and 0.55 * whole < half < whole


def test_a_stopped_run_loads_and_goes_on(base, tmp_path, monkeypatch):
    batch = Trainer.batch
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "batch", lambda self: batch(self) if self.step < 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(base, tmp_path, *STEPS)
    model = load(tmp_path)
    assert new_tokens(model) == backbone_tokens(model) and model.limits.kind == "adapter"
    assert (recipe_of(tmp_path)["steps"], recipe_of(tmp_path)["finished"]) == (1, False)
    assert train(base, tmp_path, *STEPS) == 0
    assert (recipe_of(tmp_path)["steps"], recipe_of(tmp_path)["finished"]) == (6, True)
    assert '"finished": true' in (tmp_path / "README.md").read_text()


@pytest.fixture
def clock(monkeypatch):
    """Only answers and steps take time: 1 s and 2 s each. The estimate has answers at half of that."""
    time, write, update = SimpleNamespace(now=0.0, stop=None), Tracer.write, Trainer._update

    def taking(work, seconds):
        def timed(*args, **options):
            time.now += seconds(*args)
            if time.stop and time.now > time.stop:
                raise ZeroDivisionError
            return work(*args, **options)

        return timed

    monkeypatch.setattr(Tracer, "write", taking(write, lambda self, model, prompts: len(prompts)))
    monkeypatch.setattr(Trainer, "_update", taking(update, lambda *args: 2))
    for module in (budget, run):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: time.now))
    monkeypatch.setattr(run, "estimate", lambda *args: estimate.Estimate(9, 0.5, 1000, 2 / 96, 1000))
    return time


@pytest.mark.parametrize("stop", [None, 45, 100])
def test_a_run_fits_its_minutes_also_when_it_is_resumed(base, tmp_path, clock, stop):
    clock.stop, options = stop, [*SMALL, "--minutes", 2, "--save-seconds", 0]
    if stop:
        with pytest.raises(ZeroDivisionError):
            train(base, tmp_path, *options)
        clock.stop, kept = None, {file: file.stat().st_mtime_ns for file in tmp_path.glob("work/*/*/*.json")}
    assert train(base, tmp_path, *options) == 0
    record, spent = recipe_of(tmp_path), json.loads((tmp_path / "work/budget.json").read_text())["spent"]
    assert 110 < spent <= 120 and record["answers"] > 40 and record["steps"] > 20
    assert not stop or (kept and all(file.stat().st_mtime_ns == stamp for file, stamp in kept.items()))
    assert stop or clock.now == spent


def test_answers_that_use_up_the_minutes_are_still_trained_on(base, tmp_path, clock, monkeypatch):
    write = Tracer.write

    def slow_write(*args, **options):
        clock.now += 100
        return write(*args, **options)

    monkeypatch.setattr(Tracer, "write", slow_write)
    assert train(base, tmp_path, *SMALL, "--minutes", 2) == 0
    record = recipe_of(tmp_path)
    assert record["steps"] >= 9 and record["finished"]  # half of the 35 s that 46 answers deserve, at 2 s a step


def test_minutes_that_starting_has_used_up_are_refused(base, tmp_path, clock, monkeypatch, capsys):
    load_backbone = run._load_backbone

    def slow_load(*args):
        clock.now += 150
        return load_backbone(*args)

    monkeypatch.setattr(run, "_load_backbone", slow_load)
    assert train(base, tmp_path, *SMALL, "--minutes", 2) == 1
    assert "starting took 150 s. Give at least 3." in capsys.readouterr().err
    assert train(base, tmp_path, *SMALL, "--minutes", 3) == 0 and recipe_of(tmp_path)["steps"] > 0


def test_a_long_run_keeps_its_time_to_train_if_the_pace_halves_at_any_point(tmp_path, clock):
    cost = estimate.Estimate(150, 3.0, 1000, 0.0005, 1000)
    for slow_from in range(0, 7200, 200):
        clock.now = 0.0
        plan, answers = budget.Budget(120, tmp_path / f"{slow_from}.json", 0.0), 0
        for size in plan.rounds(cost, 10**6):
            clock.now += size * (6.0 if clock.now >= slow_from else 3.0)
            answers += size
        assert 0.75 < (plan.seconds - clock.now) / (answers * cost.training_seconds) < 2


UNEQUAL_CLOCKS = """
import os, sys, types
from diffusion_lfm.tools.cli.main import main
from diffusion_lfm.tools.training import budget, estimate, run, start
from diffusion_lfm.engine.hub.shipped_adapters import profile_of
from diffusion_lfm.tools.training.prompts import without_thinking

budget.time = run.time = types.SimpleNamespace(monotonic=lambda: 0.0)
run.estimate = lambda *args: estimate.Estimate(9, 0.5, 1000, 0.1 / (1 + int(os.environ["RANK"])), 1000)
sys.exit(main())
"""


@pytest.mark.outside
def test_processes_that_time_themselves_differently_agree_on_the_rounds(base, tmp_path, launch):
    (script := tmp_path / "train.py").write_text(UNEQUAL_CLOCKS)
    launch("train", "--base-model", base, "--output", tmp_path / "out", *SMALL, "--minutes", 1, program=[script])
    rounds = json.loads((tmp_path / "out/work/budget.json").read_text())["rounds"]
    assert sum(rounds) == int(60 * budget.USED / (estimate.EPOCHS * 9 * 0.1))  # what the main process can train on
    assert recipe_of(tmp_path / "out")["finished"]


def test_minutes_take_each_category_in_turn(base, tmp_path, clock, tok, monkeypatch):
    rows = [{"prompt": f"many {i}", "category": "a"} for i in range(300)]
    rows += [{"prompt": f"few {i}", "category": "b"} for i in range(8)]
    (tmp_path / "prompts.json").write_text(json.dumps(rows))
    asked, write = [], Tracer.write
    monkeypatch.setattr(Tracer, "write", lambda *args, **options: asked.extend(args[2]) or write(*args, **options))
    assert train(base, tmp_path / "out", *SMALL, "--minutes", 1, "--prompts", tmp_path / "prompts.json") == 0
    assert 16 < len(asked) < 60 and sum("few" in tok.decode(prompt.ids) for prompt in asked) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", 1e-6], "too short"),
        (["--minutes", 5, "--steps", 7], "Leave out --steps"),
        (["--minutes", "nan"], "--minutes must be"),
        (["--hidden-size", 49], "the backbone's is 48"),
    ],
)
def test_what_can_not_be_done_is_refused(base, tmp_path, capsys, options, message):
    assert train(base, tmp_path, *options) == 1 and message in capsys.readouterr().err


def test_the_report_counts_passes_as_decoding_does(lfm, tmp_path):
    options = {"max_new_tokens": 40, "suppress_tokens": [EOS], "block_size": DRAFT, "pacing": False}
    output = generate(lfm, **options)
    example = Example(output.sequences[0].tolist(), len(PROMPT) - 1)
    traces = Traces(tmp_path, Tracer(lfm.engine(), lfm.denoiser.shape.layers))
    traces.complete([example])
    objective = Objective(load(lfm.name_or_path).denoiser.float(), lfm.engine().backend.backbone)
    passes = 39 / evaluate(objective, [example], traces)["tokens_per_pass"]
    assert passes < 36 and abs(1 + passes - output.stats["forward_passes"]) <= 1.1  # the last pass may have no draft


def test_matrices_are_stored_in_a_byte_and_saved_again_as_they_are(shared_model, tmp_path):
    model = shared_model("narrow")
    model.save_pretrained(tmp_path)
    with safe_open(tmp_path / "diffusion.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "2" and file.get_tensor("lift.weight").dtype == torch.int8
    torch.testing.assert_close(load(tmp_path).state_dict(), model.state_dict(), atol=0, rtol=0)
    assert new_tokens(model) == backbone_tokens(model) and generate(model).stats["accepted"]
    torch.manual_seed(0)
    matrix = torch.randn(40, 70) * torch.logspace(-20, 20, 40)[:, None] * (torch.arange(40) != 7)[:, None]
    assert ((rounded(matrix) - matrix).abs() <= matrix.abs().amax(dim=1, keepdim=True) / 127).all()
    tensors = {"rounded": rounded(matrix), "other": matrix.bfloat16()}
    assert [one.dtype for one in to_bytes(tensors).values()] == [torch.int8, torch.bfloat16, torch.bfloat16]
    torch.testing.assert_close(from_bytes(to_bytes(tensors)), tensors, atol=0, rtol=0)


def test_a_step_disturbs_a_narrow_denoiser_no_more_on_a_wider_backbone():
    def disturbance(wide):
        torch.manual_seed(0)
        backbone = Backbone(tiny_backbone("llama", hidden_size=wide))
        shape = plan_shape(backbone, Recipe(hidden_size=8), None)
        denoiser = random_denoiser(shape, backbone, [Example(PROMPT, 1)], 0)
        optimizer, states = RotatedAdam(denoiser), torch.randn(denoiser.context.weight.shape[1])
        before = denoiser.context.weight @ states
        (before.sum() + sum(0 * weight.sum() for weight in denoiser.parameters())).backward()
        optimizer.param_groups[0]["lr"] = 0.01
        optimizer.step()
        return (denoiser.context.weight @ states - before).norm().item()

    assert disturbance(256) == pytest.approx(disturbance(64), rel=0.2)


@pytest.mark.parametrize("name", ["llama", "narrow"])
def test_a_transfer_to_a_reordered_backbone_keeps_the_logits(adapter_folder, name, tmp_path):
    """With its channels in another order a backbone is the same, so all but attention can be carried over exactly."""
    donor, twin = (load(adapter_folder(name)) for _ in range(2))
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    for key, weight in twin.backbone.requires_grad_(False).named_parameters():
        if not re.search(r"[qk]_layernorm|conv\.conv|in_proj\.bias", key):
            writes = re.search(r"o_proj|out_proj|down_proj|w2", key)
            weight.copy_(weight[order] if writes else weight[..., order])
    assert backbone_tokens(twin) == backbone_tokens(donor)
    rng, backbone = Random(0), twin.engine().backend.backbone
    examples = [Example([rng.randrange(VOCABULARY) for _ in range(60)], 3) for _ in range(9)]
    shape = plan_shape(backbone, Recipe(), Saved.at(donor.name_or_path, ""))
    traces = Traces(tmp_path, Tracer(twin.engine(), shape.layers))
    traces.complete(examples)
    new = random_denoiser(shape, backbone, examples, 0)
    before = {key: weight.clone() for key, weight in new.state_dict().items()}
    transfer(donor, new, examples, traces, None)

    @torch.no_grad()
    def logits(model, denoiser):
        for layer in denoiser.layers:
            layer.out.weight.zero_()
        example = Example(PROMPT + backbone_tokens(model, suppress_tokens=[EOS]), 6)
        canvases = [Canvas(at, [example.ids[at + 1], MASK, MASK], True) for at in range(6, 26)]
        denoiser, engine = denoiser.to(model.device, torch.float32), model.engine()
        batch = collate([(example, canvases)], Tracer(engine, shape.layers).read, denoiser)
        return Objective(denoiser, engine.backend.backbone).logits(batch).softmax(dim=1)

    wanted, found = logits(donor, donor.denoiser), logits(twin, new)
    new.load_state_dict(before)
    assert (found - wanted).abs().sum(dim=1).mean() < 0.25 * (logits(twin, new) - wanted).abs().sum(dim=1).mean()


@pytest.mark.parametrize("transferred", [True, False])
def test_only_what_a_transfer_carries_over_learns_more_slowly(base, adapter_folder, tmp_path, capsys, transferred):
    def after_a_step(rate):
        donor = adapter_folder("lfm2") if transferred else "none"
        options = ["--write-prompts", 8, "--steps", 1, "--transfer-from", donor, "--transfer-rate", rate]
        assert train(base, tmp_path / str(rate), *SMALL, *options) == 0
        saved = load_file(tmp_path / str(rate) / "work/checkpoint.safetensors")
        return {name: weight for name, weight in saved.items() if re.match("denoiser/(?!vocabulary)", name)}

    frozen, slow, full = map(after_a_step, (0, 0.25, 1))
    assert ("--transfer-rate has no effect" in capsys.readouterr().err) != transferred
    moved = {name for name in full if not torch.equal(full[name], frozen[name])}
    assert moved == {name for name in full if transferred and not re.search(r"\.(qkv|out)\.", name)}
    for name in moved:
        torch.testing.assert_close(slow[name], frozen[name].lerp(full[name], 0.25))


def test_transfer_from_a_relative_and_no_other(base, adapter_folder, tmp_path, capsys):
    assert train(base, tmp_path / "out", *STEPS, "--transfer-from", adapter_folder("lfm2")) == 0
    model = load(tmp_path / "out")
    assert model.denoiser.shape.hidden_size == 32 and recipe_of(tmp_path / "out")["transfer_from"]["steps"] == 40
    assert new_tokens(model) == backbone_tokens(model)
    for changes, message in (({"hidden_size": 16}, "wider than"), ({"vocab_size": 400}, "another tokenizer")):
        other = save_backbone(tiny_backbone("llama", **changes), tmp_path / message)
        assert train(other, tmp_path / "no", *STEPS, "--transfer-from", adapter_folder("lfm2")) == 1
        assert message in capsys.readouterr().err


def test_the_context_drafters_figure_is_that_of_decoding_with_it(lfm, tmp_path):
    model = load(lfm.name_or_path, drafter="context")
    prompt = PROMPT + backbone_tokens(model, suppress_tokens=[EOS], max_new_tokens=12) + PROMPT
    output = generate(model, prompt, max_new_tokens=90, min_new_tokens=90, block_size=DRAFT, pacing=False)
    example = Example(output.sequences[0].tolist(), len(prompt) - 1)
    traces = Traces(tmp_path, Tracer(lfm.engine(), lfm.denoiser.shape.layers))
    traces.complete([example])
    passes = 89 / context_tokens_per_pass([example], traces)
    assert passes < 85 and abs(1 + passes - output.stats["forward_passes"]) <= 3  # rejected rows teach the memory too


def test_the_comparison_advises_against_an_adapter_that_is_no_gain():
    better, worse = ({"tokens_per_pass": figure, "context_tokens_per_pass": 1.5} for figure in (1.75, 1.5))
    assert comparison(better).endswith("the adapter makes 1.75 tokens per pass, and the context drafter 1.50.")
    assert "--drafter context" in comparison(worse) and "too few answers" in comparison({})


THINKING_TEMPLATE = (
    "{% set thinks = enable_thinking is not defined or enable_thinking %}"
    "<|im_start|>system\n{{ 'Think first, and at length. ' * 6 if thinks else 'Reply.' }}<|im_end|>\n"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' if thinks else '<think>\n\n</think>\n' }}"
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A backbone like SmolLM3, with ids beyond 16 bits, and a long system message unless thinking is switched off."""
    backbone = tiny_backbone("smollm3", vocab_size=66000, no_rope_layers=[1, 1, 1, 0], intermediate_size=64)
    folder = save_backbone(backbone, tmp_path_factory.mktemp("thinker"))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder


@pytest.fixture
def trained_on(monkeypatch):
    """Each run's examples, in order."""
    runs, build = [], run.Corpus.build
    monkeypatch.setattr(run.Corpus, "build", lambda *args: runs.append(build(*args)) or runs[-1])
    monkeypatch.setattr(start, "DEFAULT_HIDDEN_SIZE", 16)
    return runs


def test_a_batch_reads_its_system_message_once(thinker, tmp_path, monkeypatch):
    read, answer = [], traces_module.answer_batch

    def counted(model, prompts, **options):
        answers, output = answer(model, prompts, **options)
        read.append((output.stats["prefill_tokens"], sum(map(len, prompts))))
        return answers, output

    monkeypatch.setattr(traces_module, "answer_batch", counted)
    options = ["--max-new-tokens", 2, "--write-prompts", 12, "--steps", 1, "--hidden-size", 16, "--batch-tokens", 48]
    assert train(thinker, tmp_path, *options) == 0
    tokens_read, prompt_tokens = read[0]  # of the questions that the backbone writes
    assert tokens_read < prompt_tokens / 3


def thinking_counts(examples, tok):
    plain = sum(tok.decode(example.ids[: example.start + 1]).endswith("</think>\n") for example in examples)
    return len(examples) - plain, plain


@pytest.mark.cpu
def test_a_wide_thinking_backbone_is_trained_from_nothing_in_4_bits(thinker, tok, trained_on, tmp_path, capsys):
    options = ["--max-new-tokens", 6, "--batch-tokens", 96, "--write-prompts", 40, "--draft-vocabulary", 64]
    assert train(thinker, tmp_path, *options, "--quantize", "int4", "--minutes", 10) == 0
    thinking, plain = thinking_counts(trained_on[0], tok)
    assert min(thinking, plain) >= 10 and abs(thinking - plain) <= 2
    model, scores = load(tmp_path), recipe_of(tmp_path)["held_out"]
    assert model.denoiser.shape.hidden_size == 16 and new_tokens(model) == backbone_tokens(model)
    assert model.config.base_profile == profile_of(model.source)
    assert comparison(scores) in capsys.readouterr().err and scores["context_tokens_per_pass"] >= 1


def test_a_run_that_recorded_no_plan_keeps_its_shape_and_prompts(thinker, tok, trained_on, tmp_path, monkeypatch):
    options = [
        "--max-new-tokens",
        3,
        "--batch-tokens",
        96,
        "--write-prompts",
        4,
        "--draft-vocabulary",
        64,
        "--steps",
        1,
    ]
    with monkeypatch.context() as patch:
        patch.setattr(run, "PLAN", 1)
        assert train(thinker, tmp_path, *options) == 0
    marker = json.loads((tmp_path / "work/run.json").read_text())
    del marker["settings"]["plan"]
    (tmp_path / "work/run.json").write_text(json.dumps(marker))
    for _ in range(2):
        (tmp_path / "diffusion.safetensors").unlink()
        assert train(thinker, tmp_path, *options) == 0
        assert trained_on[-1] == trained_on[0] and thinking_counts(trained_on[-1], tok) == (2, 0)
    assert load(tmp_path).denoiser.shape.hidden_size is None


def test_derived_prompts_are_built_on_replies_and_not_on_thoughts():
    answers = ["<think>Hm.</think>\nYes.", "Hm.</think>Yes.", "Yes.", "<think>\nHm, so", "<think>Hm.</think>"]
    assert list(map(without_thinking, answers)) == ["Yes.", "Yes.", "Yes.", "Hm, so", "Hm."]
