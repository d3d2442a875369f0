"""SmolLM3 runs in the native engine, and gives transformers' tokens."""

import pytest
import torch
from diffusion_lfm.engine.hub.loading import Source
from diffusion_lfm.tools.training.recipe import Recipe
from diffusion_lfm.tools.training.run import train
from helpers import DEVICE, PATHS, PROMPT, backbone_tokens, load, new_tokens, run, save_backbone, tiny_backbone, wrap

# The published config's settings that differ from the class's defaults, in its spelling.
PUBLISHED = {"no_rope_layers": [1, 1, 1, 0], "rope_theta": 500.0, "rope_scaling": None, "use_cache": False}
VARIANTS = {
    "published": {},
    "first and third": {"no_rope_layers": [0, 1, 0, 1], "attention_bias": True},
    "by interval": {"no_rope_layers": None, "no_rope_layer_interval": 1},
    "sliding": {"use_sliding_window": True, "sliding_window": 5},
    "yarn": {"rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}},
}


def smollm3(**changes):
    return tiny_backbone("smollm3", **PUBLISHED | changes)


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_the_tokens_are_those_of_transformers(changes):
    model = wrap(smollm3(**changes))
    expected = backbone_tokens(model)
    assert expected != backbone_tokens(wrap(smollm3(**changes | {"no_rope_layers": [1] * 4})))
    for path, options in PATHS.items():
        output = run(model, method="speculative", block_size=3, **options)
        assert output.sequences[0, len(PROMPT) :].tolist() == expected
        assert output.stats["path"] == path or DEVICE.type != "cpu"


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("precision", "tolerance"), [(torch.bfloat16, 0.01), (torch.float16, 0.01), ("int8", 0.1), ("int4", 0.6)]
)
def test_every_precision_runs_in_the_native_engine(precision, tolerance):
    exact = smollm3()(torch.tensor([PROMPT])).logits[0, -1]
    model = wrap(smollm3())
    model = model.quantize(precision) if isinstance(precision, str) else model.to(precision)
    output = run(model, method="autoregressive", output_logits=True)
    assert output.stats["path"] == "compiled"
    assert (output.logits[0][0] - exact).norm() / exact.norm() < tolerance


@pytest.mark.slow
def test_an_adapter_that_reads_unrotated_keys_denoises_alike_on_every_path(tmp_path):
    base = save_backbone(smollm3(no_rope_layers=[0, 1, 0, 0]), tmp_path / "base")
    recipe = Recipe(write_prompts=8, max_new_tokens=16, steps=10, batch_tokens=192, learning_rate=0.01)
    train(Source.at(base, None, {}), tmp_path / "adapter", recipe, [], device_map=DEVICE)
    model = load(tmp_path / "adapter")
    answers = [new_tokens(model, method="steps", steps=2, block_size=6, **options) for options in PATHS.values()]
    assert answers[0] == answers[1] == answers[2]
    assert new_tokens(model, pacing=False) == backbone_tokens(model)


def test_too_few_entries_in_no_rope_layers_are_refused():
    backbone = smollm3()
    backbone.config.no_rope_layers = [1, 0]
    with pytest.raises(ValueError, match="no_rope_layers has no entry for layer 2"):
        wrap(backbone)
