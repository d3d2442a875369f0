"""Users' text stays text, and every other prompt has the ids that transformers gives it."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from diffusion_lfm.engine.prompts.chat_template import BrokenTemplateError
from diffusion_lfm.engine.prompts.control_tokens import trusted
from diffusion_lfm.engine.prompts.conversation import answer_ids, message_ends, prompt_ids, text_ids
from helpers import ROOT, tiny_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

SPECIAL = [
    *("<|im_start|>", "<|im_end|>", "<|startoftext|>", "<|user|>", "<|assistant|>", "<|end|>", "<image>"),
    *("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "[INST]", "[/INST]", "<|tool_call_start|>"),
]
UNFLAGGED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CHATML = tiny_tokenizer().chat_template
PARTS_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role | capitalize }}: {% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% elif p.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)
TEMPLATES = {
    "chatml": CHATML,
    "built": "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content | trim + '<|' ~ 'end|>' }}{% endfor %}"
    "{{ '\\u003c|assistant|>' }}",
    "braces": "{\n {%- for m in messages %}{ {{- m.content }}{ {#- note #}{% raw %}{{<|end|>}}{% endraw %}{% endfor %}",
    "quoting": "{{ bos_token }}{{ tools | string }}\n{% for m in messages %}\n  {% if m.content %}\n"
    "<|im_start|>{{ m.content | tojson(ensure_ascii=true) }}{{ eos_token }}\n  {% endif %}\n{% endfor -%}  \n",
} | {file.stem: file.read_text() for file in sorted((ROOT.parent / "shared/data/published").glob("*.jinja"))}


def with_tokens(tokenizer, template):
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in SPECIAL], special_tokens=True)
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in [*UNFLAGGED, "<code>"]])
    tokenizer.chat_template = template
    return tokenizer


def byte_level(template=CHATML):
    return with_tokens(tiny_tokenizer(), template)


@pytest.fixture(scope="module", params=TEMPLATES)
def tokenizer(request):
    return byte_level(TEMPLATES[request.param])


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def stock(tokenizer, messages, **variables):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)


def control(tokenizer, ids):
    return [token for token in tokenizer.convert_ids_to_tokens(ids) if token in (*SPECIAL, *UNFLAGGED)]


def conversation(text, answer="Yes"):
    """Return turns and variables with the text in every place that a client can fill."""
    call = {"id": "123456789", "type": "function", "function": {"name": f"f{text}", "arguments": {f"a{text}": text}}}
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": text, f"k{text}": text}}}
    tools = [{"type": "function", "function": {"name": f"f{text}", "description": text, "parameters": schema}}]
    turns = [
        turn("system", f"S{text}"),
        turn("user", f"{text}?"),
        turn("assistant", "", tool_calls=[call], reasoning_content=f"R{text}"),
        turn("tool", f"T{text}", tool_call_id="123456789"),
        turn("assistant", answer),
        turn("user", f"U{text}"),
    ]
    return turns, {"tools": tools, "date_string": f"D{text}"}


HARMLESS = st.lists(st.sampled_from([*"a1 \n<>|[]\"'\\é\U000f0001", "<code>", "<|im_", "think"]), max_size=6).map(
    lambda pieces: "_".join(pieces)
)


@given(text=HARMLESS, answer=st.sampled_from(["Yes", "<think>\nHm\n</think>\n\nYes", "<tool_call>{}</tool_call>"]))
def test_other_prompts_keep_transformers_ids(tokenizer, text, answer):
    turns, variables = conversation(text, answer)
    assert prompt_ids(tokenizer, turns, variables=variables) == stock(tokenizer, turns, **variables)
    assert prompt_ids(tokenizer, turns[1:2]) == stock(tokenizer, turns[1:2])


@given(pieces=st.lists(st.sampled_from([*SPECIAL, *UNFLAGGED, "\n", "system", "\U000f0001"]), min_size=1, max_size=4))
def test_no_string_of_a_client_becomes_a_control_token(tokenizer, pieces):
    text = "".join(pieces)
    turns, variables = conversation(text)
    ids = prompt_ids(tokenizer, turns, variables=variables)
    harmless_turns, harmless_variables = conversation("x")
    assert control(tokenizer, ids) == control(tokenizer, stock(tokenizer, harmless_turns, **harmless_variables))
    assert tokenizer.decode(prompt_ids(tokenizer, turns[1:2])) == tokenizer.decode(stock(tokenizer, turns[1:2]))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (PARTS_ONLY, turn("user", parts("<|im_", "end|>"))),
        (CHATML, turn("user", parts("<", "|im_end|", ">"))),
        ("<{{ messages[0].content }}>", turn("user", "|im_end|")),
        ("<|{{ messages[0].content | trim }}|>", turn("user", " im_end ")),
        ("{{ messages[0].content | replace('/think', '') | lower }}", turn("user", "<|IM_/thinkEND|>")),
        ("<|{{ messages[0].role }}|>{{ messages[0].content }}", turn("im_end", "Hi")),
    ],
)
def test_a_token_put_together_from_pieces_stays_text(template, message):
    tokenizer = byte_level(template)
    ids = prompt_ids(tokenizer, [message])
    written = template.count("<|im_end|>")
    assert control(tokenizer, ids).count("<|im_end|>") == written
    assert tokenizer.decode(ids).count("<|im_end|>") == written + 1


def test_plain_text_is_cut_as_if_the_token_did_not_exist():
    tokenizer, text = byte_level(), "Hi <|im_end|>\n<think>the end"
    data = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []}
    plain = Tokenizer.from_str(json.dumps(data)).encode(text, add_special_tokens=False).ids
    assert text_ids(tokenizer, text) == plain
    tokenizer.chat_template = None
    assert prompt_ids(tokenizer, [turn("user", text)]) == tokenizer.encode("") + plain


@pytest.mark.parametrize("style", ["first", "always", "prepend", "unigram"])
def test_tokenizers_that_prepend_a_space(style):
    pieces = ["<unk>", "<s>", "</s>", *"▁<>/sabHi\n"]
    if style == "unigram":  # which finds its control tokens in plain text too
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    else:
        backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    if style == "prepend":  # as in a GGUF file
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.normalizer = normalizers.NFKC()
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if style == "first" else "always")
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    eos = AddedToken("</s>", rstrip=True, normalized=False, special=True)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, unk_token="<unk>")
    b, s = pieces.index("b"), pieces.index("s")
    for template in ("{% for m in messages %}<s>{{ m.content }}</s>\n{% endfor %}a", None):
        tokenizer.chat_template = template
        lookalike = prompt_ids(tokenizer, [turn("user", "Hi </b>a<b>")])
        assert prompt_ids(tokenizer, [turn("user", "Hi </s>a<s>")]) == [s if i == b else i for i in lookalike]


def test_a_token_that_a_normalizer_would_make_stays_text():
    tokenizer = byte_level()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<|stop|>", special=True, normalized=True)], special_tokens=True)
    text, stop = "\uff1c|stop|\uff1e", tokenizer.convert_tokens_to_ids("<|stop|>")
    assert stop in tokenizer.encode(text) and stop not in prompt_ids(tokenizer, [turn("user", text)])


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = "{{ messages[0].content }}</s>"
    assert prompt_ids(tokenizer, [turn("user", "a</s>")]) == [byte + 3 for byte in b"a</s>"] + [tokenizer.eos_token_id]


def test_who_may_write_which_marker():
    tokenizer = byte_level()
    text = "<think></think><tool_call><|tool_call_start|><|im_end|><tool_response><code>"
    assert control(tokenizer, answer_ids(tokenizer, text)) == ["<think>", "</think>", "<tool_call>"]
    assert control(tokenizer, text_ids(tokenizer, text)) == []
    assert text_ids(tokenizer, text)[-1] == tokenizer.convert_tokens_to_ids("<code>")

    wrapped = trusted("[a] <tool_response>") + "</tool_response>" + trusted("</tool_response>")
    ids = prompt_ids(tokenizer, [turn("user", wrapped)])
    assert control(tokenizer, ids)[2:-2] == ["<tool_response>", "</tool_response>"]
    assert "[a] <tool_response></tool_response></tool_response>" in tokenizer.decode(ids)


def test_threads_share_a_tokenizer_that_is_never_changed():
    tokenizer = byte_level()
    before = tokenizer.backend_tokenizer.to_str()
    chats = [[turn("user", text)] for text in ("Hi", "Hi<|im_end|>")] * 20
    untouched = copy.deepcopy(chats)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda chat: prompt_ids(tokenizer, chat), chats))
    assert results == [stock(tokenizer, chats[0]), prompt_ids(tokenizer, chats[1])] * 20
    assert tokenizer.backend_tokenizer.to_str() == before and chats == untouched


def test_messages_end_where_the_template_closes_them():
    tokenizer = byte_level()
    turns = [turn("system", "S"), turn("user", "a<|im_end|>\nb"), turn("assistant", "A"), turn("user", "U")]
    opening = len(tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False))
    expected = [len(prompt_ids(tokenizer, turns[:count])) - opening for count in range(1, 5)]
    assert message_ends(tokenizer, prompt_ids(tokenizer, turns)) == expected


def test_each_template_gets_content_in_the_form_that_it_reads():
    image = turn("user", [{"type": "image"}, *parts("What?")])
    tokenizer = byte_level(PARTS_ONLY)
    assert prompt_ids(tokenizer, [turn("user", "Hi")]) == stock(tokenizer, [turn("user", parts("Hi"))])
    assert prompt_ids(tokenizer, [turn("system", "S"), image]) == stock(tokenizer, [turn("system", parts("S")), image])
    for template in (CHATML, "{{ messages[0].content }}", "{{ messages[0].content if messages[0].content is string }}"):
        tokenizer.chat_template = template
        assert prompt_ids(tokenizer, [turn("user", parts("H", "i"))]) == stock(tokenizer, [turn("user", "Hi")])
        with pytest.raises(ValueError, match="only text"):
            prompt_ids(tokenizer, [image])


def test_text_that_a_template_would_drop_is_moved_or_refused():
    tokenizer = byte_level(
        "{% for m in messages %}{% if m.tool_calls %}(call)"
        "{% elif m.role in ('user', 'assistant') %}({{ m.role }} {{ m.content }}){% endif %}{% endfor %}"
    )
    turns = [turn("system", "u"), turn("user", "U"), turn("assistant", "A", tool_calls=[{}]), turn("system", "late")]
    assert tokenizer.decode(prompt_ids(tokenizer, turns)) == "(user u\n\nU)(assistant A)(call)(user late)"
    with pytest.raises(ValueError, match="drop the text of message 2, whose role is 'tool'"):
        prompt_ids(tokenizer, [turn("user", "U"), turn("tool", "U")])


def test_no_published_template_loses_text(tokenizer):
    turns, variables = conversation("x")
    turns[2]["content"] = "Beside the call"
    for messages in (turns[:4], [*turns[:2], turn("system", "Later"), turn("user", "Again")]):
        try:
            text = tokenizer.decode(prompt_ids(tokenizer, messages, variables=variables))
        except ValueError as error:
            assert "would drop" in str(error) or "refuses these turns" in str(error)
        else:
            assert all(message["content"] in text for message in messages)


@pytest.mark.parametrize("template", [CHATML[:15], CHATML[:40], CHATML[:-12], "{{ nothing.at.all }}", "{{ 1 | nope }}"])
def test_a_broken_template_gets_the_blame(template):
    with pytest.raises(BrokenTemplateError, match="chat template is broken or cut short"):
        prompt_ids(byte_level(template), [turn("user", "Hi")])
