"""`image_url` parts."""

import base64
import copy
import io
import re
from unittest import mock

import pytest
from clients import CLIENTS, Anthropic, Question
from helpers import ROOT, load
from PIL import Image
from servers import openai, serve
from vision_models import asking, picture, stock_text


@pytest.fixture(scope="module")
def served(smol, smol_stock):
    with pytest.warns(UserWarning, match="not trained for"):
        model = load(ROOT, base_model=smol)
    with serve(model) as running:
        yield running


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


def sent(image, cut=None):
    image.save(file := io.BytesIO(), "PNG")
    return linked("data:image/png;base64," + base64.b64encode(file.getvalue()[:cut]).decode())


def turn(*parts, role="user"):
    return [
        {"role": role, "content": [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]}
    ]


def test_answers_are_the_stock_models_and_a_prefix_is_known_by_its_image(served, smol_stock):
    cached = []
    look = "Look well. " * 10  # Inside a message, reuse ends at a multiple of 64 tokens.
    for parts in ([1, look + "What?"], [2, look + "What?"], [1, look + "Where?"], ["This", 1, "or", 2], ["No image"]):
        reply = served.chat(turn(*(sent(picture(one)) if isinstance(one, int) else one for one in parts)), max_tokens=8)
        chat = asking(*(picture(one) if isinstance(one, int) else one for one in parts))
        assert reply.choices[0].message.content == stock_text(*smol_stock, chat)
        cached.append(reply.usage.prompt_tokens_details.cached_tokens)
    assert cached[2] >= cached[1] + 4  # the image's tokens are shared only with the same image


@pytest.mark.parametrize("kind", CLIENTS)
def test_every_protocol_takes_an_image(served, smol_stock, kind):
    picture(1).save(file := io.BytesIO(), "PNG")
    answer = kind(served).ask(Question("What?", image=file.getvalue(), max_tokens=8))
    assert answer.content == stock_text(*smol_stock, asking(picture(1), "What?"))


def test_an_image_in_a_tools_result_reaches_the_model(served):
    data = sent(picture(1))["image_url"]["url"].partition(",")[2]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    history = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}]},
    ]
    with served.recording() as sequences:
        Anthropic(served).ask(Question(history=history, max_tokens=1))
        served.chat(turn(sent(picture(1))), max_tokens=1)
    assert sequences[0].embeddings.keys() == sequences[1].embeddings.keys() != set()


def test_a_question_about_the_image_tag_is_text(served, smol_stock):
    tokenizer = smol_stock[1].tokenizer
    for parts in ([], [sent(picture(1))]):
        plain = served.prompt_of(turn(*parts, "What is it?"))
        prompt = served.prompt_of(turn(*parts, "What is <image>?"))
        assert sum(token < 0 for token in prompt) == sum(token < 0 for token in plain)
        assert tokenizer.convert_tokens_to_ids("<image>") not in prompt
        assert "What is <image>?" in tokenizer.decode([token for token in prompt if token >= 0])


def test_a_template_that_reads_only_parts_gets_every_text(served, smol_stock):
    tokenizer = copy.deepcopy(smol_stock[1].tokenizer)
    tokenizer.chat_template = re.sub(r"\(\[\{.*?\) %\}", "turn['content'] %}", tokenizer.chat_template)
    assert "is string" not in tokenizer.chat_template
    system = [{"role": "system", "content": "Be brief."}]
    with serve(served.server.preparer.model.model, tokenizer) as strict:
        for messages in (turn("What?"), turn(sent(picture(1)), "What?"), [{"role": "user", "content": "What?"}]):
            prompt = strict.prompt_of(system + messages)
            text = tokenizer.decode([token for token in prompt if token >= 0])
            assert "system: Be brief." in text and "What?" in text
            assert prompt == served.prompt_of(system + messages)


def test_an_image_is_neither_cached_nor_remembered_across_scopes(served):
    encoder = served.server.preparer.model.vision()
    runs = []

    def read(*arguments, read=encoder.read):
        encoded = read(*arguments)
        runs.append(encoded.tower_runs)
        return encoded

    with mock.patch.object(encoder, "read", read):
        replies = [served.chat(turn(sent(picture(7)), "What?"), user=user) for user in ("ann", "bob", "ann")]
    assert [bool(reply.usage.prompt_tokens_details.cached_tokens) for reply in replies] == [False, False, True]
    assert runs[0] == runs[1] > runs[2] == 0


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (turn(linked("cat.png")), "not fetched"),
        (turn(linked("data:image/png;base64,A")), "base64"),
        (turn(sent(picture(1), cut=80)), "Image 1 is cut short"),
        (turn(*[sent(picture(1))] * 9), "limit is 8"),
        (turn(*[sent(Image.new("1", (6000, 6000)))] * 2), "together are over"),
        (turn(sent(picture(1)), role="system"), "Only a user"),
        (turn({"type": "image_url", "image_url": 7}), "only text and image_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(served, messages, message):
    with pytest.raises(openai.BadRequestError, match=message):
        served.chat(messages)


def test_a_small_file_of_many_pixels_counts_against_the_memory_before_it_is_decoded(served):
    with (
        mock.patch.object(served.server.memory, "budget", 32 << 20),
        mock.patch("diffusion_lfm.tools.serve.pictures.read_image") as read_image,
        pytest.raises(openai.BadRequestError, match="--requests-mib"),
    ):
        served.chat(turn(sent(Image.new("1", (2000, 2000)))))
    read_image.assert_not_called()


def test_a_text_backbone_refuses_an_image(lfm):
    with serve(lfm) as served, pytest.raises(openai.BadRequestError, match="reads no images"):
        served.chat(turn(sent(picture(1))))
