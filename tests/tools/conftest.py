import io
import sys

import pytest
import transformers
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.cli.main import main
from helpers import backbone_tokens
from vision_models import save_with_processor


@pytest.fixture
def cli(adapter_folder, capsys, monkeypatch):
    def call(command, *args, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        model = ["--model", adapter_folder("lfm2")]
        capsys.readouterr()
        assert main([command, *map(str, [*model, *args])]) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def expected(lfm, tok):
    return lambda chat: tok.decode(
        backbone_tokens(lfm, prompt_ids(tok, chat), max_new_tokens=8), skip_special_tokens=True
    )


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """The folder of a tiny vision backbone."""
    return save_with_processor(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="session")
def smol_stock(smol):
    if getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
        pytest.skip("in this transformers, SmolVLM's processor needs torchvision")
    stock = transformers.AutoModelForImageTextToText.from_pretrained(smol)
    return stock, transformers.AutoProcessor.from_pretrained(smol)
