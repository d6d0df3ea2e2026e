import json
import os
import pickle
import socket
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    AD_FIELDS,
    all_rows,
    categorical,
    change,
    cut_file,
    make_config,
    read_split,
    records_dir,
    records_id,
)

from pipeline import api
from pipeline.errors import UserError
from pipeline.features.records import SPLITS, Records
from pipeline.preprocess import parse, shards, write
from pipeline.preprocess.stage import RecordsSpec, make_job
from pipeline.reading import framing
from pipeline.runs.ledger import InputFile


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Many chunks, shards and partitions from a small log."""
    monkeypatch.setattr(framing, "PIECE_BYTES", 100_000)
    monkeypatch.setattr(shards, "SHARD_ROWS", 1500)
    monkeypatch.setattr(write, "PARTITION_ROWS", 1500)


def preprocessed(*arguments, **changes):
    config = make_config(*arguments, **changes)
    return config, api.preprocess(config)


def test_formats_shards_and_column_order_give_the_same_records(ads, tmp_path):
    expected = records_id(preprocessed(tmp_path, ads)[0])
    listed = ads.assign(topics=ads["topics"].str.split("|"))
    listed.to_parquet(tmp_path / "log.parquet", row_group_size=700)
    listed.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    ads[:900].to_csv(tmp_path / "day-1.tsv.gz", sep="\t", index=False)
    ads[900:].iloc[:, ::-1].to_csv(tmp_path / "day-2.tsv.gz", sep=";", encoding="utf-8-sig")
    for name in ("log.parquet", "log.jsonl", "day-*.tsv.gz"):
        assert records_id(preprocessed(tmp_path / name[-2:], tmp_path / name)[0]) == expected


def test_both_layouts_are_valid_examples_of_the_same_rows(ads, tmp_path):
    packed, _ = preprocessed(tmp_path / "packed", ads, data__weight="hour")
    standard, _ = preprocessed(
        tmp_path / "standard", ads, data__weight="hour", data__layout="standard"
    )
    rows = read_split(packed)
    np.testing.assert_equal(read_split(standard), rows)

    def examples(config):
        paths = sorted(map(str, Path(records_dir(config)).glob("train-*.tfrecord")))
        return [
            tf.train.Example.FromString(r.numpy()).features.feature
            for r in tf.data.TFRecordDataset(paths)
        ]

    ids = b"".join(example["ids"].bytes_list.value[0] for example in examples(packed))
    assert ids == rows["ids"].tobytes()
    assert [example["ad"].int64_list.value[0] for example in examples(standard)] == rows["ids"][
        :, 0
    ].tolist()


def test_held_out_rows_set_no_boundary_and_pass_no_min_count(ads, tmp_path):
    log = ads.assign(when=pd.date_range("2024-01-01", periods=len(ads), freq="min"))
    config, report = preprocessed(tmp_path / "a", log, data__time="when")
    assert [report["splits"][split]["rows"] for split in SPLITS] == [3200, 400, 400]
    assert read_split(config, "test")["label"].tolist() == ads["click"][3600:].tolist()
    log.loc[3200:, ["user", "site", "topics", "price", "hour"]] = [
        "new",
        "new",
        "a|b|c|d|e",
        1e9,
        99,
    ]
    other, _ = preprocessed(tmp_path / "b", log.sample(frac=1, random_state=0), data__time="when")
    first, second = (Records(records_dir(each)).schema for each in (config, other))
    assert first.encodes_like(second)
    sites = ({f.name: f for f in schema.fields}["site"].key_set.keys for schema in (first, second))
    np.testing.assert_equal(*sites)


def test_a_split_by_column_keeps_each_user_on_one_side(ads, tmp_path):
    config, _ = preprocessed(
        tmp_path,
        ads,
        {"user": {"type": "categorical", "buckets": 1_000_000}},
        data__split={"column": "user", "test": 0.3, "validation": 0.3},
    )
    users = [set(read_split(config, split)["ids"][:, 0]) for split in SPLITS]
    assert sum(map(len, users)) == len(set().union(*users)) == ads["user"].nunique()
    assert [len(each) / 40 for each in users] == pytest.approx([0.4, 0.3, 0.3], abs=0.15)


def test_scattered_groups_come_together_and_a_huge_one_is_cut(ads, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "GROUP_ROWS", 100)
    log = ads.assign(query=np.where(ads.index % 2, "huge", ads.index % 400))
    config, _ = preprocessed(tmp_path, log, data__group="query")
    records, blocks_of = Records(records_dir(config)), {}
    for split in SPLITS:
        for place in records.blocks(split):
            assert place.rows < 1024 + 100
            for group in set(records.read([place])["group"]):
                blocks_of.setdefault(group, []).append(split)
    assert sorted(len(found) > 1 for found in blocks_of.values()) == [False] * 200 + [True]
    assert all(len(set(found)) == 1 for found in blocks_of.values())
    assert len(all_rows(config)["label"]) == len(log)


def test_every_row_is_written_rejected_or_sampled_out(ads, tmp_path):
    log = ads.astype({"price": object})
    log.loc[[5, 3000], "price"] = "free"
    config, report = preprocessed(tmp_path, log, data__keep_negatives=0.5)
    rows, full = report["rows"], preprocessed(tmp_path / "full", log)[1]
    assert (rows["read"], rows["rejected"], rows["written"]) == (
        4000,
        2,
        len(all_rows(config)["label"]),
    )
    negatives = full["splits"]["train"]["rows"] * (1 - full["splits"]["train"]["positive_share"])
    assert rows["sampled_out"] == pytest.approx(negatives / 2, rel=0.1)
    assert [report["splits"][split] for split in SPLITS[1:]] == [
        full["splits"][split] for split in SPLITS[1:]
    ]
    rejected = [
        json.loads(path.read_text())
        for path in sorted(Path(records_dir(config), "rejected").iterdir())
    ]
    reason = "price: 'free' is not a number"
    assert rejected == [
        {"file": config.data.train[0], "line": line, "reason": reason} for line in (7, 3002)
    ]


def test_too_many_bad_rows_publish_nothing_and_keep_the_old_records(ads, tmp_path):
    config, _ = preprocessed(tmp_path, ads)
    before = records_id(config)
    with pytest.raises(
        UserError, match=r"80 of 4,000 rows(.|\n)*line 2: click: '7' is not 0/1"
    ) as error:
        preprocessed(tmp_path, ads.assign(click=np.where(ads.index % 50, ads["click"], 7)))
    assert "while running" not in str(error.value)
    assert records_id(config) == before
    assert sorted(os.listdir(config.workdir)) == ["records", "records.d"]


@pytest.mark.parametrize(
    ("rows", "message"), [(0, "has no rows"), (1, "no rows are left for training")]
)
def test_too_little_data(ads, tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        preprocessed(tmp_path, ads[:rows])


def test_an_empty_file_and_a_misspelt_json_key(ads, tmp_path):
    (tmp_path / "empty.csv").touch()
    with pytest.raises(UserError, match="has no rows"):
        preprocessed(tmp_path, tmp_path / "empty.csv")
    ads.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    with pytest.raises(UserError, match="no training row has a value for 'visitor'"):
        preprocessed(tmp_path, tmp_path / "log.jsonl", categorical("ad", "visitor"))


def test_the_report_describes_the_training_rows(tmp_path):
    numbers = np.arange(20_000)
    log = pd.DataFrame(
        {
            "click": numbers % 2,
            "many": numbers,
            "tight": numbers % 100,
            "tags": "a|b|c",
            "rare": np.minimum(numbers, 10),
        }
    )
    log.loc[::4, "tags"] = ""
    fields = {
        "many": {"type": "categorical", "buckets": 65_536},
        "tight": {"type": "categorical", "buckets": 10},
        "tags": {"type": "multi", "max_values": 2},
        "rare": {"type": "categorical", "min_count": 2},
    }
    config, report = preprocessed(tmp_path, log, fields, data__split={"validation": 0, "test": 0})
    found = report["fields"]
    assert found["many"]["distinct"] == pytest.approx(20_000, rel=0.05)
    sharing = np.unique(read_split(config)["ids"][:, 0], return_counts=True)[1]
    assert found["many"]["collision_share"] == pytest.approx(
        sharing[sharing > 1].sum() / 20_000, abs=0.02
    )
    assert (found["tight"]["distinct"], found["tight"]["collision_share"]) == (100, 1)
    assert (found["tags"]["missing_share"], found["tags"]["truncated_share"]) == (0.25, 0.75)
    assert (found["rare"]["admitted"], found["rare"]["unknown"]) == (1, 10)
    assert sorted(np.unique(read_split(config)["ids"][:, 2], return_counts=True)[1]) == [10, 19_990]


def test_a_frozen_schema_encodes_new_days_and_refuses_other_fields(ads, tmp_path):
    first, _ = preprocessed(tmp_path / "one", ads, data__split={"validation": 0, "test": 0})
    frozen = {
        "data__frozen_schema": f"{records_dir(first)}/schema.json",
        "data__split": {"validation": 0, "test": 0},
    }
    second, _ = preprocessed(tmp_path / "two", ads[:50], **frozen)
    np.testing.assert_array_equal(read_split(second)["ids"], read_split(first)["ids"][:50])
    with pytest.raises(
        UserError, match=r"device is only in the config\n.*hour.type is numeric in the schema"
    ):
        preprocessed(tmp_path / "two", ads, AD_FIELDS | categorical("device", "hour"), **frozen)


def test_changed_input_and_settings_are_noticed(ads, tmp_path, capsys):
    config, _ = preprocessed(tmp_path, ads)
    api.preprocess(change(config, train__objective="squared", model__dim=9))
    assert "up to date" in capsys.readouterr().out
    with pytest.raises(UserError, match="xfm preprocess"):
        api.train(change(config, fields__user__buckets=5))
    make_config(tmp_path, ads[:2000])
    with pytest.raises(UserError, match="xfm preprocess"):
        api.train(config)
    assert api.preprocess(config)["rows"]["read"] == 2000
    os.remove(config.data.train[0])
    with pytest.raises(UserError, match="no file matches"):
        api.preprocess(config)
    assert len(api.train(config)) == 2  # training needs only the records


def test_damaged_records_and_another_schema_are_refused(ads, tmp_path):
    config, _ = preprocessed(tmp_path, ads)
    path = Path(records_dir(config), "train-00001.tfrecord")
    path.write_bytes(path.read_bytes()[:500] + b"?" + path.read_bytes()[501:])
    with pytest.raises(UserError, match="checksum does not match"):
        api.train(config)
    schema = Path(records_dir(config), "schema.json")
    schema.write_text(schema.read_text().replace('"offset": 0', '"offset": 1'))
    with pytest.raises(UserError, match="not the schema that they were written with"):
        api.train(config)
    schema.write_text('{"version": 3}')
    with pytest.raises(UserError, match="format version 3"):
        api.train(config)


def test_a_folder_that_is_not_ours_is_not_replaced(ads, tmp_path):
    (tmp_path / "work" / "records").mkdir(parents=True)
    (tmp_path / "work" / "records" / "mine.txt").touch()
    with pytest.raises(UserError, match="files that xfm did not write"):
        preprocessed(tmp_path, ads)


def test_a_retried_bundle_changes_nothing(ads, tmp_path):
    config = make_config(tmp_path, ads)
    order = RecordsSpec(config, [InputFile(split="train", path=config.data.train[0])])
    job = pickle.loads(pickle.dumps(make_job(order, str(tmp_path / "staging"))))
    chunks = cut_file(job.inputs[0].path, job.data, job.columns)

    def attempt():
        parts = [part for chunk in chunks for part in parse.parse_chunk((0, chunk), job)[1]]
        return repr(parts), {path: path.read_bytes() for path in Path(job.scratch).iterdir()}

    assert len(chunks) > 1
    parts, written = attempt()
    assert len(written) >= len(chunks)
    assert attempt() == (parts, written)


def test_the_default_runner_opens_no_port_and_starts_no_process(ads, tmp_path, monkeypatch):
    for name in ("grpc.server", "subprocess.Popen"):
        monkeypatch.setattr(name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))
    for name in ("bind", "connect"):
        monkeypatch.setattr(socket.socket, name, lambda *_: pytest.fail("a socket was used"))
    assert preprocessed(tmp_path, ads)[1]["rows"]["written"] == 4000


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ("{i}:0.5", ["f0", "f1", "f2"]),
        ("{i}:{row}:1", ["f0", "f1", "f2"]),
        ("{row}{i}:1", ["features"]),
    ],
)
def test_sparse_formats_bring_their_own_fields(tmp_path, entry, names):
    lines = (
        " ".join([str(row % 2), *(entry.format(i=i, row=row) for i in range(2 + (row == 299)))])
        for row in range(300)
    )
    (tmp_path / "log.txt").write_text("\n".join(lines))
    assert list(preprocessed(tmp_path, tmp_path / "log.txt", {}, "label")[1]["fields"]) == names


@pytest.mark.skipif("XFM_BEAM_ARGS" not in os.environ, reason="`make test-runner` runs this")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"data__group": "user", "data__item": "ad"},
        {"data__time": "hour", "data__keep_negatives": 0.5},
    ],
)
def test_a_portable_runner_writes_the_same_records(tmp_path, monkeypatch, changes):
    from pipeline.workflows.demo import ad_log

    monkeypatch.undo()
    log = ad_log(600_000)  # several chunks and several shards
    local, _ = preprocessed(tmp_path, log, **changes)
    remote = change(local, workdir=str(tmp_path / "remote"))
    api.preprocess(remote, os.environ["XFM_BEAM_ARGS"].split())
    assert records_id(remote) == records_id(local)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path):
    def peak(rows):
        log = pd.DataFrame(np.random.default_rng(0).integers(2, size=(rows, 41))).add_prefix("f")
        config = make_config(tmp_path / str(rows), log, categorical(*log.columns[1:]), "f0")
        tracemalloc.start()
        api.preprocess(config)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with (
        mock.patch.object(shards, "SHARD_ROWS", 10_000),
        mock.patch.object(framing, "PIECE_BYTES", 400_000),
    ):
        _, small, large = peak(1000), peak(20_000), peak(120_000)
    assert large - small < 0.5 * 100_000 * 40 * 4  # half of the extra rows' ids
