"""The files and texts for which llama.cpp's results are committed. `record_llama_cpp.py` records them again."""

import functools
import gzip
import json
import zlib
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from diffusion_lfm.engine.hub.gguf_tokenizer import PRE_TOKENIZERS
from gguf_files import MIXED, scaled, small_backbone, write
from helpers import CONFORMANCE, VOCABULARY, tiny_backbone

RECORDS = CONFORMANCE / "llama_cpp"
COLUMNS = slice(None, None, 4)  # the logits that are recorded


def with_fixed_weights(model):
    """Weights that depend on no version of torch or transformers, and that are exact in 16 bits."""
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *model.named_buffers()]:
            if "inv_freq" not in name:
                noise = np.random.RandomState(zlib.crc32(name.encode())).randint(-64, 65, weight.shape) / 256
                weight.copy_(torch.from_numpy(noise + 1 if name.endswith("norm.weight") else noise))
    return model


# Files that llama.cpp's converter makes. They are committed, so that they also pin down its names and its layout.

_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_LLAMA = {"rope_parameters": _ROPE, "rms_norm_eps": 1e-3}
_LFM = {"rope_parameters": _ROPE, "norm_eps": 1e-3, "conv_bias": False}
_LFM3_ROPES = {
    "full_attention": _ROPE | {"partial_rotary_factor": 0.5},
    "sliding_attention": _ROPE | {"rope_theta": 50.0},
}
CONVERTED_MODELS = {
    "llama": _LLAMA | {"tie_word_embeddings": False},
    "mistral": _LLAMA | {"sliding_window": None, "head_dim": 16},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
    "smollm3": _LLAMA,
    "lfm2": _LFM | {"block_auto_adjust_ff_dim": True, "intermediate_size": 96, "block_multiple_of": 32},
    "lfm2_moe": _LFM | {"num_experts": 4, "moe_intermediate_size": 32},
    "lfm3": _LFM | {"rope_parameters": _LFM3_ROPES},
}
CONVERTED = [(kind, "f16") for kind in CONVERTED_MODELS] + [(kind, "q8_0") for kind in ("smollm3", "lfm2_moe", "lfm3")]


def model_to_convert(kind):
    return with_fixed_weights(tiny_backbone(kind, **{"intermediate_size": 64} | CONVERTED_MODELS[kind]))


def converted_file(kind, precision):
    return RECORDS / f"{kind}-{precision}.gguf"


# Files that the tests write, in types and with scalings that would take many more committed files.

WRITTEN = [(name, types) for name in ("llama", "lfm2", "llama3", "yarn") for types in ("F32", "Q4_0", "Q8_0", "mixed")]


def write_model(file, name, types):
    model, told = (small_backbone(name), {}) if name in ("llama", "lfm2") else scaled(name)
    return write(file, with_fixed_weights(model), MIXED if types == "mixed" else types, **told)


# Vocabularies.

PARTS = [" ", "  ", "\n", "\r\n", "\t", "1", "23", "4567", "'s", "'LL", "the", "The", "THE", "é", "世", "🙂", ".", "/"]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def texts(*more):
    rng = Random(0)
    return ["".join(rng.choices([*PARTS, *more], k=rng.randrange(1, 12))) for _ in range(300)]


class Vocabulary(NamedTuple):
    settings: dict  # under tokenizer.ggml; None removes a key
    texts: list
    model_name: str = "Tiny"


def _sentencepiece(added, added_type=CONTROL, model_name="Tiny", examples=(), **settings):
    pieces = [*"▁theTH1234.", "▁▁", "he", "th", "▁t", "the", "▁the", "▁T", "▁The", "23", "e▁", "▁▁▁▁"]
    tokens = ["<unk>", "<s>", "</s>", *added, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [UNKNOWN, CONTROL, CONTROL] + [added_type] * len(added) + [BYTE] * 256 + [NORMAL] * len(pieces)
    unused = VOCABULARY - len(tokens)
    vocabulary = {
        **dict.fromkeys(["pre", "merges", "add_bos_token"]),
        "model": "llama",
        "tokens": tokens + [f"[PAD{i}]" for i in range(unused)],
        "token_type": types + [UNUSED] * unused,
        "scores": [-float(i * 7 % VOCABULARY) for i in range(VOCABULARY)],
    }
    return Vocabulary(vocabulary | settings, [*examples, *texts("<s>", "</s>", *added)], model_name)


_ENDINGS = "<|endoftext|> <|end_of_text|> <|end|> <|eot_id|> <|eom_id|> <|im_end|> <|eot|> <end_of_turn> <EOT> _<EOT>"
_MORE_ENDINGS = "[EOT] [EOS] <end_of_utterance> <eos> <turn|> [e~[ <|ifm|im_end|> <\uff5cend▁of▁sentence\uff5c>"
_INFILL = ["<|fim_prefix|>", "<fim_suffix>", "<MID>", "<|fim_pad|>", "<reponame>", "<|file_sep|>", "<|user|>"]
_PHI3 = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>"]
_PHI3_CHATS = ["<|user|>\nHi<|end|>\n", "<s> <|user|> \n\t the<|end|>\n<|assistant|>\n<|endoftext|>\n</s> the"]
VOCABULARIES = {
    **{
        name: Vocabulary({"pre": name, "add_bos_token": None}, texts("<|im_end|>", "<|endoftext|>"))
        for name in PRE_TOKENIZERS
    },
    "sentencepiece": _sentencepiece(["<tool>"], USER_DEFINED),
    "sentencepiece without a prefix": _sentencepiece(["<tool>"], USER_DEFINED, add_space_prefix=False),
    "sentencepiece without ids": _sentencepiece(["<tool>"], bos_token_id=None, eos_token_id=None),
    "endings": _sentencepiece([*_ENDINGS.split(), *_MORE_ENDINGS.split(), "<|user|>"], NORMAL),
    "infill by text": _sentencepiece(_INFILL, NORMAL),
    "infill by id": _sentencepiece(_INFILL, NORMAL, prefix_token_id=1, fim_pad_token_id=9, eom_token_id=4),
    "channels": _sentencepiece(["<|end|>", "<|return|>", "<|call|>", "<|channel|>", "<|message|>"], NORMAL),
    "other channels": _sentencepiece(["<|end|>", "<|flush|>", "<|calls|>", "<|start|>", "<|constrain|>"], NORMAL),
    "html": _sentencepiece(["<|tool_response>", "<eos>"], eos_token_id=4),
    "phi-3": _sentencepiece(_PHI3, model_name="Phi-3-mini-4k-instruct", examples=_PHI3_CHATS, eos_token_id=3),
    "phi3": _sentencepiece(_PHI3, USER_DEFINED, model_name="Phi3", examples=_PHI3_CHATS),
    "not phi-3": _sentencepiece(_PHI3, model_name="Phi-4", examples=_PHI3_CHATS),
}


def write_vocabulary(file, name, learnt=None):
    """`learnt` has the tokens and merges of the byte-level vocabularies."""
    vocabulary = VOCABULARIES[name]
    settings = vocabulary.settings | (learnt if name in PRE_TOKENIZERS else {})
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    model = small_backbone("llama", num_hidden_layers=1)
    return write(file, model, metadata=metadata | {"general.name": vocabulary.model_name})


@functools.cache
def recorded_tokens():
    return json.loads(gzip.decompress((RECORDS / "tokens.json.gz").read_bytes()))
