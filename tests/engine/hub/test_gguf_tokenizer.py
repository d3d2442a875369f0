"""A GGUF file's tokenizer cuts text as the original and llama.cpp do."""

import json

import numpy as np
import pytest
from diffusion_lfm.engine.hub.loading import Source
from gguf_files import load_gguf, small_backbone, write
from helpers import EOS, new_tokens
from llama_cpp_cases import VOCABULARIES, recorded_tokens, texts, write_vocabulary


def source(tmp_path, **changes):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Source.at(write(tmp_path / "a.gguf", small_backbone("llama"), metadata=metadata), None, {})


def test_it_is_the_original(tmp_path, tok):
    tokenizer, chat = source(tmp_path).tokenizer(padding_side="left"), [{"role": "user", "content": "Hi"}]
    for text in texts("<|im_start|>", "<|im_end|>"):
        assert tokenizer(text) == tok(text) and tokenizer.decode(tok.encode(text)[1:]) == text
    assert tokenizer.special_tokens_map == tok.special_tokens_map and tokenizer.padding_side == "left"
    assert tokenizer.decode([3, 40, 2], skip_special_tokens=True) == tok.decode([40])
    assert tokenizer.apply_chat_template(chat) == tok.apply_chat_template(chat)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_texts_are_cut_and_answers_end_as_in_llama_cpp(tmp_path, name):
    record = recorded_tokens()
    file = write_vocabulary(tmp_path / "a.gguf", name, record["learnt"])
    tokenizer, case = Source.at(file, None, {}).tokenizer(), record["cases"][name]
    assert len(case["texts"]) >= 300
    for text, ids in zip(case["texts"], case["ids"], strict=True):
        assert tokenizer.encode(text) == ids, repr(text)
    assert sorted(np.atleast_1d(Source.at(file, None, {}).config().eos_token_id)) == case["ends"]


@pytest.mark.parametrize("name", ["sentencepiece", "sentencepiece without a prefix"])
def test_sentencepiece_gives_the_text_back(tmp_path, name):
    tokenizer = Source.at(write_vocabulary(tmp_path / "a.gguf", name), None, {}).tokenizer()
    assert all(tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text for text in texts())


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*was not trained for the backbone")
@pytest.mark.parametrize("text", ["<|endoftext|>", "<|end_of_text|>", "<|end|>"])
def test_generation_stops_on_a_token_that_the_file_does_not_name(tmp_path, text):
    model = load_gguf(write_vocabulary(tmp_path / "a.gguf", "endings"))
    tokenizer = model.default_tokenizer()
    token = tokenizer.convert_tokens_to_ids(text)
    assert new_tokens(model, sequence_bias={(token,): 100.0}) == [token]
    assert tokenizer.decode([token], skip_special_tokens=True) == ""


def test_an_answer_also_ends_with_the_turn(tmp_path):
    assert source(tmp_path, eos_token_id=4, eot_token_id=9).config().eos_token_id == [4, 9, EOS]


def test_named_templates(tmp_path, tok):
    metadata = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = Source.at(write(tmp_path / "a.gguf", small_backbone("llama"), metadata=metadata), None, {}).tokenizer()
    assert tokenizer.chat_template == {"default": tok.chat_template, "tool_use": "tools"}


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*was not trained for the backbone")
def test_a_schema_works_with_it_and_an_unknown_one_can_be_replaced(tmp_path, tok):
    model = load_gguf(source(tmp_path).name)
    expected = new_tokens(model, json_schema={"enum": ["yes", "no"]})
    assert json.loads(tok.decode(expected, skip_special_tokens=True)) in ("yes", "no")
    (tmp_path / "other").mkdir()
    model = load_gguf(source(tmp_path / "other", pre="new").name)
    with pytest.raises(OSError, match=r"\(gpt2, new\) is not known.*tokenizer="):
        model.default_tokenizer()
    assert new_tokens(model, json_schema={"enum": ["yes", "no"]}, tokenizer=tok) == expected
