"""Fixed shapes. On CUDA they are recorded; on a CPU the same functions are traced, each as one graph."""

import pytest
import torch
from diffusion_lfm.engine import runtime
from diffusion_lfm.engine.backends import graphs
from diffusion_lfm.engine.backends.graphs import GraphBackend
from diffusion_lfm.engine.drafters.pacing import Pacer
from helpers import CONFORMANCE, DEVICE, EOS, PROMPT, backbone_tokens, batch, load, new_tokens, run, tiny_backbone, wrap

pytestmark = [pytest.mark.skipif(DEVICE.type not in ("cpu", "cuda"), reason="it has no graphs"), pytest.mark.slow]


@pytest.fixture
def recorded(monkeypatch):
    """`compile=True` selects the graph backend. Lists what it records, and on a CPU runs that as it is."""
    functions, record = [], GraphBackend.record

    def listed(self, function, inputs):
        functions.append(function)
        return record(self, function, inputs) if DEVICE.type == "cuda" else function

    monkeypatch.setitem(runtime.COMPILED, "cpu", GraphBackend)
    monkeypatch.setattr(GraphBackend, "record", listed)
    return functions


def test_padded_shapes_give_the_same_tokens(every_model, method, recorded, monkeypatch):
    monkeypatch.setattr(every_model, "runtime", runtime.Runtime())
    monkeypatch.setattr(graphs, "FIRST_KV_SLOTS", 64)  # so that the cache grows under the recordings
    for prompts in ([PROMPT], [PROMPT * 3, [9], [77, 5, 300]]):
        options = {"max_new_tokens": 10, "temperature": 0.3, "seed": 0, **batch(prompts), **method}
        output = every_model.generate(**options, compile=True, return_dict_in_generate=True)
        assert output.stats["path"] == "compiled" and torch.equal(
            output.sequences, every_model.generate(**options, compile=False)
        )
    assert recorded


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["adapter", "dspark", "experts"])
def test_a_round_traces_as_whole_graphs_and_never_again(adapter_folder, name, monkeypatch):
    traced = []

    def trace(function, inputs):
        function(*inputs)  # a recording allocates the cache first, and then copies its inputs to where it reads them
        whole = torch.compile(
            function, fullgraph=True, dynamic=False, backend=lambda graph, _: traced.append(1) or graph
        )
        return lambda *inputs: whole(*(torch.empty(one.shape, dtype=one.dtype).copy_(one) for one in inputs))

    if name == "experts":  # torch traces its grouped product in bf16 only
        model, options = (
            wrap(tiny_backbone("lfm2_moe").bfloat16()),
            {"steps": 2, "block_size": 8, "prefix_window": None},
        )
    else:
        drafter = {"base_model": CONFORMANCE / "lfm2", "drafter": CONFORMANCE / "drafters/liquid"}
        model, options = load(adapter_folder("lfm2"), **drafter if name == "dspark" else {}), {}
    options |= {"suppress_tokens": [EOS], "max_new_tokens": 100}
    monkeypatch.setattr(graphs, "WIDTHS", (16,))
    monkeypatch.setattr(Pacer, "should_draft", lambda self, rows: True)

    def use(record):
        backend = GraphBackend(model.parts().backbone())
        backend.record, backend.reads_are_free = record, False
        engine = model.parts().engine(backend)
        model.engine = lambda *args: engine

    use(lambda function, inputs: function)
    expected = new_tokens(model, **options)
    torch.compiler.reset()
    use(trace)
    run(model, **options | {"max_new_tokens": 4})
    count = len(traced)
    assert count == {"adapter": 2, "dspark": 3, "experts": 1}[name]  # the pass, the draft, and the drafter's keys
    assert new_tokens(model, **options) == expected and len(traced) == count


def test_a_growing_sequence_is_not_recorded_again(adapter_folder, recorded):
    model, counts = load(adapter_folder("lfm2")), []
    options = {"max_new_tokens": 300, "suppress_tokens": [EOS], "method": "autoregressive"}
    watch = [lambda ids, scores: counts.append(len(recorded)) or False]
    found = new_tokens(model, compile=True, stopping_criteria=watch, **options)
    assert found[:40] == backbone_tokens(model, max_new_tokens=40, suppress_tokens=[EOS]) and counts[1] == counts[-1]


def test_a_recording_that_keeps_its_first_inputs_is_caught(recorded, monkeypatch):
    def stale(self, function, inputs):
        kept = [tensor.to(DEVICE, copy=True) for tensor in inputs]
        return lambda *inputs: function(*kept)

    monkeypatch.setattr(GraphBackend, "record", stale)
    report = wrap(tiny_backbone("lfm2")).self_test(compile=True)
    assert report.path == "tuned" and "differs" in report.checks[0].reason
