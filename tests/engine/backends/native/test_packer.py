"""Which matrices are held in 12 bits, and that they come back from the disk as they were."""

import pytest
import torch
from diffusion_lfm.engine.backends.native.abi import Format
from diffusion_lfm.engine.backends.native.backend import NativeProjection
from diffusion_lfm.engine.backends.native.build import kernels
from diffusion_lfm.engine.backends.native.builder import Builder
from diffusion_lfm.engine.backends.native.packer import Packer
from diffusion_lfm.engine.disk_cache import Entry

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
