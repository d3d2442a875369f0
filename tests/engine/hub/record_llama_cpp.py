"""Make tests/conformance/llama_cpp again: GGUF files by llama.cpp's converter, and llama.cpp's logits and token ids.

    python tests/engine/hub/record_llama_cpp.py PATH/TO/llama.cpp

The path is llama.cpp's source, for its converter. The packages llama-cpp-python and sentencepiece must be installed.
"""

import argparse
import gzip
import json
import runpy
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", type=Path, help="llama.cpp's source folder")
SOURCE = parser.parse_args().source.resolve()
# The converter needs the gguf package that came with it, so that must be the first to be imported.
sys.path[:0] = [str(SOURCE / "gguf-py"), str(SOURCE), str(Path(__file__).parents[2])]

import llama_cpp  # noqa: E402
import llama_cpp_cases as cases  # noqa: E402
import torch  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from gguf_files import IDS, vocabulary  # noqa: E402
from helpers import VOCABULARY, save_backbone  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers, trainers  # noqa: E402


def convert(kind, precision, scratch):
    folder = save_backbone(cases.model_to_convert(kind), scratch / kind)
    file = cases.converted_file(kind, precision)
    script = str(SOURCE / "convert_hf_to_gguf.py")
    arguments = [script, str(folder), "--outfile", str(file), "--outtype", precision]
    # The converter knows only published tokenizers, so it is told how the tests' tokenizer cuts words.
    with patch.object(sys, "argv", arguments), patch.object(TextModel, "get_vocab_base_pre", return_value="gpt-2"):
        runpy.run_path(script, run_name="__main__")
    return file


def logits(file):
    with closing(llama_cpp.Llama(str(file), logits_all=True, n_ctx=64, n_threads=1, verbose=False)) as model:
        model.eval(IDS[0].tolist())
        return torch.tensor(model.scores[: IDS.shape[1], cases.COLUMNS]).half().contiguous()


def record_logits(scratch):
    recorded = {}
    for kind, precision in cases.CONVERTED:
        file = convert(kind, precision, scratch)
        recorded[file.name] = logits(file)
    for name, types in cases.WRITTEN:
        recorded[f"{name} in {types}"] = logits(cases.write_model(scratch / "model.gguf", name, types))
    save_file(recorded, cases.RECORDS / "logits.safetensors", {"llama-cpp-python": llama_cpp.__version__})


def learn_merges():
    """They are learnt with no cuts between words, so that a wrong cut changes the tokens."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=vocabulary()["tokenizer.ggml.tokens"][:5],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    learner.train_from_iterator(cases.texts(), trainer)
    return {
        "tokens": [learner.id_to_token(token) for token in range(VOCABULARY)],
        "merges": [" ".join(pair) for pair in json.loads(learner.to_str())["model"]["merges"]],
    }


def record_tokens(scratch):
    record = {"llama-cpp-python": llama_cpp.__version__, "learnt": learn_merges(), "cases": {}}
    for name, case in cases.VOCABULARIES.items():
        file = cases.write_vocabulary(scratch / "vocabulary.gguf", name, record["learnt"])
        with closing(llama_cpp.Llama(str(file), vocab_only=True, verbose=False)) as model:
            vocab = llama_cpp.llama_model_get_vocab(model.model)
            record["cases"][name] = {
                "texts": case.texts,
                "ids": [model.tokenize(text.encode(), special=True) for text in case.texts],
                "ends": [token for token in range(VOCABULARY) if llama_cpp.llama_vocab_is_eog(vocab, token)],
            }
    (cases.RECORDS / "tokens.json.gz").write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))


if __name__ == "__main__":
    cases.RECORDS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        record_logits(Path(folder))
        record_tokens(Path(folder))
