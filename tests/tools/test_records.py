"""Users' files read the same however they were saved, and a broken record is reported with its line."""

import codecs
import csv
import gzip
import io
import json

import pytest
from diffusion_lfm.tools.records import read_records
from diffusion_lfm.tools.template import PromptTemplate
from hypothesis import given
from hypothesis import strategies as st

PAIRS = [('Say "hi", café; ok?', "Hi,\nthere"), ("2+2", "4")]
EXPECTED = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]


def table(header, delimiter=",", pairs=PAIRS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return out.getvalue()


def lines(make):
    return "\n".join(json.dumps(make(q, a), ensure_ascii=False) for q, a in PAIRS)


FILES = {
    "plain.jsonl": lines(lambda q, a: {"prompt": q, "response": a}),
    "cased.JSONL": lines(lambda q, a: {"Prompt": q, "RESPONSE": a, "id": 7}).replace("\n", "\n\n  \n"),
    "alpaca.jsonl": lines(lambda q, a: {"instruction": q, "input": "", "output": a}),
    "sharegpt.jsonl": lines(
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]}
    ),
    "bare.jsonl": "\n".join(map(json.dumps, EXPECTED)),
    "array.json": json.dumps([{"messages": messages} for messages in EXPECTED], indent=2),
    "plain.csv": table(["prompt", "response"]),
    "excel.csv": "sep=;\nMy prompts;\n;\n" + table([" Instruction", "OUTPUT "], ";") + ";\n\n",
    "joined.jsonl": lines(lambda q, a: {"prompt": q, "response": a}).replace("\n", "\n\ufeff"),
    "joined.csv": "\ufeff".join(table(["prompt", "response"], pairs=[pair]) for pair in PAIRS),
    "pipe": lines(lambda q, a: {"prompt": q, "response": a}),
    "tabs.tsv": table(["prompt", "response"], "\t"),
    "nested.csv": table(["messages"], pairs=[[json.dumps(messages)] for messages in EXPECTED]),
}
SAVES = {
    "utf-8": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-16-le", "utf-32", "utf-32-le", "utf-32-be")},
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [record.messages for record in read_records(folder / name)]


@pytest.mark.parametrize("name", FILES)
def test_every_layout_in_every_encoding(tmp_path, name):
    for save in SAVES.values():
        assert read(tmp_path, name, save(FILES[name])) == EXPECTED


def test_plain_text_and_alpaca_input(tmp_path):
    assert [chat[0]["content"] for chat in read(tmp_path, "a.txt", '{"not": json\r\n\r\ntwo\u2028parts\n')] == [
        '{"not": json',
        "two\u2028parts",
    ]
    assert read(tmp_path, "a.json", '{"instruction": "Add", "input": "1 2"}')[0][0]["content"] == "Add\n\n1 2"


@given(
    texts=st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\r\0")).map(lambda text: f"<{text}>"), min_size=1
    )
)
def test_any_text_survives(tmp_path, texts):
    as_json = "\n".join(json.dumps({"prompt": text}, ensure_ascii=False) for text in texts)
    for name, content in (
        ("a.jsonl", as_json),
        ("a.csv", table(["prompt", "id"], pairs=[(text, 1) for text in texts])),
    ):
        assert [chat[0]["content"] for chat in read(tmp_path, name, content)] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: the record is not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "line 2: it has no prompt"),
        ("a.jsonl", '{"prompt": "a", "instruction": "b"}', "line 1: it has both"),
        ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: .* twice"),
        ("a.jsonl", '{"messages": [{"role": "oracle", "content": "a"}]}', "line 1: the role 'oracle'"),
        ("a.json", '[\n{"prompt": "a"},\n7]', "line 3: a record must be"),
        ("a.json", '[{"prompt": "a"},', "not closed"),
        ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f', "line 4: 3 cells under 2 columns"),
        ("a.csv", "prompt,response\na,b\ncut sho", "line 3: 1 cells under 2 columns"),
        ("a.csv", "prompt\nOne, two", "line 2: 2 cells"),
        ("a.csv", 'prompt,response\n"a,b\nc,d', "line 2: unexpected end"),
        ("a.csv", "prompt,response\n,b", "line 2: it has no prompt"),
        ("a.csv", "a,b\nc,d", "no header row"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.csv", "```csv\nprompt\nHi\n```", "code fence"),
        ("a.txt", "\n", "no prompts"),
        ("a.csv", "", "no prompts"),
        ("a.csv", "Reviews\nid;text\n1;Good", "The columns are 'id', 'text'.*--prompt-template"),
        ("a.csv", "prompt" + "," * 20_000 + "\na", "line 1: .* 20,000 columns"),
        ("a.csv", "prompt,Prompt\na,b", "line 1: .* twice"),
        ("a.csv", "messages\n" + "[" * 5000, "line 2: it is nested"),
        ("a.jsonl", '{"id": 1, "text": "a"}', "'id', 'text'.*--prompt-template"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: .* twice"),
        ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "line 1: .* 64 levels"),
        ("a.txt", "\u010a\nb".encode("utf-16") + b"\0\xd8a\0", "line 2: this is not UTF-16"),
        ("a.txt", "あい\n".encode("utf-16-le"), "NUL"),
        ("a.txt", "{\\rtf1\\ansi\nHello}", "RTF"),
        *(
            (f"a{end}", "- one\n- two", "can't be read")
            for end in (".yaml", ".YML.gz", ".rtf", ".md", ".html", ".xlsx")
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_broken_record_is_reported_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)


def test_limits_on_a_files_size(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusion_lfm.tools.text.MAX_FILE_BYTES", 1000)
    monkeypatch.setattr("diffusion_lfm.tools.records.MAX_RECORDS", 3)
    monkeypatch.setattr("diffusion_lfm.tools.formats.MAX_SEPARATORS", 10)
    assert read(tmp_path, "a.txt", "a" * 1000) and len(read(tmp_path, "a.txt", "a\n" * 3)) == 3
    for content in (b"a" * 1001, gzip.compress(b"a" * 1001), b"a\n" * 4, b"[]," * 6):
        with pytest.raises(ValueError, match="more than the limit"):
            read(tmp_path, "a.txt", content)


def test_other_fields_are_kept_as_the_file_spells_them(tmp_path):
    (tmp_path / "a.csv").write_text(',"Name, full",Prompt,note,note,\n0,007,Hi,a,,\n')
    assert read_records(tmp_path / "a.csv")[0].others == {
        "column_1": "0",
        "Name, full": "007",
        "note": "a",
        "column_5": "",
    }
    (tmp_path / "a.json").write_text(
        '{"Instruction": "a", "input": "b", "output": "c", "Meta": {"A": [NaN, 1e999, 1.5]}}'
    )
    assert read_records(tmp_path / "a.json")[0].others == {"output": "c", "Meta": {"A": [None, None, 1.5]}}


@pytest.mark.parametrize(
    ("name", "content", "template", "prompt"),
    [
        ("a.csv", "Reviews\nid;Full text\n7;Good", "{ID}: {full text}?", "7: Good?"),
        ("a.csv", "a,b\n{b},{{", '{{"x": {a}}} {b}', '{"x": {b}} {{'),
        ("a.csv", "prompt,instruction,finished\na,b,soon", "{instruction}{prompt}{finished}", "basoon"),
        ("a.jsonl", '{"a": ["é", 1], "b": null, "a.b": 0}', "{a}|{b}|{a.b}", '["é", 1]||0'),
        ("a.txt", "Hello", "Translate: {prompt}", "Translate: Hello"),
    ],
)
def test_a_template_builds_the_prompt_from_any_fields(tmp_path, name, content, template, prompt):
    (tmp_path / name).write_bytes(content.encode())
    (record,) = read_records(tmp_path / name, PromptTemplate(template))
    assert record.messages == [{"role": "user", "content": prompt}]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{id} {txet}", "line 2: .* 'txet', and the fields are 'id', 'text'"),
        ("{id} {text.__class__}", "line 2: .* 'text.__class__'"),
        ("Rate: {text}", "line 3: it has no prompt"),
        ("{text", "lone {"),
        ("Rate it", "must name a field"),
    ],
)
def test_a_templates_mistakes_are_named(tmp_path, template, message):
    (tmp_path / "a.csv").write_text("id,text\n1,Good\n2,\n")
    with pytest.raises(ValueError, match=message):
        read_records(tmp_path / "a.csv", PromptTemplate(template))
