"""A tokenizer gives the ids of its tokenizer.json, and is otherwise what AutoTokenizer would have loaded."""

import json
import pickle
import random
import shutil

import pytest
from diffusion_lfm.engine.hub.loading import Source
from helpers import CONFORMANCE, ROOT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoProcessor, AutoTokenizer

PIECES = ["x", "It's", "\n", "\n\n", " ", "  ", "1", "2024", ".", "é", "e\u0301", "東", "\t", "<|im_end|>"]
TEXTS = ["x\n\n1.", *("".join(random.Random(seed).choices(PIECES, k=9)) for seed in range(200))]
SPECIAL = ["<|endoftext|>", "<s>", "</s>", "<unk>", "<|im_end|>"]
KEPT = ("chat_template", "special_tokens_map", "padding_side", "truncation_side", "model_input_names")


def save_tokenizer(folder, **settings):
    """Like SmolLM2's, it splits digits off before the byte-level rule. Like Llama's, it adds a BOS."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    options = {"vocab_size": 300, "special_tokens": SPECIAL, "initial_alphabet": byte_level.alphabet()}
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(show_progress=False, **options))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}", **settings}))
    shutil.copy(CONFORMANCE / "lfm2/config.json", folder)
    return [tokenizer.encode(text).ids for text in TEXTS]


def ids_of(tokenizer):
    return tokenizer(TEXTS)["input_ids"]


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "Qwen2TokenizerFast", "PreTrainedTokenizerFast", "Unknown", None])
def test_the_ids_are_the_files_and_the_rest_is_the_named_class(tmp_path, named):
    expected = save_tokenizer(tmp_path, tokenizer_class=named, eos_token="<|im_end|>", model_max_length=99)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    ours = Source.at(tmp_path, None, {}).tokenizer()
    stock = AutoTokenizer.from_pretrained(tmp_path)
    ours.save_pretrained(tmp_path / "saved")
    for tokenizer in (ours, pickle.loads(pickle.dumps(ours)), AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert ids_of(tokenizer) == expected
        for name in (*KEPT, "model_max_length"):
            assert getattr(tokenizer, name) == getattr(stock, name), name
    if named == "GPT2Tokenizer":
        assert ids_of(stock) != expected


def test_llamas_class_still_pads_on_the_left(tmp_path):
    expected = save_tokenizer(tmp_path, tokenizer_class="LlamaTokenizerFast")
    tokenizer = Source.at(tmp_path, None, {}).tokenizer()
    assert ids_of(tokenizer) == expected
    assert (tokenizer.padding_side, tokenizer.bos_token, tokenizer.eos_token) == ("left", "<s>", "</s>")


def test_a_callers_options_hold(tmp_path):
    expected = save_tokenizer(tmp_path, tokenizer_class="GPT2Tokenizer", add_prefix_space=False)
    source = Source.at(tmp_path, None, {})
    tokenizer = source.tokenizer(padding_side="left", pad_token="<unk>", add_prefix_space=False, use_fast=True)
    assert ids_of(tokenizer) == expected
    assert tokenizer(["x", "x1"], padding=True)["input_ids"][0][0] == SPECIAL.index("<unk>")
    assert ids_of(source.tokenizer(add_bos_token=False)) == [ids[1:] for ids in expected]
    assert source.tokenizer(add_prefix_space=True).encode("x") == tokenizer.encode(" x")


def test_without_the_file_the_named_class_reads_a_vocabulary_and_merges(tmp_path):
    save_tokenizer(tmp_path, tokenizer_class="GPT2Tokenizer")
    Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    tokenizer = Source.at(tmp_path, None, {}).tokenizer()
    assert ids_of(tokenizer) == ids_of(AutoTokenizer.from_pretrained(tmp_path))
    assert tokenizer.decode(tokenizer.encode("It's 2024.")) == "It's 2024."


@pytest.mark.outside
def test_the_default_backbone_keeps_its_rule_for_digits():
    assert AutoTokenizer.from_pretrained(ROOT, trust_remote_code=True).encode("x\n\n1.")[-3:-1] == [1116, 33]


def test_a_processor_gives_the_files_ids(tmp_path):
    from vision_models import save_with_processor

    save_with_processor(tmp_path)
    config = (tmp_path / "config.json").read_bytes()
    expected = save_tokenizer(tmp_path, tokenizer_class="GPT2Tokenizer", processor_class="Idefics3Processor")
    (tmp_path / "config.json").write_bytes(config)
    try:
        stock = AutoProcessor.from_pretrained(tmp_path)
    except ValueError:
        pytest.skip("this version of transformers needs torchvision to load a processor")
    processor = Source.at(tmp_path, None, {}).processor(do_image_splitting=False, padding_side="left")
    assert processor(text=TEXTS)["input_ids"] == expected != stock(text=TEXTS)["input_ids"]
    assert processor.tokenizer.get_added_vocab() == stock.tokenizer.get_added_vocab()
    assert (processor.image_processor.do_image_splitting, processor.tokenizer.padding_side) == (False, "left")
