"""Drafts without training: they save passes, their chances are true, and the text never depends on them."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from random import Random
from weakref import WeakSet

import pytest
import torch
from diffusion_lfm.engine.backends.base import PassCosts
from diffusion_lfm.engine.backends.torch_backend import TorchBackend
from diffusion_lfm.engine.drafters import memory
from diffusion_lfm.engine.drafters.context import ContextDrafter
from diffusion_lfm.engine.drafters.draft import Draft, Node
from diffusion_lfm.engine.drafters.history import History
from diffusion_lfm.engine.drafters.memory import Memory, SharedMemory
from diffusion_lfm.engine.drafters.pacing import Pacer
from diffusion_lfm.engine.hub.drafters import adapter
from helpers import (
    CONFORMANCE,
    EOS,
    PROMPT,
    ROOT,
    Collector,
    backbone_tokens,
    batch,
    load,
    new_tokens,
    on_device,
    rows_of,
    run,
    save_backbone,
    tiny_backbone,
)
from hypothesis import given
from hypothesis import strategies as st

REPOSITORY = ROOT / "tests/format-1/repository"
LONG = {"max_new_tokens": 40, "eos_token_id": []}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_backbone(tiny_backbone("lfm2"), tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def loaded(base):
    return load(REPOSITORY, base_model=base, drafter="context")


@pytest.fixture
def plain(loaded):
    loaded.engine().drafter.forget()
    return loaded


def counts(output):
    return [output.stats[name] for name in ("forward_passes", "drafted", "accepted")]


def test_it_is_the_default_without_an_adapter(base):
    with pytest.warns(UserWarning, match="only the context drafts"):
        model = load(REPOSITORY, base_model=base)
    stats = run(model, PROMPT * 3).stats
    assert stats["drafter"] == "context" and stats["drafted"] and not stats["denoising_steps"]


@pytest.mark.filterwarnings("error:.*not trained for")
@pytest.mark.parametrize("options", [{}, {"base_model": CONFORMANCE / "lfm2"}], ids=["adapter", "merged"])
def test_it_can_be_chosen_and_is_saved(options, tmp_path):
    options = options or {"base_model": ROOT / "tests/format-1/backbone"}
    load(REPOSITORY, drafter="context", **options).save_pretrained(tmp_path)
    model = load(tmp_path)
    assert run(model).stats["drafter"] == "context" and new_tokens(model) == backbone_tokens(model)
    assert len(new_tokens(model, steps=2, block_size=4, min_new_tokens=24)) == 24


def test_the_longest_match_is_copied(plain):
    assert plain.draft([9, 5, 6, 7, 8, 3, 6, 4, 1, 5, 6])[:4] == [7, 8, 3, 6]
    assert plain.draft([5, 6] * 4) == [5, 6] * 6 and plain.draft([5, 6, 7]) == []


@pytest.mark.parametrize("path", ["reference", "cached", "tuned", "default"])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.3, "seed": 3}, {"no_repeat_ngram_size": 3}, {"pacing": False}],
    ids=str,
)
def test_the_text_never_depends_on_it(plain, path, options, monkeypatch):
    if path == "cached":
        monkeypatch.setattr(TorchBackend, "obstacle", lambda backbone: "the test wants the cached path")
        plain.runtime.reset()
    inputs = batch([PROMPT * 3, [9, 77, 9]])
    options = {"max_new_tokens": 16, "return_dict_in_generate": True, **inputs, **options}
    options |= {"reference": {"use_cache": False}, "default": {}}.get(path, {"compile": False})
    drafted, alone = plain.generate(**options), plain.generate(**options, method="autoregressive")
    if path == "cached":
        plain.runtime.reset()
    assert rows_of(drafted, inputs) == rows_of(alone, inputs) and drafted.stats["drafted"]
    assert path in (drafted.stats["path"], "default")


@pytest.mark.cpu
def test_schemas_and_embeddings(plain, tok):
    schema = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 6, "maxItems": 6}
    embeds = plain.get_input_embeddings()(on_device([PROMPT]))
    for options in ({"input_ids": torch.tensor([PROMPT]), "json_schema": schema}, {"inputs_embeds": embeds}):
        options |= {"max_new_tokens": 60, "return_dict_in_generate": True}
        alone = plain.generate(**options, method="autoregressive")
        for _ in range(2):
            drafted = plain.generate(**options)
            assert torch.equal(drafted.sequences, alone.sequences)
        assert drafted.stats["forward_passes"] < alone.stats["forward_passes"]
    assert len(json.loads(tok.decode(new_tokens(plain, json_schema=schema, max_new_tokens=60)[:-1]))) == 6


@pytest.mark.cpu
def test_earlier_requests_help_until_they_are_forgotten(plain):
    first, second = run(plain, **LONG), run(plain, **LONG)
    assert torch.equal(first.sequences, second.sequences)
    assert second.stats["forward_passes"] < 0.7 * first.stats["forward_passes"]
    plain.engine().drafter.forget()
    assert counts(run(plain, **LONG)) == counts(first)


def test_where_shapes_matter_a_call_repeats_exactly(plain):
    first, second = (run(plain, PROMPT * 2, **LONG, compile=False) for _ in range(2))
    assert counts(first) == counts(second) and first.stats["drafted"]


def test_drafts_that_are_shown_never_quote_other_requests(plain):
    def shown():
        run(plain, PROMPT * 2, **LONG, streamer=(streamer := Collector()))
        return [draft.tolist() for draft in streamer.drafts], plain.draft(PROMPT * 2)

    before = shown()
    run(plain, PROMPT * 2, **LONG)
    assert shown() == before and before[0]


def test_threads_share_a_bounded_memory(plain, monkeypatch):
    monkeypatch.setattr(memory, "MAX_ENDINGS", 50)
    prompts = [[token, 7, token] for token in range(10, 16)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda prompt: new_tokens(plain, prompt), prompts))
    assert answers == [backbone_tokens(plain, prompt) for prompt in prompts]
    assert len(plain.engine().drafter.memory) == 50 * plain.engine().backend.invariant


def guesses_while_reading(past, text):
    guesses = []
    for token in text:
        guesses.append(past.guess(""))
        past.learn({"": [0.0, token, token + 1, 0.0, -0.5]}, [token])
    return guesses


@pytest.mark.cpu
@given(requests=st.lists(st.tuples(st.sampled_from([None, "a", ("a", "b")]), st.binary(min_size=8)), min_size=4))
def test_a_scope_guesses_as_if_no_other_existed(loaded, requests):
    """The tokens are the characters of the scopes' prefixes, so that keys would collide if they could."""
    backend = loaded.engine().backend
    shared, alone = ContextDrafter(backend), {scope: ContextDrafter(backend) for scope, _ in requests}
    for scope, data in requests:
        text = [ord("012:"[byte % 4]) for byte in data]
        expected = guesses_while_reading(alone[scope].history(False, False), text)
        assert guesses_while_reading(shared.history(False, False, scope), text) == expected


def test_any_number_of_scopes_stays_within_one_bound(monkeypatch):
    monkeypatch.setattr(memory, "MAX_ENDINGS", 50)
    monkeypatch.setattr(memory, "MAX_SCOPES", 4)
    shared, alive = SharedMemory(), WeakSet()
    for scope in range(40):
        alive.add(shared.of(scope))
        assert not shared.of(scope).recall("abc")
        shared.of(scope).remember("abc", {scope: 1.0})
        shared.of("regular").remember("xyz", {7: 1.0})
        assert shared.of(scope).recall("abc")[-1] == {scope: 1.0} and len(shared) <= 50
    assert len(alive) == 3 and shared.of("regular").recall("xyz")


@pytest.mark.parametrize("noise", [0.05, 0.9])
def test_confidences_become_probabilities(noise):
    """The backbone is always sure that the text counts on in a circle, but a share of the tokens is random."""
    rng, past, token, promised, held = Random(0), History(Memory()), 0, 0.0, 0
    for turn in range(3000):
        guesses, best = past.guess(""), (token + 1) % 40
        token = rng.randrange(40) if rng.random() < noise else best
        if turn >= 1000:
            promised, held = promised + guesses[best], held + (best == token)
        past.learn({"": [0.0, best, 0.0]}, [token])
    assert promised / 2000 == pytest.approx(held / 2000, abs=0.02)


def test_logits_that_are_not_finite_teach_nothing():
    shared = SharedMemory()
    draft = Draft(None, [1, 2], 4, history=History(shared.of(None)))
    draft.learn([3], [[math.nan, 3, math.nan]])
    assert not len(shared)


@given(text=st.lists(st.integers(3, 7), min_size=8, max_size=40), limit=st.integers(1, 4), spare=st.integers(1, 6))
def test_a_tree_holds_the_likeliest_branches(loaded, text, limit, spare):
    past, drafter = History(Memory()), ContextDrafter(loaded.engine().backend)
    for token in text:
        past.learn({"": [0.0, token, token + 1, 0.0, -0.5]}, [token])
    chances = frontier = {"": 1.0}
    for _ in range(limit):
        frontier = {
            branch + chr(token): chance * confidence
            for branch, chance in frontier.items()
            for token, confidence in past.guess(branch).items()
        }
        chances = chances | frontier
    draft, pacer = Draft(None, text, limit, spare=spare, history=past), Pacer(PassCosts.estimate(), drafter.costs)
    drafter.grow([draft], pacer)
    likeliest = sorted((chance for chance in chances.values() if chance > pacer.floor(1)), reverse=True)
    assert [chances[branch] for branch in draft.branches()] == likeliest[: 1 + draft.size]


def test_copies_and_a_trained_drafters_guesses_share_a_tree(loaded):
    class Trained(ContextDrafter):
        def grow(self, drafts, pacer):
            drafts[0].nodes = [Node(50, -1, 0.6), Node(5, 0, 0.5)]

    backend = loaded.engine().backend
    draft = Draft(None, [3, 4, 5, 6, 3, 4], 3, spare=6, eos=[EOS], history=History(Memory()))
    ContextDrafter(backend, Trained(backend)).grow([draft], Pacer(PassCosts.estimate(), ContextDrafter.costs))
    assert {(50, 5, 6), (5, 6)} <= {tuple(map(ord, branch)) for branch in draft.branches()}
    assert draft.tokens == [50, 5, 6]


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 3}, {"pacing": False}], ids=str)
def test_a_large_backbones_adapter_draws_on_earlier_requests(adapter_folder, options, monkeypatch):
    alone = run(load(adapter_folder("lfm2")), **LONG, **options)
    monkeypatch.setattr(adapter, "MIN_PARAMETERS_FOR_CONTEXT", 0)
    model = load(adapter_folder("lfm2"))
    *_, last = outputs = [run(model, **LONG, **options) for _ in range(3)]
    assert all(torch.equal(output.sequences, alone.sequences) for output in outputs)
    assert last.stats["drafter"] == "adapter" and last.stats["denoising_steps"]
    if "pacing" in options:
        assert counts(last) == counts(alone)
    else:
        assert last.stats["forward_passes"] < alone.stats["forward_passes"]


def test_a_cut_leaves_a_tree():
    nodes = [Node(5, -1, 0.2), Node(6, -1, 0.7), Node(7, 0, 0.1), Node(8, 1, 0.7), Node(9, 3, 0.3), Node(4, 1, 0.25)]
    draft = Draft(None, [1], limit=3, spare=1, nodes=nodes)
    assert draft.tokens == [6, 8, 9]
    draft.cut(0.15)
    assert draft.nodes == [Node(6, -1, 0.7), Node(8, 0, 0.7), Node(9, 1, 0.3), Node(4, 0, 0.25)]


@pytest.mark.parametrize("compiled", [None, False])
def test_the_best_tokens_of_a_row(loaded, compiled):
    logits = torch.randint(40, (5, 333), generator=torch.Generator().manual_seed(0)).float() - 50
    for row, best in zip(logits, loaded.engine(compile=compiled).backend.best(on_device(logits), 4), strict=True):
        tokens = [int(token) for token in best[1:5]]
        assert best[0] == row.sum() and tokens[0] == row.tolist().index(row.max()) and len(set(tokens)) == 4
        assert best[5:] == row[tokens].tolist() == sorted(row.tolist(), reverse=True)[:4]
