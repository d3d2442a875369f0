"""Quotes in tables: a file reads as the program that wrote it meant it, or is refused as ambiguous."""

import csv
import io
from collections import Counter
from random import Random

import pytest
from diffusion_lfm.tools.records import read_records
from diffusion_lfm.tools.template import PromptTemplate


def prompts(folder, name, content):
    (folder / name).write_bytes(content.encode())
    return [record.messages[0]["content"] for record in read_records(folder / name)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", 'prompt\tid\n"Open\t1\nTwo\t2\nA nail of 4"\t3\n', ['"Open', "Two", 'A nail of 4"']),
        ("a.tsv", 'id\tprompt\n1\t"Open\n\n2\t"\n3\tEnd', ['"Open', '"', "End"]),
        ("a.tsv", 'prompt\tresponse\n"Open\tYes\nHow long?\t4"\n', ['"Open', "How long?"]),
        ("a.tsv", 'prompt\tresponse\n"Open\tYes\n"Again\tNo\n', ['"Open', '"Again']),
        ("a.tsv", 'prompt\tresponse\n"Who is\tthere?"\n', ['"Who is']),
        ("a.tsv", 'prompt\tid\n"Hello" is a greeting\t1\n"Bye"\t2\n', ['"Hello" is a greeting', '"Bye"']),
        ("a.tsv", 'prompt\tid\n"Bye"\t1\nPlain\t2\n', ['"Bye"', "Plain"]),
        ("a.tsv", 'prompt\n"Hello" is a greeting\nOne, two\n', ['"Hello" is a greeting', "One, two"]),
        ("a.tsv", 'prompt\tid\n"""Adds."""\t1\nA 4" nail\t2\n', ['"""Adds."""', 'A 4" nail']),
        # Excel's export, its clipboard, and R's write.table:
        ("a.tsv", 'prompt\tid\n"One, two"\t1\nPlain\t2\n', ["One, two", "Plain"]),
        ("a.tsv", 'prompt\tid\n"Two\nlines"\t1\n"Hi" she said\t2\n', ["Two\nlines", '"Hi" she said']),
        ("a.tsv", '"id"\t"prompt"\n1\t"Add:\n2\t3"\n2\t"Bye"\n', ["Add:\n2\t3", "Bye"]),
        ("a.tsv", 'id\tprompt\n1\t"Add:\n2\t3"\n2\t"Say ""hi"" now"\n', ["Add:\n2\t3", 'Say "hi" now']),
        ("a.tsv", 'prompt\tid\n"    return x"\t1\n', ["    return x"]),
        ("a.csv", 'prompt\tid\n"Hello" is a greeting\t1\n', ['"Hello" is a greeting']),
        ("a.csv", 'prompt,id\n"Hello" is a greeting,1\n"a" or "b",2\n', ['"Hello" is a greeting', '"a" or "b"']),
        ("a.csv", 'id,prompt\n1,"    if x:\n\ty\n"\n2, " a, b" \n3,  c \n', ["    if x:\n\ty\n", " a, b", "c"]),
        ("a.csv", '"prompt","id"\n"a",1\n\ufeff"prompt","id"\n"b",2\n', ["a", "b"]),
    ],
)
def test_quotes_are_read_as_they_were_meant(tmp_path, name, content, expected):
    assert prompts(tmp_path, name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'prompt\nOne\n"Open\nA nail of 4"\n', "line 3: the lines up to 4 may be one row or several"),
        ("a.tsv", 'id\tprompt\n1\t"if x:\n\treturn"\n', "line 2: .* one row or several"),
        ("a.tsv", 'id\tprompt\n1\t"Add these:\napples\t3"\n', "line 2: .* one row or several"),
        ("a.tsv", 'id\tprompt\n1\t"One"\n2\t"Two"\n', "line 2: every cell of column 2 is in quotes"),
        ("a.csv", 'prompt,id\n"Say "hi" to me",1\n', "line 2: .* double every quote"),
    ],
)
def test_ambiguous_quotes_are_refused_with_a_cure(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        prompts(tmp_path, name, content)
    if name == "a.tsv":
        assert prompts(tmp_path, name, content.replace("prompt", '"prompt"'))


WORDS = ["Hello", "two words", "a, b", "x;y|z", "é日本", '4"', '"Open', '"Hi" she said', 'say "hi"', '"', "it's"]
BREAKS = ["\n", "\n\n", "\n    ", "\t", "\n\t"]


def random_table(rng, joints):
    def text():
        words = rng.choices(WORDS, k=rng.randint(1, 3))
        return words[0] + "".join(rng.choice(joints) + word for word in words[1:])

    header = rng.sample(["id", "note", "text"], rng.randint(1, 3))
    rows = [[str(number) if name == "id" else text() for name in header] for number in range(rng.randint(1, 6))]
    return header, rows


def outcome(path, content, header, rows):
    path.write_bytes(content.encode())
    try:
        records = read_records(path, PromptTemplate(f"{{{header[0]}}}"))
    except ValueError as error:
        assert "put the header's names in quotes" in str(error), content
        return "ambiguous"
    assert [list(record.others.values()) for record in records] == rows, content
    return "read"


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_what_the_csv_module_writes_is_read_back(tmp_path, delimiter, quoting):
    rng = Random(0)
    outcomes = Counter()
    for _ in range(300):
        header, rows = random_table(rng, [" ", " ", *BREAKS])
        if len(header) == 1 and delimiter == ";":
            continue  # Nothing in such a file says that its commas are text.
        if quoting == csv.QUOTE_ALL:
            rows = [[rng.choice(("", "    ", "\t")) + cell + rng.choice(("", "\n")) for cell in row] for row in rows]
        file = io.StringIO()
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        outcomes[outcome(tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv"), file.getvalue(), header, rows)] += 1
    may_be_ambiguous = delimiter == "\t" and quoting == csv.QUOTE_MINIMAL
    assert outcomes["ambiguous"] <= (20 if may_be_ambiguous else 0)


def test_cells_that_are_only_joined_by_tabs_are_read_back(tmp_path):
    rng = Random(0)
    outcomes = Counter()
    for _ in range(600):
        header, rows = random_table(rng, [" "])
        content = "".join("\t".join(row) + "\n" for row in [header, *rows])
        outcomes[outcome(tmp_path / "a.tsv", content, header, rows)] += 1
    assert outcomes["ambiguous"] <= 20
