"""Our logits are llama.cpp's, which are committed in tests/conformance/llama_cpp. `record_llama_cpp.py` made them.

llama.cpp's cache has 16 bits, and inputs that differ by that much may round to other bytes. That sets the limits.
"""

import pytest
import torch
from diffusion_lfm.engine.architectures.registry import GGUF_ARCHITECTURES
from diffusion_lfm.engine.hub.gguf_file import read_header
from gguf_files import IDS, error, load_gguf
from helpers import wrap
from llama_cpp_cases import (
    COLUMNS,
    CONVERTED,
    CONVERTED_MODELS,
    RECORDS,
    WRITTEN,
    converted_file,
    model_to_convert,
    write_model,
)
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:.*was not trained for the backbone")]
LOGITS = {name: logits.float() for name, logits in load_file(RECORDS / "logits.safetensors").items()}
LIMITS = {"f16": 0.005, "q8_0": 0.03, "F32": 0.005, "Q4_0": 0.03, "Q8_0": 0.03, "mixed": 0.04}


def skip_if_unknown(kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")


def native_logits(model):
    """The native engine's logits after each of `IDS`, which it is made to decode one by one."""
    output = model.generate(
        IDS[:, :1],
        max_new_tokens=IDS.shape[1] - 1,
        prefix_allowed_tokens_fn=lambda _, text: [int(IDS[0, len(text)])],
        eos_token_id=[],
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert output.stats["path"] == "compiled" and output.sequences.tolist() == IDS.tolist()
    return torch.cat(output.logits)


def test_every_architecture_that_is_read_has_a_converted_file():
    names = {read_header(converted_file(*case)).get("general.architecture", str) for case in CONVERTED}
    assert names == set(GGUF_ARCHITECTURES)


@pytest.mark.parametrize(("kind", "precision"), CONVERTED)
def test_files_from_the_converter(kind, precision):
    skip_if_unknown(kind)
    file = converted_file(kind, precision)
    model, expected = load_gguf(file), LOGITS[file.name]
    assert error(model.backbone(IDS).logits[0, :, COLUMNS], expected) < LIMITS[precision]
    assert error(native_logits(model)[:, COLUMNS], expected[:-1]) < LIMITS[precision]


@pytest.mark.parametrize("kind", CONVERTED_MODELS)
def test_the_models_that_were_converted(kind):
    """This sees a setting that transformers misreads, which no comparison with transformers can."""
    skip_if_unknown(kind)
    logits = wrap(model_to_convert(kind))(IDS).logits[0, :, COLUMNS]
    assert error(logits, LOGITS[converted_file(kind, "f16").name]) < LIMITS["f16"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "types"), WRITTEN)
def test_other_types_and_rotary_scalings(tmp_path, name, types):
    logits = load_gguf(write_model(tmp_path / "a.gguf", name, types))(IDS).logits[0, :, COLUMNS]
    assert error(logits, LOGITS[f"{name} in {types}"]) < LIMITS[types]
