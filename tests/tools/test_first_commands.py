"""What a new user meets at the command line: -m, what a command says, its threads, and `chat` in a terminal."""

import json
import logging
import os
import re
import select
import shutil
import subprocess
import sys
import time

import pytest
import torch
from diffusion_lfm.engine.spelling import argument, keyword, using_flags
from diffusion_lfm.tools.chat import user
from diffusion_lfm.tools.cli import answering, chat, loading, serve
from diffusion_lfm.tools.cli.arguments import build_parser, command_parser
from diffusion_lfm.tools.cli.main import main
from diffusion_lfm.tools.cli.messages import flags_by_argument
from diffusion_lfm.tools.cli.threads import default_threads
from helpers import CONFORMANCE, EOS, ROOT, save_backbone, tiny_backbone, tiny_tokenizer

pytestmark = pytest.mark.slow

SHORT = ["--max-new-tokens", 8]


@pytest.fixture(autouse=True)
def keep_the_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_version_and_help(capsys):
    for flag in ("--version", "--help"):
        with pytest.raises(SystemExit, match="0"):
            main([flag])
    version = re.search('^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    out = capsys.readouterr().out
    assert out.startswith(f"diffusion-lfm {version}\n") and "\n  HuggingFaceTB/SmolLM2-1.7B-Instruct " in out


def test_m_takes_a_plain_backbone(cli, adapter_folder, expected):
    base = adapter_folder("lfm2").parent / "base"
    out, err = cli("generate", "Hi", "-m", base, *SHORT)
    assert out == expected(user("Hi")) + "\n"
    assert "\nbase: float32; " in err
    assert "diffusion-lfm: warning: The adapter was not trained" in err and "UserWarning" not in err
    assert "Give only one" in cli("generate", "Hi", "-m", base, "--base-model", base, status=1).err
    assert "no such file" in cli("generate", "Hi", "-m", base / "none.gguf", status=1).err


@pytest.mark.cpu
def test_a_command_says_what_it_runs(cli):
    def line(*args):
        (described,) = [line for line in cli(*args, "--threads", 2).err.splitlines() if "; drafter: " in line]
        return described

    facts = r"base: float32; native engine \(\w+\); drafter: adapter; 2 threads; context of 2,048 tokens"
    for args in (["generate", "Hi", *SHORT], ["chat"], ["self-test"]):
        assert re.fullmatch(facts, line(*args))
    assert "and not the native engine (--no-compile)" in line("chat", "--no-compile")
    assert "int8; native engine" in line("chat", "--quantize", "int8")
    assert line("chat", "-m", CONFORMANCE / "llama_cpp/lfm3-q8_0.gguf").startswith("lfm3-q8_0.gguf: Q8_0; native")


@pytest.mark.cpu
def test_a_command_says_why_the_native_engine_is_off(cli, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "and not the native engine (it needs a C compiler" in cli("chat").err


def test_slow_steps_are_named_without_a_terminal(cli, monkeypatch):
    logger = logging.getLogger("diffusion_lfm")
    monkeypatch.setattr(loading, "announce", lambda *args: logger.info("Doing something slow."))
    assert re.search(r"^diffusion-lfm: Loading .*^diffusion-lfm: Doing something slow", cli("chat").err, re.M | re.S)
    assert not logger.handlers and logger.level == logging.NOTSET


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-p", 3], "error: --top-p must be"),
        (["--temperature", -1], "error: --temperature must be"),
        (["--max-new-tokens", 5000], "plus --max-new-tokens 5000 exceed .* or lower --max-new-tokens"),
        (
            ["--steps", 2, "--method", "speculative"],
            "--steps has no meaning under --method speculative.*--method steps",
        ),
        (["--best-of", 2], "error: --best-of "),
    ],
)
def test_errors_give_flags(cli, flags, message):
    assert re.search(message, cli("generate", "Hi", *flags, status=1).err)


@pytest.mark.parametrize(
    ("marked", "in_python", "as_flag"),
    [
        (["base_model"], "base_model=", "--model"),
        (["trust_base_code", True], "trust_base_code=True", "--trust-base-code"),
        (["device_map", "cpu"], "device_map='cpu'", "--device-map cpu"),
        (["dtype", torch.bfloat16], "dtype=torch.bfloat16", "--dtype bfloat16"),
        (["compile", False], "compile=False", "--no-compile"),
        (["seed", 0], "seed=0", "--seed 0"),
        (["seed", 1], "seed=1", "--seed 1"),
        (["drafter", "my models/torch.1"], "drafter='my models/torch.1'", "--drafter 'my models/torch.1'"),
        (["stop_strings", ["a", "b"]], "stop_strings=['a', 'b']", "--stop a --stop b"),
        (["use_cache", False], "use_cache=False", "use_cache=False"),
    ],
)
def test_an_argument_is_spelt_for_its_reader(marked, in_python, as_flag):
    args = build_parser().parse_args(["generate"])
    with using_flags(flags_by_argument(command_parser("generate"), args)):
        assert keyword(*marked) == as_flag
    assert keyword(*marked) == in_python


@pytest.mark.parametrize("name", ["steps are here.txt", "my top_p=3", "use top_p now", "Leave quantize out"])
def test_a_users_text_never_becomes_a_flag(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("{")
    err = cli("generate", "Hi", "--top-p", 0.5, "--json-schema", name, status=1).err
    assert f"error: {name}: --json-schema is not valid JSON" in err


@pytest.mark.parametrize(("file", "setting"), [("config.json", "block_size"), ("generation_config.json", "top_p")])
def test_a_stored_setting_never_becomes_a_flag(cli, adapter_folder, tmp_path, file, setting):
    repository = shutil.copytree(adapter_folder("lfm2"), tmp_path / "repository")
    (repository / file).write_text(json.dumps(json.loads((repository / file).read_text()) | {setting: -1}))
    assert f" {setting} must be" in cli("generate", "Hi", "-m", repository, status=1).err


def test_the_server_names_flags_only_while_it_loads(cli, monkeypatch):
    names = []
    monkeypatch.setattr(serve, "load_model", lambda args: argument("max_new_tokens"))
    monkeypatch.setattr(serve.command, "run", lambda args, load: names.extend([load(), argument("max_new_tokens")]))
    cli("serve")
    assert names == ["--max-new-tokens", "max_new_tokens"]


def test_an_idle_schema_warns_once(cli, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "boolean", "propertes": {}}')
    err = cli("generate", "Hi", "--json-schema", tmp_path / "schema.json").err
    assert err.count("warning: --json-schema has 'propertes'") == 1


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000"}, 12),
        ({"cpu.max": "250000 100000"}, 2),
        ({"pod/box/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        ({"pod/box/cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_the_default_threads(tmp_path, monkeypatch, files, threads):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/1\n0::/pod/box\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(12), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert default_threads(64, tmp_path) == 64
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert default_threads(64, tmp_path) == threads


def test_an_answer_runs_past_256_tokens_to_the_stated_limit(cli, monkeypatch):
    monkeypatch.setattr(answering, "LONGEST_ANSWER", 300)
    batch = answering.answer_batch
    monkeypatch.setattr(answering, "answer_batch", lambda *args, **rest: batch(*args, suppress_tokens=[EOS], **rest))
    assert "cut at 300 tokens. Raise --max-new-tokens" in cli("generate", "Hi").err
    assert "context is full" in cli("generate", "1" * 1900).err


@pytest.fixture
def thinker(tmp_path, monkeypatch):
    """Make a model whose every answer is `text`. Returns its flags, and a list that gets each prompt."""

    def make(text, template_ending, special):
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
        tokenizer.chat_template += template_ending
        save_backbone(tiny_backbone("llama", vocab_size=len(tokenizer)), tmp_path)
        tokenizer.save_pretrained(tmp_path)
        script = [*tokenizer.encode(text, add_special_tokens=False), EOS]
        prompts = []
        batch = answering.answer_batch

        def scripted(model, ids, **options):
            prompts.append(tokenizer.decode(ids[0]))
            start = len(ids[0])
            return batch(
                model, ids, prefix_allowed_tokens_fn=lambda row, seen: script[len(seen) - start :][:1], **options
            )

        monkeypatch.setattr(answering, "answer_batch", scripted)
        return ["-m", tmp_path, "--drafter", "context", "--method", "autoregressive"], prompts

    return make


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(("opening", "template_ending"), [("<think>", ""), ("", "<think>\n")])
def test_reasoning_is_set_apart_and_not_kept(cli, thinker, opening, template_ending, special):
    flags, prompts = thinker(f"{opening}Let me see.</think>\n\nIt is 4, é.", template_ending, special)
    out, err = cli("chat", *flags, stdin=b"Hi\nAgain\n")
    assert out == "It is 4, é.\n" * 2 and err.count("<think>\nLet me see.\n</think>\n") == 2
    assert "It is 4" in prompts[1] and "Let me see" not in prompts[1]
    assert cli("generate", "Hi", *flags, "--show-steps").out == "It is 4, é.\n"

    out, err = cli("chat", *flags, "--max-new-tokens", 4, stdin=b"Hi\nAgain\n")
    assert not out.strip() and "still reasoning after 4 tokens" in err and "Hi" not in prompts[-1]


def test_chat_samples_as_the_backbone_recommends(cli, tmp_path):
    save_backbone(tiny_backbone("llama"), tmp_path)
    settings = {"do_sample": True, "temperature": 1.5, "eos_token_id": EOS}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))

    def answer(command, *flags):
        return cli(command, "-m", tmp_path, "--drafter", "context", "--seed", 1, *SHORT, *flags, stdin=b"Hi\n").out

    assert answer("chat") == answer("generate", "--temperature", 1.5) != answer("generate")
    cutoff = ["--top-k", 50]
    assert answer("chat", *cutoff) == answer("generate", "--temperature", 1.5, *cutoff) != answer("generate")
    assert answer("chat", "--temperature", 0) == answer("generate")


def test_the_chats_commands_are_never_sent(cli, monkeypatch):
    asked = []
    monkeypatch.setattr(chat._Conversation, "ask", lambda self, question: asked.append(question))
    err = cli("chat", stdin=b'/help\n/hlep\n/etc/hosts is what?\n"""a\n\n/bye\nb"""\n/bye\nunread\n').err
    assert asked == ["/etc/hosts is what?", "a\n\n/bye\nb"]
    assert "/reset " in err and "/hlep is not a command" in err


TERMINAL = """
from diffusion_lfm.tools.cli.turns import read_turns
for turn in read_turns():
    if turn:
        print("TURN", ascii(turn), flush=True)
"""


@pytest.mark.outside
def test_editing_history_and_pasting_in_a_terminal():
    readline = pytest.importorskip("readline")
    if "libedit" in readline.__doc__:
        pytest.skip("libedit does not know a marked paste")
    keyboard, terminal = os.openpty()
    env = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen([sys.executable, "-c", TERMINAL], env=env, **streams)

    def wait_for(pattern):
        screen = b""
        deadline = time.monotonic() + 60
        while not (match := re.search(pattern, screen, re.DOTALL)):
            assert select.select([keyboard], [], [], deadline - time.monotonic())[0], screen
            screen += os.read(keyboard, 4096)
        return match

    cases = [
        (b"helo\x1b[Dl\r", "hello"),  # the left arrow
        (b"\x1b[A!\r", "hello!"),  # the up arrow
        (b"\x1b[200~def f():\r\treturn 1\r\r/bye\x1b[201~ ok?\r", "def f():\n\treturn 1\n\n/bye ok?"),
        (b"an unmarked\r\rpaste\r", "an unmarked\n\npaste"),
        (b'"""\rfenced\r"""\r', "\nfenced\n"),
    ]
    try:
        wait_for(b"> ")
        for keys, turn in cases:
            os.write(keyboard, keys)
            assert wait_for(rb"TURN ([^\r]*)\r.*> ")[1].decode() == ascii(turn)
        os.write(keyboard, b"a paste whose\rlast line is open")
        wait_for(b"is open")
        os.write(keyboard, b"\r")
        assert wait_for(rb"TURN ([^\r]*)\r.*> ")[1] == rb"'a paste whose\nlast line is open'"
        os.write(keyboard, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(keyboard)
        os.close(terminal)
