import csv
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parascope_tl import ParascopeError
from parascope_tl.files.atomic import atomic_path
from parascope_tl.files.tables import as_number, read_table, write_csv

COLUMNS = ["topic_a", "topic_b"]
ROWS = [{"topic_a": "NA", "topic_b": "007"}, {"topic_a": "café, 茶", "topic_b": "null"}]
SAVED = {
    "clean.csv": 'topic_a,topic_b\nNA,007\n"café, 茶",null\n',
    "excel.CSV": "\ufeffTopic A;TOPIC-B;\r\nNA;007;\r\n;;\r\n\r\ncafé, 茶;null;\r\n",
    "titled.tsv": 'My "topics, 2027\n\n topic_b \ttopic_a\n007\tNA\nnull\t café, 茶\n',
    "typed.txt": 'topic_a, topic_b\nNA, 007\n"café, 茶", null',
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps(row).replace("topic_a", "Topic A") for row in ROWS),
    "list.json": json.dumps(ROWS, indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert list(read_table(tmp_path / name, COLUMNS)) == ROWS


def test_parquet(tmp_path):
    pd.DataFrame(ROWS).assign(rank=[1, 2]).to_parquet(tmp_path / "a.parquet")
    assert list(read_table(tmp_path / "a.parquet", COLUMNS)) == [ROWS[0] | {"rank": 1}, ROWS[1] | {"rank": 2}]


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "Prompt\n"), ("a.txt", "\nPrompt\n")])
def test_one_column_keeps_its_commas(tmp_path, name, header):
    (tmp_path / name).write_text(f"{header}One, two; three\n\nFour\n")
    assert [row["prompt"] for row in read_table(tmp_path / name, ["prompt"])] == ["One, two; three", "Four"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"x,y\n1,2\n", "no header with the columns topic_a, topic_b"),
        ("a.csv", b"topic_a,topic_b\na,b\nc,d,e\n", "line 3: 3 cells under 2"),
        ("a.csv", b'topic_a,topic_b\n"a,b\nc,d\n', "line 2: unexpected end"),
        ("a.csv", b"topic_a,topic_b\na\n", "line 2: 'topic_b' is blank"),
        ("a.csv", b"topic_a,topic_b,Topic B\na,b,c\n", "two columns"),
        ("a.csv", b"topic_a,topic_b\n", "no rows"),
        ("a.csv", "topic_a,topic_b\né,b\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'{"topic_a": "a", "topic_b": "b"}\n{"topic_a"\n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"topic_a": "a"}\n', "line 1: there is no 'topic_b'"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
        ("a.csv", b"Title\nname;topic_b;n\n1;2;3\n", r"line 2 has \['name', 'topic_b', 'n'\]"),
        ("a.tsv", b'topic_a\ttopic_b\n"Oh\ta\nso\tb\nno"\tc\n', "line 2: a quote opens here and closes on line 4"),
        ("a.tsv", b'topic_a\ttopic_b\nx\ty\na\t"Oh\n\nb\tno"\n', "line 3: a quote opens"),
        ("a.csv", "topic_a,topic_b\na,b\n".encode("utf-16-le"), "UTF-16"),
        ("a.json", '[{"topic_a": "a"}]'.encode("utf-16-le"), "UTF-16"),
        pytest.param("a.json", b"[" * 100_000, "too deeply", id="deep"),
        ("a.json", b'[\n{"topic_a": "a", "topic_b": "b", "note": "\\ud83d"}]', "line 2: .ud83d is half of a character"),
        pytest.param("a.jsonl", b'\n{"topic_a": %b}' % (b"9" * 5000), "line 2: a number has too many", id="digits"),
        ("a.json", b'{\n "topic_a": "a"\n}\n{\n "topic_a": "b"\n}', "line 4: a second JSON value"),
        ("a.json", b'{"data": [\n {"topic_a": "a"}\n]}', r"no 'topic_a', only \['data'\]"),
        ("a.xlsx", b"PK", "Save it as"),
    ],
)
def test_bad_files_name_the_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ParascopeError, match=message):
        list(read_table(tmp_path / name, COLUMNS))


@pytest.mark.parametrize(("cell", "number"), [("7", 7), (" -0,451", -0.451), ("1,5E-05", 1.5e-5), ("", None)])
def test_numbers_as_people_save_them(tmp_path, cell, number):
    (tmp_path / "a.csv").write_text(f"text;Score\na;{cell}\n")
    assert next(read_table(tmp_path / "a.csv", ["text"], converters={"score": as_number}))["score"] == number


@pytest.mark.parametrize(("cell", "advice"), [("1,024", "decimals or thousands"), ("high", "Make it a number")])
def test_a_doubtful_number_is_refused_by_line(tmp_path, cell, advice):
    (tmp_path / "a.csv").write_text(f"text;score\na;1\nb;{cell}\n")
    with pytest.raises(ParascopeError, match=f"line 3: 'score' is '{cell}'.*{advice}"):
        list(read_table(tmp_path / "a.csv", ["text"], converters={"score": as_number}))


cells = st.text('ab ,;|\t"\né', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_csv_writes_reads_back(tmp_path, rows, separator):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([COLUMNS, *rows])
    try:
        assert [tuple(row.values()) for row in read_table(tmp_path / "a.csv", COLUMNS)] == rows
    except ParascopeError:  # only where the file is also a TSV without quoting, with other rows
        assert separator == "\t"
        assert any("\t" in cell and "\n" in cell for row in rows for cell in row)


def test_a_cell_cannot_become_a_formula(tmp_path):
    write_csv(tmp_path / "a.csv", pd.DataFrame({"text": ["=1+1", " @x", "a\r=b"], "score": [-0.5, 1, 2]}))
    with (tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == [["'=1+1", "-0.5"], ["' @x", "1.0"], ["a\r=b", "2.0"]]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(tmp_path / "a") as scratch:
        scratch.write_text("half")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_an_endless_line_is_refused_by_number(tmp_path, name):
    (tmp_path / name).write_text('"prompt"\n' + "x" * (2**24 + 1))
    with pytest.raises(ParascopeError, match="line 2: it has over 16,777,216"):
        list(read_table(tmp_path / name, ["prompt"]))


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.txt", "row id\tprompt\n1\tOne, two\n", ["One, two"]),
        ("a.txt", 'id,prompt\n1,"One, two"\n', ["One, two"]),
        ("a.txt", 'Prompt, then answer it\n"Oh" no\n', ["Prompt, then answer it", '"Oh" no']),
        ("a.json", '{\n  "prompt": "One \\ud83d\\ude00"\n}\n', ["One 😀"]),
        ("a.tsv", 'prompt\tn\n"def f():\n\treturn"\t1\n', ["def f():\n\treturn"]),
    ],
)
def test_a_header_is_no_prompt_and_a_prompt_is_no_header(tmp_path, name, content, prompts):
    (tmp_path / name).write_text(content)
    assert [row["prompt"] for row in read_table(tmp_path / name, ["prompt"])] == prompts


def test_text_in_utf16_is_not_read_as_prompts(tmp_path):
    (tmp_path / "a.txt").write_bytes("One\nTwo\n".encode("utf-16-be"))
    with pytest.raises(ParascopeError, match=r"line 1.*UTF-16"):
        list(read_table(tmp_path / "a.txt", ["prompt"]))


def test_a_score_too_large_for_a_float_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text(f"text,score\na,{'9' * 400}\n")
    with pytest.raises(ParascopeError, match=r"line 2.*ordinary size"):
        list(read_table(tmp_path / "a.csv", ["text"], converters={"score": as_number}))
