import functools
import os
import socket
from dataclasses import replace

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and some tests start several processes
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import helpers
import pytest
import torch
from diffusion_lfm.engine.hub.loading import Source
from diffusion_lfm.tools.training.recipe import Recipe
from diffusion_lfm.tools.training.run import train
from helpers import (
    ARCHITECTURES,
    CONFORMANCE,
    METHODS,
    ROOT,
    load,
    python,
    save_backbone,
    tiny_backbone,
    tiny_tokenizer,
)
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the models run: cpu, cuda, mps, ...")


def pytest_configure(config):
    helpers.DEVICE = torch.device(config.getoption("--device"))


def pytest_itemcollected(item):
    if item.get_closest_marker("outside"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and helpers.DEVICE.type != "cpu":
        pytest.skip("it is about CPUs")


@pytest.fixture(scope="session")
def tok():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def adapter_folder(tmp_path_factory):
    """Architecture -> a repository, trained just enough that drafts are sometimes right and sometimes wrong."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        base = save_backbone(tiny_backbone("lfm2" if kind == "narrow" else kind), folder / "base")
        recipe = Recipe(
            write_prompts=24, max_new_tokens=24, steps=40, batch_tokens=192, draft_vocabulary=200, learning_rate=0.01
        )
        recipe = replace(recipe, hidden_size=24) if kind == "narrow" else recipe
        train(Source.at(base, None, {}), folder / "adapter", recipe, [], device_map=helpers.DEVICE)
        return folder / "adapter"

    return make


@pytest.fixture(scope="session")
def shared_model(adapter_folder):
    """A model by name, loaded once. Tests that change a model load their own."""

    @functools.cache
    @torch.inference_mode(False)  # whichever test asks first
    def make(name):
        if name == "merged":
            return load(adapter_folder("lfm2"), base_model=CONFORMANCE / "lfm2")
        return load(adapter_folder(name))

    return make


@pytest.fixture(params=[*ARCHITECTURES, "merged"])
def every_model(request, shared_model):
    return shared_model(request.param)


@pytest.fixture(params=["llama", "lfm2", "merged"])
def model(request, shared_model):
    """An attention backbone, a convolution backbone, and a merged checkpoint."""
    return shared_model(request.param)


@pytest.fixture
def lfm(shared_model):
    return shared_model("lfm2")


@pytest.fixture(params=METHODS)
def method(request):
    """Options that select a method, with several blocks in a short answer."""
    extra = {"steps": {"steps": 3}, "threshold": {"threshold": 0.2}}.get(request.param, {})
    return {"method": request.param, "block_size": 6, **extra}


@pytest.fixture(scope="session")
def shipped():
    return load(ROOT, dtype=torch.float32)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def launch(port):
    """Run the command on two CPU processes. With no GPU, --multi_gpu only selects torch's own launcher."""
    options = ["--multi_gpu", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

    def run(*args, program=("-m", "diffusion_lfm")):
        return python("-m", "accelerate.commands.launch", *options, *program, *args, env=env)

    return run
