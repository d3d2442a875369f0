"""Images in the prefix, against the stock models' generate."""

import functools

import pytest
import torch
from diffusion_lfm.engine.hub.loading import Source
from diffusion_lfm.engine.model import vision
from diffusion_lfm.tools.training.recipe import Recipe
from diffusion_lfm.tools.training.run import train
from helpers import DEVICE, PATHS, Collector, default_path, load, rows_of, save_backbone
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText
from vision_models import FAMILIES, IMAGE, inputs, prompt, tiny_vision_backbone

pytestmark = [pytest.mark.filterwarnings("ignore:The structured result was cut"), pytest.mark.slow]
NEW = 16


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        base = save_backbone(tiny_vision_backbone(kind), folder / "base")
        recipe = Recipe(write_prompts=8, max_new_tokens=16, steps=10, batch_tokens=192, learning_rate=0.01)
        train(Source.at(base, None, {}), folder / "adapter", recipe, [], device_map=DEVICE)
        return folder

    return make


@pytest.fixture(scope="session", params=FAMILIES)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def seeing(kind, vision_folder):
    return load(vision_folder(kind) / "adapter")


@pytest.fixture(scope="session")
def stock(kind, vision_folder):
    return AutoModelForImageTextToText.from_pretrained(vision_folder(kind) / "base", dtype=torch.float32)


def expected(stock, given, **options):
    output = stock.generate(**given, max_new_tokens=NEW, do_sample=False, **options)
    return output[0, given["input_ids"].shape[1] :].tolist()


def answer(model, given, **options):
    return model.generate(**given, **{"max_new_tokens": NEW, "return_dict_in_generate": True} | options)


def tokens(model, given, **options):
    return rows_of(answer(model, given, **options), given)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("options", [{"method": "autoregressive"}, {"method": "speculative", "pacing": False}])
def test_tokens_are_the_stock_models(kind, seeing, stock, path, options):
    given = inputs(kind, [1, 2])
    output = answer(seeing, given, **PATHS[path], **options)
    assert output.stats["path"] == path
    assert rows_of(output, given) == [expected(stock, given)]
    assert output.sequences[:, : given["input_ids"].shape[1]].tolist() == given["input_ids"].tolist()
    assert bool(output.stats["drafted"]) == ("pacing" in options)


@given(rows=st.lists(st.lists(st.integers(0, 5), max_size=3), min_size=1, max_size=3))
def test_rows_with_any_number_of_images_equal_the_stock_models_single_answers(kind, seeing, stock, rows):
    assert tokens(seeing, inputs(kind, *rows)) == [expected(stock, inputs(kind, row)) for row in rows]


def test_penalties_are_the_stock_models(kind, seeing, stock):
    given, options = inputs(kind, [1]), {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    assert tokens(seeing, given, **options) == [expected(stock, given, **options)]


@pytest.mark.parametrize("options", [{"method": "steps", "steps": 3}, {"method": "threshold", "threshold": 0.2}])
def test_approximate_methods_agree_with_their_reference(kind, seeing, options):
    given = inputs(kind, [1], [])
    assert tokens(seeing, given, block_size=6, **options) == tokens(
        seeing, given, block_size=6, use_cache=False, **options
    )


def test_an_image_is_read_once_and_known_by_its_content(kind, vision_folder, stock):
    model, runs = load(vision_folder(kind) / "adapter"), []
    inner = model.backbone.model
    (getattr(inner, "vision_tower", None) or inner.vision_model).register_forward_hook(lambda *_: runs.append(1))
    first = answer(model, inputs(kind, [1]))
    assert (len(runs), first.stats["tower_runs"]) == (1, 1)

    again = inputs(kind, [1], question=(50, 60))
    second = answer(model, again, past_key_values=first.past_key_values)
    assert (len(runs), second.stats["tower_runs"]) == (1, 0)
    assert rows_of(second, again) == [expected(stock, again)]
    assert second.stats["prefill_tokens"] <= 3  # the question, and for convolutions the token after the image

    chat = inputs(kind, [1], question=[334, 240, 358, *rows_of(first, inputs(kind, [1]))[0], 50, 60])
    third = answer(model, chat, past_key_values=first.past_key_values)
    assert third.stats["prefill_tokens"] <= 3
    assert rows_of(third, chat) == [expected(stock, chat)]

    other = inputs(kind, [4])
    assert other["input_ids"].equal(inputs(kind, [1])["input_ids"])
    assert tokens(model, other, past_key_values=first.past_key_values) == [expected(stock, other)]
    assert expected(stock, other) != expected(stock, inputs(kind, [1]))


def test_the_memo_drops_the_longest_unused_image(vision_folder, monkeypatch):
    model = load(vision_folder("idefics3") / "adapter")
    monkeypatch.setattr(vision, "MEMO_BYTES", 2 * 4 * 32 * 4)  # two images
    runs = [
        answer(model, inputs("idefics3", [seed]), max_new_tokens=1).stats["tower_runs"] for seed in (1, 2, 1, 3, 1, 2)
    ]
    assert runs == [1, 1, 0, 1, 0, 1]


def test_an_image_is_remembered_only_within_its_scope():
    reader = vision.Vision(tiny_vision_backbone("idefics3"))
    given = inputs("idefics3", [1])
    images = {name: given[name] for name in ("pixel_values", "pixel_attention_mask")}
    results = [reader.read(given["input_ids"].tolist(), images, scope) for scope in ("a", "b", None, "a", "b")]
    assert [result.tower_runs for result in results] == [1, 1, 1, 0, 0]
    assert all(result.tokens == results[0].tokens for result in results)


def test_a_changed_encoder_is_asked_again(vision_folder):
    model, given = load(vision_folder("idefics3") / "adapter"), inputs("idefics3", [1])
    before = tokens(model, given)
    with torch.no_grad():
        next(model.backbone.model.connector.parameters()).neg_()
    assert before != tokens(model, given) == [expected(model.backbone.cpu(), given)]


@pytest.mark.cpu
def test_a_bf16_backbone_gives_the_fp32_tokens(kind, vision_folder, stock):
    model, given = load(vision_folder(kind) / "adapter", dtype=torch.bfloat16), inputs(kind, [1, 2])
    logits = answer(model, given, output_logits=True).logits[0]
    torch.testing.assert_close(logits, stock(**given).logits[:, -1], atol=1e-4, rtol=0)
    assert {weight.dtype for weight in model.backbone.parameters()} == {torch.bfloat16}


@pytest.mark.cpu
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.15), ("int4", 0.8)])
def test_quantised(kind, vision_folder, seeing, stock, precision, tolerance):
    model, given = load(vision_folder(kind) / "adapter", quantize=precision), inputs(kind, [1, 2])
    output, exact = answer(model, given, output_logits=True), stock(**given).logits[:, -1]
    assert output.stats["path"] == default_path()
    assert 0 < (output.logits[0] - exact).norm() / exact.norm() < tolerance
    assert (output.logits[0] - model(**given).logits[:, -1]).norm() / exact.norm() < 0.1
    assert tokens(model, given, pacing=False) == tokens(model, given, method="autoregressive")
    assert tokens(model, given) == tokens(seeing.quantize(precision), given)


def test_structure_selection_and_streaming_see_the_image(kind, seeing, stock):
    """The oracle is the same call on the embeddings that the stock model gives its first layer."""
    given = inputs(kind, [1])
    embedded = {
        "input_ids": given["input_ids"],
        "inputs_embeds": stock(**given, output_hidden_states=True).hidden_states[0],
    }
    schema = {"properties": {"go": {"type": "boolean"}, "speed": {"enum": [1, 2, 3]}}, "required": ["go", "speed"]}
    schema |= {"type": "object", "additionalProperties": False}
    for options in (
        {"json_schema": schema, "max_new_tokens": 40},
        {"scaffold": ["It is ", 4, "."]},
        {"best_of": 3, "temperature": 0.8, "seed": 1},
    ):
        streamer = Collector()
        assert tokens(seeing, given, streamer=streamer, **options) == tokens(seeing, embedded, **options)
        assert [streamer.tokens] == tokens(seeing, given, **options)
    options = {"json_schema": schema, "fork_at": "speed", "seed": 1, "max_new_tokens": 40}
    plan = seeing.rollouts(**given, **options)
    assert plan.candidates == seeing.rollouts(**embedded, **options).candidates
    assert plan.merged.keys() == {"go", "speed"}


def test_images_that_miss_their_placeholders_are_refused(kind, seeing):
    one, two = inputs(kind, [1]), inputs(kind, [1, 4])
    text = {name: one[name] for name in ("input_ids", "attention_mask")}
    straddling = inputs(kind, [1], [4])
    straddling["input_ids"][0, 2], straddling["input_ids"][1, 1] = 5, IMAGE
    for wrong in (text, two | text, one | {"input_ids": two["input_ids"], "attention_mask": None}, straddling):
        with pytest.raises(ValueError, match="don't match their placeholders"):
            answer(seeing, wrong)
    with pytest.raises(ValueError, match="are not as"):
        answer(seeing, one | {"pixel_values": one["pixel_values"].flatten()[:5]})
    with pytest.raises(ValueError, match="not finite"):
        answer(seeing, one | {"pixel_values": one["pixel_values"] * torch.nan})
    with pytest.raises(ValueError, match="no inputs_embeds"):
        answer(seeing, one | {"inputs_embeds": torch.zeros(1, len(prompt(kind, [1])), 32)})


def test_an_image_in_the_wrong_row_is_refused(vision_folder):
    given = inputs("idefics3", [1], [])
    with pytest.raises(ValueError, match="don't match their placeholders"):
        answer(load(vision_folder("idefics3") / "adapter"), given | {"pixel_values": given["pixel_values"].flip(0)})


def test_a_text_backbone_refuses_images(lfm):
    with pytest.raises(ValueError, match="reads no images"):
        lfm.generate([[1, 2]], pixel_values=torch.ones(1, 1, 3, 16, 16))
