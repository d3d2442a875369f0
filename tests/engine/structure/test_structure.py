import json
import re
import sys

import jsonschema
import pydantic
import pytest
from diffusion_lfm.engine.structure import schemas
from diffusion_lfm.engine.structure.scopes import schema_scope
from helpers import EOS, PROMPT, Collector, batch, new_tokens, rows_of, run
from hypothesis import given
from hypothesis import strategies as st

POINT = {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 2}
leaves = st.sampled_from(
    [
        *({"type": kind} for kind in ("string", "integer", "number", "boolean", "null", "object", "array")),
        {},
        POINT,
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"enum": ["red", 'qu"ote', 7]},
        {"type": "integer", "minimum": 250, "maximum": 260},
        {"type": "string", "minLength": 3, "maxLength": 5},
        {"type": "string", "pattern": "^[a-z]+@[a-z]+\\.[A-Z]{2}$"},
        {"type": "string", "format": "date"},
    ]
)


def record(properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:2], "additionalProperties": False}


any_schema = st.recursive(
    leaves,
    lambda inner: (
        st.dictionaries(st.sampled_from(["a", "name", "é"]), inner).map(record)
        | inner.map(lambda items: {"type": "array", "items": items, "minItems": 1})
        | st.lists(inner, min_size=2, max_size=2).map(lambda options: {"anyOf": options})
    ),
    max_leaves=3,
)
PERSON = record({"name": {"type": "string"}, "age": {"type": "integer"}})


@pytest.mark.slow
@given(schema=any_schema, seed=st.integers(0, 3))
def test_any_schema_finishes_valid_from_random_weights(model, method, tok, schema, seed):
    output = run(model, json_schema=schema, tokenizer=tok, max_new_tokens=60, temperature=seed % 2, seed=seed, **method)
    tokens = output.sequences[0, len(PROMPT) :].tolist()
    assert output.finish_reasons == ["stop"] and tokens[-1] == EOS and len(tokens) <= 60
    jsonschema.validate(json.loads(tok.decode(tokens[:-1])), schema)


@given(schema=any_schema)
def test_speculative_equals_autoregressive(model, tok, schema):
    options = {"json_schema": schema, "tokenizer": tok, "max_new_tokens": 50, "block_size": 6}
    assert new_tokens(model, method="speculative", **options) == new_tokens(model, method="autoregressive", **options)


def test_forced_tokens_are_free(model, method, tok):
    schema = record({"a_long_name_for_a_key": {"const": "a fixed value"}, "flag": {"type": "boolean"}})
    output = run(model, json_schema=schema, max_new_tokens=99, **method)
    assert output.stats["forward_passes"] <= 4 < 30 < output.stats["tokens"] and not output.stats["steered"]
    assert tok.decode(new_tokens(model, json_schema={"const": "all"}, **method)[:-1]) == '"all"'


def test_steering_waits_until_the_budget_needs_it(lfm, tok):
    options = {"json_schema": {"type": "array", "items": {"type": "boolean"}}}
    options["suppress_tokens"] = [token for token in range(384) if "]" in tok.decode([token])]
    short, long = (run(lfm, max_new_tokens=n, **options) for n in (40, 80))
    assert short.stats["steered"] == 1 and short.stats["tokens"] >= 40 - 7
    assert short.sequences[0, :-8].tolist() == long.sequences[0, : short.sequences.shape[1] - 8].tolist()


def test_a_cut_result_says_so(model, method):
    assert run(model, json_schema=PERSON, max_new_tokens=9, **method).finish_reasons == ["length"]
    assert run(model, json_schema=PERSON, stop_strings=["name"], **method).finish_reasons == ["length"]
    with pytest.warns(UserWarning, match="cut short"):
        model.generate([PROMPT], json_schema=PERSON, max_new_tokens=9, **method)


def test_the_three_forms_of_a_schema(lfm, tok):
    class Pet(pydantic.BaseModel):
        age: int

    class Owner(pydantic.BaseModel):
        pet: Pet

    forms = (Owner, Owner.model_json_schema(), json.dumps(Owner.model_json_schema()))
    texts = {tok.decode(new_tokens(lfm, json_schema=form, max_new_tokens=40)[:-1]) for form in forms}
    assert isinstance(Owner.model_validate_json(texts.pop()).pet.age, int) and not texts


@pytest.mark.parametrize(
    "structure", [{"json_schema": PERSON}, {"scaffold": ["A: ", 5, "\nB: ", 4]}], ids=["json", "scaffold"]
)
def test_batches_and_streams(model, method, structure):
    options, inputs, streamer = {"max_new_tokens": 40, **structure, **method}, batch([PROMPT, [9]]), Collector()
    singles = [new_tokens(model, streamer=streamer, **options), new_tokens(model, [9], **options)]
    assert rows_of(model.generate(**inputs, **options, return_dict_in_generate=True), inputs) == singles
    assert streamer.tokens == singles[0]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record({"tags": {"type": "array", "uniqueItems": True}}), "'uniqueItems' at #/properties/tags"),
        (record({"x": {"not": {"type": "null"}}}), "'not' at #/properties/x"),
        (record({"x": {"type": "text"}}), "#/properties/x/type"),
        (record({"x": {"type": "integer", "minimum": 5, "maximum": 1}}), "m' at #/properties/x"),
        (record({"x": {"$ref": "#/$defs/missing"}}), "'$ref' at #/properties/x"),
        (record({"x": {"$ref": "https://example.invalid/s.json"}}), "at #/properties/x, which is never fetched"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        (record({"x": {"type": "object", "minProperties": 2}}), "'minProperties' at #/properties/x"),
        (nested(200), "nested more than 64"),
        ({"description": "x" * 2**20}, "over the limit"),
    ],
)
def test_a_schema_is_refused_with_its_keyword_and_place(lfm, schema, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        run(lfm, json_schema=schema)


def test_a_missing_extra_names_the_install_command(lfm, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with schema_scope("with nothing cached"), pytest.raises(ImportError, match="pip install llguidance"):
        run(lfm, json_schema=PERSON)
    assert run(lfm, scaffold=["Free slots need no grammar: ", 3], max_new_tokens=None).finish_reasons == ["stop"]


fixed_text = st.text(min_size=1, max_size=6) | st.sampled_from(["<|im_end|>", '"\\/{}[]', " , .", "\r\n\t", "🙂"])


@pytest.mark.slow
@given(texts=st.tuples(fixed_text, fixed_text, fixed_text), seed=st.integers(0, 3))
def test_fixed_text_is_exact_and_slots_honour_their_limits(model, method, tok, texts, seed):
    regex = r"[0-9]+\.[0-9]"
    scaffold = [
        texts[0],
        {"name": "a", "max_tokens": 7},
        texts[1],
        {"name": "b", "max_tokens": 5, "regex": regex},
        texts[2],
    ]
    output = run(
        model, scaffold=scaffold, tokenizer=tok, max_new_tokens=None, temperature=seed % 2, seed=seed, **method
    )
    *tokens, last = output.sequences[0, len(PROMPT) :].tolist()
    (slots,) = output.slots
    assert tok.decode(tokens, skip_special_tokens=True) == texts[0] + slots["a"] + texts[1] + slots["b"] + texts[2]
    assert last == EOS and output.finish_reasons == ["stop"] and re.fullmatch(regex, slots["b"])


@pytest.mark.parametrize("ending", ["<|im_end|>", "\n"])
def test_a_slot_ends_early_without_filler(model, method, tok, ending):
    x, end = tok.encode("x", add_special_tokens=False)[0], tok.encode(ending, add_special_tokens=False)[0]

    def two_letters(ids, scores):
        scores[0, end if ids[0, -2:].tolist() == [x, x] else x] = 99
        return scores

    scaffold = ["A:", {"name": "a", "max_tokens": 9}, "\nB:", {"name": "b", "max_tokens": 1}, 1, "."]
    output = run(model, scaffold=scaffold, logits_processor=[two_letters], **method)
    assert tok.decode(output.sequences[0, len(PROMPT) :]) == "A:xx\nB:xx.<|im_end|>"
    assert output.slots == [{"a": "xx", "b": "x"}]


def test_a_slot_is_denoised_in_parallel_and_sees_the_text_after_it(shared_model):
    def fill(after):
        return run(
            shared_model("merged"),
            scaffold=["A:", {"name": "a", "max_tokens": 12}, after],
            steps=2,
            suppress_tokens=[EOS],
            max_new_tokens=None,
        )

    one, other = fill("@" + "first " * 9), fill("@" + "9?Z" * 9)
    assert one.slots != other.slots and one.stats["denoising_steps"] == 2


def test_fixed_tokens_are_exempt_from_bans(model, method, tok):
    tokens = new_tokens(model, scaffold=["zzzz", 2, "zzzz"], max_repeat=1, no_repeat_ngram_size=2, **method)
    assert re.fullmatch("zzzz.*zzzz", tok.decode(tokens[:-1]), re.DOTALL)


def test_a_regex_that_cannot_fit_is_refused(lfm):
    with pytest.raises(ValueError, match="Raise max_tokens"):
        run(lfm, scaffold=[{"max_tokens": 2, "regex": "[xz]{30}"}])


def test_a_regex_fits_by_its_shortest_branch(model, method):
    scaffold = [{"name": "word", "max_tokens": 1, "regex": "0qzqzqz|z"}]
    assert run(model, scaffold=scaffold, **method).slots == [{"word": "z"}]


@pytest.mark.parametrize(
    "schema",
    [
        record({"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}),
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.001},
        *({"type": "string", "format": name} for name in ("email", "date-time", "uuid", "uri", "ipv4")),
    ],
    ids=str,
)
def test_a_closing_is_found_where_a_greedy_one_would_loop(lfm, tok, schema):
    for seed in range(4):
        output = run(
            lfm,
            json_schema=record({"a": schema}) if "format" in schema else schema,
            temperature=2.0,
            seed=seed,
            max_new_tokens=50,
        )
        assert output.finish_reasons == ["stop"]
        value = json.loads(tok.decode(output.sequences[0, len(PROMPT) : -1]))
        jsonschema.validate(value["a"] if "format" in schema else value, schema)


def test_what_the_grammar_lets_through_wrongly_is_not_complete(lfm, monkeypatch):
    monkeypatch.setattr(
        "diffusion_lfm.engine.structure.guides.answer_grammar", lambda schema: schemas.compile_schema({"const": 1})
    )
    assert run(lfm, json_schema={"const": 2}).finish_reasons == ["invalid"]
