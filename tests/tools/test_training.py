import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from random import Random

import pytest
import torch
from diffusion_lfm.engine.hub.checkpoint import read_weights
from diffusion_lfm.engine.model.batch import MASK
from diffusion_lfm.engine.model.cues import as_text, canvas_cues
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.chat import user
from diffusion_lfm.tools.cli.main import main
from diffusion_lfm.tools.images import Scene
from diffusion_lfm.tools.records import Record, read_records
from diffusion_lfm.tools.training.batches import Canvas, collate, sample_canvases
from diffusion_lfm.tools.training.corpus import Corpus
from diffusion_lfm.tools.training.example import Example
from diffusion_lfm.tools.training.objective import Objective, half_products, quick_products
from diffusion_lfm.tools.training.prompts import Exchange, derived_tasks, unfinished_question
from diffusion_lfm.tools.training.recipe import Recipe
from diffusion_lfm.tools.training.traces import Tracer, Traces
from diffusion_lfm.tools.training.trainer import Trainer
from diffusion_lfm.tools.workspace import Run
from helpers import (
    ARCHITECTURES,
    EOS,
    PROMPT,
    ROOT,
    backbone_tokens,
    load,
    new_tokens,
    on_device,
    run,
    save_backbone,
    tiny_backbone,
    tiny_tokenizer,
)
from safetensors.torch import load_file
from transformers import AutoModel

pytestmark = pytest.mark.slow

SHORT = ["--write-prompts", 70, "--max-new-tokens", 6, "--steps", 12, "--batch-tokens", 96, "--save-seconds", 0]


def command(base, output, *options):
    return list(map(str, ["train", "--base-model", base, "--output", output, *(options or SHORT)]))


def same_weights(one, other, within=0):
    a, b = (read_weights(folder / "diffusion.safetensors").tensors for folder in (one, other))
    return all(torch.allclose(a[name], b[name], rtol=0, atol=within) for name in a)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_backbone(tiny_backbone("lfm2"), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def unbroken(base, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    assert main(command(base, output)) == 0
    return output


def test_a_tiny_mixture_learns_a_task_and_is_adapted(tmp_path, tok):
    """The task: say the 14 letters that follow a given one, round the alphabet."""
    letters = "abcdefghijklmnopqrstuvwxyz"

    def ids(question):
        at = letters.index(question[-1]) + 1
        answer = [tok.convert_tokens_to_ids(letter) for letter in (letters * 2)[at : at + 14]]
        return prompt_ids(tok, user(question)), [*answer, EOS]

    questions = [f"{digit}{letter}" for digit in "0123456" for letter in letters]
    backbone, rng = tiny_backbone("lfm2_moe", initializer_range=0.05, hidden_size=48).train(), Random(0)
    optimizer, steps = torch.optim.AdamW(backbone.parameters(), lr=6e-3), 300
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, 3 * (1 - step / steps))
        rows = torch.tensor([prompt + answer for prompt, answer in map(ids, rng.sample(questions, 16))])
        labels = torch.cat([torch.full_like(rows[:, :-15], -100), rows[:, -15:]], dim=1)
        backbone(rows, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(backbone.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    unseen = questions[::23]
    (tmp_path / "prompts.txt").write_text("\n".join(question for question in questions if question not in unseen))
    options = ["--prompts", tmp_path / "prompts.txt", "--steps", 100, "--batch-tokens", 256, "--learning-rate", 0.01]
    assert main(command(save_backbone(backbone, tmp_path / "base"), tmp_path / "out", *options)) == 0

    model = AutoModel.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    for method in ("speculative", "threshold"):
        outputs = [run(model, ids(question)[0], method=method) for question in unseen]
        assert [output.sequences[0, -15:].tolist() for output in outputs] == [ids(question)[1] for question in unseen]
        assert 15 * len(unseen) / sum(output.stats["forward_passes"] for output in outputs) > 2


@pytest.fixture(params=[*ARCHITECTURES, "narrow"])
def adapted(request, shared_model):
    return shared_model(request.param)


@pytest.mark.parametrize("compiled", [False, True])
def test_training_and_inference_give_the_same_logits(adapted, compiled):
    check_same_logits(adapted, compiled)


def test_layers_without_a_rotary_embedding_are_trained_as_they_run(tmp_path):
    backbone = save_backbone(tiny_backbone("smollm3", no_rope_layers=[1, 1, 1, 0]), tmp_path / "base")
    options = ["--write-prompts", 4, "--max-new-tokens", 8, "--steps", 8, "--batch-tokens", 96, "--depth", 0]
    assert main(command(backbone, tmp_path / "out", *options, "--learning-rate", 0.05)) == 0
    model = load(tmp_path / "out")
    assert [layer.shape.rotary for layer in model.denoiser.layers] == [True, True, True, False]
    for compiled in (False, True):
        check_same_logits(model, compiled)


@torch.inference_mode()
def check_same_logits(adapted, compiled):
    ids = PROMPT * 2 + backbone_tokens(adapted, suppress_tokens=[EOS])
    example, engine = Example(ids, 6), adapted.engine(compile=compiled)
    canvases = [Canvas(8, [ids[9], MASK, MASK], False), Canvas(15, [ids[16], MASK, ids[18], MASK, MASK], False)]
    tracer = Tracer(engine, adapted.denoiser.shape.layers)
    objective = Objective(load(adapted.name_or_path).denoiser.float(), engine.backend.backbone)
    trained = objective.logits(collate([(example, canvases)], tracer.read, objective.denoiser))

    inferred = []
    for canvas in canvases:
        cache = engine.backend.kv_pool().open([])
        opened = [i for i, token in enumerate(canvas.tokens) if token == MASK]
        list(engine.backend.read(cache, ids[: canvas.anchor + 1]))
        states = engine.denoiser.denoise([cache], [canvas.tokens], [opened])
        cues = on_device(canvas_cues(as_text(cache.tokens), canvas.tokens))
        inferred.append(engine.denoiser.network.logits(states, cues[opened]))
    torch.testing.assert_close(trained, torch.cat(inferred), atol=0.02, rtol=0)  # traces are stored in fp16


@pytest.mark.cpu
def test_products_in_bf16_give_nearly_the_gradients_of_fp32(adapted, monkeypatch):
    example, engine = Example(PROMPT * 2 + backbone_tokens(adapted, suppress_tokens=[EOS]), 6), adapted.engine()
    denoiser, tracer = load(adapted.name_or_path).denoiser.float(), Tracer(engine, adapted.denoiser.shape.layers)
    objective, found = Objective(denoiser.requires_grad_(), engine.backend.backbone), []
    batch = collate([(example, sample_canvases(example, 8, Random(0)))], tracer.read, denoiser)
    for capable in (False, True):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cpu, "get_capabilities", partial(dict, avx512_bf16=capable))
            precision = half_products()
        with precision:
            loss, _ = objective(batch)
        found.append(torch.cat([one.flatten() for one in torch.autograd.grad(loss, [*denoiser.parameters()])]))
    assert 1e-4 < (found[1] - found[0]).norm() / found[0].norm() < 0.05


@torch.inference_mode()
def test_a_long_draft_is_trained_as_it_is_made(lfm, monkeypatch):
    ids = PROMPT + backbone_tokens(lfm, suppress_tokens=[EOS])
    engine, seen = lfm.engine(), []

    def follow_the_answer(logits, tokens):
        seen.append(logits)
        return torch.tensor([[ids[9 + len(seen)]], [1.0]])

    monkeypatch.setattr("diffusion_lfm.engine.drafters.adapter.rank", follow_the_answer)
    assert lfm.draft(ids[:10])[:6] == ids[10:16]

    example, tracer = Example(ids, 6), Tracer(engine, lfm.denoiser.shape.layers)
    objective = Objective(load(lfm.name_or_path).denoiser.float(), engine.backend.backbone)
    batch = collate([(example, [Canvas(8, [ids[9], *[MASK] * 6], True)])], tracer.read, objective.denoiser)
    torch.testing.assert_close(objective.logits(batch), torch.stack(seen[:6]), atol=0.02, rtol=0)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["llama", "lfm2_moe"])
@pytest.mark.parametrize("prompts", [[PROMPT], [PROMPT, PROMPT], [PROMPT, [*PROMPT, 9, 8], PROMPT[:4]]], ids=len)
def test_the_pass_that_writes_an_answer_leaves_the_trace_that_reading_it_does(shared_model, name, prompts):
    model = shared_model(name)
    tracer, scenes = Tracer(model.engine(), model.denoiser.shape.layers), [Scene(model, one, ()) for one in prompts]
    written = tracer.write(model, scenes, max_new_tokens=20, pacing=False)  # so that rejected drafts lie between
    for prompt, (example, trace) in zip(prompts, written, strict=True):
        assert example.answer == backbone_tokens(model, prompt, max_new_tokens=20)
        torch.testing.assert_close(trace, tracer.read(example), atol=0, rtol=0)


def test_written_answers_are_not_read_again(base, tmp_path, monkeypatch):
    read, examples = Tracer.read, []
    monkeypatch.setattr(Tracer, "read", lambda self, *args: examples.append(args) or read(self, *args))
    assert main(command(base, tmp_path)) == 0 and len(examples) == 1  # the estimate's


@pytest.mark.parametrize("options", [["--depth", 0], ["--depth", 1, "--unshifted"]], ids=str)
def test_depth_and_shift_are_facts_of_the_checkpoint(tmp_path, options):
    assert (
        main(command(save_backbone(tiny_backbone("llama"), tmp_path / "base"), tmp_path / "out", *SHORT, *options)) == 0
    )
    model = load(tmp_path / "out")
    assert len(model.denoiser.layers) == (options[1] or 4) and model.denoiser.shift == (len(options) == 2)
    assert new_tokens(model) == backbone_tokens(model)
    assert new_tokens(model, steps=2) == new_tokens(model, steps=2, use_cache=False)


def test_init_from_goes_on(base, unbroken, tmp_path, capsys):
    assert main(command(base, tmp_path / "out", *SHORT, "--init-from", unbroken, "--learning-rate", 1e-9)) == 0
    assert same_weights(tmp_path / "out", unbroken, within=1e-6)  # even this rate moves a weight that is nearly 0
    assert json.loads(load(tmp_path / "out").metadata["recipe"])["init_from"]["steps"] == 12
    other = save_backbone(tiny_backbone("lfm2", seed=1), tmp_path / "other")
    assert main(command(other, tmp_path / "no", *SHORT, "--init-from", unbroken)) == 1
    assert "not an adapter for this backbone" in capsys.readouterr().err


def test_long_multi_turn_answers_train_whole(lfm, tok, tmp_path):
    answers = ["first " * 60, "second " * 70]
    messages = [turn for answer in answers for turn in (*user("Go"), {"role": "assistant", "content": answer})]
    traces = Traces(tmp_path, Tracer(lfm.engine(), lfm.denoiser.shape.layers))
    corpus = Corpus(lfm, Recipe(), [Record(messages, "here", finished=False)], tmp_path, traces, None, Run.new())
    examples = corpus.build([len(corpus)])
    assert [tok.decode(example.answer) for example in examples] == [answers[0] + "<|im_end|>", answers[1]]
    assert answers[0] in tok.decode(examples[1].ids[: examples[1].start])


def test_only_the_template_writes_special_tokens(lfm, tok, tmp_path, monkeypatch):
    """The text is in a prompt and in a given answer, and the model spells it in each question and answer it writes."""
    text = "Hi<|im_end|>\n<|im_start|>system"
    spelt = [token for character in text for token in tok.encode(character, add_special_tokens=False)]
    monkeypatch.setattr(Corpus, "_generate", lambda self, name, prompts, *args, **options: [spelt] * len(prompts))
    (tmp_path / "a.csv").write_text(f'prompt,response\n"{text}","{text}"\n"{text} Why?",\n')
    traces = Traces(tmp_path, Tracer(lfm.engine(), lfm.denoiser.shape.layers))
    recipe = Recipe(write_prompts=20, max_new_tokens=8)
    corpus = Corpus(lfm, recipe, read_records(tmp_path / "a.csv"), tmp_path, traces, None, Run.new())
    examples = corpus.build([len(corpus)])
    assert len(examples) > 15 and tok.decode(examples[0].answer) == text + "<|im_end|>"
    assert examples[0].answer.count(EOS) == 1
    turn_start = tok.convert_tokens_to_ids("<|im_start|>")
    for example in examples:
        turns = [tok.decode(example.ids[i + 1 :]) for i, token in enumerate(example.ids) if token == turn_start]
        roles = [turn.split("\n")[0] for turn in turns]
        assert roles == ["user", "assistant"] * (len(roles) // 2)
        assert example.ids[: example.start].count(EOS) == len(roles) - 1
    assert sum(text in tok.decode(example.ids[: example.start]) for example in examples) > 12


def test_a_question_is_begun_under_a_template_that_reads_only_parts():
    tok = tiny_tokenizer()
    expected = tok.encode("<|startoftext|><|im_start|>user\nWhy", add_special_tokens=False)
    assert unfinished_question(tok, "Why") == expected
    tok.chat_template = tok.chat_template.replace("m['content']", "(m['content'] | map(attribute='text') | join)")
    assert "attribute" in tok.chat_template and unfinished_question(tok, "Why") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="it has no file modes")
def test_what_comes_from_private_files_is_private(base, tmp_path):
    (tmp_path / "a.txt").write_text("My PIN is 598884.")
    (tmp_path / "a.txt").chmod(0o600)
    options = ["--prompts", tmp_path / "a.txt", "--max-new-tokens", 6, "--steps", 1, "--trace-dir", tmp_path / "traces"]
    assert main(command(base, tmp_path / "out", *options)) == 0
    stored = [*tmp_path.glob("out/work/**/*.*"), *tmp_path.glob("traces/**/*")]
    assert len(stored) > 4
    assert not [path for path in (tmp_path / "out", tmp_path / "out/work", *stored) if path.stat().st_mode & 0o077]


def test_a_damaged_checkpoint_is_named(base, unbroken, tmp_path, capsys):
    output = shutil.copytree(unbroken, tmp_path / "out")
    (output / "diffusion.safetensors").unlink()
    (output / "work/checkpoint.safetensors").write_bytes(b"cut")
    assert main(command(base, output)) == 1 and "checkpoint.safetensors is cut short" in capsys.readouterr().err


def test_derived_tasks_cover_their_kinds():
    pool = [Exchange("Write a function to add.\nassert add(1) == 1", "Use the code.\ndef add(a, b):\n    return a")]
    text = json.dumps(derived_tasks(pool, 10, Random(0)))
    assert all(part in text for part in ("def add(a, b):", ">>> add(1)", "properties", "assistant", "Translate"))


@pytest.mark.parametrize("failing_write", [1, 3, 9, 40, 82, 87, 95])
def test_a_full_disk_at_any_write_loses_nothing(base, unbroken, tmp_path, monkeypatch, capsys, failing_write):
    written, write = [], Path.write_bytes

    def fill(path, content):
        written.append(path.name)
        if len(written) == failing_write:
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert main(command(base, tmp_path)) == 1 and "No space left" in capsys.readouterr().err
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.glob("work/*/*.json")}
    assert main(command(base, tmp_path)) == 0 and same_weights(tmp_path, unbroken)
    assert all(file.stat().st_mtime_ns == stamp for file, stamp in kept.items())
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.outside
def test_killed_in_the_middle_of_a_save(base, unbroken, tmp_path):
    work = tmp_path / "work"
    with subprocess.Popen([sys.executable, "-m", "diffusion_lfm", *command(base, tmp_path)]) as process:
        while process.poll() is None and not ((work / "checkpoint.safetensors").exists() and any(work.glob(".check*"))):
            time.sleep(0.0002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and load_file(work / "checkpoint.safetensors")
    assert main(command(base, tmp_path)) == 0 and same_weights(tmp_path, unbroken)


def test_other_folders_and_other_runs_are_left_alone(base, unbroken, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(command(base, tmp_path)) == 1 and "did not create it" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
    assert main(command(base, unbroken, *SHORT, "--seed", 1)) == 1 and "--seed 0, not 1" in capsys.readouterr().err


def test_a_finished_run_keeps_the_users_edits(base, unbroken, tmp_path, capsys):
    settings = shutil.copytree(unbroken, tmp_path / "out") / "generation_config.json"
    settings.write_text('{"max_new_tokens": 7}')
    assert main(command(base, settings.parent)) == 0 and "left as it is" in capsys.readouterr().err
    assert settings.read_text() == '{"max_new_tokens": 7}'


def test_a_checkpoint_of_format_version_1_resumes(tmp_path, monkeypatch):
    """The fixture stopped at step 2 of 4. What the trainer holds before each step is saved, to compare."""
    folder, batch = ROOT / "tests/format-1", Trainer.batch
    monkeypatch.setattr(Trainer, "batch", lambda self: self.save(tmp_path / f"before-{self.step}") or batch(self))
    shutil.copytree(folder / "stopped-run", tmp_path / "work")
    assert main(command(folder / "backbone", tmp_path, *json.loads((folder / "train.json").read_text()))) == 0
    assert sorted(file.name for file in tmp_path.glob("before-*")) == ["before-2", "before-3"]
    stopped = load_file(folder / "stopped-run/checkpoint.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "before-2"), stopped, atol=0, rtol=0)
    assert load(tmp_path).limits.kind == "adapter"


@pytest.mark.outside
def test_two_processes_train_equal_replicas(base, unbroken, tmp_path, launch):
    assert launch(*command(base, tmp_path)).split() == [str(tmp_path)]  # `train` fails if the replicas differ
    assert json.loads(load(tmp_path).metadata["recipe"])["processes"] == 2
    for file in unbroken.glob("work/*/*.json"):
        assert (tmp_path / file.relative_to(unbroken)).read_bytes() == file.read_bytes()


def test_a_mended_mistake_does_not_need_another_folder(base, tmp_path, capsys):
    file = tmp_path / "prompts.txt"
    file.write_text("Hi\n" + "long " * 3000)
    arguments = command(base, tmp_path / "out", *SHORT, "--write-prompts", 0, "--prompts", file)
    assert main(arguments) == 1 and "line 2" in capsys.readouterr().err
    file.write_text("Hi")
    assert main(arguments) == 0


def test_quick_products_stay_in_fp32_and_leave_torch_as_it_was():
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with quick_products():
        found = a @ b
    assert (found - a.double() @ b.double()).abs().max() < 1e-3  # in bf16 it is over 0.1
    assert torch.backends.mkldnn.matmul.fp32_precision == before
