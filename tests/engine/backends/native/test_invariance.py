"""The native backend gives the backbone's values, in the same bits whatever else is going on."""

import copy
import functools
import itertools
from random import Random
from unittest.mock import patch

import pytest
import torch
from diffusion_lfm.engine.backends.native.backend import MIN_BF12_PARAMETERS, NativeBackend
from diffusion_lfm.engine.backends.native.build import kernels
from diffusion_lfm.engine.drafters.adapter import AdapterDrafter
from diffusion_lfm.engine.drafters.draft import Draft, rank
from diffusion_lfm.engine.drafters.pacing import DraftCosts, Pacer
from diffusion_lfm.engine.model.backbone import Backbone
from diffusion_lfm.engine.model.batch import ROOT, Segment
from diffusion_lfm.engine.model.cues import as_text, next_cue
from diffusion_lfm.engine.model.quantized import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from helpers import ARCHITECTURES, VOCABULARY, tiny_backbone
from random_blocks import QUANTIZED_FORMATS, random_blocks

pytestmark = pytest.mark.cpu

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}
VARIANTS = {kind: (kind, {}) for kind in ARCHITECTURES} | {
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 22}),
    "no rotary": ("smollm3", {"no_rope_layer_interval": 2}),
    "mistral": ("mistral", {"sliding_window": 18}),
    "dynamic rope": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 60, "num_hidden_layers": 2}),
    "wide": ("lfm2", {"hidden_size": 256, "intermediate_size": 300, "initializer_range": 0.05}),  # threads share it
    "12 bits": ("lfm2_moe", {"hidden_size": 256, "intermediate_size": 300, "initializer_range": 0.05}),
}
QUANTIZED = {kind: ("lfm2", [kind]) for kind in QUANTIZED_FORMATS} | {"mixed": ("lfm2_moe", QUANTIZED_FORMATS)}


def in_blocks(model, kinds):
    """Its matrices become random blocks, as a GGUF file has them. They take the `kinds` in turns."""
    kinds = itertools.cycle(kinds)
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            blocks = random_blocks(next(kinds), *module.weight.shape)
            model.set_submodule(name, QuantizedLinear(blocks, module.bias))
        elif name.endswith(".experts"):
            stacks = (*module.gate_up_proj.chunk(2, dim=1), module.down_proj)
            model.set_submodule(name, QuantizedExperts(*(random_blocks(next(kinds), *stack.shape) for stack in stacks)))
    return model


def with_bf12(backbone):
    with patch.dict(MIN_BF12_PARAMETERS, {kernels().instruction_set: 0}):
        return NativeBackend(backbone)


@functools.cache
@torch.no_grad()
def native(name):
    if name in QUANTIZED:
        architecture, kinds = QUANTIZED[name]
        return NativeBackend(Backbone(in_blocks(tiny_backbone(architecture, hidden_size=64), kinds)))
    kind, changes = VARIANTS[name]
    return (with_bf12 if name == "12 bits" else NativeBackend)(Backbone(tiny_backbone(kind, **changes)))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def text_of(rng, length):
    return [rng.randrange(VOCABULARY) for _ in range(length)]


def read_alone(backend, text):
    with backend.running():
        return backend.logits(backend.forward(backend.batch([Segment(backend.kv_pool().open([]), text)])).hidden(0))


def among_decoys(rng, cache, tokens):
    """A tree, and the path in it that has `tokens`."""
    segment, path = Segment(cache, [], []), []
    for token in tokens:
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            segment.parents.append(rng.randrange(ROOT, len(segment.tokens)))
            segment.tokens += text_of(rng, 1)
        segment.parents.append(path[-1] if path else ROOT)
        path.append(len(segment.tokens))
        segment.tokens.append(token)
    return segment, path


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [*VARIANTS, *QUANTIZED])
def test_logits_have_the_same_bits_in_any_company(name, seed, threads):
    """Texts go in random chunks through trees, beside each other. The last takes its start from the first's cache."""
    backend, rng = native(name), Random(seed)
    texts = [text_of(rng, 90), text_of(rng, 30), text_of(rng, 50)]
    texts.append(texts[0][:70] + text_of(rng, 20))
    expected = [read_alone(backend, text) for text in texts]
    assert all(logits.isfinite().all() and logits.std() > 0.1 for logits in expected)
    pool = backend.kv_pool()
    caches = [pool.open([]) for _ in texts[:-1]]
    while unread := [i for i, cache in enumerate(caches) if cache.tokens != texts[i]]:
        chosen = rng.sample(unread, rng.randint(1, len(unread)))
        chunks = [texts[i][len(caches[i].tokens) :][: rng.choice([1, 1, 2, 7, 13, 40])] for i in chosen]
        segments, paths = zip(*map(among_decoys, [rng] * 4, [caches[i] for i in chosen], chunks), strict=True)
        threads(rng.randint(1, 4))
        with backend.running():
            output = backend.forward(backend.batch(segments))
            for at, (i, path) in enumerate(zip(chosen, paths, strict=True)):
                wanted = expected[i][len(caches[i].tokens) :][: len(path)]
                assert torch.equal(backend.logits(output.hidden(at))[path], wanted)
                assert [best[1] for best in backend.best(backend.logits(output.hidden(at)[path]))] == wanted.argmax(
                    dim=1
                ).tolist()
            output.commit(paths)
        if len(caches) < len(texts) and caches[0].tokens == texts[0]:
            caches.append(pool.open(texts[-1], caches))
            assert len(caches[-1].tokens) >= 64


@pytest.mark.parametrize("name", [*VARIANTS, *QUANTIZED])
def test_silent_rows_change_no_other(name):
    backend, rng = native(name), Random(0)
    texts, pool = {silent: text_of(rng, 20) for silent in (7, 0, 19)}, backend.kv_pool()
    with backend.running():
        output = backend.forward(backend.batch([Segment(pool.open([]), texts[n], silent=n) for n in texts]))
        for i, (silent, text) in enumerate(texts.items()):
            assert torch.equal(backend.logits(output.hidden(i, silent)), read_alone(backend, text)[silent:])
            assert not output.hidden(i)[:silent].any()


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "dynamic rope"])
@torch.no_grad()
def test_logits_are_the_backbones(name):
    backend, text = native(name), text_of(Random(0), 45)
    expected = backend.backbone.model(torch.tensor([text])).logits[0]
    torch.testing.assert_close(read_alone(backend, text), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("held", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("widened", [False, True])
@torch.no_grad()
def test_weights_are_held_exactly(held, widened):
    """Each weight uses all the bits that `held` has, and losing any in 16 bits would be an error of 1e-3 or more."""
    model, text = tiny_backbone("lfm2", tie_word_embeddings=False), text_of(Random(0), 30)
    for weight in model.parameters():
        exact = (weight * (1 + 0.01 * torch.randn_like(weight))).to(held)
        weight.data = exact.float() if widened else exact
    backend = NativeBackend(Backbone(model, feature_layers=[0]))
    expected = copy.deepcopy(model).double()(torch.tensor([text])).logits[0]
    torch.testing.assert_close(read_alone(backend, text).double(), expected, atol=5e-5, rtol=0)
    inputs = backend.forward(backend.batch([Segment(backend.kv_pool().open([]), text)])).states[:, 0]
    assert torch.equal(inputs, model.get_input_embeddings().weight[text].float())
    assert torch.equal(backend.logits(torch.eye(32)), model.lm_head.weight.float().T)


@torch.no_grad()
def test_12_bits_hold_the_embeddings_exactly():
    model, text = tiny_backbone("llama", hidden_size=512), list(range(VOCABULARY))
    table = model.get_input_embeddings().weight
    table[::9, ::251] *= 2.0**-20  # outliers
    table[5], table[6], table[7, 3] = 0, table[6] * 2.0**-90, 0
    backend = with_bf12(Backbone(model, feature_layers=[0]))
    assert backend.struct.embedding.table.max_outliers > 0
    assert backend.weight_bytes() < 0.8 * NativeBackend(Backbone(model)).weight_bytes()
    assert torch.equal(backend.forward(backend.batch([Segment(backend.kv_pool().open([]), text)])).states[:, 0], table)
    assert torch.equal(backend.logits(torch.eye(512)), table.T)


@pytest.mark.parametrize("kind", QUANTIZED_FORMATS)
@torch.no_grad()
def test_blocks_hold_the_embeddings_exactly(kind):
    model, text = tiny_backbone("llama", hidden_size=512, num_hidden_layers=1), list(range(VOCABULARY))
    table = random_blocks(kind, VOCABULARY, 512)
    model.set_input_embeddings(QuantizedEmbedding(table))
    model.lm_head = QuantizedLinear(table)
    backend = NativeBackend(Backbone(model, feature_layers=[0]))
    states = backend.forward(backend.batch([Segment(backend.kv_pool().open([]), text)])).states
    assert torch.equal(states[:, 0], table.dense())


@pytest.mark.parametrize("floor", [-1.0, 0.01, 0.1])
@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_heads_loop_in_c_drafts_as_the_one_in_python(shared_model, monkeypatch, kind, floor):
    engine, rng = shared_model(kind).engine(), Random(0)
    backend, drafter, pool = engine.backend, engine.denoiser, engine.backend.kv_pool()
    assert type(drafter)._run_head is not AdapterDrafter._run_head
    texts = [text_of(rng, period) * repeats for period, repeats in [(2, 1), (1, 30), (3, 9), (20, 2), (40, 1)]]
    texts += [shared_model(kind).generate(torch.tensor([text]), max_new_tokens=30)[0].tolist() for text in texts]
    caches, limits = [pool.open([]) for _ in texts], [1, 2, 15, 9, 4, 12, 3, 16, 7, 20]

    def grow():
        drafts = [Draft(*own, floor, spare=4) for own in zip(caches, texts, limits, strict=True)]
        drafter.grow(drafts, Pacer(backend.costs, DraftCosts(head=0)))
        return [
            dict(zip(one.branches(), [1.0, *(node.reach_probability for node in one.nodes)], strict=True))
            for one in drafts
        ]

    def watch(self, states, rows, pacer):
        """Check each of C's nodes against the head's logits after its branch, and then grow Python's lines."""
        for (draft, own), tree in zip(rows.items(), trees, strict=True):
            for branch, probability in list(tree.items())[1:]:
                cue = torch.tensor([next_cue(as_text(draft.context) + branch[:-1])])
                logits = self.network.logits(states[own[min(len(branch), 3) - 1]][None], cue)
                tokens, confidences = rank(logits[0], self.network.tokens(cue)[0]).tolist()
                assert probability == pytest.approx(
                    tree[branch[:-1]] * confidences[tokens.index(ord(branch[-1]))], rel=1e-4
                )
        AdapterDrafter._run_head(self, states, rows, pacer)

    with backend.running():
        output = backend.forward(backend.batch([Segment(s, text[:-1]) for s, text in zip(caches, texts, strict=True)]))
        drafter.observe(output)
        output.commit([range(len(text) - 1) for text in texts])
        trees = grow()
        monkeypatch.setattr(type(drafter), "_run_head", watch)
        lines = grow()
    assert any(len(tree) > 1 for tree in trees)
    for tree, line, limit in zip(trees, lines, limits, strict=True):
        if len(tree) <= 7 * limit or limit == 1:  # a full tree has spent its room on likelier nodes
            assert {branch: tree[branch] for branch in line} == pytest.approx(line, rel=1e-4)
