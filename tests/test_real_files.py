"""Synthetic files in the forms that other tools write."""

import csv
import gzip
import io
import json
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import all_rows, categorical, change, config_file, cut_file, make_config
from hypothesis import given
from hypothesis import strategies as st
from test_reading import CLEAN, COLUMNS, ROWS, read
from typer.testing import CliRunner

from pipeline import api
from pipeline.cli import app
from pipeline.errors import UserError
from pipeline.reading import Column, framing, sources
from pipeline.runtime.listing import expand
from pipeline.workflows.type_inference import Cells

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("real")


def texts(*names, kind="text"):
    return [Column(name, name, kind) for name in names]


@given(
    st.sampled_from(",\t|"),
    st.lists(st.integers(0, 30), min_size=2, max_size=2, unique=True).map(sorted),
    st.lists(st.integers(0, 2), min_size=2, max_size=2),
    st.integers(5, 400),
)
def test_stray_quotes_never_swallow_rows(folder, separator, lines, columns, size):
    rows = [[f"a{row}", f"b{row}", f"c{row}"] for row in range(31)]
    rows[lines[0]][columns[0]], rows[lines[1]][columns[1]] = '"Best deal', '55"'
    content = "\n".join(map(separator.join, ["abc", *rows])).encode()
    with (
        mock.patch.object(framing, "PIECE_BYTES", size),
        mock.patch.object(sources, "split_file", cut_file),
    ):
        found, rejects = read(folder / "log.csv", content, texts(*"abc"))
    if separator != "\t":
        assert list(rejects) == [lines[0] + 2]
        del rows[lines[0]]
    assert found == list(map(tuple, rows))


def test_prose_with_a_rows_commas_stays_in_its_cell(folder):
    found = read(folder / "log.csv", b'a,b\n1,"Hello\nwell, then"\n2,x\n', texts(*"ab"))
    assert found == ([("1", "Hello\nwell, then"), ("2", "x")], {})


def test_bad_shares_count_lines(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "y,a\n" + "1,p\n0,q\n" * 200 + 'maybe,"' + "x\n" * 50 + '"'
    )
    with pytest.raises(UserError, match="51 of 451 lines"):
        api.preprocess(make_config(tmp_path, path, categorical("a"), "y"))


@given(
    st.lists(st.text('"\\, a', min_size=1, max_size=6).map("x{}x".format), min_size=1, max_size=9)
)
def test_sparks_escapes(folder, cells):
    cells = [f'"{cell}"' for cell in cells]
    quoted = ['"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"' for cell in cells]
    content = "a,b\n" + "".join(f"{cell},C:\\new\n" for cell in quoted) + '"C:\\dir\\",z\n'
    expected = [(cell, "C:\\new") for cell in cells] + [("C:\\dir\\", "z")]
    assert read(folder / "spark.csv", content.encode(), texts(*"ab")) == (expected, {})


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(b",", b"::"),
        CLEAN.replace(b",", b"\x01").replace(b"NA\x01", b"NA\x01\\N"),
        b'y a n\n1 007 1.5\n0 NA \n1 "x y" -2\n',
        CLEAN.replace(b"y,a,n", b'y,"a\r\n",n'),
        b'[\n  {"y": 1, "a": "007",\n   "n": 1.5},\n  {"y": 0, "a": "NA", "z": ["\\"]", {}]},'
        b'{"y": 1, "a": "x y", "n": -2}\n]\n',
        b'{\n  "y": 1, "a": "007", "n": 1.5\n}\n{\n  "y": 0, "a": "NA"\n}\n'
        b'{"y":1,"a":"x y","n":-2}',
    ],
    ids=["colons", "hive", "space", "header", "array", "indented"],
)
def test_other_forms_with_no_extension(folder, content):
    with mock.patch.object(framing, "PIECE_BYTES", 7):
        assert read(folder / "000000_0", content) == (ROWS, {})
    assert read(folder / "000000_0", gzip.compress(content)) == (ROWS, {})


def test_aligned_columns_and_large_or_cut_arrays(folder):
    content = b"  1  007  1.5\n\n  0   NA  NaN  \n"
    assert read(folder / "log.txt", content, columns=["y", "a", "n"]) == (ROWS[:2], {})
    array = json.dumps([{"y": 1, "a": "x" * 50}] * 30_000).encode()
    assert len(read(folder / "log.json", array)[0]) == 30_000
    with pytest.raises(UserError, match="not valid JSON"):
        read(folder / "log.json", array[:-1])


def test_a_header_wins_over_data_columns(folder):
    columns = [*COLUMNS, Column("_group", "a", "text")]
    rows, _ = read(folder / "log.csv", b"y,n,a\n1,2,3\n", columns, columns=["y", "a", "n"])
    assert rows == [(1, "3", 2, "3")]
    with pytest.raises(UserError, match="no column 'y'"):
        read(folder / "log.csv", b"yy,n,a\n1,2,3\n", columns=["y", "a", "n"])


def test_a_repeated_index_spoils_only_its_line(folder):
    content = b"1 1:2 1:3\n0 2:1\n"
    rows, rejects = read(folder / "log.libsvm", content, texts("f1", kind="number"))
    assert (rows, list(rejects)) == ([(0,)], [1])


def labelled(tmp_path, labels, **changes):
    log = pd.DataFrame({"a": np.arange(len(labels)) % 7, "click": labels})
    return make_config(tmp_path, log, categorical("a"), **changes)


@pytest.mark.parametrize(
    ("rare", "message", "fix"),
    [
        ("2", "fall on one class.*10 of 20 positive", {"data__negative": 0}),
        ("clicked", "fall on one class", {"data__positive": [1, "Clicked"]}),
        ("-1", "over two values", {"data__negative": 0, "data__positive": [1, -1]}),
    ],
)
def test_a_third_label_is_never_dropped_in_silence(tmp_path, rare, message, fix):
    config = labelled(tmp_path, ["0"] * 1980 + ["1", rare] * 10)
    with pytest.raises(UserError, match=message):
        api.preprocess(config)
    api.preprocess(config := change(config, **fix))
    assert all_rows(config)["label"].sum() == 20


def test_broken_rows_must_not_all_be_positives(tmp_path):
    path, good = tmp_path / "log.csv", "click,a\n" + "0,p\n" * 1980 + "1,q\n" * 20
    path.write_text(good + "0,p,extra\n" * 10)
    config = make_config(tmp_path, path, categorical("a"))
    assert api.preprocess(config)["rows"]["rejected"] == 10
    path.write_text(good + "1,p,extra\n" * 10)
    with pytest.raises(UserError, match="10 of 30 positive"):
        api.preprocess(config)


def test_a_named_positive_needs_one_other_class(tmp_path):
    api.preprocess(config := labelled(tmp_path, ["t", "F", " f"] * 50, data__positive="T"))
    assert all_rows(config)["label"].sum() == 50
    with pytest.raises(UserError, match=r"data\.negative"):
        api.preprocess(labelled(tmp_path, [">50K", "<=50K", ">50K."] * 50, data__positive=">50K"))


def test_side_files_give_groups_and_weights(tmp_path):
    lines = [f"{row % 3} 1:{row}" for row in range(300)]
    lines[4], path = "1 1:x\n\n# a comment", tmp_path / "logs/rank.train"
    path.parent.mkdir()
    path.write_text("\n".join(lines))
    path.with_suffix(".train.query").write_text("10\n" * 30)
    (weights := path.with_suffix(".train.weight")).write_text(
        "\n".join(f"{n}.5" for n in range(300))
    )
    config = make_config(
        tmp_path,
        path.parent,
        {},
        "label",
        data__group="qid",
        data__split={"validation": 0.3, "test": 0},
        train__objective="lambda",
    )
    api.preprocess(config)
    rows = pd.DataFrame({name: all_rows(config)[name] for name in ("label", "weight", "group")})
    assert (rows["label"] == rows["weight"] // 1 % 3).all()
    assert rows.groupby("group")["weight"].agg(lambda w: (w // 10).nunique()).tolist() == [1] * 30
    weights.write_text("2\n" * 30)  # XGBoost's are for whole lists
    api.preprocess(config)
    assert set(all_rows(config)["weight"]) == {2}
    weights.write_text("2\n" * 301)
    with pytest.raises(UserError, match="is for 301 rows"):
        api.preprocess(config)
    for side in path.parent.glob("*.train.*"):
        side.unlink()
    with pytest.raises(UserError, match="no groups"):
        api.preprocess(config)


def test_a_weight_after_the_label(tmp_path):
    (path := tmp_path / "log.libsvm").write_text("1:2.5 1:1 2:1\n0:0.5 2:3\n" * 100)
    api.preprocess(config := make_config(tmp_path, path, {}, "label"))
    rows = all_rows(config)
    assert set(zip(rows["label"], rows["weight"], strict=True)) == {(1, 2.5), (0, 0.5)}
    fields = texts("f1", "f2", kind="number")
    assert read(path, None, fields)[0][:2] == [(1, 1), (0, 3)]
    assert read(path, b"1:4 2:1\n2:3\n", fields)[0] == [(4, 1), (0, 3)]
    with pytest.raises(UserError, match="may be `label:weight` or"):
        read(path, b"0:2 2:1\n1:2 2:1\n", fields)


def test_decimal_ids_are_spelt_plainly(folder):
    ids = pa.array([Decimal(0), Decimal(7), Decimal("1e-9"), None], pa.decimal128(38, 9))
    pq.write_table(pa.table({"a": ids}), folder / "log.parquet")
    assert read(folder / "log.parquet", None, texts("a"))[0] == [
        ("0",),
        ("7",),
        ("0.000000001",),
        ("",),
    ]


@pytest.mark.parametrize("form", ["parquet", "json"])
def test_nested_values_and_folders_as_columns(tmp_path, form):
    rows = [
        {
            "device": {"Model": "p1", "os": {"name": "x"}},
            "tags": {"list": [{"element": "a"}, {"element": "b"}]},
            "items": [{"id": 1, "n": 1}, {"id": 2, "n": 1}],
        },
        {"device": None, "tags": None, "items": []},
    ]
    (path := tmp_path / "device=no/dt=2024-01-01/city=S%C3%A3o/part-0").parent.mkdir(parents=True)
    path.write_text("\n".join(map(json.dumps, rows)))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    columns = texts("device.model", "device.os.name", "dt", "city") + texts(
        "tags", "items.id", kind="list"
    )
    place = "2024-01-01", "São"
    assert read(path, None, columns) == (
        [("p1", "x", *place, "a|b", "1|2"), ("", "", *place, "", "")],
        {},
    )


def test_a_column_of_the_file_wins_over_a_folder_and_maps_have_paths(tmp_path):
    (path := tmp_path / "a=folder/log.parquet").parent.mkdir()
    pairs = pa.array([[("k", "v")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"a": ["file"], "m": pairs}), path)
    assert read(path, None, texts("a", "m.k", "m.other"))[0] == [("file", "v", "")]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_listings_hold_data_alone(tmp_path, scheme):
    data = ["a.csv", "d/_p=1/e/c.csv", "d/b.csv"]
    for name in [*data, "_committed_1", "d/.b.csv.crc", "_temporary/0/x.csv", "a.csv.weight"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for pattern in ("", "/", "/*", "/**/*.csv", "/**"):
        assert expand([f"{scheme}{tmp_path}{pattern}"]) == [f"{scheme}{tmp_path}/{n}" for n in data]


def test_a_delta_table_is_its_last_version(tmp_path):
    def commit(number, *actions):
        (log / f"{number:020}.json").write_text("\n".join(map(json.dumps, actions)))

    (log := tmp_path / "_delta_log").mkdir()
    (tmp_path / "d=a b").mkdir()
    paths = [f"d=a%20b/{name}.parquet" for name in "wxyz"]
    for name in "wxyz":
        (tmp_path / f"d=a b/{name}.parquet").touch()
    checkpoint = pa.Table.from_pylist(
        [{"add": {"path": path}} for path in paths[:2]] + [{"add": None}]
    )
    pq.write_table(checkpoint, log / f"{10:020}.checkpoint.parquet")
    commit(10, {"add": {"path": paths[3]}})
    commit(11, {"remove": {"path": paths[0]}}, {"add": {"path": paths[2]}})
    for pattern in ("", "/d=a b", "/*/*.parquet"):
        assert [path[-9] for path in expand([f"{tmp_path}{pattern}"])] == ["x", "y"]
    commit(12, {"add": {"path": paths[2], "deletionVector": {"cardinality": 1}}})
    with pytest.raises(UserError, match="deleted rows"):
        expand([str(tmp_path)])


def test_predict_names_a_field_that_a_json_file_lacks(ads, tmp_path):
    api.run(config := make_config(tmp_path, ads, categorical("user", "ad")))
    new, output = tmp_path / "new.jsonl", tmp_path / "scores.csv"
    command = [
        "predict",
        config_file(config, tmp_path / "run.yaml"),
        str(new),
        "--output",
        str(output),
    ]
    ads[["user"]][:5].to_json(new, orient="records", lines=True)
    assert "has the key 'ad', so it is scored as missing" in CliRunner().invoke(app, command).output
    ads[["user"]].to_json(new, orient="records", lines=True)
    assert "which most training rows had" in str(CliRunner().invoke(app, command).exception)
    assert len(list(csv.reader(io.StringIO(output.read_text())))) == 6


@pytest.mark.parametrize(
    ("spell", "kind"),
    [
        ("{:,.2f}".format, None),
        ("${:.2f}".format, None),
        ("{:.0f} %".format, None),
        (lambda x: f"{x:,.2f}".translate({44: ".", 46: ","}), None),
        (lambda x: f"{x:.2f}" if x > 40 else "#DIV/0!", "numeric"),
        (lambda x: f"{x:.2f}" if x > 40 else f"about {x:.0f}", "numeric"),
        (lambda x: f"{x % 7 + 100:.0f},{x % 11 + 100:.0f}", "multi"),
    ],
)
def test_amounts_written_for_people_are_never_drafted_as_categories(spell, kind):
    cells = pa.array([*map(spell, np.arange(1, 300) * 13.37)] * 2)
    guess = Cells("paid", cells).guess()
    assert (guess.settings or {}).get("type") == kind
    assert kind or "plain numbers" in guess.note
