"""Schemas as people write them: prices, formats under a small budget, and mistakes."""

import json
import random
import warnings
from decimal import Decimal

import pytest
from diffusion_lfm.engine.structure import schemas
from diffusion_lfm.engine.structure.formats import FORMATS
from diffusion_lfm.engine.structure.schemas import compile_schema, read_schema, satisfies, schema_doubts
from diffusion_lfm.engine.structure.scopes import schema_scope
from walks import allows, answers, guide_for

NUMBER = {"type": "number"}
STEPS = ["0.01", "0.07", "0.05", "0.1", "0.25", "0.29", "0.35", "0.007", "1.1", "2.5", "1e-7"]


@pytest.mark.parametrize("step", STEPS)
def test_multiples_are_decimal(tok, step):
    schema = NUMBER | {"multipleOf": float(step)}
    rng = random.Random(0)
    last_place = Decimal(1).scaleb(Decimal(step).as_tuple().exponent)
    multiples = [Decimal(step) * count for count in (1, 3, 111, -29, 10**20 + 1)]
    for number in [*multiples, Decimal(step) / 2, *(last_place * rng.randint(1, 999) for _ in range(20))]:
        text = f"{number:f}"
        assert allows(tok, schema, text) == satisfies(text.encode(), schema) == (number % Decimal(step) == 0), text


@pytest.mark.parametrize("step", ["0.53", "0.57", "1.14", "0.043", "19.99", "1234.56", "1e-12"])
def test_a_step_that_llguidance_cannot_read_allows_only_multiples(tok, step):
    schema = NUMBER | {"multipleOf": float(step)}
    bounds = {"minimum": 0, "maximum": 9999}
    assert all(allows(tok, schema, f"{(Decimal(step) * count).normalize():f}") for count in (1, 3, -29, 99))
    assert all(Decimal(text) % Decimal(step) == 0 for text in answers(tok, schema | bounds, count=3))


def test_every_step_of_whole_cents_compiles():
    for cents in range(1, 200):
        compile_schema(NUMBER | {"multipleOf": cents / 100})


@pytest.mark.parametrize(
    ("keywords", "values"),
    [
        ({"multipleOf": 0.01, "minimum": 0.07, "maximum": 0.07}, {0.07}),
        ({"multipleOf": 0.1, "minimum": 0.3, "maximum": 0.35}, {0.3}),
        ({"multipleOf": 0.07, "exclusiveMinimum": 0.14, "exclusiveMaximum": 0.35}, {0.21, 0.28}),
        ({"multipleOf": 0.01, "minimum": -0.3, "exclusiveMaximum": -0.28}, {-0.3, -0.29}),
        ({"multipleOf": 0.01, "enum": [1.11, 0.005, 19.99]}, {1.11, 19.99}),
        ({"multipleOf": 0.01, "const": 0.29}, {0.29}),
    ],
)
def test_bounds_and_lists_beside_a_step(tok, keywords, values):
    assert set(map(json.loads, answers(tok, NUMBER | keywords, count=12))) == values


def closing_after(tok, schema, start):
    """The text that the reserve adds to `start`."""
    grammar = guide_for(tok, schema).grammar
    grammar.matcher.consume_tokens(tok.encode(start, add_special_tokens=False))
    grammar.scanner.feed(start.encode())
    return tok.decode(grammar.start() + grammar.closing)


PLAIN = {
    "date": "2000-01-01",
    "time": "00:00:00Z",
    "date-time": "2000-01-01T00:00:00Z",
    "duration": "P0D",
    **dict.fromkeys(("email", "idn-email"), "a@b.co"),
    **dict.fromkeys(("uri", "iri"), "http://a.co"),
    **dict.fromkeys(("uri-reference", "iri-reference", "json-pointer"), ""),
    "hostname": "0",
    "idn-hostname": "a",
    "ipv4": "0.0.0.0",
    "ipv6": "::",
    "relative-json-pointer": "0",
    "uuid": "00000000-0000-0000-0000-000000000000",
    **{f"uuid{version}": f"00000000-0000-{version}000-8000-000000000000" for version in range(1, 9)},
}


def test_each_format_reserves_a_plain_value(tok):
    reserved = {name: json.loads(closing_after(tok, {"type": "string", "format": name}, "")) for name in FORMATS}
    assert reserved == PLAIN


@pytest.mark.parametrize(
    ("keywords", "start", "ending"),
    [
        ({"format": "email"}, '"ada', '@b.co"'),
        ({"format": "email"}, '"ada@', 'b.co"'),
        ({"format": "email"}, '"ada@love', '.co"'),
        ({"format": "email", "minLength": 10}, "", '"someone@example.com"'),
        ({"format": "date-time"}, '"1815-12', '-01T00:00:00Z"'),
        ({"minLength": 6}, "", '"aaaaaa"'),
    ],
)
def test_a_string_that_has_begun_gets_a_plain_ending(tok, keywords, start, ending):
    assert closing_after(tok, {"type": "string"} | keywords, start) == ending


def test_a_name_and_an_email_fit_in_the_tokens_of_their_shortest_text(tok):
    properties = {"name": {"type": "string"}, "email": {"type": "string", "format": "email"}}
    schema = {"type": "object", "properties": properties, "required": ["name", "email"]}
    shortest = '{"name": "", "email": "a@b.co"}'
    assert closing_after(tok, schema, "") == shortest
    assert all("@" in json.loads(text)["email"] for text in answers(tok, schema, room=len(shortest) + 1))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "string"}, "'name' at #, which constrains nothing.*under \"properties\""),
        ({"age": {"type": "integer"}}, "'age' at #"),
        ({"type": "object", "propertes": {}}, "Did you mean 'properties'"),
        ({"tpye": "string"}, "Did you mean 'type'"),
        ({"items": {"type": "string", "max_length": 3}}, "at #/items.*Did you mean 'maxLength'"),
        ({"type": "string", "format": "datetime"}, "the format 'date-time'"),
        ({"type": "array", "maxLength": 3}, "does not apply to the type 'array'"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [{}]}, "another draft"),
    ],
)
def test_a_keyword_that_constrains_nothing_warns(tok, schema, message):
    for _ in range(2):  # the second time its grammar is cached
        with pytest.warns(UserWarning, match=message):
            guide_for(tok, schema)


def test_notes_and_keys_do_not_warn(tok):
    properties = {"propertes": {"type": ["string", "null"], "format": "colour", "x-unit": "m", "default": {"a": 1}}}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        guide_for(tok, {"title": "A", "$comment": "b", "type": "object", "properties": properties, "$defs": {"c": {}}})
    assert len(schema_doubts({f"key{number}": 0 for number in range(1000)})) == 3


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strng"}, "#/type: 'strng' is not a type.*string, number, integer, boolean, null, array, object"),
        ({"properties": {"a": {"type": ["null", "int"]}}}, "#/properties/a/type.*'int'.*The types are"),
        ({"properties": {"a": "string"}}, '#/properties/a: \'string\' is not a schema. Write {"type": "string"}'),
        ({"items": "integer"}, 'Write {"type": "integer"}'),
    ],
)
def test_a_wrong_type_gets_the_right_form(schema, message):
    with pytest.raises(ValueError, match=message):
        compile_schema(schema)


def test_what_is_compiled_stays_in_its_scope(monkeypatch):
    compiled = []
    compile_document = schemas.compile_document
    monkeypatch.setattr(schemas, "compile_document", lambda document: compiled.append(1) or compile_document(document))
    for scope, count in (("ann", 1), ("ann", 1), ("bob", 2)):
        with schema_scope(scope):
            schema = read_schema({"const": "a secret"})
        compile_schema(schema)  # the schema has brought its scope along
        assert len(compiled) == count
