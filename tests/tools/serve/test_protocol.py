"""The endpoints, through the real openai client, against the backbone's own generate."""

import json
import re

import pydantic
import pytest
import torch
from diffusion_lfm.tools.serve.reader import Reader
from helpers import EOS, PROMPT, backbone_tokens, on_device, run
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import CHAT, ENDLESS, backbone_text, chat_ids, openai, serve, text_of
from transformers import GenerationConfig

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


@pytest.fixture(scope="module")
def served(shared_model):
    with serve(shared_model("lfm2"), max_new_tokens=200, max_context=400, max_body_kib=200) as served:
        yield served


def streamed(chunks, index=0):
    return "".join(one.delta.content or "" for chunk in chunks for one in chunk.choices if one.index == index)


def test_a_chat_is_the_backbones(served, lfm, tok):
    expected, answer = backbone_text(lfm, tok, chat_ids(tok)), served.chat()
    (choice,), used = answer.choices, answer.usage
    assert (choice.message.content, choice.finish_reason) == (expected, "length")
    assert answer.model == "base"  # the folder, without the path that leads to it
    assert (used.prompt_tokens, used.completion_tokens, used.total_tokens) == (n := len(chat_ids(tok)), 12, n + 12)
    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True})
    assert streamed(chunks) == expected and len({chunk.id for chunk in chunks}) == 1 < len(chunks)
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    header = tok.encode("<|im_start|>assistant\n", add_special_tokens=False)
    assert not last.choices and last.usage.prompt_tokens_details.cached_tokens == n - len(header)
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    assert served.chat(parts, max_tokens=None, max_completion_tokens=12).choices[0].message.content == expected


def test_completions_take_text_and_ids(served, lfm, tok):
    prompts = [tok.encode("One, two"), PROMPT]
    expected = [backbone_text(lfm, tok, prompt, 16) for prompt in prompts]
    assert [served.complete(prompt).choices[0].text for prompt in ("One, two", PROMPT)] == expected
    answer = served.complete(prompts, n=2, temperature=0)
    assert [choice.text for choice in answer.choices] == [text for text in expected for _ in range(2)]
    assert answer.usage.prompt_tokens == sum(map(len, prompts))
    # The package's type for this chunk lacks the null finish_reason that OpenAI itself sends.
    lines = served.http.post("/v1/completions", json={"prompt": PROMPT, "stream": True}).text.split("\n\n")
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected[1] and lines[-2] == "data: [DONE]"
    assert openai.types.Completion.model_validate(chunks[-1]).choices[0].finish_reason == "length"


def test_seeded_samples_are_those_of_generate(served, lfm, tok):
    options, extra = {"temperature": 0.9, "top_p": 0.9, "seed": 5}, {"top_k": 20, "min_p": 0.05}
    local = run(lfm, chat_ids(tok), max_new_tokens=12, num_return_sequences=3, **options, **extra)
    expected = [text_of(tok, row[len(chat_ids(tok)) :]) for row in local.sequences]
    assert [one.message.content for one in served.chat(n=3, **options, extra_body=extra).choices] == expected
    chunks = list(served.chat(n=3, stream=True, **options, extra_body=extra))
    assert [streamed(chunks, i) for i in range(3)] == expected and len(set(expected)) == 3
    assert len({served.chat(temperature=2, **ENDLESS).choices[0].message.content for _ in range(2)}) == 2


def test_without_sampling_options_the_backbones_generation_config_applies(served, lfm, tok, monkeypatch):
    recommended = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2}
    greedy = backbone_text(lfm, tok, chat_ids(tok))
    sampled = run(lfm, chat_ids(tok), max_new_tokens=12, seed=5, **recommended).sequences[0, len(chat_ids(tok)) :]
    monkeypatch.setattr(lfm.backbone, "generation_config", GenerationConfig(do_sample=True, **recommended))
    assert served.chat(seed=5).choices[0].message.content == text_of(tok, sampled) != greedy
    assert served.chat(temperature=0).choices[0].message.content == greedy
    assert text_of(tok, run(lfm, chat_ids(tok), max_new_tokens=12).sequences[0, len(chat_ids(tok)) :]) == greedy


def test_biases_and_penalties_follow_openais_formula(served, lfm, tok):
    def formula(ids, scores):
        for token in set(answer := ids[0, len(PROMPT) :].tolist()):
            scores[0, token] -= 0.7 * answer.count(token) + 1.1
        scores[0, 40] += 6
        return scores

    options = {"frequency_penalty": 0.7, "presence_penalty": 1.1, "logit_bias": {"40": 6}, "max_tokens": 30}
    text = served.complete(PROMPT, **options).choices[0].text
    assert text == backbone_text(lfm, tok, PROMPT, 30, logits_processor=[formula])
    for name in ("frequency_penalty", "presence_penalty", "logit_bias"):
        assert served.complete(PROMPT, **options | {name: None}).choices[0].text != text
    assert served.chat(logit_bias={str(EOS): 100}).choices[0].finish_reason == "stop"


def test_logprobs_are_the_backbones(served, lfm, tok):
    prompt = chat_ids(tok)
    tokens = backbone_tokens(lfm, prompt, max_new_tokens=12)
    table = lfm(on_device([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    choice = served.chat(logprobs=True, top_logprobs=3).choices[0]
    top = [[other.logprob for other in one.top_logprobs] for one in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(top), table.topk(3).values.cpu(), atol=1e-4, rtol=0)
    assert (
        b"".join(bytes(one.bytes) for one in choice.logprobs.content).decode(errors="replace") == choice.message.content
    )
    chunks = served.chat(logprobs=True, stream=True)
    best = pytest.approx([row[0] for row in top], abs=1e-4)
    assert [one.logprob for chunk in chunks for one in chunk.choices[0].logprobs.content] == best
    assert served.complete(prompt, max_tokens=12, logprobs=1).choices[0].logprobs.token_logprobs == best


def test_a_large_body_arrives_whole(served):
    choices = served.chat(n=2, max_tokens=40, logprobs=True, top_logprobs=20, **ENDLESS).choices
    assert [len(choice.logprobs.content) for choice in choices] == [40, 40]


def test_a_stop_string_is_left_out(served):
    with served.saying("héllo wörld, and so on"):
        answer = served.chat(stop=["never", "o wö"], max_tokens=40)
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("héll", "stop")
        assert answer.usage.completion_tokens < 10
        assert streamed(served.chat(stop="o wö", stream=True, max_tokens=40)) == "héll"
        assert streamed(served.chat(stop="on and", stream=True, max_tokens=40)) == "héllo wörld, and so on"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "ab"),
        ("b<|im_start|>", "a"),
        ("<|im_start|>c", "ab"),
        ("ab<|im_start|>cd<|endoftext|><|pad|>e", ""),
        ("b<|im", "a"),
        ("start|>c", "ab"),
        ("|><|", "abcd"),
        ("f<|im_end|>", "abcde"),
        ("bc", "a"),  # The content holds it, since the special token is not shown.
        ("<|im_start|>x", "abcdef"),
        ("<|im_end|>", "abcdef"),
    ],
)
def test_a_stop_string_may_name_special_tokens(served, tok, stop, expected):
    tokens = tok.encode("ab<|im_start|>cd<|endoftext|><|pad|>ef", add_special_tokens=False)
    with served.picking(chat_ids(tok), tokens):
        choice = served.chat(stop=stop).choices[0]
        assert (choice.message.content, choice.finish_reason) == (expected, "stop")
        assert streamed(served.chat(stop=stop, stream=True)) == expected
        assert served.complete(chat_ids(tok), stop=stop).choices[0].text == expected


def test_a_special_stop_fires_as_the_first_token_and_the_eos_leaves_json_whole(served, tok):
    answer = served.chat(stop="<|im_start|>", logit_bias={str(tok.convert_tokens_to_ids("<|im_start|>")): 100})
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)
    choice = served.chat(stop="<|im_end|>", response_format=schema_format({"const": 7})).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("7", "stop")


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["a", "b", "<x>"])), st.lists(st.text("ab<x>", min_size=1, max_size=5), max_size=2))
def test_the_content_ends_at_the_first_stop_string_in_the_shown_or_the_spelt_text(tokens, stops):
    reader = Reader(stops)
    released = [reader.feed_hidden(token) if token == "<x>" else reader.feed(token.encode()) for token in tokens]
    content = "".join(part.content for part in [*released, reader.feed(b"", last=True)])

    contents_before_a_stop = []
    for count in range(len(tokens) + 1):
        spelt = "".join(tokens[:count])
        for text in (spelt, spelt.replace("<x>", "")):
            contents_before_a_stop += [re.sub("[<x>]", "", text.split(stop)[0]) for stop in stops if stop in text]
        if contents_before_a_stop:
            break
    assert content == min(contents_before_a_stop, key=len, default=spelt.replace("<x>", ""))
    assert reader.stopped == bool(contents_before_a_stop)


def test_every_token_is_spelt_as_the_tokenizer_decodes_it(served, tok):
    spelt = [text.decode(errors="replace") for text in served.server.preparer.spelling.bytes]
    assert spelt == [text_of(tok, [token]) for token in range(len(tok))]


def test_a_raw_prompt_keeps_its_special_tokens_and_gets_one_bos(served, tok):
    turn = "<|im_start|>user\nHi<|im_end|>"
    ids = tok.encode(turn, add_special_tokens=False)
    bos = tok.bos_token
    with served.recording() as sequences:
        served.complete([turn, bos + turn, bos + bos + turn, turn + bos, bos, ""], max_tokens=1)
        served.complete(ids, max_tokens=1)
    assert ids[0] == tok.convert_tokens_to_ids("<|im_start|>") and ids[-1] == EOS
    expected = [[1, *ids], [1, *ids], [1, 1, *ids], [1, *ids, 1], [1], [1], ids]
    assert [sequence.prompt for sequence in sequences] == expected


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a", "b", " ", "é", "<think>", "</think>", "<", "</"])), st.integers(1, 5))
def test_text_is_split_alike_however_it_arrives(parts, size):
    text, reader, reasoning = "".join(parts), Reader(["ab", "é<"], thinking=None), ""
    data = text.encode()
    found = [reader.feed(data[at : at + size]) for at in range(0, len(data), size)] + [reader.feed(b"", last=True)]
    if text.lstrip().startswith("<think>"):
        reasoning, _, text = (part.lstrip() for part in text.lstrip().removeprefix("<think>").partition("</think>"))
    assert ["".join(column) for column in zip(*found, strict=True)] == [reasoning, text.split("ab")[0].split("é<")[0]]


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    pet: bool


def test_response_formats(served, lfm, tok):
    asked = {"model": "any", "messages": CHAT, "max_tokens": 60, "logprobs": True}
    choice = served.client.chat.completions.parse(**asked, response_format=Person).choices[0]
    schema = Person.model_json_schema() | {"additionalProperties": False}
    local = run(lfm, chat_ids(tok), json_schema=schema, max_new_tokens=60).sequences[0, len(chat_ids(tok)) :]
    assert choice.message.parsed == Person.model_validate_json(text_of(tok, local))
    assert len(choice.logprobs.content) == len(local) - 1
    steered = served.chat(response_format={"type": "json_object"}, **ENDLESS).choices[0]
    assert isinstance(json.loads(steered.message.content), dict) and steered.finish_reason == "length"
    fixed = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "ab"}}}
    assert served.chat(response_format=fixed).choices[0].message.content == '"ab"'
    assert served.chat(response_format=fixed, stop="b").choices[0].finish_reason == "length"


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_is_enforced_wherever_it_is_put(served, kind):
    schema = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
    for place in ({"schema": schema}, {"json_schema": {"name": "x", "strict": True, "schema": schema}}):
        form = {"type": kind, **place}
        assert served.chat(response_format=form).choices[0].message.content == '{"a": 7}'
        assert served.complete("x", extra_body={"response_format": form}).choices[0].text == '{"a": 7}'


def test_fields_that_change_nothing_pass_inside_messages_and_tools(served):
    reply = {"role": "assistant", "content": "Hi"}
    echoed = reply | {"refusal": None, "audio": None, "function_call": None, "annotations": [], "images": []}
    tool = function(strict=True) | {"cache_control": {"type": "ephemeral"}}
    assert served.prompt_of([echoed], tools=[tool]) == served.prompt_of([reply], tools=[function()])


def test_an_answer_that_fails_the_second_check_is_an_error(served):
    form = {"type": "json_schema", "json_schema": {"schema": {"oneOf": [{"type": "integer"}, {"enum": [7, "a"]}]}}}
    with served.saying("7"):
        with pytest.raises(openai.UnprocessableEntityError):
            served.chat(response_format=form)
        with pytest.raises(openai.APIError, match="no grammar can enforce"):
            list(served.chat(response_format=form, stream=True))


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def function(name="f", **more):
    return {"type": "function", "function": {"name": name, **more}}


REFUSED = {
    "messages": [
        [],
        [{"role": "robot", "content": "x"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}],
        [{"role": "user", "content": "x " * 500}],
        [{"role": "user", "tool_calls": [function(arguments="{}")]}],
        [{"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}],
        [{"role": "assistant", "audio": {"id": "a"}}],
        [{"role": "user", "content": "What is it?", "images": ["AAAA"]}],
        [{"role": "user", "content": [{"type": "image_url", "text": "This", "image_url": {"url": "data:;base64,"}}]}],
    ],
    "max_tokens": [0, -2, "9"],
    "n": [0, 129],
    "temperature": [-1, "hot"],
    "top_logprobs": [21, 2],
    "stop": [[""], ["a"] * 17, 7],
    "logit_bias": [{"384": 1}, {"x": 1}, {"5": 101}],
    "response_format": [
        {"type": "yaml"},
        {"type": "json_schema"},
        {"type": "text", "schema": {"const": 1}},
        {"type": "json_object", "regex": "a"},
        {"type": "json_object", "properties": {"a": {}}},
        {"type": "json_schema", "json_schema": {"schema": {}, "required": ["a"]}},
        schema_format({"const": 1}) | {"schema": {"const": 2}},
        schema_format({"type": "text"}),
        schema_format({"$ref": "other.json"}),
        schema_format({"description": "x" * 140_000}),
    ],
    "tools": [
        [function('a"b')],
        [function(), function()],
        [function(input_schema={"properties": {"a": {}}})],
        [function() | {"parameters": {"properties": {"a": {}}}}],
        [function(parameters={"type": "array"}, strict=True)],
        [function(parameters={"properties": 3, "required": [[]]}, strict=True)],
        [function(parameters={"properties": {}, "required": [[]]}, strict=True)],
        [{"type": "custom", "custom": {"name": "f"}}],
    ],
    "tool_choice": ["required", function(), "some"],
    "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, {"tokenize": True}],
    "stream_options": [{"include_usage": "yes"}],
    "reasoning_effort": ["some"],
    "continue_final_message": [True],
    "add_generation_prompt": [False],
    "web_search_options": [{}],
    "functions": [[]],
    "temprature": [1],
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_named_before_a_stream_starts(served, name):
    for value in REFUSED[name]:
        with pytest.raises(openai.BadRequestError, match=name) as caught:
            served.chat(stream=True, extra_body={name: value})
        assert openai.types.ErrorObject.model_validate(caught.value.body).param == name


def test_other_bad_requests(served):
    for name, value in (("prompt", []), ("prompt", [384]), ("prompt", [[2**70]]), ("max_tokens", 0), ("best_of", 2)):
        with pytest.raises(openai.BadRequestError, match=name):
            served.complete("x", extra_body={name: value})
    with pytest.raises(openai.BadRequestError, match="200 answers"):
        served.complete(["a", "b"], n=100)
    with pytest.raises(openai.BadRequestError, match="420,000 values"):
        served.chat(n=100, max_tokens=200, logprobs=True, top_logprobs=20)
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 5000, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'):
        assert served.http.post("/v1/completions", content=body).status_code == 400
    for body in (b" " * 300_000, iter([b" " * 150_000] * 2)):  # with a length, and without
        assert served.http.post("/v1/completions", content=body).status_code == 413
    with pytest.raises(openai.NotFoundError, match="serving"):
        served.client.embeddings.create(model="any", input="x")


def test_models_and_the_api_key(lfm):
    with serve(lfm, key="sesame") as served:
        (card,) = served.client.models.list()
        assert card.id == "base" == served.client.models.retrieve("a/b").id
        assert card.context_length == lfm.limits.context
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="sesam").completions.create(model="any", prompt="x")
        statuses = [served.http.get(path).status_code for path in ("/v1/models", "/health", "/metrics")]
        assert statuses == [401, 200, 200] and served.metric("requests_total", status="401") == 2
