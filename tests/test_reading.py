import csv
import gzip
import io
import json
import re
from contextlib import suppress
from itertools import takewhile
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import cut_file
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.reading import Column, framing, read_files, sources
from pipeline.runtime import listing

COLUMNS = [Column("_label", "y", "binary"), Column("a", "a", "text"), Column("n", "n", "number")]
CLEAN = b"y,a,n\n1,007,1.5\n0,NA,\n1,x y,-2\n"
ROWS = [(1, "007", 1.5), (0, "NA", None), (1, "x y", -2)]


def read(path, content=None, wanted=COLUMNS, **settings):
    """The good rows, and the rejected lines with their reasons."""
    if content is not None:
        path.write_bytes(content)
    rows, rejects = [], {}
    for block in read_files([str(path)], DataConfig(train="-", label="y", **settings), wanted):
        for row in block.table.filter(block.good).to_pylist():
            rows.append(tuple(None if cell != cell else cell for cell in row.values()))
        rejects |= block.rejects
    return rows, rejects


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reading")


DIRTY = {
    "clean": CLEAN,
    "byte-order mark": b"\xef\xbb\xbf" + CLEAN,
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "no last newline": CLEAN[:-1],
    "semicolons": CLEAN.replace(b",", b";"),
    "tabs": CLEAN.replace(b",", b"\t"),
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n\n,,\n  \n"),
    "title": b"Clicks, March\nby y\n\n" + CLEAN,
    "header case": CLEAN.replace(b"y,a,n", b"Y, A ,N"),
    "repeated header": CLEAN.replace(b"0,NA", b"\xef\xbb\xbfy,a,n\r\n0,NA"),
    "all quoted": b'"y","a","n"\n"1","007","1.5"\n"0","NA",""\n"1","x y","-2"\n',
    "other columns": b'n,z,a,y\n1.5,"a,\n""b""",007,1\n,5" disk,NA,0\n-2,,x y,1\n',
    "words": b"y,a,n\nTRUE,007, 1.5 \nfalse,NA,NULL\n+1,x y,-2e0\n",
}


@pytest.mark.parametrize("form", DIRTY)
def test_dirty_forms_give_the_clean_rows(folder, form):
    assert read(folder / "log.csv", DIRTY[form]) == (ROWS, {})
    assert read(folder / "log.csv.gz", gzip.compress(DIRTY[form])) == (ROWS, {})


def test_no_header_and_decimal_commas(folder):
    assert read(folder / "log.txt", CLEAN[6:], columns=["y", "a", "n"]) == (ROWS, {})
    content = CLEAN.replace(b",", b";").replace(b".", b",")
    assert read(folder / "log.csv", content, decimal=",") == (ROWS, {})
    assert "data.decimal" in read(folder / "log.csv", content)[1][2]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"1,a", "2 cells, where 3"),
        (b"1,a,2,3", "4 cells"),
        (b"maybe,a,2", "'maybe' is not a label"),
        (b",a,2", "is not a label"),
        (b"2,a,2", "is not 0/1"),
        (b"1,a,ten", "n: 'ten' is not a number"),
        (b"1,\xff,2", "not UTF-8"),
        (b'1,"open,2', "not closed"),
    ],
)
def test_a_bad_row_is_set_aside_with_its_line(folder, line, reason):
    content = b'y,a,n\n1,"two\nlines",1\n' + line + b'\n0,"b",2\n'
    rows, rejects = read(folder / "log.csv", content)
    assert rows == [(1, "two\nlines", 1), (0, "b", 2)]
    assert list(rejects) == [4]
    assert reason in rejects[4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"y,aa,n\n1,2,3\n", "no column 'a'. Did you mean 'aa'"),
        ("a.csv", b"y,a,a,n\n1,2,3,4\n", "2 columns named 'a'"),
        ("a.csv", CLEAN[6:], "give data.columns"),
        ("a.csv", CLEAN.decode().encode("utf-16"), "UTF-16"),
        ("a.csv", gzip.compress(CLEAN), "gzip"),
        ("a.csv", CLEAN + b"1," + b"x" * 3_000_000, "line 5 is longer than the limit"),
        ("a.csv.gz", gzip.compress(CLEAN * 500)[:-20], "cannot read"),
        ("a.parquet", CLEAN, "cannot read"),
    ],
    ids=range(8),
)
def test_unreadable_files_name_the_cause(folder, name, content, message):
    with pytest.raises(UserError, match=message):
        read(folder / name, content)


cells = st.lists(st.sampled_from([*',"\n\r;é😀a 1', "long " * 9]), max_size=6).map("".join)


@given(
    st.lists(cells, min_size=1, max_size=20), st.integers(1, 60), st.sampled_from(["\n", "\r\n"])
)
def test_any_cut_of_a_quoted_file_gives_the_rows_that_were_written(folder, texts, size, ending):
    text = io.StringIO()
    rows = [(index % 2, cell, index) for index, cell in enumerate(texts)]
    quoting = csv.QUOTE_MINIMAL if ending == "\r\n" else csv.QUOTE_NONNUMERIC
    csv.writer(text, lineterminator=ending, quoting=quoting).writerows([("y", "a", "n"), *rows])
    with mock.patch.object(framing, "PIECE_BYTES", size):
        assert read(folder / "cut.csv", text.getvalue().encode()) == (rows, {})


noise = st.lists(
    st.sampled_from(
        [
            b",",
            b'"',
            b"\n",
            b"\r",
            b"1",
            b"a",
            b" ",
            b"\xff",
            b"\xef\xbb\xbf",
            b"\0",
            b"1,a,1\n",
            b":",
            b"1:2",
            b"#",
            b"qid:",
            b"{",
            b"}",
            b'{"y":1,"a":[',
            b'{"y":1}\n',
        ]
    ),
    max_size=25,
).map(b"".join)


@given(noise, st.integers(1, 30))
@example(b"\xef\xbb\xbf1,a,1\n", 1)
def test_noise_is_read_the_same_however_it_is_cut(folder, content, size):
    whole = read(folder / "noise.csv", CLEAN + content)
    with mock.patch.object(framing, "PIECE_BYTES", size):
        assert read(folder / "noise.csv") == whole
        with mock.patch.object(sources, "split_file", cut_file):
            assert read(folder / "noise.csv") == whole
    assert whole[0][:3] == ROWS


@given(noise, st.sampled_from(["csv", "jsonl", "libsvm", "libffm"]))
def test_noise_never_crashes_a_reader(folder, content, file_format):
    sparse = [Column("_label", "label", "label"), Column("f1", "f1", "list", " ")]
    rows, rejects = [], {}
    with suppress(UserError):
        rows, rejects = read(
            folder / f"noise.{file_format}", content, sparse if "lib" in file_format else COLUMNS
        )
    assert len(rows) + len(rejects) <= len(content.splitlines())


class Once(dict):
    def __init__(self, pairs):
        super().__init__(pairs)
        self.repeats = len(self) < len(pairs)

    def only(self, key):
        return [] if self.repeats else self.get(key)


json_lines = st.lists(
    st.sampled_from([*'{}[],:" \\1', '"a":', '"b":', '"x"', '"a":"x"', '"b":[{},"]"]', "null"]),
    max_size=7,
).map("".join)


@given(st.lists(json_lines | json_lines.map("{{{}}}".format), max_size=20))
@example(['{"a":1,}', "{,}", "{ }", '{"a":"\\"}', '{"b":[}]}', '{"a":1}{"a":1}', '{"a":1,"a":"x"}'])
def test_json_lines_agree_with_the_standard_library(folder, lines):
    rows, bad = [("first",)], []
    for number, line in enumerate(lines, start=2):
        try:
            # A comma may trail, and a key may not repeat.
            pairs = re.sub(r'("(?:[^"\\]|\\.)*")|(?<=[^{[, ]) *, *(?=[]}])', r"\1", line)
            found = (
                json.loads(pairs, parse_int=str, object_pairs_hook=Once) if line.strip() else None
            )
            cell = ... if not line.strip() else found.only("a")
        except (ValueError, AttributeError):
            cell = []
        if isinstance(cell, list | dict):
            bad.append(number)
        elif cell is not ...:
            rows.append((cell or "",))
    content = "\n".join(['{"a":"first"}', *lines]).encode()
    found, rejects = read(folder / "any.jsonl", content, [Column("a", "a", "text")])
    assert (found, sorted(rejects)) == (rows, bad)


words = st.sampled_from(["1", "qid:7", "0:5:1", "1:a:0.5", "1:b:2", "2:c:1", "1:x", "qid:", "#"])


@given(st.lists(st.lists(words, max_size=5), max_size=15))
def test_libffm_agrees_with_a_plain_loop(folder, lines):
    rows, bad = [], []
    for number, line in enumerate(lines, start=1):
        if not (line := list(takewhile("#".__ne__, line))):
            continue
        label = line.pop(0) if line[0] == "1" else ""
        query = line.pop(0)[4:] if line[:1] == ["qid:7"] else ""
        if all(word.count(":") == 2 for word in line):
            fields = (" ".join(word[2:] for word in line if word[0] == f) for f in "01")
            rows.append((label, query, *fields))
        else:
            bad.append(number)
    columns = [Column(name, name, "text") for name in ("label", "qid", "f0", "f1")]
    found, rejects = read(folder / "any.ffm", "\n".join(map(" \t".join, lines)).encode(), columns)
    assert (found, sorted(rejects)) == (rows, bad)


def test_json_lines(folder):
    lines = [
        '{"y": true, "a": 12345678901234567890, "n": "1.5", "tags": ["x", 7]}',
        '{"y": 0, "a": false, "n": NaN, "tags": "p|q", "other": {"deep": 1}}',
        "",
        '{"y": 1, "a": ["list"]}',
        '{"y": 1, "a": "\\ud800"}',
        "[1]",
        '{"y": 1',
        json.dumps({"y": -1}),
    ]
    rows, rejects = read(
        folder / "log.jsonl", "\n".join(lines).encode(), [*COLUMNS, Column("tags", "tags", "list")]
    )
    assert rows == [
        (1, "12345678901234567890", 1.5, "x|7"),
        (0, "false", None, "p|q"),
        (-1, "", None, ""),
    ]
    assert sorted(rejects) == [4, 5, 6, 7]


def test_two_spellings_of_one_json_key_both_get_its_cells(folder):
    columns = [Column("_group", "User", "text"), Column("user", "user", "text")]
    assert read(folder / "two.jsonl", b'{"user": "u1"}', columns) == ([("u1", "u1")], {})


def test_parquet_types(folder):
    table = {
        "y": [True, False, True],
        "a": [12345678901.0, None, 0.5],
        "n": pa.array([1, None, 3], pa.int8()),
        "tags": [[1, 2], None, []],
        "kind": pa.array(["p", None, "p"]).dictionary_encode(),
    }
    pq.write_table(pa.table(table), folder / "log.parquet", row_group_size=2)
    columns = [*COLUMNS, Column("tags", "tags", "list"), Column("kind", "kind", "text")]
    expected = [(1, "12345678901", 1, "1|2", "p"), (0, "", None, "", ""), (1, "0.5", 3, "", "p")]
    assert read(folder / "log.parquet", None, columns) == (expected, {})
    with pytest.raises(UserError, match="'tags' as text"):
        read(folder / "log.parquet", None, [Column("tags", "tags", "text")])


def test_libsvm_and_libffm(folder):
    label = Column("_label", "label", "label")
    content = b"# a comment\n2 qid:q1 1:0.5  3:-1e2 # doc = 1\n0\tqid:7 3:4\n1 1:x\n"
    columns = [
        label,
        Column("q", "qid", "text"),
        Column("f1", "f1", "number"),
        Column("all", "features", "list", " "),
    ]
    rows, rejects = read(folder / "log.txt", content, columns)
    assert rows == [(2, "q1", 0.5, "1:0.5 3:-1e2"), (0, "7", 0, "3:4")]
    assert list(rejects) == [4]
    columns = [label, Column("f0", "f0", "list", " "), Column("f2", "f2", "list", " ")]
    found = read(folder / "log.ffm", b"1 2:9:1 0:5:0.5 2:8:2\n-1 0:6:1\n", columns)
    assert found == ([(1, "5:0.5", "9:1 8:2"), (-1, "6:1", "")], {})


@pytest.mark.parametrize(
    "spelling",
    ["2024-03-05", "2024-03-05T01:00:00+01:00", "2024/03/05", "5 March 2024", "1709596800"],
)
def test_spellings_of_a_time(folder, spelling):
    assert read(folder / "t.csv", f"y,t\n1,{spelling}\n".encode(), [Column("_t", "t", "time")]) == (
        [(1709596800,)],
        {},
    )


def test_an_ambiguous_date_needs_its_format(folder):
    columns = [Column("_time", "t", "time")]
    assert "data.time_format" in read(folder / "t.csv", b"y,t\n1,05/03/2024\n", columns)[1][2]
    columns = [Column("_time", "t", "time", form="%d/%m/%Y")]
    assert read(folder / "t.csv", None, columns)[0] == [(1709596800,)]


def test_an_overlong_list_is_a_bad_row(folder):
    content = b"y,a\n1,a|b\n1," + b"x|" * 20_000
    assert "over 10,000 values" in read(folder / "l.csv", content, [Column("a", "a", "list")])[1][3]


def test_globs_lists_and_folders(tmp_path):
    for name in ("b.csv", "a.csv", "_SUCCESS", "odd[1].tsv"):
        (tmp_path / name).touch()
    a, b, odd = (str(tmp_path / name) for name in ("a.csv", "b.csv", "odd[1].tsv"))
    assert listing.expand([odd, f"{tmp_path}/*.csv", a]) == [odd, a, b]
    assert listing.expand([str(tmp_path)]) == [a, b, odd]
    with pytest.raises(UserError, match="no file matches"):
        listing.expand([f"{tmp_path}/*.gz"])
