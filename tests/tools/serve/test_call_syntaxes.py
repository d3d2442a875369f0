"""What a chat template renders for a call passes our grammar, and reads back the same."""

import ast
import copy
import json
from types import SimpleNamespace

import jsonschema
import pytest
from helpers import tiny_tokenizer
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("llguidance")

from diffusion_lfm.engine.structure.grammar import Grammar
from diffusion_lfm.engine.structure.vocabulary import Vocabulary
from diffusion_lfm.tools.serve.calls.base import ToolCall, WrittenCall
from diffusion_lfm.tools.serve.calls.json_syntax import BareJsonSyntax, JsonSyntax
from diffusion_lfm.tools.serve.calls.python_syntax import PythonSyntax
from diffusion_lfm.tools.serve.calls.xml_syntax import XmlSyntax
from diffusion_lfm.tools.serve.errors import ApiError
from diffusion_lfm.tools.serve.request import Conversation, Function, PastCall, Turn
from diffusion_lfm.tools.serve.template import Template
from diffusion_lfm.tools.serve.toolset import select_tools
from templates_with_calls import TEMPLATES

PYTHON, XML, JSON = PythonSyntax(), XmlSyntax(), JsonSyntax()
each_syntax = pytest.mark.parametrize("syntax", [PYTHON, XML, JSON], ids=lambda syntax: type(syntax).__name__)


def template_for(source):
    """Every vocabulary here has LFM's markers, so that only the template can tell of another syntax."""
    tokenizer = tiny_tokenizer()
    markers = [PYTHON.opening, PYTHON.closing, "<think>", "</think>"]
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = source
    return Template(tokenizer, SimpleNamespace(markers={text: tokenizer.vocab[text] for text in markers}))


@pytest.fixture(scope="module", params=TEMPLATES)
def template(request):
    source, kind = TEMPLATES[request.param]
    template = template_for(source)
    assert type(template.syntax) is kind
    return template


def prompt_text(template, turns, functions=(), **fields):
    return template.tokenizer.decode(template.prompt(Conversation(turns, functions, **fields)))


def toolset(syntax, schema, strict=True):
    return select_tools(Conversation([], [Function("f", parameters=schema, strict=strict)]), syntax)


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def read_back(tools, arguments):
    """The arguments that the syntax's text for a call comes to, or None if the grammar does not take it."""
    syntax = tools.syntax
    text = arguments if isinstance(arguments, str) else syntax.write_arguments(arguments)
    (body,) = syntax.write([WrittenCall("f", text)])
    calls = tools.leading_calls(syntax.opening + body + syntax.closing).calls
    return calls[0].arguments if calls else None


PIECES = [
    *"a1 \n\t'\"\\,)]}:=é😀\x01",
    "True",
    "null",
    "'''",
    "\\n",
    "\\u00e9",
    "</parameter>x",
    "<think>",
    "<|im_end|>",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
NUMBERS = st.integers(-(2**70), 2**70) | st.floats(-1e290, 1e290)
VALUES = st.recursive(
    TEXTS | NUMBERS | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
QUOTING = ["it's", 'a "b"', "C:\\new", "5"]
POINT = object_of(["x"], x={"type": "number"}, label={"type": "string"}, seen={"type": ["boolean", "null"]})
ARGUMENTS = {
    "text": ({"type": "string", "examples": ["a"]}, TEXTS),
    "short": ({"type": "string", "maxLength": 60}, TEXTS),
    "long": ({"type": "string", "minLength": 2}, TEXTS.map("ab".__add__).filter(lambda text: not {*text} & {*"'\""})),
    "day": ({"type": "string", "format": "date"}, st.dates().map(str)),
    "path": ({"type": "string", "pattern": r"^[A-Z]:\\.+$|^/\w+"}, st.sampled_from(["C:\\new\\x", "/usr/é"])),
    "choice": ({"enum": [*QUOTING, 7, None]}, st.sampled_from([*QUOTING, 7, None])),
    "count": ({"type": "integer", "minimum": -3}, st.integers(-3, 10**6)),
    "ratio": ({"type": "number"}, NUMBERS),
    "dry-run": ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, st.booleans() | st.none()),
    "pair": ({"type": "array", "prefixItems": [{"type": "string"}, {"const": True}]}, TEXTS.map(lambda t: [t, True])),
    "points": (
        {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
        st.lists(st.builds(dict, seen=st.none() | st.booleans(), label=TEXTS, x=NUMBERS), max_size=2),
    ),
    "anything": ({"type": "array"}, st.lists(VALUES, max_size=2)),
    "options": ({"type": "object"}, st.dictionaries(TEXTS, VALUES, max_size=2)),
}
SCHEMA = object_of(["text"], **{name: schema for name, (schema, _) in ARGUMENTS.items()})
SCHEMA |= {"$defs": {"Point": POINT}, "additionalProperties": True, "examples": [{"text": "a"}]}
FUNCTIONS = [Function("notes.add", "Add a note.", SCHEMA, strict=True), Function("clock", "Tell the time.")]


@st.composite
def notes(draw):
    strategies = {name: values for name, (_, values) in ARGUMENTS.items()} | {"undeclared": st.integers()}
    names = draw(st.sets(st.sampled_from(sorted(strategies)), max_size=5)) | {"text"}
    return ToolCall("notes.add", {name: draw(strategies[name]) for name in draw(st.permutations(sorted(names)))})


@pytest.fixture(scope="module")
def tools(template):
    return select_tools(Conversation([], FUNCTIONS), template.syntax)


@given(calls=st.lists(notes() | st.just(ToolCall("clock", {})), min_size=1, max_size=2))
def test_what_a_template_renders_passes_the_grammar_and_reads_back(template, tools, calls):
    past = [PastCall(f"call_{number}", call) for number, call in enumerate(calls)]
    turns = [Turn("user", "GO"), Turn("assistant", "", calls=past), Turn("tool", "Done", call_id="call_0")]
    rest = prompt_text(template, turns, FUNCTIONS).partition("GO")[2]
    read = []
    while len(read) < len(calls):
        rest, more = tools.leading_calls(rest[rest.index(template.syntax.opening) :])
        assert more, rest
        read += more
    assert json.dumps(read) == json.dumps(calls)


def test_truncated_arguments_stay_text(template):
    cut = PastCall(None, ToolCall("clock", {}), raw_arguments='{"zone": "Europe/Par')
    turns = [Turn("user", "GO"), Turn("assistant", "", calls=[cut]), Turn("tool", "Cut"), Turn("assistant", "Oh.")]
    prompt = prompt_text(template, [*turns, Turn("user", "Again")], FUNCTIONS)
    assert cut.raw_arguments in prompt.replace('\\"', '"') and "strict" not in prompt


def test_thinking_is_turned_on_and_off(template):
    def state(**fields):
        conversation = Conversation([Turn("user", "GO")], **fields)
        return template.thinking(template.prompt(conversation), conversation)

    assert state(thinking=False) is (False if template.mentions_thinking else None)
    assert state(thinking=True) is state() is not False
    assert state(thinking=True, variables={"enable_thinking": False}) is state(thinking=False)


def test_a_last_turn_is_continued(template):
    def continued(content, reasoning=None):
        conversation = Conversation([Turn("user", "GO"), Turn("assistant", content, None, reasoning)], continues=True)
        prompt = template.prompt(conversation)
        return template.tokenizer.decode(prompt), template.thinking(prompt, conversation)

    messages = [{"role": "user", "content": "GO"}, {"role": "assistant", "content": "It is"}]
    expected = template.tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert continued("It is") == (expected, False)
    assert continued("It is ") == (f"{expected} ", False)
    fresh = prompt_text(template, [Turn("user", "GO")])
    assert continued("")[0] == fresh
    assert continued("", "Hm") == continued("<think>Hm") == (fresh.removesuffix("<think>") + "<think>Hm", True)


@pytest.mark.parametrize(
    "literal",
    [
        *(r"'milk, eggs'", r'"a\"b\'c"', r"'\a\b\f\n\r\t\v\\'", r"'\x41\101\0\u00e9\U0001F600'", "'a\\\nb'", "''"),
        *("'''it's\n'a', b'''", '"""x"""', "[True, None, {'a': [False, 'None']}]", "-1.5e-07", "{'a': 'b=True,'}"),
    ],
)
def test_pythons_literals_are_read_as_python_reads_them(literal):
    assert read_back(toolset(PYTHON, object_of(a={})), f"a={literal}") == {"a": ast.literal_eval(literal)}


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        ("'a\nb'", "a\nb"),
        ("'it's the dogs' bowl'", "it's the dogs' bowl"),
        (r"'C:\users\d \ud800'", r"C:\users\d \ud800"),
    ],
)
def test_strings_that_python_would_refuse_keep_their_text(literal, value):
    assert read_back(toolset(PYTHON, object_of(a={})), f"a={literal}") == {"a": value}


@pytest.mark.parametrize("text", ["a=b", "a=1+1", "a=open('x')", "a=[x for x in y]", "a=f'{1}'", "a=1e999", "1"])
def test_only_literals_pass(text):
    assert read_back(toolset(PYTHON, object_of(a={})), text) is None


@each_syntax
def test_a_declared_argument_comes_once_and_a_required_one_always(syntax):
    tools = toolset(syntax, object_of(["path"], path={"type": "string"}, offset={}, limit={}))
    assert read_back(tools, {"limit": 5, "offset": 2, "path": "a"}) == {"path": "a", "offset": 2, "limit": 5}
    assert read_back(tools, {"limit": 5}) is read_back(tools, {"path": "a", "other": 1}) is None
    twice = syntax.write_arguments({"path": "a", "offset": 1, "limit": 2}).replace("offset", "limit")
    assert read_back(tools, twice) is None


@each_syntax
@pytest.mark.parametrize("rule", [{"patternProperties": {"^x-": {}}}, {"propertyNames": {"pattern": "^[a-z]+$"}}])
def test_a_rule_on_the_keys_fixes_no_order(syntax, rule):
    schema = object_of(["path"], path={"type": "string"}, offset={}, limit={}) | rule
    arguments = {"limit": 5, "offset": 2, "path": "a"}
    assert read_back(toolset(syntax, schema), arguments) == arguments
    assert read_back(toolset(syntax, object_of(nested=schema)), {"nested": arguments}) == {"nested": arguments}


@each_syntax
def test_a_nullable_argument_may_be_null(syntax):
    unit = {"type": "string", "enum": ["m"], "nullable": True}
    text = {"type": "string", "nullable": True}
    schema = object_of(text=text, units={"type": "array", "items": unit}, count={"type": "integer"})
    tools = toolset(syntax, schema | {"nullable": True}, strict=False)
    arguments = {"text": None, "units": ["m", None]}
    assert read_back(tools, arguments) == arguments
    assert read_back(tools, {"count": None}) is read_back(tools, {"units": ["km"]}) is None


@each_syntax
@pytest.mark.parametrize("required_count", [0, 64, 70])
def test_more_arguments_than_a_rule_has_bits(syntax, required_count):
    arguments = {f"a{number}": number for number in range(72)}
    required = list(arguments)[:required_count]
    tools = toolset(syntax, object_of(required, **{name: {"type": "integer"} for name in arguments}))
    ordered = {"a71": 71} | arguments if required_count <= 64 else {key: arguments[key] for key in required}
    assert read_back(tools, ordered) == ordered
    assert (read_back(tools, {"a71": 71}) is None) == bool(required)


RULES = [
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["", "a", "a\n", "\\\\\\", "abcd"]),
    ({"type": "string", "pattern": r"^\d{2}[^a/]$"}, ["12b", "12a", "1b", "12\\", "12'", "12/", "12bb"]),
    ({"type": "string", "pattern": "b.c|^x$"}, ["ab'cd", "b\nc", "x", "xx"]),
    ({"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3}, [[0] * n for n in range(5)]),
    ({"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "items": False}, [[], [1], [1, 2], [2], [1, 2, 3]]),
    ({"type": "integer", "enum": [1, True, 5, "a"], "maximum": 3}, [1, True, 5, "a"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [1e-05, 2.5e-12, -1e-05, 1e16, 0, 0.5, 2]),
    ({"type": "number", "minimum": -1e-06}, [-1.5e-07, -1.5e-06, 1e-05, 6.02e23]),
    ({"type": "number", "minimum": 0, "maximum": 5e-05}, [2.5e-05, 5e-05, 5.5e-05, 6e-05]),
    ({"type": "number", "multipleOf": 0.5}, [1.5, 1e-05]),
    ({"type": "object", "patternProperties": {"^a": {}}, "additionalProperties": False}, [{"ab": 1}, {"b": 1}]),
    ({"oneOf": [object_of("x", x={"const": 1}), object_of("x", x={"const": [2]})]}, [{"x": 1}, {"x": [2]}, {"x": 2}]),
    ({"type": "array", "items": {"$ref": "#/properties/a"}}, [[[[]], []], [[1]]]),
]


@each_syntax
@pytest.mark.parametrize(("rule", "values"), RULES)
def test_the_grammar_takes_what_jsonschema_takes(syntax, rule, values):
    schema = object_of(a=rule)
    tools = toolset(syntax, schema)
    for value in values:
        is_valid = jsonschema.Draft202012Validator(schema).is_valid({"a": value})
        assert read_back(tools, {"a": value}) == ({"a": value} if is_valid else None), value


@each_syntax
def test_alternatives_for_the_whole_arguments_are_keywords_too(syntax):
    tools = toolset(syntax, object_of(a={"type": "integer"}, b={}) | {"oneOf": [{"required": [key]} for key in "ab"]})
    cases = [{"a": 1}, {"b": 2}, {"a": 1, "b": 2}, {}]
    assert [read_back(tools, arguments) for arguments in cases] == [*cases[:2], None, None]


UNENFORCEABLE = [
    {"type": "string", "pattern": "^(?!x)"},
    {"type": "string", "pattern": r"\bword\b"},
    {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    {"not": {"type": "null"}},
    {"$ref": "https://example.com/schema.json"},
    {"$ref": "#/nowhere"},
    {"type": "str"},
    {"type": "string", "required": True},
    {"type": "string", "minLength": 5, "maxLength": 1},
    {"enum": [f"{number:0200}" for number in range(700)], "type": "string"},
    "string",
]


@each_syntax
@pytest.mark.parametrize("rule", UNENFORCEABLE, ids=range(len(UNENFORCEABLE)))
def test_only_a_strict_tool_is_refused(syntax, rule):
    schema = object_of(["a", "n"], a=rule, n={"type": "integer"})
    with pytest.raises(ApiError, match=r"strict|KiB"):
        toolset(syntax, schema)
    tools = toolset(syntax, schema, strict=False)
    arguments = {"a": ["x", "x"] if "uniqueItems" in rule else "a word", "n": 1}
    assert read_back(tools, arguments) == arguments and tools.is_valid(ToolCall("f", {}))
    assert read_back(tools, arguments | {"n": "one"}) is None


@pytest.mark.parametrize("syntax", [PYTHON, XML, JSON, BareJsonSyntax()], ids=lambda syntax: type(syntax).__name__)
def test_a_call_can_be_closed_anywhere_and_gets_no_needless_argument(syntax):
    tokenizer = tiny_tokenizer()
    vocabulary = Vocabulary.of(tokenizer, len(tokenizer), (tokenizer.eos_token_id,))
    schema = SCHEMA | {"required": ["text", "points", "day"]}
    tools = toolset(syntax, schema)
    arguments = {"long": "a'b", "points": [{"label": "\\", "x": 1}], "text": '{"a', "day": "2024-02-29"}
    (text,) = syntax.write([WrittenCall("f", syntax.write_arguments(arguments))])
    text = text.replace('"\\\\"', "'''\\\\'''").replace('"2024-02-29"', "'2024-02-29'") if syntax is PYTHON else text
    fresh = Grammar(vocabulary, tools.grammar.source, is_json=False)
    validator = jsonschema.Draft202012Validator(schema)
    for length in range(len(text)):
        grammar = fresh.copy()
        grammar.matcher.consume_tokens([vocabulary.single_bytes[byte] for byte in text[:length].encode()])
        grammar.scanner = copy.copy(tools.grammar.scanner)
        grammar.scanner.feed(text[:length].encode())
        forced = grammar.start(200)
        assert grammar.closing is not None, text[:length]
        (call,) = tools.read(text[:length] + vocabulary.tokens.decode_bytes(forced + grammar.closing).decode())
        validator.validate(call.arguments)
        assert length or call.arguments.keys() == {*schema["required"]}
