"""transformers' pipeline and streamers, with the model loaded as remote code."""

import pytest
import transformers
from diffusion_lfm.engine.prompts.conversation import prompt_ids
from diffusion_lfm.tools.chat import user
from helpers import backbone_tokens, new_tokens


@pytest.fixture(scope="module")
def pipe(adapter_folder):
    return transformers.pipeline("text-generation", str(adapter_folder("lfm2")), trust_remote_code=True)


def test_strings_chats_and_batches(pipe, lfm, tok):
    def answer(ids):
        return tok.decode(backbone_tokens(lfm, ids, max_new_tokens=9), skip_special_tokens=True)

    texts, options = ["Hello", "A longer prompt"], {"max_new_tokens": 9, "return_full_text": False}
    expected = [[{"generated_text": answer(tok.encode(text))}] for text in texts]
    assert pipe(texts[0], **options) == expected[0]
    assert pipe(texts, batch_size=2, **options) == expected
    assert pipe(user("Hi"), max_new_tokens=9)[0]["generated_text"][-1]["content"] == answer(prompt_ids(tok, user("Hi")))


def test_our_options_pass_through(pipe, lfm, tok):
    found = pipe("Hello", steps=2, max_new_tokens=24, return_tensors=True)[0]["generated_token_ids"]
    assert found == tok.encode("Hello") + new_tokens(lfm, tok.encode("Hello"), steps=2)
    assert (
        len({one["generated_text"] for one in pipe("Hi", do_sample=True, num_return_sequences=3, max_new_tokens=9)})
        == 3
    )
    with pytest.raises(ValueError, match="empty"):
        pipe("", add_special_tokens=False)


@pytest.mark.parametrize("name", ["TextStreamer", "TextDiffusionStreamer"])
def test_printing_streamers(model, tok, capsys, name):
    streamer = getattr(transformers, name)(tok, skip_prompt=True)
    tokens = new_tokens(model, streamer=streamer, steps=3, suppress_tokens=list(range(98, 384)))
    pieces = capsys.readouterr().out.split("\0337")  # a draft is drawn between saving and restoring the cursor
    assert pieces[0] + "".join(piece.split("\0338\033[J")[1] for piece in pieces[1:]) == tok.decode(tokens) + "\n"
    assert (len(pieces) > 1) == (name == "TextDiffusionStreamer")
