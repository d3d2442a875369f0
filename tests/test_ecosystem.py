"""transformers serve, lm-eval and the demo, each against the real tool. They need the `ecosystem` extra."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.chat import user
from helpers import ROOT, backbone_tokens

pytestmark = pytest.mark.outside


@contextmanager
def serving(port, log, *arguments, **env):
    with log.open("w") as file:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {"HF_HUB_OFFLINE": "1", **env})
    try:
        deadline = time.monotonic() + 180
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        process.wait(60)


def test_transformers_serve(adapter_folder, lfm, tok, port, tmp_path):
    openai = pytest.importorskip("openai")
    repo, log = str(adapter_folder("lfm2")), tmp_path / "log"
    command = [
        "-m",
        "transformers.cli.transformers",
        "serve",
        repo,
        "--trust-remote-code",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    expected = tok.decode(
        backbone_tokens(lfm, prompt_ids(tok, user("Hi")), max_new_tokens=12), skip_special_tokens=True
    )
    with serving(port, log, *command):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=120)

        def ask(**options):
            return client.chat.completions.create(model=repo, messages=user("Hi"), **{"max_tokens": 12, **options})

        assert ask().choices[0].message.content == expected
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True) if chunk.choices)
        assert streamed.rstrip("\ufffd") == expected.rstrip("\ufffd")  # the server drops a last, unfinished character
        with ask(stream=True, max_tokens=2000) as abandoned:
            next(abandoned), next(abandoned)
        assert ask(temperature=0, stop=["no such text"]).choices[0].message.content == expected
        sampled = [ask(temperature=1.0, top_p=0.9, seed=3).choices[0].message.content for _ in range(2)]
        assert sampled[0] == sampled[1] != expected


def test_lm_eval(adapter_folder, lfm, tok, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    questions = ["One", "Two and two", "Three?"]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"q": q, "a": "x", "gold": 0}) + "\n" for q in questions))
    data = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    generation = {"until": ["Y"], "max_gen_toks": 10, "do_sample": False}
    tasks = [
        {
            "task": "write",
            "output_type": "generate_until",
            "doc_to_target": "a",
            "generation_kwargs": generation,
            **shared,
        },
        {
            "task": "choose",
            "output_type": "multiple_choice",
            "doc_to_target": "gold",
            "doc_to_choice": ["yes", "no"],
            **shared,
        },
    ]

    def responses(repository):
        arguments = {"pretrained": str(repository), "trust_remote_code": True}
        options = {"batch_size": 2, "device": "cpu", "task_manager": TaskManager(include_defaults=False)}
        results = lm_eval.simple_evaluate("hf", arguments, [dict(task) for task in tasks], **options)
        return {task: [sample["filtered_resps"] for sample in samples] for task, samples in results["samples"].items()}

    ours, theirs = responses(adapter_folder("lfm2")), responses(lfm.config.base_model_name_or_path)
    assert ours["write"] == theirs["write"] and len(ours["write"]) == 3
    torch.testing.assert_close(ours["choose"], theirs["choose"])


def test_the_demo_as_a_space_in_a_browser(adapter_folder, port, tmp_path):
    pytest.importorskip("gradio")
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    space = shutil.copytree(ROOT / "tools/demo", tmp_path / "space")
    env = {"DIFFUSION_LFM_REPO": str(adapter_folder("lfm2")), "GRADIO_SERVER_PORT": str(port)}
    address, markup = f"http://127.0.0.1:{port}/", "<img src=x onerror=alert(1)>"
    with serving(port, tmp_path / "log", space / "app.py", **env), playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())
        page.goto(address)
        page.get_by_role("button", name="Generate").click()
        playwright.expect(page.get_by_text("tokens per pass")).to_have_count(2, timeout=60_000)
        colours = page.locator('span[title^="pass"]').evaluate_all("spans => spans.map(span => span.style.background)")
        assert len(set(colours)) > 1
        page.get_by_role("tab", name="JSON schema").click()
        page.get_by_role("textbox", name="Schema").fill(json.dumps({"const": markup}))
        page.get_by_role("button", name="Generate").click()
        playwright.expect(page.get_by_text(markup)).to_have_count(2, timeout=60_000)
        assert not page.locator("img[src=x]").count()
        assert page.request.get(f"{address}config").json()["analytics_enabled"] is False
