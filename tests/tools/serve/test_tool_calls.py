"""Tool calls and reasoning, through a running server."""

import ast
import json

import jsonschema
import pytest
from diffusion_lfm.tools.serve.calls.base import WrittenCall
from diffusion_lfm.tools.serve.calls.python_syntax import PythonSyntax
from helpers import EOS
from hypothesis import given
from hypothesis import strategies as st
from servers import CHAT, serve, tokenizer_with
from templates_with_calls import TEMPLATES

pytestmark = pytest.mark.slow

TURNS = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}CALLED {{ c.function.name }} {{ c.function.arguments.city }}
{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant
{% if think %}<think>{% endif %}"""
THINKING = ["<think>", "</think>"]
TOKENIZERS = {
    "plain": lambda: None,  # its template knows no tools, and a marker takes several tokens
    "json": lambda: tokenizer_with(
        [*THINKING, "<tool_call>", "</tool_call>"],
        "{% if tools %}USE <tool_call> {{ tools|tojson }}{% endif %}" + TURNS,
    ),
    "lfm": lambda: tokenizer_with(
        [*THINKING, "<|tool_call_start|>", "<|tool_call_end|>"],
        "{% if tools %}USE {{ tools|tojson }}{% endif %}" + TURNS.replace("m.tool_calls or ", ""),
    ),
}
SHORT = {"type": "string", "maxLength": 30}
SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "city": SHORT,
            "metric": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "at": {"$ref": "#/$defs/Point"},
        },
        "required": ["city"],
        "$defs": {"Point": {"type": "array", "items": {"type": "number"}, "maxItems": 2}},
    },
    "clock.now": None,
    "odd": {"properties": {'a "b")': {"type": "integer"}}, "required": ['a "b")']},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": one}} for name, one in SCHEMAS.items()]
CALLS = [
    ("weather", {"city": 'é"), </tool_call>', "metric": True, "at": [1.5, -2]}),
    ("clock.now", {}),
    ("odd", {'a "b")': 3}),
]
WRITTEN = {
    "json": "\n".join(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
        for name, arguments in CALLS
    ),
    "lfm": '<|tool_call_start|>[weather(city="é\\"), </tool_call>", metric=True, at=[1.5, -2]), clock.now(), '
    'odd(**{"a \\"b\\")": 3})]<|tool_call_end|>',
}
CLOCK = ("clock.now", {})
ONE_CALL = {
    "json": '<tool_call>\n{"name": "clock.now", "arguments": {}}\n</tool_call>',
    "lfm": "<|tool_call_start|>[clock.now()]<|tool_call_end|>",
}
VALUES = st.recursive(st.integers() | st.text('a=), ]"\\é'), st.lists, max_leaves=4)
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SHORT}}


@pytest.fixture(scope="module", params=TOKENIZERS)
def served(request, shared_model):
    with serve(shared_model("lfm2"), TOKENIZERS[request.param]()) as served:
        served.kind, served.written = request.param, WRITTEN["lfm" if request.param == "lfm" else "json"]
        served.one_call = ONE_CALL["lfm" if request.param == "lfm" else "json"]
        yield served


def ask(served, text, **options):
    with served.saying(text):
        return served.chat(**{"tools": TOOLS, "max_tokens": 400} | options).choices[0]


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def test_auto_may_talk_or_call(served):
    talk = ask(served, "No <tool needed.")
    assert (talk.message.content, talk.message.tool_calls, talk.finish_reason) == ("No <tool needed.", None, "stop")
    both = ask(served, "Let me see." + served.written, stop="city")
    assert (both.message.content, calls_of(both.message), both.finish_reason) == ("Let me see.", CALLS, "tool_calls")
    assert len({call.id for call in both.message.tool_calls}) == 3
    assert calls_of(ask(served, served.written, parallel_tool_calls=False).message) == CALLS[:1]
    assert not ask(served, served.written, tool_choice="none", max_tokens=20).message.tool_calls


def test_the_client_assembles_streamed_calls(served):
    asked = {"model": "any", "messages": CHAT, "tools": TOOLS, "tool_choice": "required"}
    with served.saying(served.written), served.client.chat.completions.stream(**asked) as stream:
        message = stream.get_final_completion().choices[0].message
    assert calls_of(message) == CALLS and not message.content


@pytest.mark.parametrize("name", [*SCHEMAS, None])
def test_a_forced_call_fits_its_schema_whatever_the_model_wants(served, name):
    forced = {"type": "function", "function": {"name": name}} if name else "required"
    for choice in served.chat(tools=TOOLS, tool_choice=forced, n=4, seed=0, temperature=2, max_tokens=90).choices:
        calls = calls_of(choice.message)
        assert calls and choice.message.content is None and (not name or [call[0] for call in calls] == [name])
        for called, arguments in calls:
            jsonschema.validate(arguments, (SCHEMAS[called] or {}) | {"additionalProperties": False})


@given(seed=st.integers(0, 1 << 30), room=st.integers(1, 120), data=st.data())
def test_a_model_that_blurts_markers_gives_valid_calls_or_says_it_ran_out(served, seed, room, data):
    markers = served.server.preparer.spelling.markers.values()
    options = {"logit_bias": {str(token): 5 for token in (*markers, EOS)}, "temperature": 1.5, "seed": seed}
    options |= data.draw(st.sampled_from([{}, {"tool_choice": "required"}, {"response_format": FORMAT}]))
    for choice in served.chat(tools=TOOLS, n=3, max_tokens=room, logprobs=seed % 2 == 0, **options).choices:
        for called, arguments in (calls := calls_of(choice.message)):
            jsonschema.validate(arguments, SCHEMAS[called] or {"maxProperties": 0})
        assert choice.finish_reason in ("length", "tool_calls" if calls else "stop")
        if choice.finish_reason == "stop":
            assert (
                "tool_choice" not in options
                and served.server.preparer.template.syntax.opening not in choice.message.content
            )
            assert "response_format" not in options or isinstance(json.loads(choice.message.content), str)


def test_a_call_that_cannot_fit_is_left_out(served):
    choice = served.chat(tools=TOOLS, tool_choice="required", max_tokens=3).choices[0]
    assert (choice.message.tool_calls, choice.message.content, choice.finish_reason) == (None, "", "length")


def test_calls_and_results_reach_the_prompt(served):
    call = ask(served, served.written).message
    turns = [*CHAT, call, *({"role": "tool", "tool_call_id": one.id, "content": "Sunny"} for one in call.tool_calls)]
    prompt = served.server.preparer.tokenizer.decode(served.prompt_of(turns, tools=TOOLS))
    listed, called, result = {
        "plain": ("You can call these functions", served.written, "user\n<tool_response>\nSunny"),
        "json": ("USE <tool_call> [", f"CALLED weather {CALLS[0][1]['city']}", "tool\nSunny"),
        "lfm": ("USE [", served.written, "tool\nSunny"),
    }[served.kind]
    assert prompt.index(listed) < prompt.index('"maxLength": 30') < prompt.index(called) < prompt.index(result)


@given(st.lists(st.dictionaries(st.sampled_from(["a", "Trueish", "a=b", ")="]), VALUES), min_size=1, max_size=3))
def test_lfms_syntax_is_read_as_python_reads_it(arguments):
    syntax = PythonSyntax()
    (text,) = syntax.write([WrittenCall("f", syntax.write_arguments(call)) for call in arguments])
    listed = ast.parse(text, mode="eval").body.elts
    words = [{word.arg: ast.literal_eval(word.value) for word in call.keywords} for call in listed]
    assert [call.arguments for call in syntax.read(text, {})] == [one.get(None, one) for one in words] == arguments


def test_a_schema_and_tools_together(served):
    answer = ask(served, '"a <tool_call>"', response_format=FORMAT).message
    assert (answer.content, answer.tool_calls) == ('"a <tool_call>"', None)
    assert calls_of(ask(served, served.written, response_format=FORMAT).message) == CALLS


def test_reasoning_comes_apart(served):
    thought = f"Maybe {served.written[:25]}? No."
    message = ask(served, f"<think>\n{thought}</think>\n\nBlue. No.", stop="No", tools=None).message
    assert (message.reasoning_content, message.content) == (thought, "Blue. ")
    message = ask(served, f"<think>{thought}</think>{served.written}").message
    assert (message.reasoning_content, calls_of(message)) == (thought, CALLS)
    for opened in (False, True) if served.kind != "plain" else ():
        options = {"extra_body": {"chat_template_kwargs": {"think": opened}}}
        message = ask(served, '<think>Hm.</think>"blue"', tools=None, response_format=FORMAT, **options).message
        assert (message.reasoning_content, message.content) == ("Hm.", '"blue"')
        message = ask(served, f"<think>Hm.</think>{served.written}", tool_choice="required", **options).message
        assert (message.reasoning_content, calls_of(message)) == ("Hm.", CALLS)


def test_calls_that_end_the_reasoning_count(served):
    for ending in ("", "\n", "\n</think>\n\n"):
        choice = ask(served, f"<think>Hm.{served.one_call}{ending}")
        assert (choice.message.reasoning_content, calls_of(choice.message)) == ("Hm.", [CLOCK])
        assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert calls_of(ask(served, f"<think>{served.one_call}</think>{served.one_call}").message) == [CLOCK]
    message = ask(served, f"<think>{served.one_call}? No.</think>Blue.").message
    assert (message.reasoning_content, message.tool_calls) == (f"{served.one_call}? No.", None)


def test_an_answer_of_json_calls_without_markers_counts(served):
    unmarked = ONE_CALL["json"].splitlines()[1]
    message = ask(served, f"\n{unmarked}\n{unmarked}").message
    assert calls_of(message) == ([] if served.kind == "lfm" else [CLOCK] * 2)
    for text in (f"{unmarked} is a call.", f"Write {unmarked}", '{"name": "Ada"}'):
        message = ask(served, text).message
        assert (message.content, message.tool_calls) == (text, None)


def test_after_a_call_only_another_call_goes_on(served):
    for gap in ("", "\n\n"):
        assert calls_of(ask(served, served.one_call + gap + served.one_call).message) == [CLOCK] * 2
    for ending in ("\n", "\n<b>Done", " Done."):
        choice = ask(served, served.one_call + ending)
        assert (calls_of(choice.message), choice.message.content, choice.finish_reason) == ([CLOCK], None, "tool_calls")


def test_tool_choice_none_returns_no_raw_call(served):
    choice = ask(served, f"Well.{served.one_call}", tool_choice="none", max_tokens=40)
    assert (choice.message.content, choice.finish_reason) == ("Well.", "stop")
    assert served.prompt_of(tools=TOOLS, tool_choice="none") == served.prompt_of()


def test_an_agent_that_takes_its_tools_away_gets_no_raw_call(served):
    call = {"id": "1", "type": "function", "function": {"name": "clock.now", "arguments": "{}"}}
    history = [*CHAT, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Noon."}]
    assert ask(served, f"Well.{served.one_call}", messages=history, tools=[], max_tokens=40).message.content == "Well."


def test_a_name_may_be_an_mcp_servers(served):
    name = "mcp:zeit/größe"
    tools = [{"type": "function", "function": {"name": name}}]
    assert calls_of(ask(served, served.one_call.replace("clock.now", name), tools=tools).message) == [(name, {})]


def test_only_a_strict_tool_answers_422_or_400(served):
    def status(parameters, strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}
        body = {"messages": CHAT, "tools": [tool], "tool_choice": "required", "max_tokens": 200}
        syntax = served.server.preparer.template.syntax
        (call,) = syntax.write([WrittenCall("f", syntax.write_arguments({"a": 0.3}))])
        with served.saying(syntax.opening + call + syntax.closing):
            return served.http.post("/v1/chat/completions", json=body).status_code

    both_match = [{"type": "number", "minimum": 0}, {"type": "number", "maximum": 1}]
    unchecked = {"properties": {"a": {"oneOf": both_match}}}  # Only the check of the finished call sees that.
    unenforceable = {"properties": {"a": {"type": "number"}, "b": {"type": "array", "uniqueItems": True}}}
    assert [status(unchecked, True), status(unenforceable, True)] == [422, 400]
    assert [status(unchecked, None), status(unenforceable, False)] == [200, 200]


def test_thinking_off_and_a_continued_turn(served):
    def prompt_ending(messages=CHAT, **fields):
        body = {"chat_template_kwargs": {"think": True}} | fields
        return served.server.preparer.tokenizer.decode(served.prompt_of(messages, extra_body=body)).rpartition("ant\n")[
            2
        ]

    if served.kind != "plain":
        assert prompt_ending(reasoning_effort="high") == "<think>"
        assert prompt_ending(reasoning_effort="none") == "<think></think>\n"
    begun = [*CHAT, {"role": "assistant", "content": "It is"}]
    assert prompt_ending(begun, continue_final_message=True) == "It is"
    with served.saying("It is blue."):
        assert served.chat(begun, extra_body={"continue_final_message": True}).choices[0].message.content == " blue."
    thinking = [*CHAT, {"role": "assistant", "reasoning_content": "It is"}]
    with served.saying("<think>It is air.</think>Air."):
        message = served.chat(thinking, max_tokens=40, extra_body={"continue_final_message": True}).choices[0].message
    assert (message.reasoning_content, message.content) == (" air.", "Air.")
    refused = {"messages": begun, "continue_final_message": True, "response_format": FORMAT}
    assert served.http.post("/v1/chat/completions", json=refused).status_code == 400


@pytest.mark.parametrize("name", ["xml", "listed", "bare"])
def test_other_syntaxes_come_back_as_calls(shared_model, name):
    tokenizer = tokenizer_with([*THINKING, "<tool_call>", "</tool_call>", "[TOOL_CALLS]"], TEMPLATES[name][0])
    arguments = {"metric": None, "city": "12", "days": 3}
    with serve(shared_model("lfm2"), tokenizer) as served:
        syntax = served.server.preparer.template.syntax
        (call,) = syntax.write([WrittenCall("weather", syntax.write_arguments(arguments))])
        thought = "<think>Hm.</think>" if name == "xml" else ""
        written = thought + syntax.opening + call + syntax.closing
        for tool_choice in ("auto", "required"):
            message = ask(served, written, tool_choice=tool_choice).message
            assert (calls_of(message), message.content) == ([("weather", arguments)], None)
        talk = 'Say {"name": "Ada"}.'
        assert ask(served, thought + talk).message.content == talk
        person = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "object"}}}
        assert ask(served, thought + talk[4:-1], response_format=person).message.content == talk[4:-1]
        for choice in served.chat(
            tools=TOOLS, tool_choice="required", n=2, seed=0, temperature=2, max_tokens=120
        ).choices:
            assert choice.message.tool_calls
