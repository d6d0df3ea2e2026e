"""Side tables, times, crosses and vectors, on synthetic logs."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from helpers import categorical, change, in_session, make_config, records_id, run_dir
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.special import expit
from test_init import drafted

from pipeline import api
from pipeline.errors import UserError
from pipeline.features.fingerprints import fingerprint
from pipeline.features.time import Time
from pipeline.reading.times import as_times
from pipeline.serving.requests import as_examples

pytestmark = pytest.mark.usefixtures("no_report")
ZONES = ["UTC", "Europe/Berlin", "America/St_Johns", "Australia/Lord_Howe", "Pacific/Apia"]
PARTS = {"hour": "hour", "weekday": "dayofweek", "day": "day", "month": "month", "date": "date"}
EDGES = [
    "2024-03-31 01:00",
    "2024-10-27 01:00",
    "2000-02-29",
    "1900-03-01",
    "1970",
    "2011-12-30 10:00",
]
moments = st.integers(-3 * 10**9, 4 * 10**9) | st.builds(
    lambda edge, shift: int(pd.Timestamp(edge).timestamp()) + shift,
    st.sampled_from(EDGES),
    st.sampled_from([-86400, -3600, -1, 0, 1, 3600]),
)


@given(
    st.lists(moments, min_size=1, max_size=20), st.sampled_from(ZONES), st.sampled_from(list(PARTS))
)
@example(
    [int(pd.Timestamp(edge).timestamp()) - s for edge in EDGES for s in (0, 1)], ZONES[1], "hour"
)
def test_time_parts_equal_pandas(seconds, zone, part):
    local = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone)
    expected = fingerprint(tf.constant([*map(str, getattr(local, PARTS[part])), ""])).numpy()
    elsewhere = local.tz_convert("Etc/GMT+7")
    for form, texts in (
        (None, map(str, seconds)),
        ("ms", (f"{second}000" for second in seconds)),
        (None, elsewhere.strftime("%Y-%m-%dT%H:%M:%S.5%z")),
        ("%d %B %Y, %I:%M:%S %p", local.tz_convert("UTC").strftime("%d %B %Y, %I:%M:%S %p")),
    ):
        kind, cells = Time(type="time", part=part, zone=zone, format=form), [*texts, ""]
        read = pa.array(as_times(pa.array(cells), form))
        np.testing.assert_equal(kind.prepare_distinct(read).to_numpy(), expected)
        for request in (tf.constant(cells), kind.as_input(read)):
            np.testing.assert_equal(kind.prepare(request[None]).numpy()[0], expected)


def test_a_time_is_never_misread(ads, tmp_path):
    kind = Time(type="time", part="hour")
    in_units = [[f"1709643600{zeros}" for zeros in ("", "000", "000000", "000000000")]]
    assert set(kind.prepare(tf.constant(in_units)).numpy()[0]) == {int(fingerprint("13"))}
    for bad in ("05/03/2024", "2023-02-29"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not a time"):
            kind.prepare(tf.constant([[bad]]))
    log = ads.assign(when=14102100 + ads["hour"])
    with pytest.raises(UserError, match='format: "%y%m%d%H"'):
        api.preprocess(make_config(tmp_path, log, {"when": {"type": "time", "part": "hour"}}))


def catalogue(ads):
    random, names = np.random.default_rng(0), sorted(set(ads["ad"]))
    table = ads.groupby("ad")[["topics", "price"]].first().reset_index()
    table["picture"] = random.normal(size=(len(names), 5)).round(3).tolist()
    return table.assign(brand=random.choice(list("abc"), len(names)))[1:]


FIELDS = categorical("user", "brand") | {
    "ad": {"type": "categorical", "side": "item"},
    "topics": {"type": "multi"},
    "price": {"type": "numeric"},
    "picture": {"type": "vector"},
    "hour": {"type": "time", "column": "time", "part": "hour", "zone": "Asia/Tokyo"},
    "weekday": {"type": "time", "column": "time", "part": "weekday"},
    "mix": {"type": "cross", "of": ["hour", "price", "brand"]},
}
OF_TABLE = ("topics", "price", "brand", "picture")


def joined_config(ads, folder, **changes):
    log = ads[["user", "ad", "click"]].assign(time=1_700_000_000 + 997 * ads.index)
    catalogue(ads).to_parquet(folder / "ads.parquet")
    fields = FIELDS | {name: FIELDS[name] | {"table": "ads"} for name in OF_TABLE}
    tables = {"ads": {"path": str(folder / "ads.parquet"), "key": "ad"}}
    base = make_config(folder, log, categorical("user"))
    return change(base, fields=fields, data__tables=tables, **changes), log


@pytest.mark.slow
def test_an_export_with_a_table_equals_a_model_of_the_joined_file(ads, tmp_path):
    config, log = joined_config(ads, tmp_path)
    joined = log.merge(catalogue(ads), "left")
    plain = make_config(tmp_path / "plain", joined, FIELDS)
    api.run(config), api.run(plain)
    assert (
        api.preprocess(config)["tables"]["ads"]["unmatched_share"] == (log["ad"] == "ad-0").mean()
    )
    run, rows = in_session(f"{run_dir(config)}/export/1"), log[["user", "ad", "time"]][:200]
    raw = {name: cells.astype(str).to_numpy(object) for name, cells in rows.items()}
    assert set(run.signatures["serving_default"].inputs) == set(raw)
    expected = api.predict(plain, joined[:200])["score"]
    for scores in (
        run(raw),
        run({"examples": as_examples(raw)}, "examples"),
        api.predict(config, rows),
    ):
        np.testing.assert_allclose(scores["score"], expected, atol=1e-5)
    grid = {name: raw[name][:2] for name in ("user", "time")} | {"ad": raw["ad"][:6].reshape(2, 3)}
    flat = {
        name: cells.repeat(3) if cells.ndim == 1 else cells.ravel() for name, cells in grid.items()
    }
    np.testing.assert_allclose(
        run(grid, "candidates")["score"].ravel(), run(flat)["score"], atol=1e-5
    )
    values = api.explain(plain, joined[:1]).set_index("term")["values"]
    assert values["mix"] == f"(hour: 7, price: {joined['price'][0]:g}, brand: {joined['brand'][0]})"
    api.run(carried := change(config, name="carried", data__tables__ads__in_request=True))
    np.testing.assert_allclose(api.predict(carried, joined[:200])["score"], expected, atol=1e-5)


@pytest.mark.slow
def test_update_picks_up_a_changed_table(ads, tmp_path):
    config, log = joined_config(ads, tmp_path)
    api.run(config)
    table, path, rows = catalogue(ads), tmp_path / "ads.parquet", log[:1].assign(ad="new")
    cold = api.predict(config, rows)["score"][0]
    pd.concat([table, table[:1].assign(ad="new")]).to_parquet(path)
    for _ in range(2):
        api.update(config, config.data.train)
    assert api.status(config)["served"] == 2
    assert api.predict(config, rows)["score"][0] != cold
    api.rollback(config)
    api.update(config, config.data.train)
    assert api.predict(config, rows)["score"][0] == cold
    table[:5].to_parquet(path)
    with pytest.raises(UserError, match="has lost 83% of its keys"):
        api.update(config, config.data.train)
    table.assign(brand="a").to_parquet(path)
    log.assign(time=log["time"] + 10**7).to_csv(tmp_path / "next.csv", index=False)
    api.update(config, str(tmp_path / "next.csv"))
    assert api.status(config)["served"] == 3


def test_bad_tables_are_named(ads, tmp_path):
    (config, _), table = joined_config(ads, tmp_path), catalogue(ads)
    for bad, message in (
        (pd.concat([table, table[3:4]]), f"several rows with the ad '{table['ad'].iloc[3]}'"),
        (table.assign(ad=table["ad"].str.upper()), "lacks the 'ad' of 100% of the log's rows"),
        (table.assign(picture=[[1.0, 2.0], *table["picture"][1:]]), "is not a list of 5 numbers"),
    ):
        bad.to_parquet(tmp_path / "ads.parquet")
        with pytest.raises(UserError, match=message):
            api.preprocess(config)
    for changes, message in (
        ({"data__item": "ad"}, "rules out data.item"),
        ({"fields__mix__of": ["user", "topics"]}, "cannot be crossed"),
        ({"fields__hour__zone": "Tokyo"}, "not a time zone"),
        ({"fields__brand__table": "add"}, "not in data.tables"),
    ):
        with pytest.raises(UserError, match=message):
            change(config, **changes)


def test_init_drafts_tables_times_and_vectors(ads, tmp_path):
    joined_config(ads, tmp_path)
    config = drafted(tmp_path / "log.csv", "click", tables=[str(tmp_path / "ads.parquet")])
    kinds = {name: (field.type, field.table) for name, field in config.fields.items()}
    assert kinds["picture"] == ("vector", "ads")
    assert kinds["time_hour"] == kinds["time_weekday"] == ("time", None)
    catalogue(ads).assign(label=range(29)).to_csv(tmp_path / "printed.csv", index=False)
    assert drafted(tmp_path / "printed.csv", objective="squared").fields["picture"].length == 5


def test_a_long_vector_is_one_slot_that_interacts(tmp_path):
    random = np.random.default_rng(0)
    topics, user = random.normal(size=(12_000, 6)), random.integers(6, size=12_000)
    vectors = (topics @ random.normal(size=(6, 768)) + random.normal(size=(12_000, 768))) / 50 + 3
    click = random.random(12_000) < expit(3 * topics[np.arange(12_000), user])
    log = pd.DataFrame({"user": user, "text": list(vectors.astype("float32")), "click": click})
    log.to_parquet(tmp_path / "log.parquet")
    fields = categorical("user") | {"text": {"type": "vector", "side": "item"}}
    config = make_config(tmp_path, tmp_path / "log.parquet", fields, model={}, train={"epochs": 8})
    assert api.run(config)["test"]["auc"] > 0.91
    assert api.preprocess(config)["slots"] == 2
    log[:500].to_parquet(tmp_path / "log.parquet")
    log[:500].assign(text=[each.tolist() for each in log["text"][:500]]).to_csv(
        tmp_path / "log.csv"
    )
    ids = set()
    for changes in ({}, {"data__train": str(tmp_path / "log.csv")}):
        api.preprocess(change(config, **changes))
        ids.add(records_id(config))
    assert len(ids) == 1


def test_tune_finds_a_cross_of_three(tmp_path):
    a, b, c, d = np.random.default_rng(0).integers(6, size=(4, 8000))
    log = pd.DataFrame({"a": a, "b": b, "c": c, "d": d, "click": (a + b + c) % 2})
    best = api.tune(make_config(tmp_path, log, categorical(*"abcd"), train__epochs=4), trials=2)
    assert best.fields["a_x_b_x_c"].of == ["a", "b", "c"]
    assert api.run(best)["test"]["auc"] > 0.99
