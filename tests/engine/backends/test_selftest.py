import copy
import gc
import logging
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from diffusion_lfm.engine import runtime
from diffusion_lfm.engine.backends import layers
from diffusion_lfm.engine.backends.graphs import GraphBackend
from diffusion_lfm.engine.backends.native import packer
from diffusion_lfm.engine.backends.native.angles import AngleCache
from diffusion_lfm.engine.backends.native.backend import NativeBackend
from diffusion_lfm.engine.backends.ops import Ops
from diffusion_lfm.engine.backends.public import CachedBackend, ReferenceBackend
from diffusion_lfm.engine.backends.torch_backend import TorchBackend
from diffusion_lfm.engine.decode.scheduler import Scheduler
from diffusion_lfm.engine.drafters.draft import ALTERNATIVES
from diffusion_lfm.engine.model.batch import Batch, ForwardOutput, Segment
from diffusion_lfm.engine.model.description import Norm, Projection
from helpers import (
    ARCHITECTURES,
    DEVICE,
    PROMPT,
    backbone_tokens,
    default_path,
    load,
    new_tokens,
    on_device,
    run,
    save_backbone,
    tiny_backbone,
    wrap,
)

pytestmark = pytest.mark.slow

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def deep_mixture():
    kinds = ["full_attention" if i % 4 == 2 else "conv" for i in range(40)]
    sizes = {"num_experts": 64, "num_experts_per_tok": 4, "hidden_size": 64, "initializer_range": 0.1}
    return tiny_backbone("lfm2_moe", num_hidden_layers=40, layer_types=kinds, **sizes)


def plant(fault, patch):
    """Break all fast paths, and leave the reference alone."""
    if fault == "convolution tail dropped":
        tails = Batch.tails
        patch.setattr(Batch, "tails", lambda self: torch.zeros_like(tails(self)))
        return
    for kind in (NativeBackend, TorchBackend, CachedBackend):

        def faulty(self, batch, probe=None, forward=kind.forward):
            if isinstance(self, ReferenceBackend):
                return forward(self, batch, probe)
            (segment,), (start,) = batch.segments, batch.starts
            with pytest.MonkeyPatch.context() as inner:
                if fault == "causal canvas":
                    inner.setattr(segment, "canvas", 0)
                if fault == "stale keys" and start:  # one position holds another token's
                    for held in batch.pool.stores.values():
                        held[:, segment.cache.kv_slots[start - 1]] = held[:, segment.cache.kv_slots[0]]
                if fault == "positions off by one" and start:
                    rotary = self.backbone.rotary.module.forward
                    shifted = lambda x, position_ids, *a, **k: rotary(x, position_ids + 1, *a, **k)  # noqa: E731
                    inner.setattr(self.backbone.rotary.module, "forward", shifted)
                    if isinstance(self, NativeBackend):  # it would remember the right angles
                        unused = AngleCache(self.backbone.rotary, self._stack._angles.kinds)
                        inner.setattr(self._stack, "_angles", unused)
                return forward(self, batch, probe)

        patch.setattr(kind, "forward", faulty)


def renewed(batch):
    return Batch(batch.segments)


FAULTS = ("convolution tail dropped", "positions off by one", "causal canvas", "stale keys")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [*ARCHITECTURES, "deep"])
def test_a_right_cache_passes(kind, dtype, tok):
    model = wrap((deep_mixture() if kind == "deep" else tiny_backbone(kind)).to(dtype))
    report = model.self_test(tok, compile=True)
    assert report and all(check.passed for check in report.checks), report
    assert "Prefix reuse is on" in str(report) and run(model, max_new_tokens=3).stats["path"] == default_path()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["lfm2", "deep"])
def test_a_planted_fault_switches_reuse_off(kind, fault, dtype, monkeypatch, caplog):
    model = wrap((deep_mixture() if kind == "deep" else tiny_backbone(kind)).to(dtype))
    options = {"block_size": 3, "steps": 1, "max_new_tokens": 5}
    expected = new_tokens(model, use_cache=False, **options)
    plant(fault, monkeypatch)
    with caplog.at_level(logging.WARNING, "diffusion_lfm"):
        output = run(model, **options)
    report, where = model.runtime.report, "convolution" if "convolution" in fault else "attention"
    assert not report and not output.stats["prefix_reuse"]
    assert all(f"{where} differs" in check.reason and check.reason in caplog.text for check in report.checks), report
    assert output.sequences[0, len(PROMPT) :].tolist() == expected


@pytest.mark.parametrize("fault", ["is never promoted", "sees the token that it replaces"])
def test_a_faulty_alternative_switches_the_tuned_path_off(fault, monkeypatch):
    if fault == "is never promoted":
        commit = ForwardOutput.commit
        monkeypatch.setattr(ForwardOutput, "commit", lambda self, paths: commit(self, [range(len(paths[0]))]))
    else:
        outline = Segment.outline

        def leaky(self):
            found = outline(self)
            if not self.is_chain:
                found[4] = len(self.tokens)
            return found

        def lined_up(self, batch, probe=None):  # the native engine goes by the parents alone
            (segment,) = batch.segments
            return forward(self, Batch([Segment(segment.cache, segment.tokens, None, segment.canvas)]), probe)

        forward = NativeBackend.forward
        monkeypatch.setattr(Segment, "outline", leaky)
        monkeypatch.setattr(NativeBackend, "forward", lambda *args: replace(lined_up(*args), batch=renewed(args[1])))
    report = wrap(tiny_backbone("llama")).self_test(compile=True)
    assert report.path == "cached" and all("attention differs" in check.reason for check in report.checks[:2]), report


def test_layers_without_a_rotary_embedding_pass_and_rotating_them_is_caught(monkeypatch):
    model = wrap(tiny_backbone("smollm3", no_rope_layers=[1, 0, 1, 0]))
    assert all(check.passed for check in model.self_test(compile=True).checks)
    monkeypatch.setitem(runtime.COMPILED, "cpu", GraphBackend)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(GraphBackend, "record", lambda self, function, inputs: function)
    assert model.self_test(compile=DEVICE.type in ("cpu", "cuda")).checks[0].passed
    placement = Ops.placement
    monkeypatch.setattr(Ops, "placement", lambda ops, shape, *rest: placement(ops, replace(shape, rotary=True), *rest))
    report = model.self_test(compile=False)
    assert report.path == "cached" and "layer 1 attention differs" in report.checks[0].reason


@pytest.mark.parametrize("kernel", [1, 2, 4])
def test_other_sizes_of_convolution(kernel):
    model = wrap(tiny_backbone("lfm2", conv_L_cache=kernel))
    assert all(check.passed for check in model.self_test(compile=True).checks)
    assert new_tokens(model, method="speculative", block_size=3) == backbone_tokens(model, use_cache=False)


def test_a_path_that_raises_gives_way(monkeypatch):
    monkeypatch.setattr(layers.Stack, "__call__", lambda *args: 1 / 0)
    report = wrap(tiny_backbone("llama")).self_test(compile=False)
    assert report.path == "cached" and "ZeroDivisionError" in str(report)


@pytest.mark.cpu
def test_compile_without_a_compiler_says_so(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert run(wrap(tiny_backbone("llama")), compile=True).stats["path"] == "tuned"
    assert "C compiler" in caplog.text


@pytest.mark.cpu
@pytest.mark.parametrize("gated", [False, True])
def test_the_compiled_projection_at_awkward_sizes(gated):
    fast, plain = wrap(tiny_backbone("llama")).engine().backend.ops, Ops(torch.device("cpu"), torch.float32)
    for rows, inputs, outputs in [(1, 1, 2), (5, 13, 6), (7, 40, 34), (13, 67, 130), (25, 8, 64)]:
        weight, x = torch.randn(outputs, inputs).bfloat16().float(), torch.randn(rows, inputs)
        projection = Projection((weight,), None, Norm(torch.rand(inputs)), gated)
        results = (ops.projection(projection)(x) for ops in (fast, plain))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "mistral", "gemma"])
def test_a_backbone_without_a_description_takes_the_cached_path(kind):
    model = wrap(tiny_backbone(kind, head_dim=8, **({"sliding_window": 5} if kind == "mistral" else {})))
    assert new_tokens(model, method="speculative", block_size=4) == backbone_tokens(model)
    assert model.runtime.report.path == ("cached" if kind == "gemma" else default_path())
    assert model.self_test(compile=False).path == ("cached" if kind == "gemma" else "tuned")


@pytest.mark.cpu
def test_a_backbone_that_the_native_engine_can_not_run_says_why_once(caplog):
    def messages():
        return [record.getMessage() for record in caplog.records if record.name == "diffusion_lfm"]

    run(wrap(tiny_backbone("llama")), max_new_tokens=2)
    model = wrap(tiny_backbone("gemma", head_dim=8))
    run(model, max_new_tokens=2, compile=False)
    assert not messages()
    for _ in range(2):
        run(model.to("cpu"), max_new_tokens=2)
    (message,) = messages()
    assert "native engine" in message and "'gemma'" in message


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale, self.bias = float(linear.weight.detach().abs().max()) / 127, linear.bias
        self.register_buffer("codes", (linear.weight.detach() / self.scale).round().to(torch.int8))

    def forward(self, x):
        return torch.nn.functional.linear(x, self.codes * self.scale, self.bias)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_quantised_backbone_takes_the_cached_path(adapter_folder, kind):
    model = load(adapter_folder(kind))
    run(model)
    for name, module in list(model.backbone.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.backbone.set_submodule(name, Int8Linear(module))
    assert new_tokens(model) == backbone_tokens(model)
    assert model.runtime.report.path == "cached" and run(model).stats["denoising_steps"]


def test_activations_that_are_quantised_too_keep_reuse_and_faults_still_end_it(monkeypatch):
    def rounded(module, inputs):  # as under load_in_8bit, the result depends on the other rows of the pass
        step = inputs[0].abs().amax() / 511
        return (inputs[0] / step).round() * step

    backbone = tiny_backbone("lfm2")
    for name, module in list(backbone.named_modules()):
        if isinstance(module, torch.nn.Linear):
            backbone.set_submodule(name, quantised := Int8Linear(module))
            quantised.register_forward_pre_hook(rounded)
    assert not wrap(backbone).self_test()
    backbone.is_quantized = True
    assert wrap(backbone).self_test().path == "cached"
    plant("stale keys", monkeypatch)
    assert not wrap(backbone).self_test()


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_disk_offload(adapter_folder, shared_model, kind, tmp_path, method):
    places = {name: "disk" for name, _ in shared_model(kind).backbone.model.named_children() if name != "layers"}
    places = {
        f"model.{name}": at
        for name, at in (
            places
            | {
                f"layers.{i}": (DEVICE.index or 0 if DEVICE.type == "cuda" else DEVICE.type, "disk")[i % 2]
                for i in range(4)
            }
        ).items()
    }
    model = load(adapter_folder(kind), device_map=places | {"lm_head": "disk"}, offload_folder=tmp_path)
    assert new_tokens(model, **method) == new_tokens(shared_model(kind), **method)
    assert model.runtime.report.path == "cached" and model.device.type == DEVICE.type


def test_no_logits_are_computed_for_the_prompt(lfm, monkeypatch):
    run(lfm)
    rows, backend = [], lfm.engine().backend
    logits = backend.logits
    monkeypatch.setattr(backend, "logits", lambda hidden: rows.append(len(hidden)) or logits(hidden))
    short, long = (run(lfm, PROMPT * n, max_new_tokens=n, suppress_tokens=[2]).past_key_values for n in (15, 150))
    assert max(rows) <= 1 + lfm.config.block_size + ALTERNATIVES
    (short,), (long,) = short.caches, long.caches
    assert long.pool.capacity <= 10 * short.pool.capacity and long.tail.shape == short.tail.shape


@pytest.mark.parametrize("change", ["to", "load_state_dict", "backbone", "self_test", "copy"])
def test_no_stale_packed_copy(adapter_folder, change):
    model, other = load(adapter_folder("lfm2")), tiny_backbone("lfm2", seed=1).state_dict()
    before = new_tokens(model), new_tokens(model, compile=False)
    if change == "to":
        model.to(torch.float64).backbone.model.embedding_norm.weight.data.neg_()
    elif change == "load_state_dict":
        model.load_state_dict({f"backbone.{name}": value for name, value in other.items()}, strict=False)
    elif change == "self_test":
        model.backbone.model.layers[0].feed_forward.w2.weight.data.mul_(-4)
        model.self_test()
    else:
        model = copy.deepcopy(model) if change == "copy" else model
        model.backbone.load_state_dict(other)
    assert new_tokens(model) == new_tokens(model, compile=False) == backbone_tokens(model) != before[0]


@pytest.mark.parametrize("how", ["merge", "optimiser", "merge into a file", "inference tensors", "new module"])
def test_weights_that_change_behind_our_back_give_no_stale_text(how, tmp_path):
    """A merge is written as peft writes it: through `.data`, where torch counts nothing."""
    with torch.inference_mode(how == "inference tensors"):
        backbone = tiny_backbone("llama")
    if how == "merge into a file":
        backbone = type(backbone).from_pretrained(save_backbone(backbone, tmp_path))
    model = wrap(backbone)
    options = {"method": "autoregressive", "max_new_tokens": 12}
    before, engine = new_tokens(model, **options), model.engine()
    assert model.engine() is engine
    feed_forward = model.backbone.model.layers[1].mlp
    weight = feed_forward.down_proj.weight
    update = on_device(torch.randn(32, 2) @ torch.randn(2, 40))
    if how == "optimiser":
        weight.grad = update
        torch.optim.SGD([weight], lr=1).step()
    elif how == "new module":
        feed_forward.down_proj = torch.nn.Linear(40, 32, bias=False, device=DEVICE)
    else:
        with torch.inference_mode(how == "inference tensors"):
            weight.data.add_(update)
    assert new_tokens(model, **options) == backbone_tokens(model, max_new_tokens=12) != before


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("cached", [True, False])
def test_the_backbone_is_unchanged_by_a_call(adapter_folder, method, error, cached):
    model, ids = load(adapter_folder("lfm2")), on_device([PROMPT])
    before = model(ids).logits

    def fail(*args):
        raise error

    if error:  # in the middle of a pass, and with `cached` of the self-test's
        with model.backbone.model.layers[2].register_forward_pre_hook(fail), pytest.raises(error):
            run(model, use_cache=cached, **method)
    assert new_tokens(model, use_cache=cached, **method) == new_tokens(load(adapter_folder("lfm2")), **method)
    assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_eight_threads_share_one_self_test(adapter_folder, shared_model, kind, method, monkeypatch):
    jobs = [{"prompt": [5 + i] * (1 + i), "temperature": i % 2, "seed": i, **method} for i in range(8)]
    expected = [new_tokens(shared_model(kind), **job) for job in jobs]
    model, barrier, tests = load(adapter_folder(kind)), threading.Barrier(8), []
    original = runtime.SelfTest
    monkeypatch.setattr(runtime, "SelfTest", lambda *args, **named: tests.append(1) or original(*args, **named))

    def call(job):
        barrier.wait()
        return new_tokens(model, **job)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, jobs)) == expected
    assert len(tests) == 1


def test_memory_is_flat_over_500_calls(lfm):
    def tensors_after(calls):
        for i in range(calls):
            run(
                lfm, [3 + i % 300] * (1 + i % 9), max_new_tokens=3, temperature=i % 2, **({"steps": 2} if i % 3 else {})
            )
        gc.collect()
        return sum(issubclass(type(one), torch.Tensor | Scheduler | ForwardOutput) for one in gc.get_objects())

    before = tensors_after(450)
    tracemalloc.start()
    after = tensors_after(50)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert after <= before and grown < 100_000


@pytest.mark.cpu
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("fault", [*FAULTS, "rows change places"])
def test_a_quantised_engine_is_held_to_its_own_weights(precision, fault, monkeypatch):
    model = wrap(tiny_backbone("lfm2_moe")).quantize(precision)
    assert model.self_test().path == "compiled"
    if fault in FAULTS:
        plant(fault, monkeypatch)
    else:
        rows = packer._rows
        monkeypatch.setattr(packer, "_rows", lambda *args: (data := rows(*args)[0], torch.arange(len(data)) ^ 1))
    first = model.self_test().checks[0]
    assert not first.passed and "differs" in first.reason
