"""Recommendations, on synthetic plays: a user likes the films whose number is theirs, modulo 5."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import categorical, change, in_session, make_config, read_split, run_dir
from hypothesis import given
from hypothesis import strategies as st
from test_init import drafted
from typer.testing import CliRunner

from pipeline import api
from pipeline.cli import app
from pipeline.config.loading import validate
from pipeline.errors import UserError
from pipeline.model import top_k

pytestmark = pytest.mark.usefixtures("no_report")
FILMS = pd.DataFrame({"film": range(120), "tags": [f"g{n % 5}|u{n % 3}" for n in range(120)]})


def plays(rows, seed=0, films=100):
    random = np.random.default_rng(seed)
    user = random.integers(80, size=rows)
    return pd.DataFrame(
        {"user": user, "film": 5 * random.integers(films // 5, size=rows) + user % 5}
    )


def implicit(folder, log, tables=False, **changes):
    log.to_csv(folder / "log.csv", index=False)
    FILMS.to_csv(folder / "films.csv", index=False)
    config = drafted(folder / "log.csv", tables=[str(folder / "films.csv")] * tables)
    return change(config, workdir=str(folder / "work"), **changes)


def numbers(lists):
    return lists.astype({"user": int, "film": int})


@given(st.integers(1, 300), st.integers(1, 12), st.integers(0, 99))
def test_top_k_equals_a_stable_sort(count, k, seed):
    random = np.random.default_rng(seed)
    scores, seen = random.integers(30, size=(4, count)).astype("f"), random.random((4, count)) < 0.3
    known = top_k.Seen.of(
        np.array([0, 1, 2, -1]), np.append(0, seen.sum(1).cumsum()), seen.nonzero()[1]
    )
    top = top_k.of_scores(np.array_split(scores, 2, axis=1), known, k)
    seen[3] = False
    for row in range(4):
        best = [item for item in np.argsort(-scores[row], kind="stable") if not seen[row, item]][:k]
        assert top.items[row].tolist() == best + [-1] * (k - len(best))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"train": {"objective": "softmax", "epochs": 3}},
        {"train": {"objective": "pairwise", "epochs": 2}, "model": {"interaction": "nfm"}},
    ],
    ids=["als", "softmax", "nfm"],
)
def test_what_is_reported_is_what_is_served(tmp_path, changes):
    log, test = plays(900), pd.concat([plays(300, 1), pd.DataFrame({"user": [1, 99], "film": 999})])
    test.to_csv(tmp_path / "test.csv", index=False)
    config = implicit(tmp_path, log, data__test=str(tmp_path / "test.csv"), **changes)
    reported = api.run(config)["test"]
    shutil.copytree(f"{run_dir(config)}/export/1", alone := tmp_path / "alone")
    command = ["recommend", str(alone), "--output", str(tmp_path / "top.csv")]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    lists = pd.read_csv(tmp_path / "top.csv")
    assert list(lists) == ["user", "rank", "film", "score"]
    assert lists.merge(log).empty
    assert lists.groupby("user").size().tolist() == [10] * 80

    by_hand = []
    for user, own in test[test["user"] < 80].groupby("user")["film"]:
        hits = lists[lists["user"] == user]["film"].isin(own).to_numpy()
        gains = 1 / np.log2(np.arange(2, 12))
        first = 1 / (hits.argmax() + 1) if hits.any() else 0
        by_hand.append(
            [hits @ gains / gains[: own.nunique()].sum(), hits.sum() / own.nunique(), first]
        )
    assert np.mean(by_hand, 0).min() > 0  # lists that never hit would agree on zeros
    for found in (reported, api.evaluate(api.load_config(alone), str(tmp_path / "test.csv"))):
        assert [found[key] for key in ("ndcg@10", "recall@10", "mrr")] == pytest.approx(
            np.mean(by_hand, 0)
        )
        assert found["coverage"] == lists[lists["user"].isin(test["user"])]["film"].nunique() / 100

    scores = api.predict(config, lists[["user", "film"]])["score"]
    np.testing.assert_allclose(lists["score"], scores, atol=1e-5)
    if "model" not in changes:
        users = lists["user"].unique().astype(str).astype(object)
        top = in_session(alone)({"user": users}, "retrieve")
        assert top["item"].astype(int).ravel().tolist() == lists["film"].tolist()
        np.testing.assert_allclose(top["score"].ravel(), lists["score"], atol=1e-5)


def test_seen_items_stay_out_through_updates_and_held_out_rows(tmp_path):
    everything = pd.DataFrame({"user": 80, "film": range(97)})
    config = implicit(tmp_path, first := pd.concat([plays(700), everything]))
    measured = api.run(config)
    assert measured["test"]["recall@10"] > measured["popularity"]["test"]["recall@10"] + 0.45
    (second := plays(300, 1, films=110)).to_csv(tmp_path / "next.csv", index=False)
    api.update(config, str(tmp_path / "next.csv"))
    lists, both = numbers(api.recommend(config, k=5)), pd.concat([first, second])
    assert lists.merge(both).empty
    assert (lists["user"] % 5 == lists["film"] % 5)[lists["user"] < 80].mean() > 0.97
    assert lists["film"].max() >= 100
    assert len(api.recommend(config, pd.DataFrame({"user": [80]}), k=20)) == 13
    top = in_session(f"{run_dir(config)}/export/2")({"user": np.array(["3", "new"])}, "retrieve")
    assert not set(top["item"][0].astype(int)) & set(both[both["user"] == 3]["film"])
    assert len(set(top["item"][1])) == 10
    with_seen = numbers(api.recommend(config, include_seen=True))
    assert len(with_seen.merge(both.drop_duplicates())) > 0.5 * len(with_seen)
    again = in_session(api.export(change(config, export__exclude_seen=False)))
    assert set(again({"user": np.array(["3"])}, "retrieve")["item"][0].astype(int)) & set(
        both[both["user"] == 3]["film"]
    )


def test_the_catalogue_can_be_a_table(tmp_path):
    api.run(config := implicit(tmp_path, plays(1500), tables=True))
    lists = numbers(api.recommend(config, k=120))
    cold = lists[lists["film"] >= 100].groupby("user").head(4)
    assert (cold["user"] % 5 == cold["film"] % 5).mean() > 0.9
    pd.concat([FILMS[5:], pd.DataFrame({"film": [500], "tags": "g0"})]).to_csv(
        tmp_path / "films.csv", index=False
    )
    api.update(config, config.data.train)
    assert set(numbers(api.recommend(config, k=120))["film"]) == {*range(5, 120), 500}


def test_an_unknown_user_gets_what_is_popular_and_beam_gives_the_same(tmp_path):
    log = pd.concat([plays(900), pd.DataFrame({"user": range(70), "film": 1000})])
    api.run(config := implicit(tmp_path, log))
    pd.DataFrame({"user": ["new", "3"]}).to_csv(rows := tmp_path / "rows.csv", index=False)
    assert api.recommend(config, str(rows))["film"][0] == "1000"
    for source in (None, str(rows)):
        api.recommend(
            config,
            source,
            output=str(tmp_path / "top.parquet"),
            beam_args=["--direct_num_workers=2"],
        )
        pd.testing.assert_frame_equal(
            pd.read_parquet(tmp_path / "top.parquet"), api.recommend(config, source)
        )
    with pytest.raises(UserError, match="is an input"):
        api.recommend(config, output=config.data.train[0])


def test_each_users_latest_rows_are_held_out(tmp_path):
    log = plays(4000).assign(time=lambda rows: 10**6 * rows["user"] + rows.index)
    fields = categorical("user") | {
        "film": {"type": "categorical", "side": "item"},
        "time": {"type": "numeric", "encoding": "value"},
    }
    settings = {
        "data__implicit": True,
        "data__group": "user",
        "data__item": "film",
        "data__time": "time",
    }
    api.preprocess(
        config := make_config(
            tmp_path, log.assign(click=1), fields, train__objective="softmax", **settings
        )
    )
    train, test = (read_split(config, split) for split in ("train", "test"))
    assert 350 < len(test["group"]) < 450
    for user in np.unique(train["group"]):
        assert (
            train["values"][train["group"] == user, -1].max()
            <= test["values"][test["group"] == user, -1].min()
        )


def test_the_default_objective_suits_the_fields():
    data = {"train": "-", "implicit": True, "group": "user", "item": "film"}
    fields = categorical("user") | {"film": {"type": "categorical", "side": "item"}}
    settings = {"name": "run", "workdir": "-", "data": data, "fields": fields}
    variants = [{}, {"fields": fields | categorical("hour")}, {"model": {"deep": {}}}]
    chosen = [validate(settings | each, "test").train.objective for each in variants]
    assert chosen == ["als", "softmax", "lambda"]


def test_item_vectors_give_the_scores(tmp_path):
    api.run(config := implicit(tmp_path, plays(900), tables=True))
    run = in_session(api.export(config, item_vectors=str(tmp_path / "items.parquet")))
    items = pd.read_parquet(tmp_path / "items.parquet")
    products = (
        run({"user": np.array(["3"])}, "context_vector")["vector"] @ np.stack(items["vector"]).T
    )
    scores = api.predict(config, pd.DataFrame({"user": 3, "film": items["item"]}))["score"]
    assert np.ptp(products[0] - scores) < 1e-4
    assert np.ptp(scores) > 0.1


def test_a_log_of_repeats_says_why_its_lists_miss(tmp_path, capsys):
    log = pd.DataFrame({"user": range(80)}).assign(film=lambda rows: rows["user"] % 40)
    (tmp_path / "again").mkdir()
    config = implicit(tmp_path / "again", pd.concat([log] * 20))
    with pytest.raises(api.UserError, match="exclude_seen: false"):
        api.run(config)
    measured = api.evaluate(config)
    assert (measured["repeats"], measured["test"]["recall@10"]) == (1, 0)
    assert "exclude_seen: false" in " ".join(capsys.readouterr().out.split())
    assert api.run(implicit(tmp_path, plays(700).drop_duplicates()))["repeats"] == 0
