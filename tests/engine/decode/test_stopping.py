import diffusion_lfm
import pytest
import torch
from helpers import CONFORMANCE, EOS, PROMPT, Collector, batch, load, new_tokens, on_device, rows_of, run, save_backbone
from transformers import AutoModelForCausalLM, TextIteratorStreamer


@pytest.mark.parametrize("length", [1, 5, 6, 7])
def test_never_one_token_more(model, method, length):
    output = run(model, max_new_tokens=length, suppress_tokens=[EOS], **method)
    assert output.sequences.shape == (1, len(PROMPT) + length) and output.finish_reasons == ["length"]
    assert torch.equal(
        output.sequences,
        run(model, max_new_tokens=None, max_length=7 + length, suppress_tokens=[EOS], **method).sequences,
    )


@pytest.mark.parametrize("base", [None, CONFORMANCE / "lfm2"])
def test_flat_logits_end_at_threshold_one(adapter_folder, base):
    model = load(adapter_folder("lfm2"), base_model=base)
    model.backbone.model.embedding_norm.weight.data.zero_()
    assert new_tokens(model, threshold=1.0, block_size=8) == [1] * 24  # the first token but the pad


@pytest.mark.parametrize("pad", ["eos", None, 0])
def test_it_stops_at_any_eos(model, method, pad, monkeypatch):
    eos = [383, new_tokens(model, **method)[4]]
    monkeypatch.setattr(model.generation_config, "pad_token_id", eos[1] if pad == "eos" else pad)
    output = run(model, eos_token_id=eos, **method)
    tokens = output.sequences[0, len(PROMPT) :].tolist()
    assert tokens[-1] in eos and not set(tokens[:-1]) & set(eos) and min(tokens) >= 0
    assert output.finish_reasons == ["stop"]


def test_an_eos_that_only_the_generation_config_has(tmp_path, adapter_folder):
    backbone = AutoModelForCausalLM.from_pretrained(CONFORMANCE / "lfm2")
    backbone.config.eos_token_id = None
    backbone.generation_config.update(eos_token_id=61, do_sample=True, temperature=9.0)
    (save_backbone(backbone, tmp_path) / "diffusion.safetensors").write_bytes(
        (CONFORMANCE / "lfm2/diffusion.safetensors").read_bytes()
    )
    # The first conformance case: its EOS is committed while slots before it are open, and those are filled first.
    assert new_tokens(load(adapter_folder("lfm2"), base_model=tmp_path), max_new_tokens=8, steps=4) == [122, 38, 61]


def test_rows_are_padded_after_their_eos(model, method):
    inputs = batch([PROMPT, [9]])
    eos = new_tokens(model, **method)[0]
    output = model.generate(
        **inputs, eos_token_id=eos, pad_token_id=383, max_new_tokens=9, return_dict_in_generate=True, **method
    )
    for row, own in zip(output.sequences[:, 7:].tolist(), rows_of(output, inputs), strict=True):
        assert row == own + [383] * (len(row) - len(own))
    assert output.stats["lengths"][0] == 1


def test_no_wasted_pass_and_no_history(shared_model):
    merged = shared_model("merged")
    options = {"block_size": 4, "max_new_tokens": 12, "suppress_tokens": [EOS]}
    assert run(merged, steps=9, **options).stats["denoising_steps"] == 12
    tokens = new_tokens(merged, prefix_window=0, repetition_penalty=1.5, **options)
    assert tokens == tokens[:4] * 3


def test_a_sliding_window_equals_the_reference(model):
    options = {"steps": 2, "block_size": 4, "prefix_window": 5, "suppress_tokens": [EOS]}
    assert new_tokens(model, **options) == new_tokens(model, use_cache=False, **options)


def spelling(tokens):
    def force(ids, scores):
        wanted = on_device([[*tokens, *[EOS] * 99][ids.shape[1] - len(PROMPT)]])
        return torch.full_like(scores, -torch.inf).index_fill(1, wanted, 0)

    return force


@pytest.mark.parametrize("stop", ["語", "e 日", "no such text"])
def test_stop_strings_and_split_characters(model, method, tok, stop):
    tokens = tok.encode("the 日本語 café 🙂 end", add_special_tokens=False)
    streamer = TextIteratorStreamer(tok, skip_prompt=True, skip_special_tokens=True)
    options = {"logits_processor": [spelling(tokens)], "max_new_tokens": 40, **method}
    found = new_tokens(model, stop_strings=[stop], tokenizer=tok, streamer=streamer, **options)
    length = next((n for n in range(len(tokens)) if stop in tok.decode(tokens[:n])), None)
    assert found == [*tokens, EOS][:length]
    assert "".join(streamer) == tok.decode(found, skip_special_tokens=True)


def test_stopping_criteria_see_every_column_of_the_batch(model, method):
    inputs, seen = batch([PROMPT, [9]]), []

    def criterion(ids, scores):
        seen.append(tuple(ids.shape))
        return torch.tensor([ids.shape[1] >= 7 + 2, ids.shape[1] >= 7 + 9])

    options = {"max_new_tokens": 20, "suppress_tokens": [EOS], "return_dict_in_generate": True, **inputs, **method}
    whole = rows_of(model.generate(**options), inputs)
    assert rows_of(model.generate(stopping_criteria=[criterion], **options), inputs) == [whole[0][:2], whole[1][:9]]
    assert seen == [(2, 7 + n) for n in range(1, 10)]


def test_max_time(model, method):
    output = run(model, max_time=1e-9, max_new_tokens=500, suppress_tokens=[EOS], **method)
    assert output.finish_reasons == ["time"] and output.stats["tokens"] <= 6


def test_a_stream_ends_when_the_call_fails():
    streamer = Collector()
    with pytest.raises(ValueError, match="top_p"):
        run(diffusion_lfm.from_pretrained(CONFORMANCE / "lfm2").model, streamer=streamer, top_p=7)
    assert streamer.ended == 1


def test_a_stop_string_fires_on_a_special_token(lfm, tok):
    special = tok.bos_token_id
    assert special in tok.all_special_ids
    options = {"logit_bias": {special: 100}, "max_new_tokens": 5}
    assert new_tokens(lfm, **options) == [special] * 5
    assert new_tokens(lfm, stop_strings=[tok.bos_token], **options) == [special]
