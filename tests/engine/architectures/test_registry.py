"""Each architecture's file describes transformers' model, and a model without a file still runs."""

import pytest
from diffusion_lfm.engine.architectures.base import ARCHITECTURES as REGISTERED
from diffusion_lfm.engine.model.backbone import Backbone
from diffusion_lfm.engine.model.description import obstacle
from helpers import PROMPT, backbone_tokens, default_path, run, tiny_backbone, wrap
from transformers import CONFIG_MAPPING

SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
# Settings that published configs have, and that the classes' defaults lack.
PUBLISHED = {
    "mistral": {"sliding_window": 5, "head_dim": 16},
    "qwen2": SLIDING,
    "qwen3": SLIDING | {"head_dim": 16},
    "lfm2": {
        "layer_types": None,
        "full_attn_idxs": [1, 3],
        "block_ff_dim": 96,
        "block_multiple_of": 16,
        "block_auto_adjust_ff_dim": True,
    },
    "lfm2_moe": {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
}


def path_that_gives_the_stock_tokens(backbone):
    model = wrap(backbone)
    output = run(model, method="autoregressive")
    assert output.sequences[0, len(PROMPT) :].tolist() == backbone_tokens(model)
    return output.stats["path"]


@pytest.mark.parametrize("kind", [kind for kind in REGISTERED if kind in CONFIG_MAPPING])
def test_a_registered_architecture_takes_the_fast_path(kind):
    assert path_that_gives_the_stock_tokens(tiny_backbone(kind, **PUBLISHED.get(kind, {}))) == default_path()


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [("olmo2", {}, "the 'olmo2' architecture"), ("llama", {"hidden_act": "gelu"}, "the activation 'gelu'")],
)
def test_other_backbones_run_through_their_forward(kind, changes, reason):
    backbone = tiny_backbone(kind, **changes)
    assert reason in obstacle(Backbone(backbone))
    assert path_that_gives_the_stock_tokens(backbone) == "cached"


def test_a_known_model_type_with_other_modules_runs_through_its_forward():
    backbone = tiny_backbone("qwen3", head_dim=8)
    backbone.model.layers = tiny_backbone("llama").model.layers  # which have no norms over their heads
    assert "modules are not those of" in obstacle(Backbone(backbone))
    assert path_that_gives_the_stock_tokens(backbone) == "cached"


def test_an_encoder_is_refused():
    with pytest.raises(ValueError, match="is_causal=False"):
        wrap(tiny_backbone("lfm2", is_causal=False))
