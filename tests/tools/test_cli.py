import io
import json
import re
import sys

import pytest
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.engine.prompts.text import MAX_CHARACTERS
from diffusion_lfm.tools.benchmarks.contenders import Case, Result
from diffusion_lfm.tools.benchmarks.in_torch import torch_contender
from diffusion_lfm.tools.benchmarks.sizes import pass_bytes
from diffusion_lfm.tools.chat import user
from diffusion_lfm.tools.cli import batch
from diffusion_lfm.tools.cli.main import main
from helpers import CONFORMANCE, new_tokens, python, tiny_backbone, tiny_tokenizer

pytestmark = pytest.mark.slow

QUESTIONS = ["one", "two, longer", "3", "four ünï", "five"]


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(QUESTIONS))
    return ["--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 8, "--batch-size", 2]


def test_a_prompt_from_an_argument_or_stdin(cli, expected):
    for args, stdin in ((["Hi"], b""), ([], b"Hi\n"), (["-"], "Hi\r\n".encode("utf-16"))):
        out, err = cli("generate", *args, "--max-new-tokens", 8, stdin=stdin)
        assert out == expected(user("Hi")) + "\n" and "8 tokens" in err


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_sampling_flag_reaches_generate(cli, lfm, tok, name):
    prompt = prompt_ids(tok, user("Hi"))
    plain, penalised = (new_tokens(lfm, prompt, max_new_tokens=64, **options) for options in ({}, {name: 2.0}))
    assert plain != penalised
    out = cli("generate", "Hi", "--max-new-tokens", 64, f"--{name.replace('_', '-')}", 2).out
    assert out == tok.decode(penalised, skip_special_tokens=True) + "\n"


def test_help_does_not_wait_for_torch():
    python("-c", "import sys, diffusion_lfm.tools.cli.main; assert not {'torch', 'numpy'} & set(sys.modules)")


def test_show_steps_draws_on_stderr(cli):
    args = ["Hi", "--base-model", CONFORMANCE / "lfm2", "--steps", 4, "--max-new-tokens", 8]
    out, err = cli("generate", *args, "--show-steps")
    assert [line.count("░") for line in err.splitlines() if re.match(r" +\d ", line)] == [6, 4, 2, 0]
    assert out == cli("generate", *args).out


def test_a_schema_file(cli, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}', "utf-16")
    assert json.loads(cli("generate", "Hi", "--json-schema", schema, "--max-new-tokens", 30).out)["ok"] in (True, False)
    assert "cut short" in cli("generate", "Hi", "--json-schema", schema, "--max-new-tokens", 3, status=1).err


def test_mistakes_get_one_line(cli, tmp_path):
    for args in ([""], ["Hi", "--top-p", 3], ["--prompts", tmp_path / "none.txt"], ["Hi", "--json-schema", tmp_path]):
        out, err = cli("generate", *args, status=1)
        assert not out.strip() and err.splitlines()[-1].startswith("diffusion-lfm: error: ") and "Traceback" not in err


def test_a_file_of_prompts(cli, prompts, expected):
    rows = [json.loads(line) for line in cli("generate", *prompts).out.split("\n") if line]
    assert [(row["prompt"], row["response"]) for row in rows] == [(text, expected(user(text))) for text in QUESTIONS]


def test_a_file_resumes_without_losing_or_repeating_a_row(cli, prompts, tmp_path, monkeypatch):
    args, output = [*prompts, "--temperature", 1, "--seed", 5], tmp_path / "answers.jsonl"
    whole, answered, answer = cli("generate", *args).out, [], batch.answer_batch

    def interrupted(model, ids, **options):
        answered.append(len(ids))
        if len(answered) == 2:
            raise KeyboardInterrupt
        return answer(model, ids, **options)

    monkeypatch.setattr(batch, "answer_batch", interrupted)
    cli("generate", *args, "--output", output, status=130)
    assert "--seed 5, not 6" in cli("generate", *args, "--seed", 6, "--output", output, status=1).err
    cli("generate", *args, "--output", output)
    assert output.read_text() == whole and answered == [2, 2, 2, 1]


def test_an_output_that_is_not_ours_is_kept(cli, prompts, tmp_path):
    for output in (prompts[1], tmp_path):
        cli("generate", *prompts, "--output", output, status=1)
    assert prompts[1].read_text() == "\n".join(QUESTIONS)


@pytest.mark.outside
def test_two_processes_give_the_same_rows_in_the_same_order(cli, prompts, launch, adapter_folder):
    args = [*prompts, "--temperature", 1, "--seed", 5]
    assert launch("generate", "--model", adapter_folder("lfm2"), *args) == cli("generate", *args).out


def test_chat_does_not_read_earlier_turns_again(cli, expected):
    out, err = cli("chat", "--max-new-tokens", 8, stdin=b"Hi\n" * 10 + b"/reset\nHi\n/exit\nunread\n")
    chat, answers = [], []
    for _ in range(10):
        answers.append(expected(chat + user("Hi")))
        chat += [*user("Hi"), {"role": "assistant", "content": answers[-1]}]
    assert out == "".join(f"{answer}\n" for answer in [*answers, answers[0]])
    read, total = map(int, re.findall(r"read (\d+) of (\d+)", err)[9])
    assert read < total / 5


def test_no_think_closes_only_an_open_section():
    tok = tiny_tokenizer()
    assert prompt_ids(tok, user("Hi"), no_think=True) == prompt_ids(tok, user("Hi"))
    tok.chat_template += "<think>"
    assert tok.decode(prompt_ids(tok, user("Hi"), no_think=True)).endswith("<think></think>\n")


def test_no_think_tells_the_template():
    tok = tiny_tokenizer()
    tok.chat_template += (
        "{% if enable_thinking is false %}<think></think>{% elif enable_thinking is defined %}?{% endif %}"
    )
    assert tok.decode(prompt_ids(tok, user("Hi"), no_think=True)).endswith("assistant\n<think></think>")
    assert tok.decode(prompt_ids(tok, user("Hi"))).endswith("assistant\n")


def test_no_think_says_when_it_can_do_nothing(cli):
    assert "changes nothing" in cli("generate", "Hi", "--no-think", "--max-new-tokens", 1).err
    assert "warning" not in cli("generate", "Hi", "--max-new-tokens", 1).err


def test_a_chat_templates_refusal_is_a_plain_error():
    tok = tiny_tokenizer()
    tok.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(ValueError, match="Roles must alternate"):
        prompt_ids(tok, user("Hi"))


@pytest.mark.filterwarnings("error:The token budget ended")
def test_a_steered_answer_warns_once(cli, tmp_path):
    schema = tmp_path / "schema.json"
    for content, warnings in (('{"type": "string"}', 1), ('{"const": "a"}', 0)):
        schema.write_text(content)
        args = ["--json-schema", schema, "--max-new-tokens", 6]
        assert cli("generate", "Hi", *args).err.count("may be filler") == warnings
        assert cli("chat", *args, stdin=b"Hi\nHi\n").err.count("may be filler") == 2 * warnings


def test_redirected_streams_are_utf8_whatever_the_locale(adapter_folder, tmp_path, monkeypatch, expected):
    (tmp_path / "schema.json").write_text(json.dumps({"const": "日本語"}))
    (tmp_path / "prompts.txt").write_bytes("東京".encode())

    def redirected(*args, stdin=""):
        for name in ("stdin", "stdout", "stderr"):
            content = stdin.encode("utf-8-sig") if name == "stdin" else b""
            monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(content), "cp1252", write_through=True))
        assert main([*map(str, args), "--model", str(adapter_folder("lfm2"))]) == 0
        return sys.stdout.buffer.getvalue().decode()

    for more in ([], ["--show-steps"]):
        assert json.loads(redirected("generate", "Hi", "--json-schema", tmp_path / "schema.json", *more)) == "日本語"
    row = json.loads(redirected("generate", "--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 1))
    assert row["prompt"] == "東京"
    assert redirected("chat", "--max-new-tokens", 8, stdin="東京\n") == expected(user("東京")) + "\n"


def test_a_huge_prompt_is_refused_before_it_is_tokenised(cli, tok, tmp_path, monkeypatch, capsys):
    huge, encode = "word " * MAX_CHARACTERS, type(tok).encode

    def guarded(self, text, **options):
        assert len(text) <= MAX_CHARACTERS
        return encode(self, text, **options)

    monkeypatch.setattr(type(tok), "encode", guarded)
    files = {
        "a.txt": f"Hi\n{huge}",
        "a.csv": f"prompt,response\nHi,{huge}",
        "a.jsonl": '"Hi"\n' + json.dumps(user(huge[:1000]) * 3000),
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        assert re.search("line 2: .* 2,000,000 characters", cli("generate", "--prompts", tmp_path / name, status=1).err)
        train = ["--base-model", CONFORMANCE / "lfm2", "--output", tmp_path / "out", "--prompts", tmp_path / name]
        assert main(["train", *map(str, train)]) == 1 and "2,000,000 characters" in capsys.readouterr().err
    for args in (["generate"], ["generate", huge], ["generate", "Hi", "--system", huge], ["chat"]):
        assert "2,000,000 characters" in cli(*args, stdin=huge.encode(), status=1).err
    err = cli("chat", "--max-new-tokens", 2, stdin=f"Hi\n{huge}\nHi".encode()).err
    assert err.count("2,000,000 characters") == 1 and err.count("[2 tokens") == 2


def test_self_test(cli):
    assert "on the compiled path" in cli("self-test", "--compile").out


@pytest.mark.outside
def test_bench_writes_json_a_table_and_a_chart(cli, prompts, tmp_path):
    contenders = ["--contender", "transformers", "--contender", "speculative,block_size=4"]
    out = cli("bench", *prompts, *contenders, "--suite", "quality", "--output", tmp_path).out
    theirs, ours = (entry["runs"] for entry in json.loads((tmp_path / "quality.json").read_text())["contenders"])
    assert [run["same"] for run in ours] == [2, 2, 1] and [run["passes"] for run in theirs] == [8] * 3
    assert "| 5/5 |" in out and "speculative" in (tmp_path / "quality.svg").read_text()


def test_the_first_token_is_timed_after_the_prefill(shared_model, monkeypatch):
    """Prompt lookup calls logits processors before any pass."""
    model, events = shared_model("llama"), []
    monkeypatch.setattr(Result, "saw_token", lambda self: events.append("token"))
    with model.backbone.lm_head.register_forward_hook(lambda *args: events.append("pass")):
        result = torch_contender(model, "transformers,prompt_lookup_num_tokens=3")(Case("all", [[5, 6, 7, 5, 6]], 4))
    assert events[:2] == ["pass", "token"] and result.passes == events.count("pass")


def test_bandwidth_counts_only_the_chosen_experts():
    few, many = (pass_bytes(tiny_backbone("lfm2_moe", num_experts=count), 2) for count in (4, 8))
    routers = 3 * 4 * 32 * 2  # layers * added experts * hidden * bytes
    assert many - few == routers


@pytest.mark.parametrize("command", ["generate", "chat", "self-test", "train", "bench", "demo"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--base-model" in capsys.readouterr().out
