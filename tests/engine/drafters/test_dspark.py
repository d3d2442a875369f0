"""Published drafters give the drafts that their own code gives."""

import json
import math
import shutil
from dataclasses import replace
from itertools import count, takewhile
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from diffusion_lfm.engine.backends.native.abi import Format
from diffusion_lfm.engine.backends.native.rounding import round_matrix
from diffusion_lfm.engine.backends.torch_backend import TorchBackend
from diffusion_lfm.engine.decode.options import Options
from diffusion_lfm.engine.decode.scheduler import Scheduler
from diffusion_lfm.engine.decode.sequence import Sequence
from diffusion_lfm.engine.drafters import native_dspark
from diffusion_lfm.engine.drafters.draft import Draft, as_candidates
from diffusion_lfm.engine.drafters.judging import SHORTLIST, Noise
from diffusion_lfm.engine.drafters.pacing import Pacer
from diffusion_lfm.engine.hub.drafters import dspark
from diffusion_lfm.engine.hub.drafters.dspark_config import check_fit
from diffusion_lfm.engine.model.batch import Segment
from helpers import (
    ARCHITECTURES,
    CONFORMANCE,
    EOS,
    PROMPT,
    ROOT,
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
from safetensors.torch import load_file, save_file
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding, rotate_half

DRAFTERS = CONFORMANCE / "drafters"
needs_lfm3 = pytest.mark.skipif("lfm3" not in ARCHITECTURES, reason="this transformers has no LFM3")
LAYOUTS = ["dflash", "dspark", "liquid", "dflash_window", pytest.param("speculators", marks=needs_lfm3)]


def with_drafter(drafter, base=None, **options):
    base = base or CONFORMANCE / ("lfm3" if drafter.name == "speculators" else "lfm2")
    return load(ROOT / "tests/format-1/repository", base_model=base, drafter=drafter, **options)


def changed_copy(name, folder, settings=(), tensors=lambda tensors: tensors):
    copy = shutil.copytree(DRAFTERS / name, folder / name)
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | dict(settings)))
    save_file(tensors(load_file(DRAFTERS / name / "model.safetensors")), copy / "model.safetensors")
    return copy


def blocks_of(model, contexts, compile=True, **settings):
    """Draft after all contexts in one pass. Returns each one's candidates, as [positions, 2, k]."""
    engine = model.engine(compile=compile)
    backend, drafter = engine.backend, engine.drafter.trained
    pool, drafts, blocks = backend.kv_pool(), [], []
    with backend.running():
        for number, context in enumerate(contexts):
            cache = pool.open([])
            output = backend.forward(backend.batch([Segment(cache, context[:-1])]))
            drafter.observe(output)
            output.commit([range(len(context) - 1)])
            drafts.append(Draft(cache, context, 16, **{name: values[number] for name, values in settings.items()}))
            drafts[-1].follow = lambda block: blocks.append(torch.tensor(block, dtype=torch.float64))
        drafter.grow(drafts, Pacer(backend.costs, drafter.costs))
    return blocks


@pytest.mark.parametrize("path", ["reference", "cached", "tuned", "compiled"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_drafts_and_confidences(name, path, monkeypatch):
    model, seen, follow = with_drafter(DRAFTERS / name, dtype=torch.float32), [], Draft.follow
    if path == "cached":
        monkeypatch.setattr(TorchBackend, "obstacle", lambda backbone: "the test wants the cached path")
    engine = model.engine(use_cache=path != "reference", compile=path == "compiled")
    assert engine.backend.name == path
    monkeypatch.setattr(model, "engine", lambda *args: engine)
    monkeypatch.setattr(Draft, "follow", lambda self, block: seen.append((self.context, block)) or follow(self, block))
    for case in json.loads((DRAFTERS / name / "expected.json").read_text())["cases"]:
        assert new_tokens(model, case["prompt"], pacing=False) == case["greedy"]
        in_passing = {len(context): [int(cache[0][0]) for cache in block] for context, block in seen}
        for expected in case["drafts"]:
            assert model.draft(expected["context"]) == expected["draft"]
            assert in_passing.get(len(expected["context"]), expected["draft"]) == expected["draft"]
            if "confidence" in expected:
                assert [cache[1][0] for cache in seen[-1][1]] == pytest.approx(expected["confidence"], abs=1e-4)
        assert sum(len(one["context"]) in in_passing for one in case["drafts"]) >= 2
        seen.clear()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 1}], ids=["greedy", "sampled"])
def test_the_text_never_depends_on_the_drafter(sampling, tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["conv", "full_attention"] * 3}
    base = save_backbone(tiny_backbone("lfm2_moe", hidden_size=48, **layers), tmp_path)
    model, inputs = with_drafter(DRAFTERS / "liquid", base), batch([[1, 38, 190], [9], [5] * 8])
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, **inputs, **sampling}
    drafted, plain = model.generate(**options, pacing=False), model.generate(**options, method="autoregressive")
    assert rows_of(drafted, inputs) == rows_of(plain, inputs)
    assert (drafted.stats["drafter"], plain.stats["drafter"]) == ("dspark", None) and drafted.stats["drafted"] > 30


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["dflash", "dspark", "liquid"])
def test_a_large_one_is_trimmed_and_held_in_8_bits(name, monkeypatch):
    contexts = [
        case["context"] for case in json.loads((DRAFTERS / name / "expected.json").read_text())["cases"][0]["drafts"]
    ]
    whole = [with_drafter(DRAFTERS / name).draft(context) for context in contexts]
    monkeypatch.setattr(dspark, "DRAFTED_IDS", 200)
    model = with_drafter(DRAFTERS / name)
    trimmed = [model.draft(context) for context in contexts]
    assert max(map(max, trimmed)) < 200 <= max(map(max, whole))
    for ours, theirs in zip(trimmed, whole, strict=True):
        common = list(takewhile(lambda token: token < 200, theirs))
        assert ours[: len(common)] == common

    monkeypatch.setattr(native_dspark, "MIN_CACHED_PARAMETERS", 1)
    model = with_drafter(DRAFTERS / name)
    assert model.engine().drafter.trained.struct.features.format == Format.Q8_0
    assert (
        sum(model.draft(context)[0] == own[0] for context, own in zip(contexts, trimmed, strict=True))
        >= len(contexts) - 1
    )
    sampled = {"temperature": 0.8, "seed": 1}
    assert new_tokens(model, pacing=False, **sampled) == new_tokens(model, method="autoregressive", **sampled)


def test_a_prefix_that_the_drafter_never_saw_is_read_again():
    model = with_drafter(DRAFTERS / "dflash")
    for method, read in (("autoregressive", 12), ("speculative", 2)):
        first = run(model, method=method, max_new_tokens=4, suppress_tokens=[EOS])
        again = run(model, [*first.sequences[0].tolist(), 7], past_key_values=first.past_key_values)
        assert again.stats["prefill_tokens"] == read


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["liquid", "dflash_window"])
def test_a_context_that_is_stored_late_gives_the_same_drafts(name, monkeypatch):
    """Drafting mostly pauses. A second request takes a prefix from the first while that runs, and a third after it."""
    engine, store = with_drafter(DRAFTERS / name).engine(), native_dspark.NativeBlockDrafter._store_context

    def drafts_and_stores(deferred_rows):
        blocks, stores, rounds = [], [], count(1)
        monkeypatch.setattr(native_dspark, "DEFERRED_ROWS", deferred_rows)
        monkeypatch.setattr(Pacer, "should_draft", lambda *_: next(rounds) % 21 == 0)
        monkeypatch.setattr(Pacer, "floor", lambda *_: 0.0)
        monkeypatch.setattr(Pacer, "choose_cut", lambda *_: math.inf)
        monkeypatch.setattr(Draft, "follow", lambda self, block: blocks.append(block))
        monkeypatch.setattr(type(engine.drafter.trained), "_store_context", lambda *args: stores.append(store(*args)))
        scheduler = Scheduler(engine)
        options = Options("speculative", block_size=4, steps=1, temperature=(0.0,), max_new_tokens=45)

        def start(prompt, cache=None, keep_cache=True):
            sequence = Sequence(prompt, options, options.sampler(seed=0, stream=0))
            sequence.cache = cache
            scheduler.add(sequence, keep_cache=keep_cache)
            return sequence

        first = start(PROMPT, keep_cache=False)
        for _ in range(10):
            scheduler.step()
        second = start(first.context())
        scheduler.step()
        scheduler.abort(first)
        while scheduler.busy:
            scheduler.step()
        third = start([*second.context(), 9], second.cache)
        while scheduler.busy:
            scheduler.step()
        assert second.reused > len(PROMPT) and third.reused > second.reused + 40
        return blocks, len(stores)

    (at_once, every_pass), (late, seldom) = drafts_and_stores(1), drafts_and_stores(16)
    assert late == at_once and len(late) >= 4 and all(late) and seldom < every_pass / 4


def test_a_saved_repository_remembers_its_drafter(tmp_path):
    model = with_drafter(DRAFTERS / "dspark")
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert again.draft(torch.tensor([[1, 5, 9]])) == model.draft([1, 5, 9]) and new_tokens(again) == backbone_tokens(
        model
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "hidden_size=64, and this backbone needs 48"),
        ({"vocab_size": 999}, "vocab_size=999"),
        ({"num_target_layers": 16}, "num_target_layers=16"),
        ({"target_layer_ids": [0, 2, 9]}, "target_layer_ids"),
        ({"markov_head_type": "gated"}, "markov_head_type"),
        ({"architectures": ["LlamaForCausalLM"]}, "is a LlamaForCausalLM"),
        ({"intermediate_size": 8}, "wrong shape: layers.0.mlp"),
        ({"layer_types": ["sliding_attention"] * 2}, "use_sliding_window=False"),
        ({"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True}, "sliding_window=None"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"target_layer_ids": []}, "target_layer_ids"),
        ({"block_size": 2.5}, "block_size=2.5"),
        ({"num_attention_heads": "four"}, "can't be downloaded or read"),
        ({"block_size": None}, "can't be downloaded or read"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tmp_path, change, message):
    file = shutil.copytree(DRAFTERS / "dspark", tmp_path / "drafter") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises((ValueError, OSError), match=message):
        with_drafter(file.parent)


def test_a_plain_backbone_drafts_with_it(tmp_path, recwarn):
    base = save_backbone(tiny_backbone("llama", hidden_size=48, num_hidden_layers=6), tmp_path)
    model = with_drafter(DRAFTERS / "liquid", base)
    assert new_tokens(model) == backbone_tokens(model) and run(model).stats["denoising_steps"]
    assert not any("not trained for" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("name", ["LFM2.5-1.2B-Instruct", "LFM2.5-2.6B"])
def test_liquids_real_configs_fit_their_backbones(name):
    file = ROOT.parent / f"shared/data/published/{name}-DSpark.config.json"
    if not file.exists():
        pytest.skip("the published configs are not here")
    config = json.loads(file.read_text())
    depth = config["dflash_config"]["num_target_layers"]
    check_fit(name, config, SimpleNamespace(hidden_size=2048, vocab_size=config["vocab_size"], num_hidden_layers=depth))
    with torch.device("meta"):
        sizes = [weight.numel() for weight in dspark.BlockWeights(config).parameters()]
    assert sum(sizes) == 295_725_953 + 2 * 256 * (config["vocab_size"] - 65536)


def test_the_shape_of_lfm3s_drafter_has_its_published_size():
    config = json.loads((DRAFTERS / "speculators/config.json").read_text())
    config |= {"aux_hidden_state_layer_ids": [3, 11, 19, 23], "draft_vocab_size": 32000, "markov_rank": 256}
    config["transformer_layer_config"] |= {
        "vocab_size": 128000,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] * 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
    }
    check_fit("it", config, SimpleNamespace(hidden_size=2048, vocab_size=128000, num_hidden_layers=24))
    with torch.device("meta"):
        stored = dspark.BlockWeights(config).state_dict().values()
    assert sum(tensor.numel() for tensor in stored) + 128000 == 316_395_009  # its file also has t2d


def plain_forward(model, folder, context, causal):
    """The published forward rule, with explicit masks, for a drafter without DSpark's heads. Returns its logits."""
    settings = json.loads((folder / "config.json").read_text())
    drafter, size, past = model.drafter.in_dtype(torch.float32), settings["block_size"], len(context) - 1
    hidden = model.backbone(on_device([context[:-1]]), output_hidden_states=True).hidden_states
    features = drafter.hidden_norm(drafter.fc(torch.cat([hidden[depth] for depth in drafter.feature_layers], dim=2)))
    x = model.get_input_embeddings()(on_device([[context[-1]] + [drafter.config.mask_token] * (size - 1)]))
    positions = on_device(range(past + size))
    cos, sin = Qwen3RotaryEmbedding(drafter.config.layers).to(x.device)(x, positions[None])
    ahead = positions - positions[past:, None]

    def heads(values):
        return values.unflatten(2, (-1, settings["head_dim"])).transpose(1, 2)

    for layer, kind in zip(drafter.layers, settings["layer_types"], strict=True):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        both = torch.cat([features, normed], dim=1)
        q, k = attention.q_norm(heads(attention.q_proj(normed))), attention.k_norm(heads(attention.k_proj(both)))
        q, k = q * cos[:, past:] + rotate_half(q) * sin[:, past:], k * cos + rotate_half(k) * sin
        visible = ahead.abs() < (settings["sliding_window"] if kind == "sliding_attention" else 10**6)
        visible &= ahead <= (0 if causal else size)
        mixed = F.scaled_dot_product_attention(q, k, heads(attention.v_proj(both)), visible, enable_gqa=True)
        x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.get_output_embeddings()(drafter.norm(x))[0, 1:].cpu()


@pytest.mark.parametrize("window", [1, 3, 40])
@pytest.mark.parametrize("causal", [True, False])
@torch.no_grad()
def test_is_causal_decides_for_every_layer_and_a_window_reaches_both_ways(tmp_path, causal, window):
    sections = {"dflash_config": {"mask_token_id": 382, "target_layer_ids": [4, -1, 2]}}  # -1 is the embeddings
    folder = changed_copy("dflash_window", tmp_path, {"is_causal": causal, "sliding_window": window, **sections})
    model, contexts = with_drafter(folder, dtype=torch.float32), [PROMPT * 5, PROMPT[:2]]
    for compile in (False, True):
        for context, block in zip(contexts, blocks_of(model, contexts, compile), strict=True):
            expected = plain_forward(model, folder, context, causal).softmax(dim=1).topk(block.shape[2])
            assert block[:, 0, 0].tolist() == expected.indices[:, 0].tolist()
            torch.testing.assert_close(block[:, 1].float(), expected.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("compile", [False, True])
@torch.no_grad()
def test_the_noise_chooses_and_judges_the_guesses(compile, tmp_path):
    folder = changed_copy("dflash_window", tmp_path, {"is_causal": False})
    model, noise = with_drafter(folder, dtype=torch.float32), Noise(key=-5, position=3, level=0.8)
    shortlists = plain_forward(model, folder, PROMPT, causal=False).softmax(dim=1).topk(SHORTLIST)
    (block,) = blocks_of(model, [PROMPT], compile, temperature=[0.8], key=[-5], position=[3])
    assert block[:, 0, 0].tolist() != shortlists.indices[:, 0].tolist()
    for depth, (tokens, confidences) in enumerate(block.tolist()):
        listed = dict(zip(shortlists.indices[depth].tolist(), shortlists.values[depth].tolist(), strict=True))
        expected = as_candidates(noise.judge_shortlist(listed, depth))
        assert tokens == expected[0] and confidences == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("name", LAYOUTS)
def test_c_and_torch_agree_on_a_mixed_batch_and_c_stops_where_a_guess_would_be_cut(name):
    model, contexts = with_drafter(DRAFTERS / name, dtype=torch.float32), [PROMPT * 4, PROMPT[:3], PROMPT]
    sampling = {"temperature": [0.0, 0.7, 1.5], "key": [0, -(2**62), 7], "position": [0, 9, 2]}
    whole = blocks_of(model, contexts, **sampling)
    for native, in_torch in zip(whole, blocks_of(model, contexts, compile=False, **sampling), strict=True):
        torch.testing.assert_close(native, in_torch, atol=1e-4, rtol=0)
        assert (native[:, 1].diff() <= 0).all() and (native[:, 1].sum(dim=1) <= 1 + 1e-6).all()
    lengths = [1, 4, 2]
    floors = [1.001 * float(block[:length, 1, 0].prod()) for block, length in zip(whole, lengths, strict=True)]
    for cut, block, length in zip(blocks_of(model, contexts, floor=floors, **sampling), whole, lengths, strict=True):
        assert cut.equal(block[:length])


@needs_lfm3
def test_the_other_forms_of_a_speculators_file(tmp_path):
    whole = with_drafter(DRAFTERS / "speculators")
    later = with_drafter(changed_copy("speculators", tmp_path / "later", {"sample_from_anchor": False}))
    assert (whole.drafter.length, later.drafter.length, len(later.draft(PROMPT))) == (8, 7, 7)
    for number, two_way in enumerate([{"sliding_window_non_causal": True}, {"is_causal": False}]):
        settings = two_way | {"architectures": ["DSparkSpeculator"]}
        (block,) = blocks_of(with_drafter(changed_copy("speculators", tmp_path / str(number), settings)), [PROMPT])
        assert not block.allclose(blocks_of(whole, [PROMPT])[0], atol=1e-3)

    def full(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if name not in ("d2t", "t2d", "lm_head.weight")}
        return kept | {"markov_head.markov_w2.weight": tensors["markov_head.markov_w1.weight"].flip(0)}

    def older(tensors):
        return full(tensors) | {name: torch.ones(384, 48) for name in ("embed_tokens.weight", "lm_head.weight")}

    folders = [
        changed_copy("speculators", tmp_path / form.__name__, {"draft_vocab_size": 384}, form) for form in (full, older)
    ]
    drafts = [with_drafter(folder).draft(PROMPT) for folder in folders]
    assert drafts[0] == drafts[1] != []


@needs_lfm3
@pytest.mark.parametrize(
    ("name", "value"), [("d2t", 384), ("d2t", -384), ("fc.weight", math.nan), ("norm.weight", -math.inf)]
)
def test_impossible_values_are_refused(tmp_path, name, value):
    def spoil(tensors):
        spoilt = tensors[name].clone()
        spoilt.view(-1)[5] = value
        return tensors | {name: spoilt}

    with pytest.raises(OSError, match=f"impossible values in {name}"):
        with_drafter(changed_copy("speculators", tmp_path, tensors=spoil))


@pytest.mark.cpu
@pytest.mark.parametrize(("precision", "format"), [("int4", Format.INT4), ("int8", Format.Q8_0), (None, Format.Q8_0)])
def test_it_has_the_backbones_bits_and_is_rounded_only_once(precision, format, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6}
    base = save_backbone(tiny_backbone("llama", **sizes), tmp_path / "base")
    folder = changed_copy("liquid", tmp_path, {"hidden_size": 64})
    torch.manual_seed(0)
    weights = dspark.BlockWeights(json.loads((folder / "config.json").read_text())).state_dict()
    save_file(weights, folder / "model.safetensors")
    (exact,) = blocks_of(with_drafter(folder, base, quantize=precision), [PROMPT])

    monkeypatch.setenv("DIFFUSION_LFM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(native_dspark, "MIN_CACHED_PARAMETERS", 1)
    rounded = []
    monkeypatch.setattr(native_dspark, "round_matrix", lambda *args: rounded.append(1) or round_matrix(*args))

    def start():
        model = with_drafter(folder, base, quantize=precision)
        backend = model.engine().backend
        backend.backbone.label = "tiny"  # as if it were large enough for the disk cache
        rounded.clear()
        engine = replace(model.engine(), drafter=model.drafter.build(model.engine()))
        model.engine = lambda **options: engine
        return engine.drafter.trained.struct, blocks_of(model, [PROMPT])[0], len(rounded)

    struct, first, first_roundings = start()
    _, again, later_roundings = start()
    assert struct.markov_head.format == struct.head.format == format and struct.features.format == Format.Q8_0
    assert first_roundings > 10 and not later_roundings and again.equal(first) and not first.equal(exact)
    assert first[0, 0, 0] in exact[0, 0, :3] and abs(first[0, 1, 0] - exact[0, 1, 0]) < 0.05
    (folder / "model.safetensors").unlink()
    save_file(weights | {"fc.weight": -weights["fc.weight"]}, folder / "model.safetensors")
    assert not start()[1].equal(first)
