"""Any schema or scaffold is decoded at a bounded cost, or refused beforehand with the cause."""

import json
import re
import time
from contextlib import contextmanager
from functools import reduce

import pytest
from diffusion_lfm.engine.decode.rollouts import merge_slots, merge_under_schema, parse_slot
from diffusion_lfm.engine.structure.scaffold import Slot, parse_scaffold
from diffusion_lfm.engine.structure.schemas import compile_schema, read_schema, satisfies
from walks import answers, guide_for, walk

SELF = {"$ref": "#"}
CATASTROPHIC = "^((a+)+b{500}|a{40})$"


@contextmanager
def within(seconds):
    began = time.process_time()
    yield
    assert time.process_time() - began < seconds


def array(items):
    return {"type": "array", "items": items}


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def optional(count):
    return {"type": "object", "properties": {f"key{i}": {"type": "null"} for i in range(count)}}


def chain(length, link):
    definitions = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$defs": definitions | {str(length): {"const": 1}}, "$ref": "#/$defs/0"}


REFUSALS = [
    (chain(2000, array), "more than 1,000 levels deep through $ref"),
    (chain(400, lambda onward: {"anyOf": [array(onward), array(SELF)]}), "more than 1,000 levels deep through $ref"),
    (chain(150, lambda onward: onward), "over 100 $refs in a row"),
    (chain(40, lambda onward: {"prefixItems": [{"type": "array", **onward}] * 2}), "expand to over 200,000 parts"),
    (SELF, "at #: its $ref leads back to it"),
    ({"anyOf": [SELF, {"type": "null"}]}, "at #: its $ref leads back to it"),
    (array({"$ref": "#/$defs/a"}) | {"$defs": {"a": {"allOf": [{"$ref": "#/$defs/a"}]}}}, "#/$defs/a/allOf/0: its"),
    (holding(next=SELF), "'$ref' at #/properties/next: it is required"),
    (array(SELF) | {"minItems": 1}, "'$ref' at #/items: it is required"),
    ({"$schema": 7}, "invalid at #/$schema"),
    ({"$schema": "http://["}, "invalid at #/$schema"),
    (array({"$schema": []}), "invalid at #/items/$schema"),
    ({"$ref": "#/type", "type": "null"}, "no schema at '#/type'"),
    ({"$ref": "#/x", "x": {"minLength": "2"}}, "invalid at #/x/minLength"),
    (optional(2001), "2,000 of them optional"),
    ({"required": [str(i) for i in range(10_001)]}, "10,000 keys"),
    ({"prefixItems": [{}] * 25_000}, "over 25,000 parts"),
    ({"patternProperties": {f"^{i}$": {} for i in range(257)}}, "256 different patterns"),
    ({"pattern": "a?" * 5001}, "over 10,000 bytes"),
    (reduce(lambda inner, _: {"anyOf": [inner] * 9}, range(20), {}), "over the limit"),
    ({"const": reduce(lambda inner, _: (inner,), range(5000), ())}, "nested more than 64"),
    ({"const": "\ud800"}, "something that JSON can't"),
    (holding(a={"pattern": "(a"}), "'pattern' at #/properties/a: unclosed group"),
    (holding(a=array({"pattern": "(?=a)"}), b={"pattern": "(?=b)"}), "'pattern' at #/properties/a/items: look-around"),
    (holding(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"pattern": "["}}}, "'pattern' at #/$defs/a: unclosed"),
    (holding(a={"patternProperties": {"a": {}, "b": {}}}), "'patternProperties' at #/properties/a"),
    (holding(a={"if": {}, "then": {}}, b={"if": {}}), "'if' at #/properties/a"),
    (holding(a=holding(b={"type": "string", "minLength": 2, "maxLength": 1})), "h' at #/properties/a/properties/b"),
]


@pytest.mark.parametrize(("schema", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_is_quick_and_names_the_cause(schema, message):
    with within(5), pytest.raises(ValueError, match=re.escape(message)):
        compile_schema(read_schema(schema))


def test_what_is_under_the_limits_decodes(tok):
    deep = reduce(lambda inner, _: {"type": "array", "anyOf": [inner, array({})]}, range(30), {})
    for schema in (chain(490, array), deep, holding(inner=optional(500) | {"additionalProperties": False})):
        assert answers(tok, schema, count=1)


def test_exponents_narrow_no_limit(tok):
    def bounded(maximum):
        return {"type": "number", "maximum": maximum}

    many_bounds = {"type": "object", "properties": {str(i): bounded(i) for i in range(2000)}}
    many_alternatives = {"allOf": [{"anyOf": [bounded(i + j) for i in range(17)]} for j in range(3)]}
    deep = chain(490, array) | {"minimum": 0}
    wide = optional(2000) | {"additionalProperties": bounded(1)}
    for schema in (many_bounds, many_alternatives, deep, wide):
        with within(10):
            assert answers(tok, schema, count=1)


@pytest.mark.parametrize("rule", [{"minLength": 200}, {"minLength": 10**9}, {"pattern": "^.*xyz$"}], ids=str)
def test_an_ending_out_of_reach_costs_little(tok, rule):
    guide = guide_for(tok, {"type": "string", **rule})
    with within(3):
        walk(tok, guide, room=64)


def test_a_short_string_is_padded_in_time(tok):
    with within(3):
        (text,) = answers(tok, {"type": "string", "minLength": 200}, room=204, count=1)
    assert len(json.loads(text)) >= 200


def test_no_pattern_is_matched_by_backtracking(tok):
    text, draft = "a" * 40, {"$schema": "http://json-schema.org/draft-07/schema#"}
    keyed = {"patternProperties": {CATASTROPHIC: {"type": "null"}}, "additionalProperties": False}
    with within(3):
        assert answers(tok, {"type": "string", "pattern": CATASTROPHIC}, count=1) == [json.dumps(text)]
        assert not satisfies(json.dumps([text + "a"]).encode(), draft | {"items": SELF, "pattern": CATASTROPHIC})
        assert satisfies(json.dumps({text: None}).encode(), keyed)
        assert not satisfies(json.dumps({text + "a": None}).encode(), keyed)
        assert merge_under_schema([(text, 1)], {"pattern": CATASTROPHIC}) == text
        ones = int("1" * 40)
        assert merge_slots([({"x": ones}, 1)], [Slot(40, "x", "(1+)+2{500}|1{40}")]) == {"x": ones}


def test_the_check_of_a_deep_value_is_bounded():
    union = {"anyOf": [array(SELF) | {"minItems": 2}, array(SELF) | {"minItems": 3}, array(SELF)]}
    with within(3):
        assert satisfies(b"[" * 40 + b"]" * 40, union) and not satisfies(b"[" * 40 + b"1" + b"]" * 40, union)
        assert not satisfies(b"[" * 5000 + b"]" * 5000, {})
        assert not satisfies(b"1e999", {"multipleOf": 0.5})
    assert [parse_slot("[" * n + "]" * n) for n in (1, 500)] == [[], "[" * 500 + "]" * 500]


@pytest.mark.parametrize(
    ("scaffold", "message"),
    [
        (["a", 10**10], "scaffold[1]'s max_tokens must be from 1 to 1048576"),
        ([10**6, 10**6], "scaffold[1] takes the scaffold over its limit"),
        (["é" * 600_000], "scaffold[0] takes the scaffold over its limit"),
        ([1] * 5000, "4,096 slots"),
        ([{"max_tokens": 1 + i, "regex": "a"} for i in range(257)], "over 256 different"),
        ([{"max_tokens": 1, "regex": "a?" * 5001}], "10,000 bytes"),
        (["\ud800"], "surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scaffold_is_refused(scaffold, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_scaffold(scaffold)


@pytest.mark.parametrize(("regex", "message"), [("(a", "unclosed group"), ("[^a]{500}", "Raise max_tokens")])
def test_a_slots_regex_is_refused_quickly(tok, regex, message):
    with within(4), pytest.raises(ValueError, match=message):
        guide_for(tok, scaffold=[{"max_tokens": 4, "regex": regex}])


def test_many_slots_with_no_choice(tok):
    assert walk(tok, guide_for(tok, scaffold=[{"max_tokens": 1, "regex": "a"}] * 2000), 2001).text == "a" * 2000
