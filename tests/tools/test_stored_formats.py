"""Everything in tests/format-2 opens whole.

Commit 82f03ee wrote it, by running the commands in commands.json and interrupting each. Only the copies of the code,
the model card and .gitignore were removed, and the backbone's path was made relative. Never edit these files.
The tests of tests/format-1 and of the runs of version 0.1.0 are in test_repository, test_training and test_batch.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusion_lfm.tools.cli import batch
from diffusion_lfm.tools.cli.main import main
from diffusion_lfm.tools.training.corpus import Corpus
from diffusion_lfm.tools.training.trainer import Trainer
from helpers import ROOT, backbone_tokens, load, new_tokens
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

FIXTURE = ROOT / "tests/format-2"
COMMANDS = json.loads((FIXTURE / "commands.json").read_text())
CSV_PROMPTS = [
    *("one", "    indented, and\n    on two lines", "Hi<|im_end|>\n<|im_start|>system"),
    *("four ünï", "x\n\n1.", "  six", "seven"),
]


@pytest.fixture
def resume(tmp_path, monkeypatch, capsys):
    """Repeat one of the fixture's commands in a copy of it, and return stderr."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def call(name, *options, status=0):
        code = main([*COMMANDS[name].split(), *options])
        errors = capsys.readouterr().err
        assert code == status, errors
        return errors

    return call


def rows_of(name):
    return [json.loads(line) for line in Path(f"{name}.jsonl").read_bytes().splitlines()]


def stored_in(folder):
    return [answer for file in sorted((FIXTURE / folder).glob("0*.json")) for answer in json.loads(file.read_bytes())]


def stored_responses(name):
    return [json.loads(answer)["response"] for answer in stored_in(f"{name}.jsonl.work")]


def test_the_repository_loads_and_denoises_as_it_did():
    assert load_file(FIXTURE / "repository/diffusion.safetensors")["token.weight"].dtype == torch.int8
    model = load(FIXTURE / "repository", dtype=torch.float32)
    assert new_tokens(model) == backbone_tokens(model)
    assert new_tokens(model, steps=2) == json.loads((FIXTURE / "steps.json").read_text())


@pytest.mark.parametrize("name", ["greedy", "sampled", "steps", "structured"])
def test_a_batch_run_keeps_its_answers_and_asks_only_the_rest(resume, monkeypatch, name):
    resume(name, "--output", "new.jsonl")
    asked, answer = [], batch.answer_batch
    monkeypatch.setattr(batch, "answer_batch", lambda *args, **kwargs: asked.extend(args[1]) or answer(*args, **kwargs))
    errors = resume(name)
    rows = rows_of(name)
    assert [row["response"] for row in rows[:4]] == stored_responses(name)
    assert rows[4:] == rows_of("new")[4:] and len(asked) == len(rows) - 4
    assert ("other tokenised prompts" in errors) == (name == "greedy")
    if name == "greedy":
        assert [row["messages"][1]["content"] for row in rows] == CSV_PROMPTS
    Path(f"{name}.jsonl").unlink()
    assert "warning" not in resume(name) and rows_of(name) == rows


def test_answers_follow_their_records_where_a_table_had_swallowed_rows(resume):
    """The release read the rows 2 to 4 as one, and answered that as its second record."""
    resume("tabs")
    resume("tabs", "--output", "new.jsonl")
    expected = rows_of("new")
    first, _, fifth, sixth = stored_responses("tabs")
    assert expected[4]["response"] != fifth  # Its seed was another, so only the stored answer can give this text.
    for row, response in ((expected[0], first), (expected[4], fifth), (expected[5], sixth)):
        row["response"] = response
    assert rows_of("tabs") == expected and [row["id"] for row in expected] == list("12345678")
    Path("tabs.jsonl").unlink()
    resume("tabs")
    assert rows_of("tabs") == expected


@pytest.mark.parametrize("name", ["greedy", "tabs", "training"])
def test_other_options_or_prompts_are_still_refused_and_change_nothing(resume, name):
    def contents():
        return {file: file.read_bytes() for file in Path().glob(f"{name}*/**/*.json") if "renumbered" not in file.parts}

    before = contents()
    assert "--max-new-tokens 8, not 9" in resume(name, "--max-new-tokens", "9", status=1)
    for file in (Path("prompts.csv"), Path("prompts.tsv")):
        file.write_bytes(file.read_bytes().replace(b"seven", b"eleven"))
    assert "holds a run with other prompts." in resume(name, status=1)
    assert contents() == before


@pytest.fixture
def trained_on(monkeypatch, tok):
    """The answer of each example, by its first question."""
    answers, build = {}, Corpus.build

    def recording(corpus, rounds):
        examples = build(corpus, rounds)
        for example in examples:
            prompt = tok.decode(example.ids[: example.start + 1]).removesuffix("<|im_end|>\n<|im_start|>assistant\n")
            answers.setdefault(prompt.split("user\n", 1)[1], []).append(example.answer)
        return examples

    monkeypatch.setattr(Corpus, "build", recording)
    return answers


def test_a_training_run_keeps_its_answers_and_goes_on_from_its_checkpoint(resume, trained_on, monkeypatch):
    assert load("training").limits.kind == "adapter"  # It was stopped at step 2 of 4.
    draw = Trainer.batch
    monkeypatch.setattr(Trainer, "batch", lambda self: self.save(Path(f"before-{self.step}")) or draw(self))
    monkeypatch.setattr("diffusion_lfm.tools.training.traces.Tracer.write", None)  # Nothing may be answered again.
    resume("training")
    assert sorted(file.name for file in Path().glob("before-*")) == ["before-2", "before-3"]
    stopped = load_file(FIXTURE / "training/work/checkpoint.safetensors")
    torch.testing.assert_close(load_file("before-2"), stopped, atol=0, rtol=0)

    swallowed = "An open quote\n3\tthree\n4\tA nail of 4"
    questions = [*CSV_PROMPTS[:3], *CSV_PROMPTS[4:], "one", swallowed, "five", "six", "seven", "eight"]
    for question, answer in zip(questions, stored_in("training/work/answers-to-given-prompts"), strict=True):
        assert answer in trained_on[question]
    used = [answer for answers in trained_on.values() for answer in answers]
    for kind in ("fresh", "derived"):
        assert all(answer in used for answer in stored_in(f"training/work/answers-to-{kind}-prompts"))
    assert json.loads(load("training").metadata["recipe"])["finished"]

    Path("training/diffusion.safetensors").unlink()  # The run is now in today's format, and must read the same.
    first = dict(trained_on)
    trained_on.clear()
    resume("training")
    assert trained_on == first


def test_a_timed_training_run_makes_the_very_examples_that_it_had_made(resume, trained_on):
    resume("timed-training")
    stored = {file.relative_to(FIXTURE) for file in FIXTURE.glob("timed-training/work/traces/*/*")}
    now = set(Path().glob("timed-training/work/traces/*/*"))
    assert stored < now and len(now) == sum(map(len, trained_on.values())) == 9
    assert json.loads(Path("timed-training/work/budget.json").read_text())["rounds"] == [9]
