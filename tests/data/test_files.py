"""Files as people save them give the rows of a clean file."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from suite.common.errors import ConfigError
from suite.config.data import DataSettings, Spec
from suite.data import json_files
from suite.data.lines import MAX_ROW
from suite.data.sources import find_source

ROWS = [{"query": "Café, or tea?", "response": 'Say "tea";\nalways.'}, {"query": "one", "response": "2"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)
CSV = 'query,response\n"Café, or tea?","Say ""tea"";\nalways."\none,2\n'
SEMICOLONS = 'Query;RESPONSE;\nCafé, or tea?;"Say ""tea"";\nalways.";\n;;\n\none;2;\n'


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


VARIANTS = {
    "bom.jsonl": "\ufeff" + LINES,
    "crlf.JSONL": LINES.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "lines.json": "{}\n" + LINES.rstrip(),
    "commas.jsonl": "// rows\n" + LINES.replace("}", ",},"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "padded.jsonl.gz": gzip.compress(LINES.encode(), mtime=0) + bytes(20),
    "zipped.jsonl.zst": b"".join(map(zstd, LINES.splitlines(keepends=True))),
    "array.json.ZST": zstd(ARRAY),
    "table.csv.zst": zstd(CSV),
    "array.json": ARRAY,
    "array.jsonl": json.dumps(ROWS),
    "fenced.json": f"```json\n{ARRAY}\n```",
    "commas.json": ARRAY.replace('"2"', '"2",').replace("}\n]", "},\n]"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS, "name": "x"}),
    "spread.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "plain.csv": CSV,
    "excel.csv": ("sep=;\n" + SEMICOLONS).replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": "Exported questions\n\n" + CSV,
    "spaced.csv": CSV.replace('",', '", ').replace("y,r", "y, r").replace("one,", "one, "),
    "tabs.tsv": 'query\tresponse\nCafé, or tea?\t"Say ""tea"";\nalways."\none\t2\n'.encode("utf-16"),
}


def read(path):
    rows = find_source(Spec.parse(path), False).rows(DataSettings(dataset=path))
    return [(line, value) for (_, line), value in rows]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_tokens(load, write, name):
    data = load(write(VARIANTS[name], name))
    assert len(data.train) == 2
    assert data.train.fingerprint == load(ROWS).train.fingerprint
    assert data.dropped == (name == "titled.csv")


def test_rows_are_numbered_by_the_line_that_they_start_on(write):
    for name, lines in {"array.json": [2, 6], "excel.csv": [3, 7], "crlf.JSONL": [1, 3]}.items():
        assert [line for line, _ in read(write(VARIANTS[name], name))] == lines


def test_a_folders_zst_files_are_read_unless_they_may_be_copies(tmp_path):
    (tmp_path / "a.jsonl.zst").write_bytes(zstd(LINES))
    assert read(str(tmp_path)) == list(enumerate(ROWS, 1))
    (tmp_path / "a.jsonl").write_text(LINES)
    assert read(str(tmp_path)) == list(enumerate(ROWS, 1))


def test_parquet_leaves_out_the_nulls_that_it_adds_to_objects(tmp_path):
    rows = [{"tools": [{"name": "f", "a": 1}]}, {"tools": [{"name": "g", "b": 2}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert read(str(tmp_path / "rows.parquet")) == list(enumerate(rows, 1))


def test_text_has_a_document_per_line_and_tsv_need_not_quote(write):
    assert read(write("one\r\n\r\n two", "a.txt")) == [(1, {"text": "one"}), (3, {"text": " two"})]
    assert read(write('query\tanswer\n"a" b\tc\n', "a.tsv")) == [(2, {"query": '"a" b', "answer": "c"})]


VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\,]}\n🙂 ', min_size=1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(values=st.lists(VALUES, max_size=5), block=st.integers(2, 40), indent=st.sampled_from([None, 2]))
def test_an_array_reads_the_same_wherever_its_blocks_end(write, monkeypatch, values, block, indent):
    monkeypatch.setattr(json_files, "_BLOCK", block)
    rows = [{"value": value} for value in values]
    assert [row for _, row in read(write(json.dumps(rows, indent=indent), "a.json"))] == rows


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"query": "a', "not valid JSON"),
        (b'{"query": "caf\xe9", "response": "b"}', "save the file as UTF-8"),
        (b'{"query": "a", "query": "b", "response": "c"}', "a key twice"),
        (b'{"a": ' + b"[" * 65 + b"]" * 65 + b"}", "more than 64 levels"),
        (b'{"a": ' + b"[" * 10**5, "more than 64 levels"),
        (b'{"query": "' + b"a" * MAX_ROW + b'"}', "larger than the limit"),
        (b'{"response": "a", "query": "' + b"a" * 10**6 + b'"}', "longer than max_length"),
    ],
    ids=range(7),
)
def test_an_unreadable_line_costs_only_itself(load, write, line, reason):
    data = load(write(LINES.encode() + line + b"\n" + LINES.encode()))
    assert [example.source[-1] for example in data.train] == ["1", "2", "4", "5"]
    assert reason in data.notices[0] and "rows.jsonl:3" in data.notices[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", ARRAY.replace('"one"', "one"), "a.json:7: not valid JSON"),
        ("a.json", ARRAY[:-1], "cut short"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "file of its own"),
        ("a.csv", 'query,response\na,"b\nc,d\n', "a.csv:2: a quotation mark is unmatched"),
        ("a.csv", "query,query\na,b\n", "two columns are named 'query'"),
        ("a.csv", "query,response\na,b,c\n", "more cells than the header"),
        ("a.csv", b"PK\x03\x04", "binary file"),
        ("a.csv", "", "It is empty"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "cannot be read"),
        pytest.param("a.jsonl.zst", zstd(LINES)[:-9], "cannot be read", id="cut-zst"),
        ("a.jsonl.zst", LINES, "cannot be read"),
        pytest.param("a.txt", "“Tea”, she said.".encode("utf-16-le"), "Save it as UTF-8", id="unmarked-utf16"),
        ("a.parquet", "one", "cannot be read as parquet"),
        ("a.xlsx", "one", "Save it as one of"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(load, write, name, content, message):
    with pytest.raises(ConfigError, match=message):
        load(write(content, name))


def test_squad_gives_a_row_per_question(write):
    question = {"question": "q", "answers": [{"text": "a"}]}
    paragraphs = [{"context": "one", "qas": [question]}, {"context": "two", "qas": []}]
    rows = read(write(json.dumps({"data": [{"paragraphs": paragraphs}], "version": "1.1"}), "a.json"))
    assert rows == [(1, {"question": "q", "context": "one", "answer": "a", "negative": ["two"]})]
