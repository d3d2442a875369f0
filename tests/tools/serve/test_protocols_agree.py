"""One question gets one prompt and one answer in every protocol, through each protocol's real client."""

import json
import logging
from dataclasses import replace

import pytest
from clients import CLIENTS, REFUSALS, Answer, Anthropic, Chat, Ollama, Question, Responses, anthropic, ollama
from diffusion_lfm.tools.serve.access import Access
from helpers import EOS, run
from servers import CHAT, ENDLESS, backbone_text, chat_ids, openai, serve, text_of, tokenizer_with, until

TEMPLATE = """{% if tools %}<|im_start|>system
USE <tool_call> {{ tools|tojson }}<|im_end|>{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments|tojson }}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}{% endif %}"""
CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
CALLS = [("weather", {"city": "Zürich"}), ("weather", {"city": "Rome"})]
WRITTEN_CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    for name, arguments in CALLS
)
BODIES = {
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": CHAT},
    "/api/chat": {"messages": CHAT, "options": {"num_predict": 1}},
    "/api/generate": {"prompt": "Hi", "options": {"num_predict": 1}},
    "/api/show": {"model": "any"},
}

every_client = pytest.mark.parametrize("kind", CLIENTS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def served(shared_model):
    with serve(shared_model("lfm2"), max_new_tokens=30, max_context=200, max_body_kib=100) as served:
        yield served


@pytest.fixture(scope="module")
def agent(shared_model):
    """A server whose template knows tools and reasoning."""
    tokenizer = tokenizer_with(["<think>", "</think>", "<tool_call>", "</tool_call>"], TEMPLATE)
    with serve(shared_model("lfm2"), tokenizer) as served:
        yield served


def prompt_of(served, client, question):
    with served.recording() as sequences:
        client.ask(replace(question, max_tokens=1))
    return served.server.preparer.tokenizer.decode(sequences[0].prompt)


def message_of(response):
    """An error's message, which must stand where the route's protocol has it."""
    body = response.json()
    if response.url.path.startswith("/api/"):
        assert list(body) == ["error"]
        return body["error"]
    if response.url.path.startswith("/v1/messages"):
        kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
        assert (body["type"], body["error"]["type"]) == (
            "error",
            kinds.get(response.status_code, "invalid_request_error"),
        )
        return body["error"]["message"]
    return openai.types.ErrorObject.model_validate(body["error"]).message


@every_client
@whole_and_streamed
def test_the_answer_is_the_backbones(served, lfm, tok, kind, stream):
    prompt = chat_ids(tok, [{"role": "system", "content": "Be brief."}, *CHAT])
    name = "base"  # the backbone's folder
    question = Question(system="Be brief.", stream=stream)
    assert kind(served).ask(question) == Answer(backbone_text(lfm, tok, prompt), "", [], True, len(prompt), 12, name)
    sampling = {"temperature": 0.9, "top_p": 0.9, "top_k": 20, "seed": 5}
    sampled = run(lfm, prompt, max_new_tokens=12, repetition_penalty=1.3, **sampling).sequences[0, len(prompt) :]
    answer = kind(served).ask(replace(question, sampling=sampling | {"repeat_penalty": 1.3}))
    assert answer.content == text_of(tok, sampled)
    empty = kind(served).ask(replace(question, sampling={"logit_bias": {str(EOS): 100}}))
    assert (empty.content, empty.cut_short) == ("", False)


@every_client
@whole_and_streamed
def test_reasoning_text_and_calls_come_apart(agent, kind, stream):
    with agent.saying(f"<think>Two cities.</think>I look.{WRITTEN_CALLS}"):
        answer = kind(agent).ask(Question(tools={"weather": CITY}, max_tokens=200, stream=stream))
    assert (answer.reasoning, answer.content, answer.calls, answer.cut_short) == (
        "Two cities.",
        "I look.",
        CALLS,
        False,
    )


def test_an_answer_that_is_sent_back_with_results_makes_the_same_prompt(agent):
    question = Question(system="Be brief.", tools={"weather": CITY}, max_tokens=200)
    prompts = []
    for client in (kind(agent) for kind in CLIENTS):
        with agent.saying(f"<think>Two cities.</think>I look.{WRITTEN_CALLS}"):
            history = client.with_results(client.ask(question), "Sunny.")
        prompts.append(prompt_of(agent, client, replace(question, history=history)))
    assert len(set(prompts)) == 1
    assert "<think>Two cities.</think>I look.<tool_call>" in prompts[0] and prompts[0].count("Sunny.") == 2


@whole_and_streamed
def test_anthropics_tool_runner_works_with_its_defaults(agent, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tell the weather."""
        return f"Sunny in {city}."

    runner = Anthropic(agent).client.beta.messages.tool_runner(
        model="any", messages=CHAT, tools=[weather], max_tokens=200, max_iterations=2, stream=stream
    )
    with agent.saying(WRITTEN_CALLS), agent.recording() as sequences:
        runner.until_done()
    first, second = (agent.server.preparer.tokenizer.decode(sequence.prompt) for sequence in sequences)
    assert CHAT[0]["content"] in first and CHAT[0]["content"] in second and "Sunny in Rome." in second


@every_client
def test_a_schema_is_enforced(served, kind):
    schema = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
    assert kind(served).ask(Question(schema=schema, stream=True)).content == '{"a": 7}'
    name = {Chat: "response_format", Responses: "text.format", Anthropic: "output_config.format", Ollama: "format"}
    with pytest.raises(REFUSALS, match=rf"(?<![\w.]){name[kind]}: "):
        kind(served).ask(Question(schema={"$ref": "other.json"}))


@every_client
def test_thinking_is_turned_on_and_off(agent, kind):
    endings = [
        prompt_of(agent, kind(agent), Question(thinking=on)).split("assistant\n")[1] for on in (None, True, False)
    ]
    assert [ending.strip() for ending in endings] == ["", "<think>", "<think></think>"]


def test_a_chat_takes_each_providers_switch_for_thinking(agent):
    for is_on, kind in ((True, "enabled"), (False, "disabled")):
        expected = prompt_of(agent, Chat(agent), Question(thinking=is_on))
        for switch in ({"think": is_on}, {"enable_thinking": is_on}, {"thinking": {"type": kind}}):
            assert prompt_of(agent, Chat(agent), Question(sampling=switch)) == expected


def test_a_last_turn_by_the_assistant_is_continued(served, lfm, tok):
    begun = {"role": "assistant", "content": "It is"}
    expected = backbone_text(lfm, tok, chat_ids(tok) + tok.encode("It is", add_special_tokens=False))
    vllm = {"continue_final_message": True, "add_generation_prompt": False}
    assert Chat(served).ask(Question(history=[begun], sampling=vllm)).content == expected
    assert Chat(served).ask(Question(history=[begun | {"prefix": True}])).content == expected
    assert Chat(served).ask(Question(history=[begun])).content != expected
    for kind in (Anthropic, Ollama):
        assert kind(served).ask(Question(history=[begun])).content == expected
        assert kind(served).ask(Question(history=[begun | {"content": ""}])) == kind(served).ask(Question())


@every_client
def test_a_length_beyond_a_limit_means_as_many_as_fit(served, kind):
    for max_tokens in (-1, 31, 10**9):
        question = Question(max_tokens=max_tokens, sampling=ENDLESS, stream=True)
        assert kind(served).ask(question).completion_tokens == 30
    answer = kind(served).ask(Question("x " * 85, max_tokens=30, sampling=ENDLESS))
    assert answer.prompt_tokens + answer.completion_tokens == 200 and answer.cut_short


@every_client
def test_an_overflow_has_the_words_that_litellm_and_langchain_look_for(served, kind):
    with pytest.raises(REFUSALS, match=r"Input tokens exceed the configured limit.*prompt is too long") as caught:
        kind(served).ask(Question("x " * 200, stream=True))
    assert caught.value.status_code == 400


@every_client
def test_a_failure_in_mid_stream_is_raised_by_the_client(served, tok, kind):
    def broken(ids, scores):
        return 1 / 0 if ids.shape[1] == len(chat_ids(tok)) + 25 else scores

    with served.processing(broken), pytest.raises(REFUSALS, match="Its log has the cause"):
        kind(served).ask(Question(max_tokens=30, sampling=ENDLESS, stream=True))


@pytest.mark.parametrize("route", BODIES)
def test_limits_and_errors_hold_on_every_route(served, route):
    http = served.http
    assert http.post(route, json=BODIES[route]).status_code == 200
    refusals = {
        (400, "not valid JSON"): http.post(route, content=b"{"),
        (400, "--allow-host"): http.post(route, json=BODIES[route], headers={"Host": "evil.example"}),
        (403, "--allow-origin"): http.post(route, json=BODIES[route], headers={"Origin": "https://evil.example"}),
        (404, "serving.md"): http.post(f"{route}/more", json=BODIES[route]),
        (405, "serving.md"): http.get(route),
        (413, "100 KiB"): http.post(route, content=b" " * 200_000),
        (415, "Content-Type"): http.post(route, json=BODIES[route], headers={"Content-Type": "text/plain"}),
    }
    if route != "/api/show":
        refusals[400, "temprature"] = http.post(route, json=BODIES[route] | {"temprature": 1})
    for (status, words), response in refusals.items():
        assert response.status_code == status and words in message_of(response)


def test_keys_and_scopes_hold_in_every_protocol(lfm):
    with serve(lfm, access=Access(("one", "two"))) as served:
        for route, body in BODIES.items():
            response = served.http.post(route, json=body, headers={"x-api-key": "three"})
            assert response.status_code == 401 and "API key" in message_of(response)

        def reused(client, system, user=None):
            with served.recording() as sequences:
                client.ask(Question(system=system, user=user, max_tokens=1))
            return sequences[0].reused > 0

        for kind in CLIENTS:
            system = f"You speak {kind.__name__}."
            assert [reused(kind(served, key), system) for key in ("one", "two", "one")] == [False, False, True]
            if kind is not Ollama:
                client = kind(served, "one")
                assert [reused(client, system, user) for user in ("ann", "bob", "ann")] == [False, False, True]
                assert client.ask(Question(system=system)).cached_tokens > 0

        # Of two headers, only the one with a valid key makes the scope.
        with served.recording() as sequences:
            for key in ("one", "two"):
                headers = {"x-api-key": "unset", "Authorization": f"Bearer {key}"}
                served.http.post("/v1/messages", json=BODIES["/v1/messages"], headers=headers)
        assert len({sequence.scope for sequence in sequences}) == 2


@every_client
def test_each_request_gets_one_line_in_the_log_without_its_text(served, caplog, kind):
    caplog.set_level(logging.INFO, "diffusion_lfm.serve")
    answer = kind(served).ask(Question("My PIN is 48213.", user="48213"))
    until(lambda: any(f"{answer.prompt_tokens} prompt tokens" in message for message in caplog.messages))
    served.http.post(kind.route, json=BODIES[kind.route] | {"pin48213": 1})
    until(lambda: " 400 " in caplog.text)
    served.http.get("/48213")
    served.http.get("/health")
    answered, refused, lost = caplog.messages[-3:]
    assert answered.startswith(f"{kind.route} 200: ") and "12 new" in answered and "tokens/s" in answered
    assert (refused, lost) == (f"{kind.route} 400 unsupported_parameter", "(another path) 404")
    assert "48213" not in caplog.text


def test_every_list_of_models_describes_the_model(served, lfm):
    name = "base"  # the backbone's folder
    (card,) = served.client.models.list()
    assert (card.id, card.precision, card.context_length) == (name, "float32", 200)
    (card,) = Anthropic(served).client.models.list()
    assert (card.id, card.max_input_tokens, card.max_tokens) == (name, 200, 30)
    client = Ollama(served).client
    (listed,) = client.list().models
    (running,) = client.ps().models
    assert (listed.model, listed.details.quantization_level, running.context_length) == (name, "float32", 200)
    shown = client.show("any")
    assert shown.capabilities == ["completion", "tools"] and shown.modelinfo["lfm2.context_length"] == 200
    assert served.http.get("/api/version").json()["version"].count(".") == 2


def test_anthropics_count_is_the_prompts_length_even_beyond_the_context(served, agent):
    client = Anthropic(agent)
    question = Question(system="Be brief.", tools={"weather": CITY})
    with agent.recording() as sequences:
        count = client.client.messages.count_tokens(**client.prompt(question)).input_tokens
    assert not sequences and count == client.ask(question).prompt_tokens
    assert Anthropic(served).client.messages.count_tokens(**client.prompt(Question("x " * 300))).input_tokens > 300


@whole_and_streamed
def test_anthropic_is_told_why_an_answer_ended(agent, stream):
    def ending(text, **fields):
        with agent.saying(text):
            answer = Anthropic(agent).ask(Question(max_tokens=200, stream=stream, **fields))
        return answer.content, answer.original.stop_reason, answer.original.stop_sequence

    assert ending("One. Two.") == ("One. Two.", "end_turn", None)
    assert ending("One. Two.", sampling={"stop_sequences": ["x", ". T"]}) == ("One", "stop_sequence", ". T")
    assert ending(WRITTEN_CALLS, tools={"weather": CITY}) == ("", "tool_use", None)


def test_a_tool_choice_forces_a_call_in_every_protocol_that_has_one(agent):
    named = {"type": "function", "name": "clock"}
    nested = {"type": "function", "function": {"name": "clock"}}
    choices = [
        (Chat, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [nested]}}),
        (Responses, named),
        (Responses, {"type": "allowed_tools", "mode": "required", "tools": [named]}),
        (Anthropic, {"type": "tool", "name": "clock"}),
    ]
    tools = {"weather": CITY, "clock": {"type": "object", "properties": {}}}
    for kind, choice in choices:
        answer = kind(agent).ask(Question(tools=tools, max_tokens=60, sampling={"tool_choice": choice}))
        assert answer.calls[0] == ("clock", {})
    for choice, count in (({"type": "any"}, 2), ({"type": "any", "disable_parallel_tool_use": True}, 1)):
        with agent.saying(WRITTEN_CALLS):
            answer = Anthropic(agent).ask(Question(tools=tools, max_tokens=200, sampling={"tool_choice": choice}))
        assert answer.calls == CALLS[:count]


def test_ollama_generates_with_and_without_the_template(served, lfm, tok):
    client = Ollama(served).client
    options = ollama.Options(num_predict=12, num_ctx=8192, mirostat=0, tfs_z=1, seed=-1, repeat_penalty=0)
    answer = client.generate("any", CHAT[0]["content"], options=options, logprobs=True, top_logprobs=2)
    assert answer.response == backbone_text(lfm, tok, chat_ids(tok)) and answer.eval_duration > 0
    expected = served.chat(logprobs=True).choices[0].logprobs.content
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx([entry.logprob for entry in expected])
    lines = client.generate("any", "One, two", raw=True, options=options, stream=True)
    assert "".join(line.response for line in lines) == backbone_text(lfm, tok, tok.encode("One, two"))
    assert isinstance(json.loads(client.generate("any", "JSON?", format="json").response), dict)
    loads = [client.generate("any", keep_alive=-1), client.chat("any"), *client.generate("any", stream=True)]
    assert [line.done_reason for line in loads] == ["load"] * 3


def test_responses_gives_logprobs(served):
    response = served.client.responses.create(
        model="any", input=CHAT[0]["content"], max_output_tokens=12, include=["message.output_text.logprobs"]
    )
    expected = [entry.logprob for entry in served.chat(logprobs=True).choices[0].logprobs.content]
    assert [entry.logprob for entry in response.output[0].content[0].logprobs] == pytest.approx(expected)


OPENAI_HINTS = {"store": True, "metadata": {"a": 1}, "service_tier": "flex", "prompt_cache_retention": "24h"}
HINTS = {
    Chat: OPENAI_HINTS
    | {"cache_prompt": True, "keep_alive": -1, "verbosity": "low", "stream_options": {"new": 1}}
    | {"usage": {"include": True}, "echo": False, "ignore_eos": False, "min_tokens": 0, "best_of": 1, "n": 1.0},
    Responses: OPENAI_HINTS
    | {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}, "truncation": "auto"}
    | {"previous_response_id": None, "background": False, "reasoning": {"summary": "auto"}},
    Anthropic: {"cache_control": {"type": "ephemeral"}, "service_tier": "auto", "output_config": {"effort": "low"}}
    | {"mcp_servers": [], "fallbacks": "default"},
    Ollama: {"num_ctx": 2048, "num_gpu": 0, "num_thread": 4, "repeat_last_n": 64.0, "temperature": None},
}


@every_client
def test_hints_pass_and_change_nothing(served, kind):
    assert kind(served).ask(Question(sampling=HINTS[kind])) == kind(served).ask(Question())


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSED = [
    ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
    ("/v1/responses", {"conversation": "conv_1"}, "conversation: "),
    ("/v1/responses", {"background": True}, "background: "),
    ("/v1/responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
    ("/v1/responses", {"input": user({"type": "input_image", "image_url": "cat.png"})}, "input: Images are not"),
    ("/v1/responses", {"input": user({"type": "input_file", "file_id": "x"})}, "input: Of an item's parts"),
    ("/v1/responses", {"tools": [{"type": "web_search"}]}, "web_search"),
    ("/v1/responses", {"tools": [{"type": "function", "name": "f", "input_schema": CITY}]}, "input_schema is not"),
    ("/v1/messages", {"messages": user({"type": "image", "source": {"type": "url", "url": "x"}})}, "not fetched"),
    ("/v1/messages", {"messages": user({"type": "search_result"})}, "search_result"),
    ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
    ("/v1/messages", {"tool_choice": {"type": "tool"}}, "tool_choice: "),
    ("/v1/messages", {"mcp_servers": [{}]}, "mcp_servers"),
    ("/v1/messages", {"thread": {"type": "continue", "previous_message_id": "1"}}, "thread: this server stores"),
    ("/v1/chat/completions", {"ignore_eos": True}, "ignore_eos: "),
    ("/v1/chat/completions", {"max_tokens": 1.5}, "max_tokens: "),
    ("/api/chat", {"options": {"mirostat": 2}}, "options.mirostat: "),
    ("/api/chat", {"options": {"top_a": 1}}, "options.top_a is not supported"),
    ("/api/generate", {"suffix": "end"}, "suffix: "),
    ("/api/generate", {"template": "{{ .Prompt }}"}, "template: "),
    ("/api/generate", {"context": [1, 2]}, "/api/chat"),
    ("/api/generate", {"raw": True, "system": "Be brief."}, "raw"),
    ("/v1/completions", {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "only one"),
]


def test_what_would_change_the_answer_is_refused_by_name(served):
    for route, fields, words in REFUSED:
        response = served.http.post(route, json=BODIES[route] | fields)
        assert response.status_code == 400 and words in message_of(response), (route, fields)


@pytest.mark.parametrize(
    ("name", "cut"),
    [("weather", '{"city": "Zu'), ("get weather!", '{"city": "Zu"}'), ("", r'{"city": "Zu\ud83d"}')],
)
def test_a_history_may_hold_whatever_a_model_wrote(agent, name, cut):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": cut}}
    histories = {
        Chat: [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Bad."}],
        Responses: [
            {"type": "function_call", "call_id": "1", "name": name, "arguments": cut},
            {"type": "function_call_output", "call_id": "1", "output": "Bad."},
        ],
    }
    for kind, history in histories.items():
        assert "Zu" in prompt_of(agent, kind(agent), Question(tools={"weather": CITY}, history=history))
    refused, said = ([*CHAT, {"role": "assistant", field: "No."}, *CHAT] for field in ("refusal", "content"))
    assert agent.prompt_of(refused) == agent.prompt_of(said)
