"""A number that has bounds may have an exponent, and the rest of its schema's grammar stays llguidance's."""

import json
import random

import jsonschema
import pytest
from diffusion_lfm.engine.structure.answers import answer_grammar
from diffusion_lfm.engine.structure.matchers import byte_tokenizer, make_matcher
from diffusion_lfm.engine.structure.schemas import compile_schema, read_schema
from pydantic import BaseModel, Field
from test_fuzz import schema as random_schema
from walks import allows, answers

RATE = {"type": "number", "minimum": 0, "maximum": 1}
BOUNDS = [-1e6, -10, -1, -1e-3, 0, 1e-6, 1, 2.5, 5, 100, 3e6]
END = 256  # the token after the bytes


class Step(BaseModel, extra="forbid"):
    name: str
    rate: float | None = Field(None, gt=0)
    rates: dict[str, "Step"] = {}


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (RATE, "1e-05"),
        ({"minimum": 0}, "6.02E+23"),
        ({"type": "number", "minimum": 1, "maximum": 1e6}, "1e6"),
        ({"type": "number", "maximum": 0}, "-1.6e-19"),
        ({"type": "array", "prefixItems": [{"type": "integer"}], "items": RATE}, "[1, 0.5, 1.0e-3]"),
        ({"allOf": [{"type": "number"}, {"$ref": "#/components/a"}], "components": {"a": {"minimum": 0}}}, "2.5e-8"),
        (Step, '{"name": "a", "rates": {"b": {"name": "b", "rate": 3e-4}}}'),
    ],
)
def test_a_number_is_not_cut_before_its_exponent(tok, schema, text):
    assert allows(tok, schema, text)
    assert answers(tok, schema, count=2)


def test_an_exponent_opens_no_way_for_a_number_that_is_out_of_bounds(tok):
    assert not allows(tok, RATE, "9.5e-1")


def accepts(grammar, text):
    tokens = [*text.encode(), END]
    return make_matcher(byte_tokenizer(), grammar).validate_tokens(tokens) == len(tokens)


@pytest.mark.parametrize("seed", range(12))
def test_no_exponent_takes_a_number_out_of_its_bounds(seed):
    rng = random.Random(seed)
    low, high = sorted(rng.sample(BOUNDS, 2))
    keywords = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
    schema = {"type": "number", keywords[0]: low, keywords[1]: high}
    grammar = answer_grammar(read_schema(schema))
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for mantissa in ("1", "-1", "3", "5", "-9", "1.0", "2.5", "2.6", "-1.01", "9.99999999999999999999"):
        for exponent in range(-8, 9):
            text = f"{mantissa}e{exponent}"
            if accepts(grammar, text):
                assert is_valid(json.loads(text)), text
            elif "." not in mantissa:
                assert not (is_valid(json.loads(text)) and is_valid(int(mantissa))), text


def allowed_bytes(matcher):
    return {byte for byte, bias in enumerate(matcher.compute_logit_bias()[: END + 1]) if bias}


def assert_same_walk(ours, theirs, rng):
    """Backslashes are avoided, since llguidance allows different escapes in different keys."""
    matchers = [make_matcher(byte_tokenizer(), grammar) for grammar in (ours, theirs)]
    text = b""
    for _ in range(60):
        allowed, expected = map(allowed_bytes, matchers)
        may_add = {0x7F, *b"eE"} if text[-1:].isdigit() else {0x7F}
        assert expected <= allowed <= expected | may_add, text
        plain = sorted(byte for byte in expected if byte < 0x7F and byte != ord("\\"))
        if not plain:
            return
        structural = [byte for byte in plain if byte in b'"[]{},']
        byte = rng.choice(structural if structural and rng.random() < 0.5 else plain)
        text += bytes([byte])
        for matcher in matchers:
            matcher.consume_token(byte)


def test_all_else_is_as_in_the_grammar_of_llguidance():
    compared = 0
    for seed in range(200):
        rng = random.Random(seed)
        definitions = {"x": random_schema(rng, 2), "y": random_schema(rng, 2)}
        properties = {"a": random_schema(rng, 3), "rate": RATE}
        schema = read_schema({"type": "object", "properties": properties, "required": ["a"], "$defs": definitions})
        try:
            theirs = compile_schema(schema)
        except ValueError:
            continue
        ours = answer_grammar(schema)
        assert_same_walk(ours, theirs, rng)
        compared += ours != theirs
    assert compared > 70
