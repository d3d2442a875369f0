"""Drafts that go by the sampling noise, and trees under a guide."""

import copy
from random import Random

import pytest
import torch
from diffusion_lfm.engine.drafters.adapter import AdapterDrafter
from diffusion_lfm.engine.drafters.draft import Draft, Node
from diffusion_lfm.engine.drafters.history import History
from diffusion_lfm.engine.drafters.judging import Noise
from diffusion_lfm.engine.drafters.memory import Memory
from diffusion_lfm.engine.drafters.pacing import DraftCosts, Pacer
from diffusion_lfm.engine.model.batch import ROOT, Segment
from diffusion_lfm.engine.model.noise import gumbel_rows
from helpers import PROMPT, load, run

SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green", "blue"]}, "name": {"type": "string", "maxLength": 6}},
        "required": ["colour", "name"],
    },
    "minItems": 2,
    "maxItems": 3,
}


def reach_by_branch(draft):
    return dict(zip(draft.branches()[1:], [node.reach_probability for node in draft.nodes], strict=True))


def test_undoing_the_noise_gives_back_the_probabilities():
    noise = Noise(key=-5, position=9, level=0.8)
    probabilities = {3: 0.5, 70_000: 0.2, 9: 0.01}
    assert noise.judge(probabilities, 2) != pytest.approx(probabilities, abs=0.01)
    assert noise.undo(noise.judge(probabilities, 2), 2) == pytest.approx(probabilities)


def test_the_context_foresees_a_sampled_token_by_its_noise():
    """Four tokens are always equally likely, so without the noise a quarter of the guesses would hold."""
    history = History(Memory(), sampled=True)
    held = promised = 0
    for position, token in enumerate(gumbel_rows(7, range(600), 4, torch.device("cpu")).argmax(dim=1).tolist()):
        noise = Noise(7, position, 1.0)
        confidences = history.guess("", noise)
        if position >= 200:
            best = max(confidences, key=confidences.get)
            held += best == token
            promised += confidences[best]
        history.learn({"": [0.0, 0, 1, 2, 3, 0.0, 0.0, 0.0, 0.0]}, [token], noise)
    assert held > 0.55 * 400 and 0.5 * held < promised < 1.1 * held


@pytest.mark.cpu
def test_sampled_trees_are_the_same_in_c_and_in_python(lfm, monkeypatch):
    backend, drafter = lfm.engine().backend, lfm.engine().denoiser
    texts = [[Random(seed).randrange(3, 300) for seed in range(length)] * 2 for length in (2, 5, 9, 14)]
    pool = backend.kv_pool()
    caches = [pool.open([]) for _ in texts]

    def grow(temperatures):
        drafts = [
            Draft(cache, text, 9, 0.01, spare=6, temperature=temperature, key=-len(text), position=len(text))
            for cache, text, temperature in zip(caches, texts, temperatures, strict=True)
        ]
        drafter.grow(drafts, Pacer(backend.costs, DraftCosts(head=0)))
        return [reach_by_branch(draft) for draft in drafts]

    with backend.running():
        output = backend.forward(backend.batch([Segment(c, text[:-1]) for c, text in zip(caches, texts, strict=True)]))
        output.commit([range(len(text) - 1) for text in texts])
        greedy = grow([0, 0, 0, 0])
        in_c = grow([0.3, 0, 0.8, 1.2])
        monkeypatch.setattr(type(drafter), "_run_head", AdapterDrafter._run_head)
        in_python = grow([0.3, 0, 0.8, 1.2])
    assert [tree == greedy_tree for tree, greedy_tree in zip(in_c, greedy, strict=True)] == [False, True, False, False]
    for tree, expected in zip(in_c, in_python, strict=True):
        assert tree and tree == pytest.approx(expected, rel=1e-3)


class Toy:
    """A guide that forbids 9, and any token twice in a row. After 5 it forces 6 and 7, and 8 ends the text."""

    done = False
    last = 9

    def copy(self):
        return copy.copy(self)

    def forbidden(self):
        return torch.zeros(10, dtype=torch.bool).index_fill(0, torch.tensor([9, self.last]), True)

    def advance(self, token, room):
        forced = [6, 7] if token == 5 else []
        self.last = [token, *forced][-1]
        self.done = token == 8
        return [token], forced


def test_a_guide_prunes_and_completes_a_tree():
    nodes = [
        Node(5, ROOT, 0.5),
        Node(9, ROOT, 0.2),  # forbidden
        Node(1, ROOT, 0.2),
        Node(8, ROOT, 0.1),  # it ends the text
        Node(6, 0, 0.25),  # forced anyway
        Node(2, 0, 0.2),  # in a forced token's place
        Node(3, 1, 0.2),
        Node(1, 2, 0.1),  # forbidden on this branch only
        Node(7, 2, 0.1),
        Node(7, 4, 0.2),
        Node(1, 9, 0.1),
        Node(7, 9, 0.1),
    ]
    draft = Draft(None, [1], limit=6, spare=6, guide=Toy())
    draft.adopt(nodes)
    expected = {(5,): 0.5, (5, 6): 0.5, (5, 6, 7): 0.5, (5, 6, 7, 1): 0.25, (1,): 0.2, (1, 7): 0.1}
    assert {tuple(map(ord, branch)): reach for branch, reach in reach_by_branch(draft).items()} == expected


def test_runners_up_stay_where_the_best_is_forbidden():
    draft = Draft(None, [1], limit=2, spare=6, guide=Toy())
    draft.follow([[[9, 5, 2], [0.5, 0.3, 0.1]], [[3], [0.9]]])
    assert draft.nodes == [Node(5, ROOT, 0.3), Node(6, 0, 0.3), Node(2, ROOT, 0.1)]


@pytest.mark.parametrize("drafter", [None, "context"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_p": 0.9, "seed": 1}], ids=["greedy", "sampled"])
def test_drafts_under_a_schema_branch_and_keep_the_text(adapter_folder, monkeypatch, drafter, sampling):
    model = load(adapter_folder("lfm2"), drafter=drafter)
    forks = []
    cut = Draft.cut

    def watch(draft, min_probability):
        cut(draft, min_probability)
        parents = [node.parent for node in draft.nodes]
        forks.append(len(parents) - len(set(parents)))

    monkeypatch.setattr(Draft, "cut", watch)
    monkeypatch.setattr(Pacer, "_price", lambda self, rows: 0)
    monkeypatch.setattr(Pacer, "should_draft", lambda self, rows: True)
    options = {"json_schema": SCHEMA, "max_new_tokens": 150, **sampling}
    plain = run(model, PROMPT, method="autoregressive", **options)
    *_, drafted = [run(model, PROMPT, **options) for _ in range(2)]  # the first fills the draft memory
    assert torch.equal(drafted.sequences, plain.sequences)
    assert drafted.stats["forward_passes"] < plain.stats["forward_passes"] and any(forks)
