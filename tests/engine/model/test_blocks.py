"""Quantised matrices, against the `gguf` package's codecs and plain arithmetic."""

import pickle
import struct

import numpy as np
import pytest
import torch
from diffusion_lfm.engine.model import quantized
from diffusion_lfm.engine.model.backbone import Backbone
from diffusion_lfm.engine.model.quantized import Blocks, QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from helpers import ARCHITECTURES, PROMPT, backbone_tokens, new_tokens, tiny_backbone, wrap
from torch import nn

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.cpu


def encode(weight, kind="q8_0", **options):
    inputs = weight.shape[-1]
    padded = nn.functional.pad(weight.detach(), (0, -inputs % 32))
    data = torch.from_numpy(gguf.quantize(padded.numpy(), gguf.GGMLQuantizationType[kind.upper()]))
    return Blocks(kind, data.unflatten(-1, (padded.shape[-1] // 32, -1)), inputs, **options)


def in_blocks(model):
    """Every matrix but the routers, with a gain that the stored values undo."""

    def held(weight):
        gain = torch.linspace(0.7, 1.4, weight.shape[-1])
        return encode(weight / gain, gain=gain)

    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Embedding):
            model.set_submodule(name, QuantizedEmbedding(held(module.weight)))
        elif name == "lm_head":
            model.lm_head = QuantizedLinear(model.get_input_embeddings().blocks)
        elif isinstance(module, nn.Linear):
            model.set_submodule(name, QuantizedLinear(held(module.weight), module.bias))
        elif name.endswith(".experts"):
            model.set_submodule(
                name, QuantizedExperts(*map(held, (*module.gate_up_proj.chunk(2, 1), module.down_proj)))
            )
    return model


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_gguf_blocks_have_the_values_that_gguf_reads(kind):
    torch.manual_seed(0)
    order = torch.randperm(7)
    blocks = encode(torch.randn(3, 7, 70), kind, order=order)
    stored = gguf.dequantize(blocks.data.flatten(-2).numpy(), gguf.GGMLQuantizationType[kind.upper()])
    expected = torch.from_numpy(stored)[:, order, :70]
    assert blocks.shape == (3, 7, 70) and torch.equal(blocks.dense(), expected)
    assert torch.equal(blocks.dense(torch.tensor([5, 0]), expert=2), expected[2, [5, 0]])


def test_an_int4_header_holds_a_scale_and_a_zero():
    data = np.random.default_rng(0).integers(0, 256, (200, 1, 18), dtype=np.uint8)
    for block, found in zip(data[:, 0], Blocks("int4", torch.from_numpy(data), 32).dense(), strict=True):
        header, *codes = struct.unpack("<H16B", block)
        scale, zero = 2.0 ** (header // 2048 - 24) * (1 + header // 64 % 32 / 32), header % 64 / 4
        nibbles = [code % 16 for code in codes] + [code // 16 for code in codes]
        assert found.tolist() == [scale * (nibble - zero) for nibble in nibbles]


def test_the_product_rounds_each_block_of_its_input(monkeypatch):
    monkeypatch.setattr(quantized, "PIECE", 200)
    torch.manual_seed(0)
    gain, x = torch.rand(40) + 0.5, torch.randn(2, 3, 40)
    x[0, 0, :32] = 0
    blocks = encode(torch.randn(13, 40), gain=gain, order=torch.randperm(13))
    expected = np.zeros((2, 3, 13))
    for part in (slice(0, 32), slice(32, 40)):
        values = (x * gain).numpy()[..., part]
        scale = np.abs(values).max(-1, keepdims=True) / 127
        expected += np.rint(values / np.maximum(scale, 1e-30)) * scale @ blocks.dense().double().numpy()[:, part].T
    np.testing.assert_allclose(blocks(x), expected, atol=1e-5)


def test_bytes_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="rows of"):
        Blocks("q4_0", torch.zeros(4, 2, 34, dtype=torch.uint8), 64)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_backbone_in_blocks_decodes_as_transformers_does(kind):
    plain, model = Backbone(tiny_backbone(kind)), wrap(in_blocks(tiny_backbone(kind)))
    backbone, ids = Backbone(model.backbone), torch.tensor([PROMPT])
    assert backbone.quantized and not plain.quantized and backbone.dtype == torch.float32
    assert backbone.active_parameters == plain.active_parameters
    torch.testing.assert_close(backbone.head_rows(ids[0]), plain.head_rows(ids[0]), atol=0.01, rtol=0)
    exact = plain.model(ids).logits
    assert ((model.backbone(ids).logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.1
    assert all(check.passed for check in model.self_test().checks if check.path == "cached")
    expected, options = backbone_tokens(model, max_new_tokens=6), {"method": "autoregressive", "max_new_tokens": 6}
    assert new_tokens(model, use_cache=False, **options) == expected
    assert new_tokens(pickle.loads(pickle.dumps(model)), compile=False, **options) == expected


def test_a_cast_leaves_the_blocks_alone():
    model = in_blocks(tiny_backbone("lfm2_moe"))
    held = [one for one in model.modules() if isinstance(one, Blocks)]
    before = [one.weights() for one in held]
    assert model.to(torch.bfloat16)(torch.tensor([PROMPT])).logits.dtype == torch.bfloat16
    assert all(torch.equal(one.weights(), values) for one, values in zip(held, before, strict=True))
