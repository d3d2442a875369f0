"""A first day, outside the checkout: install, and chat with a GGUF file on a machine that has no compiler.

The file is a random Llama of one layer, 256 wide, which llama.cpp's quantiser has turned into Q4_K_M.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.chat import user
from helpers import CONFORMANCE, ROOT, load, new_tokens, python
from packaging.requirements import Requirement

pytestmark = [pytest.mark.outside, pytest.mark.cpu]

GGUF = CONFORMANCE / "installation" / "llama-Q4_K_M.gguf"
PACKAGES = Path(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installation(request, tmp_path_factory):
    """A new environment. It borrows this one's dependencies, which are gigabytes, and nothing of the checkout."""
    folder = tmp_path_factory.mktemp(request.param)
    ignored = shutil.ignore_patterns(".*", "tests", "build", "dist", "*.egg-info", "__pycache__")
    copy = shutil.copytree(ROOT, folder / "copy", ignore=ignored)
    if request.param == "wheel":
        python("-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", folder, copy)
        target = next(folder.glob("*.whl"))
    else:
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
            subprocess.run(["git", *step], cwd=copy, check=True)
        target = f"git+{copy.as_uri()}"
    home = folder / "venv"
    venv.create(home)
    (packages_of(home) / "borrowed.pth").write_text(str(PACKAGES))
    pip = ["-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--ignore-installed", target]
    subprocess.run([home / "bin/python", *pip], check=True)
    shutil.rmtree(copy)
    return home


def packages_of(home):
    return home / PACKAGES.relative_to(sys.prefix)


def command(home, *arguments, **options):
    """Run the installed command, with only its own folder on the PATH."""
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}
    env["PATH"] = str(home / "bin")
    program = home / "bin/diffusion-lfm"
    result = subprocess.run([program, *arguments], cwd=home, env=env, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def test_all_files_are_installed(installation):
    patterns = ["*.safetensors", "adapters/**/*.*", "engine/**/*.[ch]", "engine/files.txt"]
    patterns += ["engine/**/*.py", "tools/**/*.py"]
    wanted = [file.relative_to(ROOT) for pattern in patterns for file in ROOT.glob(pattern)]
    installed = packages_of(installation) / "diffusion_lfm"
    assert [file for file in wanted if not (installed / file).exists()] == []
    assert "generate" in command(installation, "--help").stdout


def test_windows_and_macos_get_ziglang(installation):
    metadata = next(packages_of(installation).glob("diffusion_lfm-*/METADATA")).read_text()
    markers = [Requirement(line).marker for line in re.findall("^Requires-Dist: (ziglang.*)", metadata, re.MULTILINE)]
    for system, is_installed in {"win32": True, "darwin": True, "linux": False}.items():
        assert any(marker.evaluate({"sys_platform": system, "extra": ""}) for marker in markers) == is_installed


@pytest.mark.parametrize("installation", ["wheel"], indirect=True)
def test_the_default_model_answers(installation):
    pytest.importorskip("ziglang")
    assert (
        "Paris" in command(installation, "generate", "What is the capital of France?", "--max-new-tokens", "12").stdout
    )


def test_chat_runs_a_q4_k_m_file_natively_without_a_compiler(installation):
    pytest.importorskip("ziglang")
    (packages_of(installation) / "gguf.py").write_text("raise ImportError('This extra is not installed.')")
    result = command(installation, "chat", "-m", GGUF, "--max-new-tokens", "12", input="Hi\n/bye\n")
    assert f"{GGUF.name}: Q4_K + Q6_K; native engine" in result.stderr

    model = load(ROOT, base_model=GGUF, drafter="context")
    tokenizer = model.default_tokenizer()
    tokens = new_tokens(model, prompt_ids(tokenizer, user("Hi")), max_new_tokens=12)
    assert result.stdout == tokenizer.decode(tokens, skip_special_tokens=True) + "\n"
