"""Fuzzing the GGUF reader with well-formed headers whose values are wrong, and with broken bytes.

`test_gguf_damage.py` runs a few seeds. For more, under a cap on time and memory: gguf_fuzz.py SECONDS [FIRST_SEED]
"""

import faulthandler
import itertools
import struct
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from diffusion_lfm.engine.hub.loading import Source
from gguf_files import gguf, load_gguf
from helpers import ARCHITECTURES, new_tokens
from llama_cpp_cases import RECORDS, write_vocabulary

MEMORY_CAP = 6 << 30  # of addresses, of which importing torch takes a good part
SECONDS_FOR_A_FILE = 30
ALIGNMENT = 32
CODES = {0: "B", 1: "b", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
INTEGERS = [0, 1, -1, 2, 3, 7, 8, 64, 255, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 40]
FLOATS = [0.0, -1.0, 1e-40, 0.5, 4.0, 1e30, float("inf"), float("nan")]
TEXTS = ["", " ", "a", "a a", "llama", "gpt2", "lfm2", "lfm3", "yarn", "linear", "<|im_end|>", "{% if", "\0", "é" * 300]
OPTIONAL_KEYS = [
    *("general.alignment", "general.name", "general.sampling.temp", "general.sampling.top_k"),
    *("split.count", "split.no", "split.tensors.count", "tokenizer.chat_templates"),
    *(f"tokenizer.ggml.{key}" for key in ("scores", "add_eos_token", "unknown_token_id", "eot_token_id")),
    *(f"{{}}.rope.{key}" for key in ("scaling.type", "scaling.factor", "scale_linear", "dimension_count")),
    *(f"{{}}.attention.{key}" for key in ("key_length", "value_length", "sliding_window", "head_count_kv")),
    *(f"{{}}.expert_{key}" for key in ("count", "used_count", "gating_func", "weights_scale")),
]


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def random_item(rng, kind):
    if kind == STRING:
        return string(rng.choice(TEXTS))
    if CODES[kind] in "fd":
        return struct.pack(f"<{CODES[kind]}", rng.choice(FLOATS))
    size = struct.calcsize(f"<{CODES[kind]}")
    return (rng.choice(INTEGERS) % 256**size).to_bytes(size, "little")


def random_value(rng, field):
    """A typed value, which has the field's own type more often than not."""
    kinds = [*CODES, STRING]
    keeps_type = field is not None and rng.random() < 0.6
    kind = field.types[-1] if keeps_type and field.types[-1] in kinds else rng.choice(kinds)
    if not (field.types[0] == ARRAY if keeps_type else rng.random() < 0.3):
        return struct.pack("<I", kind) + random_item(rng, kind)
    if keeps_type and kind == field.types[-1] and rng.random() < 0.7:  # Only a few of its items change.
        items = [field.parts[index].tobytes() for index in field.data]
        if kind == STRING:
            items = [struct.pack("<Q", len(item)) + item for item in items]
        for _ in range(3):
            items[rng.randrange(len(items))] = random_item(rng, kind)
    else:
        items = [random_item(rng, kind) for _ in range(rng.choice([0, 1, 2, 4, len(field.data) if field else 384]))]
    return struct.pack("<IIQ", ARRAY, kind, len(items)) + b"".join(items)


class Original:
    """A sound file, taken apart into its keys, its list of tensors and its data."""

    def __init__(self, file):
        reader = gguf.GGUFReader(file)
        self.fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        self.values = {key: b"".join(map(bytes, field.parts[2:])) for key, field in self.fields.items()}
        self.tensors = [b"".join(map(bytes, tensor.field.parts)) for tensor in reader.tensors]
        self.data = file.read_bytes()[reader.data_offset :]
        architecture = self.fields["general.architecture"].contents()
        self.keys = [*self.fields, *(key.format(architecture) for key in OPTIONAL_KEYS)]

    def mutated(self, rng):
        values = dict(self.values)
        for key in rng.sample(self.keys, rng.choice([1, 1, 2, 3])):
            if rng.random() < 0.15:
                values.pop(key, None)
            else:
                values[key] = random_value(rng, self.fields.get(key))
        tensors = self.tensors[: rng.choice([None] * 20 + [0, -1])]
        header = bytearray(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(values)))
        header += b"".join(string(key) + value for key, value in values.items()) + b"".join(tensors)
        if rng.random() < 0.2:
            header[-rng.randrange(1, rng.choice([200, len(header)]))] = rng.randrange(256)
        content = header + bytes(-len(header) % ALIGNMENT) + self.data
        return content[: rng.randrange(len(content))] if rng.random() < 0.03 else content


def originals(folder):
    files = [file for file in sorted(RECORDS.glob("*.gguf")) if "lfm3" in ARCHITECTURES or "lfm3" not in file.name]
    return [Original(file) for file in (*files, write_vocabulary(folder / "pieces.gguf", "sentencepiece"))]


def trial(sound_files, folder, seed, decodes=False):
    """Return "ran" or "refused". Any other end is a fault."""
    rng = Random(seed)
    path = folder / f"{seed}.gguf"
    path.write_bytes(rng.choice(sound_files).mutated(rng))
    source = Source.at(path, None, {})
    try:
        tokenizer = source.tokenizer()
        ids = tokenizer("Hello there, <|im_end|> é")["input_ids"] or [0]
        tokenizer.decode(ids)
        model = source.model()
        model(torch.tensor([ids]))
        if decodes and model.config.max_position_embeddings > 1:
            new_tokens(load_gguf(path), ids[:1], attention_mask=torch.ones(1, 1, dtype=torch.long), max_new_tokens=1)
    except OSError as error:
        assert "can't be used. " in str(error)
        return "refused"
    finally:
        path.unlink()
    return "ran"


def main(seconds, first_seed=0):
    import resource  # Windows lacks it, and the tests import this file.

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("ignore")
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as name:
        sound_files = originals(Path(name))
        for seed in itertools.takewhile(lambda _: time.process_time() < seconds, itertools.count(first_seed)):
            faulthandler.dump_traceback_later(SECONDS_FOR_A_FILE, exit=True)
            try:
                outcomes[trial(sound_files, Path(name), seed, decodes=seed % 16 == 0)] += 1
            except BaseException as error:  # A panic in the tokenizers library is no `Exception`.
                if isinstance(error, KeyboardInterrupt):
                    raise
                outcomes["faults"] += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                print(f"Seed {seed}: {error!r:.200} in {place.name}", flush=True)
    print(dict(outcomes))
    return 1 if outcomes["faults"] else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
