"""The formats in which matrices are packed, and that they come back from the disk as they were."""

import pytest
import torch
from diffusion_lfm.engine.backends.native.abi import Format
from diffusion_lfm.engine.backends.native.backend import NativeProjection
from diffusion_lfm.engine.backends.native.build import kernels
from diffusion_lfm.engine.backends.native.builder import Builder
from diffusion_lfm.engine.backends.native.packer import Packer
from diffusion_lfm.engine.disk_cache import Entry
from diffusion_lfm.engine.model.description import Projection
from diffusion_lfm.engine.model.quantized import Blocks
from diffusion_lfm.engine.model.weight_formats import FORMATS
from random_blocks import QUANTIZED_FORMATS, random_blocks

pytestmark = pytest.mark.cpu


def matrices():
    torch.manual_seed(0)
    plain = torch.randn(64, 512)
    spread = plain * 2.0 ** torch.randint(-30, 0, plain.shape)
    some_outliers = torch.where(torch.rand(plain.shape) < 0.002, plain * 2.0**-20, plain)
    return [
        (plain.bfloat16(), Format.BF12),
        (spread.bfloat16(), Format.BF16),
        (some_outliers.bfloat16().float(), Format.BF12),
        (plain[:, :32].bfloat16(), Format.BF16),  # a trailer would outweigh the saving
        (plain.half(), Format.F16),
    ]


def test_matrices_take_12_bits_where_that_pays_and_are_stored_so(tmp_path, monkeypatch):
    engine = kernels()
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path))
    for stored in (False, True):
        with Packer(engine, Entry("packed", "test"), use_bf12=True) as packer:
            placed = [packer.place([torch.zeros_like(weight) if stored else weight]) for weight, _ in matrices()]
        for projection, (weight, format) in zip(placed, matrices(), strict=True):
            assert projection.format == format
            assert torch.equal(
                NativeProjection(Builder(packer), projection)(torch.eye(projection.inputs)), weight.float().T
            )


def product(packer, weights, gated=False):
    builder = Builder(packer)
    return NativeProjection(builder, builder.projection(Projection(tuple(weights), gated=gated)))


@pytest.mark.parametrize("kind", [kind for kind in QUANTIZED_FORMATS if FORMATS[kind].gguf_type])
def test_gguf_blocks_keep_their_values_and_their_size(kind):
    gguf = pytest.importorskip("gguf")
    torch.manual_seed(0)
    blocks = random_blocks(kind, 64, 512)
    stored_type = gguf.GGMLQuantizationType[FORMATS[kind].gguf_type]
    expected = torch.from_numpy(gguf.dequantize(blocks.data.flatten(1).numpy(), stored_type))
    assert torch.equal(blocks.dense(), expected)
    packer = Packer(kernels())
    # An input of 127 is rounded to itself, with a scale of 1.
    torch.testing.assert_close(product(packer, [blocks])(127 * torch.eye(512)), 127 * expected.T, rtol=1e-6, atol=1e-5)
    assert packer.bytes == blocks.data.nbytes


@pytest.mark.parametrize(
    ("kinds", "gated"),
    [(["q4_k", "q4_k", "q6_k"], False), (["q5_0", "f16", "q8_0"], False), (["q4_k", "q5_k"], True)],
)
def test_matrices_side_by_side_keep_their_own_formats(tmp_path, monkeypatch, kinds, gated):
    engine = kernels()
    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path))
    torch.manual_seed(0)
    weights = [torch.randn(64, 512).half() if kind == "f16" else random_blocks(kind, 64, 512) for kind in kinds]
    x = torch.randint(-127, 128, (9, 512)) / 128
    x[:, ::32] = 127 / 128  # so that rounding to 8 bits changes nothing
    outputs = [x @ (weight.dense() if isinstance(weight, Blocks) else weight.float()).T for weight in weights]
    expected = torch.nn.functional.silu(outputs[0]) * outputs[1] if gated else torch.cat(outputs, dim=1)
    for _ in ("packed", "stored"):
        with Packer(engine, Entry("packed", "test")) as packer:
            multiply = product(packer, weights, gated)
        torch.testing.assert_close(multiply(x), expected, rtol=1e-4, atol=1e-3)
        assert packer.bytes == sum(weight.data.nbytes for weight in weights)
        for weight in weights:
            weight.data.zero_()


def test_a_gated_matrix_changes_its_format_only_in_the_middle():
    with pytest.raises(ValueError, match="between its gates and its values"):
        Packer(kernels()).place([random_blocks("q4_0", 4, 32), random_blocks("q8_0", 8, 32)], gated=True)
