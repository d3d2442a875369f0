"""The load generator, with a stand-in for llama.cpp's server."""

import json

import pytest
from benchmarking import stand_in_server
from diffusion_lfm.tools.benchmarks.one_client import ROUTES, chat
from diffusion_lfm.tools.benchmarks.server_process import complete
from helpers import PROMPT, new_tokens
from servers import CHAT, serve


@pytest.fixture
def prompts(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("One\nTwo\nThree\n")
    return file


def test_tokens_are_counted_and_a_refusal_is_no_result(lfm):
    with serve(lfm) as served:
        assert complete(served.port, 9, PROMPT) == len(new_tokens(lfm, max_new_tokens=9))
        with pytest.raises(RuntimeError, match="context_length_exceeded"):
            complete(served.port, 9, PROMPT * 300)
        for route in ROUTES:
            assert chat(served.port, route, CHAT, 9) == served.chat(max_tokens=9).usage.completion_tokens
            with pytest.raises(RuntimeError, match="prompt is too long"):
                chat(served.port, route, CHAT * 300, 9)


def test_bad_arguments(cli, prompts):
    for flags, word in (
        ([], "16 clients"),
        (["--gguf", prompts], "together"),
        (["--gguf", "no", "--llama-server", "no"], "no file"),
    ):
        assert word in cli("bench-serving", "--prompts", prompts, *flags, status=1).err


@pytest.mark.outside
def test_both_servers_are_timed(cli, prompts, tmp_path):
    rival = stand_in_server(tmp_path)
    flags = ["--clients", 2, "--repeats", 1, "--max-new-tokens", 8, "--llama-server", rival, "--gguf", prompts]
    table = cli("bench-serving", "--prompts", prompts, "--output", tmp_path, *flags).out
    report = json.loads((tmp_path / "serving.json").read_text())
    assert [list(row) for row in report["runs"].values()] == [["generate()"], *[list(report["commands"])] * 3]
    assert all(value > 0 for row in report["runs"].values() for (value,) in row.values())
    assert " --parallel 2 " in " ".join(report["commands"]["llama-server"]) and "Tokens/s, 2 clients" in table
    (speeds,) = report["one_client_in_turns"]
    for route in ROUTES:
        assert f"| {route} | {speeds[route]:.1f} (" in table
        assert f"| {100 * speeds[route] / speeds['generate()']:.1f} (" in table
