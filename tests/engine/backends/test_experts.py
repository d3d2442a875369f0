import pytest
import torch
from diffusion_lfm.engine.backends import experts
from diffusion_lfm.engine.backends.ops import Ops
from diffusion_lfm.engine.model.description import describe_layers
from helpers import DEVICE, tiny_backbone
from torch.utils._python_dispatch import TorchDispatchMode


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize("rows", [1, 5, 70])
@torch.no_grad()
def test_every_product_equals_transformers_loop_in_calls_that_do_not_grow(grouped, rows, monkeypatch):
    if not grouped or DEVICE.type in ("cpu", "cuda"):
        monkeypatch.setattr(experts, "can_group", lambda *args: grouped)
    calls = []
    for count in (16, 24):
        backbone = tiny_backbone("lfm2_moe", num_experts=count, routed_scaling_factor=1.5).to(DEVICE)
        backbone.set_experts_implementation("eager")
        layer, x = backbone.model.layers[2], torch.randn(rows, 32, device=DEVICE)
        layer.feed_forward.expert_bias.uniform_(-0.2, 0.2)
        mix = experts.mixture(
            describe_layers(backbone.model.layers, backbone.config)[2].feed_forward, Ops(DEVICE, torch.float32)
        )
        with Counting() as counting:
            found = mix(x)
        calls.append(counting.calls)
        torch.testing.assert_close(found, layer.feed_forward(layer.ffn_norm(x)[None])[0], atol=1e-5, rtol=1e-4)
    assert calls[0] == calls[1]
