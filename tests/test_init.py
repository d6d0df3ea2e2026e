"""`xfm init`, on synthetic files."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pipeline import api
from pipeline.config import load_config
from pipeline.config.loading import changed
from pipeline.errors import UserError
from pipeline.workflows.init import draft_config


def drafted(path, label=None, **options):
    path.with_name("draft.yaml").write_text(draft_config(str(path), label, **options))
    return load_config(path.with_name("draft.yaml"))


@pytest.mark.parametrize("extension", ["csv", "parquet", "jsonl"])
def test_init_infers_types_and_leaves_out_useless_columns(ads, tmp_path, extension):
    random, odd = np.random.default_rng(0), 'odd: "#name\u2028(€)'
    log = ads.assign(
        views=random.lognormal(3, 1, 4000).astype(int),
        user_id=random.integers(500, size=4000),
        same=1,
    )
    log = log.assign(
        when=pd.date_range("2024-01-01", periods=4000, freq="min").astype(str),
        **{odd: ads["device"], "no": ads["site"]},
    )
    path, listed = tmp_path / f"log.{extension}", log.assign(topics=log["topics"].str.split("|"))
    {
        "csv": lambda: log.to_csv(path, index=False, sep=";", decimal=","),
        "parquet": lambda: listed.to_parquet(path),
        "jsonl": lambda: listed.to_json(path, orient="records", lines=True),
    }[extension]()
    config = drafted(path, "CLICK")
    types = dict.fromkeys(
        ["user", "site", "device", "hour", "ad", "user_id", "odd_name", "no"], "categorical"
    )
    assert {name: field.type for name, field in config.fields.items()} == types | {
        "topics": "multi",
        "price": "numeric",
        "views": "numeric",
        "when_hour": "time",
    }
    assert (config.data.key, config.data.label, config.fields["odd_name"].column) == (
        "request",
        "click",
        odd,
    )


def test_init_with_no_header_and_with_ratings(ads, tmp_path):
    ads[["site", "hour"]].to_csv(tmp_path / "log.tsv", sep="\t", index=False, header=False)
    config = drafted(tmp_path / "log.tsv", "1")
    assert (config.data.columns, config.train.objective) == (["c0", "label"], "squared")
    ads.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match="Did you mean 'click'"):
        drafted(tmp_path / "log.csv", "clik")
    with pytest.raises(UserError, match="holds text"):
        drafted(tmp_path / "log.csv", "site")


def test_init_leaves_out_columns_that_give_the_label_away(ads, tmp_path):
    random, click = np.random.default_rng(0), ads["click"]
    leaks = {
        "landed": click.map({0: "", 1: "yes"}),
        "seconds": click * random.exponential(30, 4000),
        "margin": click - random.random(4000),
    }
    ads.assign(hint=click + random.normal(0, 0.3, 4000), **leaks).to_csv(tmp_path / "log.csv")
    fields = drafted(tmp_path / "log.csv", "click").fields
    assert {"hint", "user", "price"} <= set(fields)
    assert not set(leaks) & set(fields)


def test_init_knows_iso_times_and_amounts_by_name(ads, tmp_path):
    hours = pd.date_range("2024-01-01", periods=100, freq="h").strftime("%Y-%m-%dT%H:%M:%SZ")
    even = np.arange(4000) % 100
    ads.assign(start=hours[even], age=even, shop=even).to_csv(tmp_path / "log.csv")
    config = drafted(tmp_path / "log.csv", "click")
    fields = config.fields
    assert (config.data.time, fields["start_hour"].type) == ("start", "time")
    assert (fields["age"].type, fields["shop"].type) == ("numeric", "categorical")
    assert "start" not in fields


def drafted_from(log, tmp_path, label=None, header=True, **options):
    log.to_csv(tmp_path / "log.csv", index=False, header=header)
    return drafted(tmp_path / "log.csv", label, **options)


TIMES = pd.Timestamp("2021-03-01") + pd.to_timedelta(
    np.random.default_rng(0).integers(3e7, size=4000), "s"
)


@pytest.mark.parametrize(
    ("cells", "form"),
    [
        (TIMES.as_unit("s").astype(int), None),
        (TIMES.as_unit("ms").astype(int), None),
        (TIMES.strftime("%y%m%d%H"), "%y%m%d%H"),
        (TIMES.strftime("%Y%m%d"), "%Y%m%d"),
        (TIMES.strftime("%d/%m/%Y %H:%M"), "%d/%m/%Y %H:%M"),
        (TIMES.strftime("%m/%d/%y"), "%m/%d/%y"),
        (TIMES.strftime("%b %d, %Y"), "%b %d, %Y"),
    ],
    ids=range(7),
)
def test_a_time_is_known_by_its_values(ads, tmp_path, cells, form):
    ids = 1_000_000_000 + np.random.default_rng(1).integers(900, size=4000)
    log = ads[["click", "user"]].assign(when=cells, shop=ids)
    config = drafted_from(log, tmp_path, "0", header=False)
    assert (config.data.time, config.data.time_format) == ("c2", form)
    assert config.fields["c2_weekday"].format == form
    assert config.fields["c3"].type == "categorical"


@pytest.mark.parametrize("separator", ["|", ";", ", ", " ", "^", "\x02", "/", "#", "::", "-", "+"])
@pytest.mark.parametrize("values", [12, 3000])
def test_any_separator_of_a_list_is_found(ads, tmp_path, separator, values):
    random = np.random.default_rng(0)
    lists = [random.integers(values, size=random.integers(1, 7)) for _ in range(4000)]
    log = ads[["click", "site"]].assign(
        tags=[separator.join(f"t{value}" for value in cell) for cell in lists],
        address=[f"10.{a}.{b}.1" for a, b in random.integers(20, size=(4000, 2))],
    )
    fields = drafted_from(log, tmp_path, "click").fields
    assert fields["tags"].separator == (separator.strip() or " ")
    assert fields["site"].type == fields["address"].type == "categorical"


def test_a_stored_list_of_one_item_stays_a_list(ads, tmp_path):
    log = ads[["click"]].assign(tags=[[f"{ad}|x"] for ad in ads["ad"]])
    log.to_parquet(tmp_path / "log.parquet")
    log.to_json(tmp_path / "log.json", orient="records")
    for name in ("log.parquet", "log.json"):
        tags = drafted(tmp_path / name, "click").fields["tags"]
        assert (tags.type, tags.separator) == ("multi", ";")


def test_the_objective_suits_the_data(ads, tmp_path):
    config = drafted_from(ads[["click", "ad"]].assign(query_id=ads.index // 10), tmp_path, "click")
    assert (config.train.objective, config.data.group, list(config.fields)) == (
        "lambda",
        "query_id",
        ["ad"],
    )
    plays = pd.DataFrame(
        np.random.default_rng(0).integers(90, size=(900, 2)), columns=["item_id", "user_id"]
    )
    data = drafted_from(plays, tmp_path).data
    assert (data.implicit, data.group, data.item) == (True, "user_id", "item_id")
    assert drafted_from(plays, tmp_path, header=False).data.item == "c1"
    for label, header in (("item_id", True), ("1", False)):
        with pytest.raises(UserError, match="looks like an id"):
            drafted_from(plays, tmp_path, label, header)
    with pytest.raises(UserError, match=r"with --label.*click"):
        drafted_from(ads, tmp_path)
    for no, yes in (("f", "t"), ("<=50K", ">50K"), (1, 2), ("stayed", "left")):
        log = ads[["ad"]].assign(label=ads["click"].map({0: no, 1: yes}))
        assert drafted_from(log, tmp_path).data.positive == [str(yes)]
    counts = ads[["ad"]].assign(label=np.repeat([0, 1, 2], [3960, 20, 20]))
    assert drafted_from(counts, tmp_path).train.objective == "squared"


KINDS = {
    "id": lambda random, n: random.integers(50, size=n),
    "word": lambda random, n: random.choice(["a", "é", "NA", "x_1"], n),
    "text": lambda random, n: random.choice(['5" disk', '"a", b', "two\nlines", "p;q", ""], n),
    "amount": lambda random, n: np.where(random.random(n) < 0.1, np.nan, random.normal(size=n)),
    "asked": lambda random, n: np.where(random.random(n) < 0.1, "?", random.random(n).astype(str)),
    "tags": lambda random, n: [
        "^".join(random.choice(list("abcdef"), k)) for k in random.integers(1, 5, n)
    ],
    "stamp": lambda random, n: 1_654_321_000 + random.integers(10**7, size=n),
}
FORMS = [
    "comma",
    "semicolon",
    "tab",
    "spark",
    "space",
    "colons",
    "jsonl",
    "array",
    "parquet",
    "lake",
]


def write(log, form, path):
    """Returns what to give to `init`."""
    plain = log.drop(columns="text", errors="ignore").fillna("NaN").astype(str)
    if form == "lake":
        log.assign(dt=log.index % 3).to_parquet(path, partition_cols=["dt"])
    elif form in ("jsonl", "array"):
        log.to_json(path, orient="records", lines=form == "jsonl", indent=2 * (form == "array"))
    elif form in ("space", "colons"):
        path.write_text(
            "\n".join(map((" " if form == "space" else "::").join, [plain, *plain.to_numpy()]))
        )
    elif form == "spark":
        log.to_csv(
            path, index=False, doublequote=False, escapechar="\\", quoting=csv.QUOTE_NONNUMERIC
        )
    elif form == "parquet":
        log.to_parquet(path)
    else:
        log.to_csv(path, index=False, sep={"comma": ",", "semicolon": ";", "tab": "\t"}[form])
        path.write_text(
            path.read_text() + "\n" + re.sub(r"\w", "", path.read_text().split("\n")[0])
        )


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=3, phases=[Phase.generate])  # shrinking would take many minutes
@given(
    kinds=st.sets(st.sampled_from(list(KINDS)), min_size=2),
    classes=st.sampled_from([(0, 1), ("f", "t"), (-1, 1), (1.5, 2, 4)]),
    rows=st.integers(150, 400),
)
def test_a_draft_reads_every_row(tmp_path_factory, form, kinds, classes, rows):
    folder, random = tmp_path_factory.mktemp(form), np.random.default_rng(rows)
    log = pd.DataFrame({kind: KINDS[kind](random, rows) for kind in sorted(kinds | {"word"})})
    write(log.assign(y=random.choice(classes, rows)), form, folder / "log")
    config = changed(drafted(folder / "log", "y"), {"workdir": str(folder / "work")})
    counts = api.preprocess(config)["rows"]
    assert (counts["read"], counts["written"]) == (rows, rows), json.dumps(counts)
    assert f"Drafted from {rows} rows." in (folder / "draft.yaml").read_text()


def test_milliseconds_are_an_amount(tmp_path):
    durations = np.random.default_rng(0).integers(300, size=4000) * 40
    pd.DataFrame({"duration_ms": durations, "y": [0, 1] * 2000}).to_csv(tmp_path / "a.csv")
    assert api.init(tmp_path / "a.csv", "y").fields["duration_ms"].type == "numeric"


def test_an_order_number_is_not_taken_for_the_item(tmp_path):
    random, orders = np.random.default_rng(0), np.arange(2000) // 5
    log = pd.DataFrame(
        {"invoice": orders + 5000, "stock": random.integers(60, size=2000), "user": orders % 70}
    )
    log.to_csv(tmp_path / "log.csv", index=False)
    assert api.init(tmp_path / "log.csv", implicit=True).data.item == "stock"
