"""Best-of-N and rollouts."""

import json
import statistics

import jsonschema
import pytest
import torch
from diffusion_lfm import python_scorer
from diffusion_lfm.engine.decode import calls
from diffusion_lfm.engine.decode.best_of import default_score, requested_function
from diffusion_lfm.engine.decode.rollouts import merge, merge_slots, merge_under_schema
from diffusion_lfm.engine.structure.scaffold import Slot
from helpers import EOS, PROMPT, Collector, batch, new_tokens, run

SAMPLED = {"temperature": 1.0, "seed": 0, "max_new_tokens": 8}
POINT = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 2, "maxItems": 2}
ROUTE = {
    "type": "object",
    "properties": {
        "plan": {"type": "string", "maxLength": 6},
        "path": {"type": "array", "items": POINT, "minItems": 2, "maxItems": 2},
    },
    "required": ["plan", "path"],
    "additionalProperties": False,
}


def test_one_prefill_and_the_same_candidates_in_any_batch_size(model, method, monkeypatch):
    together = run(model, num_return_sequences=5, **SAMPLED, **method)
    assert together.stats["prefill_tokens"] == len(PROMPT)
    assert torch.equal(together.sequences, model.generate(**batch([PROMPT] * 5), **SAMPLED, **method))
    monkeypatch.setattr(calls, "available_memory", lambda device: 0)
    assert torch.equal(run(model, num_return_sequences=5, **SAMPLED, **method).sequences, together.sequences)


def test_the_default_rank_is_the_backbones_log_probability(lfm, tok):
    options = {"suppress_tokens": [EOS], **SAMPLED}
    everyone, streamer = run(lfm, num_return_sequences=4, **options).sequences.to(lfm.device), Collector()
    logprobs = lfm(everyone).logits[:, -9:-1].log_softmax(-1).gather(2, everyone[:, -8:, None]).mean((1, 2))
    output = run(lfm, best_of=4, streamer=streamer, **options)
    assert [score + 1000 for score in output.scores] == pytest.approx(logprobs.tolist(), abs=1e-4)
    assert output.sequences[0].tolist() == everyone[logprobs.argmax()].tolist() == PROMPT + streamer.tokens
    assert output.candidates == [tok.decode(row[-8:]) for row in everyone]


def test_finished_then_healthy_then_likely():
    def score(finish, tokens, logprob):
        return default_score(type("Sequence", (), {"finish": finish, "tokens": tokens, "logprobs": [logprob]}))

    varied, looping = list(range(20)), [5] * 20
    ranked = [
        ("stop", varied, -1),
        ("stop", varied, -500),
        ("stop", looping, -0.1),
        ("length", varied, -0.1),
        ("length", looping, 0),
    ]
    scores = [score(*row) for row in ranked]
    assert scores == sorted(set(scores), reverse=True)


def test_a_scorer_replaces_the_rank_for_each_prompt(model, method, tok):
    options = {"best_of": 3, "num_return_sequences": 2, "scorer": len, "return_dict_in_generate": True}
    output = model.generate(**batch([PROMPT, [9]]), suppress_tokens=[EOS], **options, **SAMPLED, **method)
    assert output.scores == [len(text) for text in output.candidates] and len(output.scores) == 6
    best = [text for at in (0, 3) for text in sorted(output.candidates[at : at + 3], key=len, reverse=True)[:2]]
    assert tok.batch_decode(output.sequences[:, 7:]) == best


def test_the_python_scorer_parses_and_never_runs(tmp_path, lfm):
    answers = [
        "Here:\n```python\ndef add(a, b):\n    return a + b\n```",
        'def add(a, b):\n    """To do."""',
        "def plus(a, b):\n    return a + b",
        f"open({str(tmp_path / 'ran')!r}, 'w')",
        "def add(a, b:\n" + "(" * 5000,
    ]
    assert [python_scorer("add")(text) for text in answers] == [5, 4, 3, 1, 0]
    assert not (tmp_path / "ran").exists()
    for prompt in (
        "Write a function called add.",
        "def helper(): ...\ndef add(a, b):",
        "It should pass: assert add(1) == 1",
    ):
        assert requested_function(prompt) == "add"
    assert len(run(lfm, best_of=2, scorer="python", **SAMPLED).scores) == 2


def test_rollouts_share_a_greedy_start(model, method, tok):
    weights, options = [1, 2, 3, 4], {"json_schema": ROUTE, "max_new_tokens": 90, **method}
    result = model.rollouts([PROMPT], fork_at="path", n=4, temperature=2.0, seed=0, weights=weights, **options)
    greedy = json.loads(tok.decode(new_tokens(model, **options)[:-1]))
    assert {one["plan"] for one in result.candidates} == {greedy["plan"]} == {result.merged["plan"]}
    assert len({str(one["path"]) for one in result.candidates}) > 1
    jsonschema.validate(result.merged, ROUTE)
    assert result.merged["path"][1][0] == round(
        statistics.fmean([one["path"][1][0] for one in result.candidates], weights)
    )
    assert result.stats["shared_tokens"] > 10


def test_rollouts_of_a_scaffold_and_a_batch(model, method):
    scaffold = [{"name": "note", "max_tokens": 3}, "\nx=", {"name": "x", "max_tokens": 1, "regex": "[1-9]"}]
    results = model.rollouts(
        **batch([PROMPT, [9]]), scaffold=scaffold, fork_at="x", n=5, temperature=2.0, seed=0, **method
    )
    assert len(results) == 2
    for result in results:
        assert len({str(one["note"]) for one in result.candidates}) == 1
        assert result.merged["x"] == round(statistics.fmean(one["x"] for one in result.candidates))


def test_cut_rollouts_are_not_merged(lfm):
    with pytest.warns(UserWarning, match="cut short"):
        result = lfm.rollouts([PROMPT], json_schema=ROUTE, fork_at="path", n=2, max_new_tokens=12)
    assert result.candidates == [None, None] and result.merged is None


@pytest.mark.parametrize(
    "bad",
    [{"weights": [1, 2]}, {"weights": [0] * 4}, {"weights": [1, 1, 1, -1]}, {"fork_at": "nope"}, {"n": 10**6}],
    ids=str,
)
def test_bad_rollouts_are_named(lfm, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        lfm.rollouts([PROMPT], **{"json_schema": ROUTE, "fork_at": "path", **bad})


def test_merging():
    values = [
        ({"at": [[0, 0.1], [2, 4]], "go": True, "word": "a", "rare": 1}, 1),
        ({"at": [[1, 0.1], [6, 8]], "go": False, "word": "b"}, 3),
        ({"at": [[9, 9]], "go": True, "word": "a"}, 1),
    ]
    assert merge(values) == {"at": [[0.75, 0.1], [5, 7]], "go": False, "word": "b"}
    pair = [(1, 1), (10, 3)]
    assert merge_under_schema(pair, {"type": "number"}) == 7.75
    assert merge_under_schema(pair, {"anyOf": [{"type": "integer"}, {"type": "null"}]}) == 8
    assert merge_under_schema(pair, {"enum": [1, 10]}) == 10
    assert merge_slots([({"x": 1.5}, 1), ({"x": 1.6}, 2)], [Slot(3, "x", r"\d\.\d")]) == {"x": 1.6}
