"""A GGUF file that can't be used is refused with the cure, before anything is made of its sizes."""

import struct
import tracemalloc
from collections import Counter
from random import Random

import gguf_fuzz
import numpy as np
import pytest
import torch
from diffusion_lfm.engine.hub.loading import Source
from gguf_files import Type, gguf, load_gguf, small_backbone, write
from helpers import ARCHITECTURES
from llama_cpp_cases import converted_file

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore:.*was not trained for the backbone"),
    pytest.mark.slow,
]
NORM, DOWN = "output_norm.weight", "blk.0.ffn_down.weight"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "tiny.gguf", small_backbone("llama", num_hidden_layers=1), "Q4_0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "does not begin with GGUF.*again"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: content[:10], "header goes on beyond byte 10"),
        (lambda content: content[:3000], "header goes on beyond byte 3000"),
        (lambda content: content[:-40], "ends at byte.*again"),
        (lambda content: content[: len(content) // 2].ljust(len(content), b"\0"), "only zeros.*not finished"),
        (lambda content: content[:8] + bytes(8) + content[16:], "no weights.*model's own GGUF file"),
        (lambda content: b"GGUF" + struct.pack(">I", 3) + content[8:], "little-endian"),
        (lambda content: content[:8] + struct.pack("<Q", 1 << 40) + content[16:], "claims 1099511627776 tensors"),
        (lambda content: content.replace(b"blk.0.attn_k.", b"blk.0.attn_v."), "comes twice"),
    ],
)
def test_damaged_bytes(file, tmp_path, change, message):
    (tmp_path / "a.gguf").write_bytes(change(file.read_bytes()))
    with pytest.raises(OSError, match=rf"a\.gguf can't be used.*{message}"):
        load_gguf(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "phi3"}, "'phi3' and not one of lfm2.*safetensors"),
        ({"architecture": "clip"}, "an encoder of images.*model's own GGUF file"),
        ({"metadata": {"general.type": "adapter", "llama.block_count": None}}, "a LoRA, and not a language model"),
        ({"metadata": {"general.type": "imatrix"}}, "an importance matrix"),
        ({"metadata": {"split.count": 3}}, "one of the 3 parts.*-00001-of-00003.gguf"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count"),
        ({"metadata": {"llama.attention.sliding_window": 8}}, "llama.attention.sliding_window"),
        ({"metadata": {"llama.attention.causal": False}}, "not causal"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "partial rotary"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "'longrope'"),
        ({"metadata": {"llama.block_count": 4_000_000}}, "block_count is 4000000"),
        ({"metadata": {"llama.block_count": None}}, "no llama.block_count"),
        ({"metadata": {"llama.block_count": "one"}}, "block_count has the type str"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "head_count_kv does not fit"),
        ({"metadata": {"llama.feed_forward_length": 1 << 24}}, r"ffn_gate.weight is \(96, 64\).*\(16777216, 64\)"),
        ({"metadata": {"llama.attention.layer_norm_rms_epsilon": float("nan")}}, "epsilon is nan"),
        ({"metadata": {"tokenizer.ggml.eos_token_id": 384}}, "eos token is 384"),
        ({"metadata": {"tokenizer.ggml.tokens": ["a"] * 385}}, "385 tokens"),
        ({"metadata": {"tokenizer.ggml.merges": ["th zz"]}}, "a merge has tokens"),
        ({"tensors": {NORM: None}}, f"{NORM} is missing"),
        ({"tensors": {"blk.0.new.weight": (np.ones(4, np.float32), Type.F32)}}, "the tensor 'blk.0.new.weight'"),
        ({"tensors": {NORM: (np.full(64, np.inf, np.float32), Type.F32)}}, f"{NORM} is not finite"),
        ({"tensors": {NORM: (np.zeros(68, np.uint8), Type.Q8_0)}}, f"{NORM} is in Q8_0"),
        ({"tensors": {DOWN: (np.zeros((64, 96), np.int8), Type.I8)}}, "is in I8.*Q4_K_M"),
        ({"tensors": {DOWN: (np.full((64, 60), 255, np.uint8), Type.Q4_1)}}, "weights that are not finite"),
    ],
)
def test_wrong_or_unsupported_content(tmp_path, changes, message):
    file = write(tmp_path / "a.gguf", small_backbone("llama", num_hidden_layers=1), **changes)
    with pytest.raises(OSError, match=message):
        load_gguf(file).default_tokenizer()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "cuda"}, "CPU only.*device_map='cpu'"),
        ({"device_map": 0}, "CPU only"),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "CPU only"),
        ({"dtype": torch.bfloat16}, "dtype=torch.bfloat16 has no meaning.*Leave it out"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantization_config=.*Leave it out"),
        ({"gguf_file": "model.bin"}, "name of a .gguf file"),
    ],
)
def test_options_that_do_not_apply(file, options, message):
    with pytest.raises(ValueError, match=message):
        load_gguf(file, **options)


def test_a_missing_file(file):
    for name in (file.with_name("absent.gguf"), "absent.gguf", "org/absent.gguf", "https://localhost/a/b/c.gguf"):
        with pytest.raises(OSError, match="no such file"):
            load_gguf(name)


@pytest.mark.parametrize("kind", ["llama", "lfm2", "lfm2_moe", "lfm3"])
def test_a_fuzzed_header_is_refused_or_runs(tmp_path, kind):
    if kind not in ARCHITECTURES:
        pytest.skip(f"this transformers has no {kind}")
    if kind in ("llama", "lfm2"):
        layers = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
        file = write(tmp_path / "a.gguf", small_backbone(kind, num_hidden_layers=2, **layers), ["Q4_0", "F16", "Q5_0"])
    else:
        file = converted_file(kind, "q8_0")
    reader, content, rng, outcomes = gguf.GGUFReader(file), file.read_bytes(), Random(0), Counter()
    fields, trials = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)], 300
    if kind in ("lfm2_moe", "lfm3"):  # only their own metadata adds to the other two
        fields, trials = [field for field in reader.fields.values() if field.name.startswith("lfm")], 100
    # Where each count, type, size, offset and value lies. A long array is represented by its start.
    places = [(part.ctypes.data - reader.data.ctypes.data, part.itemsize) for one in fields for part in one.parts[:8]]
    Source.at(file, None, {}).model()  # so that imports are not counted
    tracemalloc.start()
    for i in range(trials):
        broken = bytearray(content)
        for at, size in rng.sample(places, rng.choice([1, 1, 2])):
            old = int.from_bytes(broken[at : at + size], "little")
            new = rng.choice([0, 1, -1, old + 1, old - 1, old * 2, old // 2, old ^ 1 << rng.randrange(8 * size)])
            broken[at : at + size] = (new % 256**size).to_bytes(size, "little")
        (path := tmp_path / f"{i}.gguf").write_bytes(broken)
        source = Source.at(path, None, {})
        try:
            source.model()(source.tokenizer()("Hello there", return_tensors="pt")["input_ids"])
            outcomes["ran"] += 1
        except OSError as error:
            assert "can't be used. " in str(error)
            outcomes["refused"] += 1
        path.unlink()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcomes["refused"] > trials / 2 and outcomes["ran"] > trials / 30 and peak < 20 << 20


def test_fuzzed_values_are_refused_or_run(tmp_path):
    sound_files = gguf_fuzz.originals(tmp_path)
    outcomes = Counter(gguf_fuzz.trial(sound_files, tmp_path, seed) for seed in range(100))
    assert outcomes["refused"] > 30 and outcomes["ran"] > 10
