"""Crowds, full queues, clients that leave or stall, failures, and SIGTERM."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from crowd import alone, ask_together, make_requests
from diffusion_lfm.engine.decode.sequence import Sequence
from servers import CHAT, ENDLESS, backbone_text, chat_ids, connect, failing_once, openai, serve, until

pytestmark = pytest.mark.slow

LONG = {"max_tokens": 1900, **ENDLESS}


@pytest.fixture
def expected(lfm, tok):
    return backbone_text(lfm, tok, chat_ids(tok))


def text(served, **options):
    return served.chat(**options).choices[0].message.content


@pytest.mark.parametrize(("name", "pacing"), [("llama", True), ("lfm2", False)])
def test_a_crowd_gets_the_answers_that_each_would_get_alone(shared_model, tok, name, pacing):
    model, requests = shared_model(name), make_requests(100, seed=0)
    with serve(model, pacing=pacing, max_running=6, prefix_cache_mib=1) as served:
        answers = ask_together(served, requests)
        assert served.metric("tokens_total", kind="cached") and (pacing or served.metric("accepted_total"))
        assert answers == [alone(served, model, tok, request) for request in requests]
        until(lambda: not served.server.worker.load)
        assert 0 < served.metric("prefix_cache_bytes") <= 1 << 20
        gc.collect()
        assert sum(type(one) is Sequence for one in gc.get_objects()) <= 4  # of the worker's last round and order


def test_requests_share_their_passes(lfm):
    with serve(lfm) as served, ThreadPoolExecutor(4) as pool:
        with served.rounds_held():
            answers = [pool.submit(served.chat, max_tokens=40, **ENDLESS) for _ in range(4)]
            until(lambda: len(served.server.worker._owners) == 4)
        assert sum(answer.result().usage.completion_tokens for answer in answers) == 160
        assert served.metric("passes_total") <= 42


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_a_disconnect_frees_its_place_within_a_round(lfm, expected, stream):
    with serve(lfm, max_running=1, max_queue=1) as served:
        worker = served.server.worker
        with served.rounds_held() as gate:
            with served.send(LONG | {"stream": stream}), served.send(LONG | {"stream": stream}):
                until(lambda: len(worker._owners) == 2)
                gate.release(2)
                until(lambda: served.metric("passes_total") == 2)
                assert (served.metric("running"), served.metric("waiting")) == (1, 1)
                with pytest.raises(openai.RateLimitError):
                    served.chat()
            until(lambda: served.metric("requests_total", status="499") == 2)
            gate.release()
            until(lambda: not worker.load)
        assert text(served) == expected


def test_a_client_that_stalls_holds_up_nobody_and_is_dropped(lfm, expected):
    with serve(lfm, client_seconds=1) as served:
        body = LONG | {"stream": True, "n": 4, "logprobs": True, "top_logprobs": 20}  # more than the kernel buffers
        with served.send(body, receive_buffer=1024), socket.create_connection(("127.0.0.1", served.port)) as mute:
            mute.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert text(served) == expected and mute.recv(12) == b"HTTP/1.1 408"
            until(lambda: served.metric("requests_total", status="499") == 1 and not served.server.worker.load)
            assert text(served) == expected


def test_a_schema_that_is_slow_to_compile_or_to_follow_holds_up_nobody(lfm, expected):
    form, go_on = {"type": "json_object"}, threading.Event()
    with serve(lfm) as served, ThreadPoolExecutor(6) as pool:
        compiling = mock.patch("diffusion_lfm.tools.serve.rules.read_schema", lambda one: go_on.wait() and one)
        with compiling, mock.patch.multiple("diffusion_lfm.tools.serve.guide", ALLOWANCE=0, ALLOWANCE_PER_TOKEN=0):
            slow = [pool.submit(served.chat, response_format=form) for _ in range(6)]
            try:
                until(lambda: served.metric("waiting") == 6)
                assert text(served) == expected
            finally:
                go_on.set()
            assert {one.exception().code for one in slow} == {"schema_too_costly"}


def test_a_failing_request_fails_alone_and_its_prompt_is_not_logged(lfm, tok, expected, caplog):
    secret = [{"role": "user", "content": "My PIN is 4821, and a long one at that."}]

    def broken(ids, scores):
        return 1 / 0 if ids.shape[1] == len(chat_ids(tok, secret)) + 40 else scores

    with serve(lfm) as served, served.processing(broken), ThreadPoolExecutor(2) as pool:
        with served.rounds_held():
            failing, healthy = pool.submit(served.chat, secret, max_tokens=50), pool.submit(text, served)
            until(lambda: len(served.server.worker._owners) == 2)
        assert failing.exception().status_code == 500 and healthy.result() == expected
        with pytest.raises(openai.APIError, match="Its log has the cause"):
            list(served.chat(secret, max_tokens=50, stream=True))
    assert "ZeroDivisionError" in caplog.text and "4821" not in caplog.text


def test_a_failing_pass_spares_the_queue(lfm, expected):
    with serve(lfm, max_running=1) as served, ThreadPoolExecutor(2) as pool:
        worker = served.server.worker
        with failing_once(worker.scheduler.backend, "forward"), served.rounds_held() as gate:
            first = pool.submit(text, served)
            until(lambda: len(worker._owners) == 1)
            second = pool.submit(text, served, n=2, temperature=0)
            until(lambda: len(worker._owners) == 3)
            gate.release()
            until(first.done)
        assert first.exception().status_code == 500 and second.result() == expected
        assert served.http.get("/health").status_code == 200


def test_bad_flags_are_refused_before_the_model_loads(cli, port):
    for flag, value, word in (
        ("--max-running", 0, "at least 1"),
        ("--api-key", "", "empty"),
        ("--port", 70000, "port"),
        ("--kv-cache-mib", 0, "at least 1"),
        ("--allow-origin", "example.com", "https://example.com"),
        ("--allow-host", "example.com:80", "without a port"),
    ):
        assert word in cli("serve", "--port", port, flag, value, "--model", "missing", status=1).err


def test_a_port_that_is_taken_is_refused_before_the_model_loads(cli, port):
    with socket.create_server(("127.0.0.1", port)):
        assert "Give another --port" in cli("serve", "--port", port, "--model", "missing", status=1).err


@pytest.mark.outside
def test_the_command_finishes_what_is_running_on_sigterm(adapter_folder, port):
    command = [sys.executable, "-m", "diffusion_lfm", "serve", "--model", adapter_folder("lfm2"), "--port", str(port)]
    env = os.environ | {"DIFFUSION_LFM_API_KEY": "sesame"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        try:
            assert any("Serving OpenAI's" in line and f"port {port}" in line for line in process.stdout)
            assert any(f"http://127.0.0.1:{port}" in line for line in process.stdout)
            with pytest.raises(openai.AuthenticationError):
                connect(port).models.list()
            asked = {"model": "any", "messages": CHAT, "stream": True, "stream_options": {"include_usage": True}}
            chunks = connect(port, "sesame").chat.completions.create(**asked, **LONG)
            process.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].usage.completion_tokens == LONG["max_tokens"]
            log = process.communicate(timeout=60)[0]
            assert process.returncode == 0 and "Waiting for connections to close" in log and "sky" not in log
            assert log.count("/v1/chat/completions 200: ") == 1
        finally:
            process.kill()
