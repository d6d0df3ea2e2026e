"""Broken labels, columns and side tables. Each test judges the served model on fresh rows."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import synthetic
from helpers import categorical, change, make_config
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from synthetic import TASKS, day, item_table, write_config, write_day
from test_init import drafted
from typer.testing import CliRunner

from pipeline import api
from pipeline.cli import app
from pipeline.errors import UserError, Withheld
from pipeline.evaluation.held_out import held_out_scores
from pipeline.lifecycle import check
from pipeline.runs import pointer
from pipeline.training.trainers.sgd import SGD

pytestmark = pytest.mark.usefixtures("no_report")
DEFAULTS = {"model": {}, "train": {}}


@pytest.fixture(scope="module")
def first_days(tmp_path_factory):
    """For each task, a folder with a served model that has a side table, made when first used."""
    folders = {}

    def folder_of(task):
        if task not in folders:
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folders.setdefault(task, tmp_path_factory.mktemp(task)))
                config = write_config(".", task, table=True, time=task != "ranking")
                api.run(config)
        return folders[task]

    return folder_of


@pytest.fixture
def served(first_days, tmp_path, monkeypatch):
    def copy(task="binary"):
        shutil.copytree(first_days(task), tmp_path, dirs_exist_ok=True, symlinks=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 0)
        return api.load_config(f"{task}.yaml")

    return copy


def gain(config, task="binary"):
    """On fresh rows. For retrieval, seen items stay in, so that every version has the same job."""
    fresh = day(task, 50, 6000)
    if task != "retrieval":
        return synthetic.judge(task, config, fresh, day(task, 1)).gain
    others = fresh.assign(item=np.roll(fresh["item"], 1))
    scores = [api.predict(config, rows)["score"] for rows in (fresh, others)]
    return 2 * roc_auc_score(np.repeat([1, 0], len(fresh)), np.concatenate(scores)) - 1


def saved(log, path):
    log.to_csv(path, index=False)
    return path


def learned_rows(config):
    return [version["rows"] for version in api.status(config)["versions"]]


BROKEN_TABLES = {
    "blank": lambda table: table.assign(genre=""),
    "upper case": lambda table: table.assign(genre=table["genre"].str.upper()),
    "shifted": lambda table: table.assign(genre=np.roll(table["genre"], 1)),
    "cut short": lambda table: table[:10],
    "other keys": lambda table: table.assign(item=table["item"].str.upper()),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", BROKEN_TABLES)
def test_a_broken_table_is_withheld_alone_and_stays_out_of_the_next_days(served, kind):
    before = gain(config := served())
    saved(BROKEN_TABLES[kind](item_table()), "items.csv")
    for _ in range(2):  # as a scheduler retries
        with pytest.raises(Withheld, match="the new side tables are withheld"):
            api.update(config)
    assert gain(config) == before
    api.update(config, write_day(".", "binary", 2))
    assert learned_rows(config) == [6000, 2000]
    assert gain(config) > before - 0.01
    assert synthetic.new_item_correlation("binary", config) > 0.5
    api.export(config)
    assert synthetic.new_item_correlation("binary", config) > 0.5


def test_a_table_that_comes_with_a_day_or_a_retraining_is_checked_too(served, capsys):
    before = gain(config := served())
    saved(BROKEN_TABLES["shifted"](item_table()), "items.csv")
    api.update(config, write_day(".", "binary", 2))
    assert "keeping the served side tables" in capsys.readouterr().out
    assert api.status(config)["served"] == 2 and gain(config) > before - 0.01
    api.rollback(config)
    saved(BROKEN_TABLES["blank"](item_table()), "items.csv")
    with pytest.raises(Withheld, match="the new side tables are withheld"):
        api.run(config)
    assert synthetic.new_item_correlation("binary", config) > 0.5


def test_a_sound_table_is_refreshed_and_one_that_was_rolled_back_stays_out(served):
    config, row = served(), pd.DataFrame({"user": ["u1"], "item": "new", "price": 5.0})

    def score():
        return api.predict(config, row)["score"][0]

    unknown, table = score(), item_table()
    saved(pd.concat([table, table[:1].assign(item="new")]), "items.csv")
    assert CliRunner().invoke(app, ["update", "binary.yaml"], catch_exceptions=False).exit_code == 0
    assert api.status(config)["served"] == 2 and abs(score() - unknown) > 0.01
    api.rollback(config)
    api.update(config)
    api.update(config, write_day(".", "binary", 2))
    api.run(config)
    assert api.status(config)["served"] == 3
    assert score() == api.predict(config, row.assign(item="also unknown"))["score"][0]
    unknown = score()
    api.update(config, force=True)
    assert api.status(config)["served"] == 4 and abs(score() - unknown) > 0.01
    api.update(config, write_day(".", "binary", 3))
    assert abs(score() - api.predict(config, row.assign(item="also unknown"))["score"][0]) > 0.01


def test_a_table_that_misses_the_logs_keys_is_refused_with_both_spellings(tmp_path):
    config = api.load_config(write_config(tmp_path, "binary", table=True))
    table = item_table()
    padded = table["item"].str.replace(r"^i(\d)$", r"i0\1", regex=True)
    saved(table.assign(item=padded), tmp_path / "items.csv")
    with pytest.raises(UserError, match=r"leading zeros.*log has 'i(\d)', and the table 'i0\1'"):
        api.run(config)
    saved(table[20:], tmp_path / "items.csv")
    with pytest.raises(
        UserError, match=r"of 6\d% of the log's rows\. The log has \['i.*table \['i"
    ):
        api.run(config)
    report = api.preprocess(change(config, data__tables__items__max_unmatched_share=1))
    assert report["tables"]["items"]["unmatched_share"] == pytest.approx(2 / 3, abs=0.03)


def test_a_code_for_no_key_is_not_taken_for_a_misspelt_one(tmp_path):
    config, log = api.load_config(write_config(tmp_path, "binary", table=True)), day("binary", 1)
    saved(log.assign(item=log["item"].where(log.index % 10 > 0, "i-1")), tmp_path / "day1.csv")
    assert api.preprocess(config)["tables"]["items"]["unmatched_share"] == pytest.approx(0.1)


BROKEN_DAYS = {
    "no positives": lambda log: log.assign(label=0),
    "shuffled": lambda log: log.assign(label=np.roll(log["label"], 1)),
    "blank column": lambda log: log.assign(user=""),
    "respelt column": lambda log: log.assign(user=log["user"].str.upper()),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "together"),
    [*zip(BROKEN_DAYS, [False, True] * 2, strict=True), ("no positives", True)],
)
def test_a_broken_day_among_good_ones_stays_out_until_it_is_corrected(served, kind, together):
    before = gain(config := served())

    def deliver(third):
        days = [day("binary", 2), third, day("binary", 4)]
        for number, log in enumerate([pd.concat(days)] if together else days):
            saved(log, f"new-{number}.csv")
        api.update(config, "new-*.csv")

    deliver(BROKEN_DAYS[kind](day("binary", 3)))
    assert learned_rows(config) == [6000, 4000]
    assert gain(config) > before - 0.01
    status = api.status(config)
    if together:
        assert list(status["versions"][1]["withheld_days"]) == ["2023-11-18"]
    else:
        assert [(t["state"], Path(*t["data"]).name) for t in status["trainings"]] == [
            ("withheld", "new-1.csv")
        ]
    saved(day("binary", 5), "new-9.csv")
    api.update(config, "new-*.csv")
    deliver(day("binary", 3))
    assert learned_rows(config) == [6000, 4000, 2000, 2000]
    assert gain(config) > before - 0.01


def test_a_day_that_was_withheld_from_its_file_can_be_forced(served):
    config, days = served(), [day("binary", 2), day("binary", 3).eval("label = 1 - label")]
    api.update(config, saved(pd.concat(days), "both.csv"))
    for _ in range(2):
        api.update(config, "both.csv", force=True)
    assert learned_rows(config) == [6000, 2000, 2000]
    assert api.status(config)["versions"][2]["metrics"]["before_update"]["auc"] < 0.5


def test_a_day_that_the_model_check_withheld_is_not_learned_the_next_night(served):
    config = change(served(), update__checks=["model"])
    before = gain(config)
    saved(day("binary", 2, 6000).eval("label = 1 - label"), "new-2.csv")
    with pytest.raises(Withheld, match="model: "):
        api.update(config, "new-*.csv")
    saved(day("binary", 3), "new-3.csv")
    api.update(config, "new-*.csv")
    assert learned_rows(config) == [6000, 2000] and gain(config) > before - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("by", ["label", "has_price", "user"])
def test_files_that_each_hold_one_segment_are_all_learned(tmp_path, by):
    def deliver(number):
        log = day("binary", number, 6000)
        log["has_price"] = log.index % 3 > 0
        log["price"] = log["price"].where(log["has_price"])
        for name, part in log.groupby(by):
            saved(part, tmp_path / f"{number}-{name}.csv")
        return str(tmp_path / f"{number}-*.csv")

    config = change(api.load_config(write_config(tmp_path, "binary")), data__train=deliver(1))
    api.run(config)
    for number in (2, 3):
        api.update(config, deliver(number))
    assert learned_rows(config) == [6000] * 3


def installs(rows, seed):
    random = np.random.default_rng(seed)
    app_ids = random.integers(30, size=rows)
    installed = random.random(rows) < expit(-3.5 + 1.5 * np.sin(app_ids))
    later = pd.Timestamp("2024-03-01") + pd.to_timedelta(random.integers(3 * 86400, size=rows), "s")
    log = pd.DataFrame({"app": np.char.add("a", app_ids.astype(str)), "click": installed * 1})
    leaks = {
        "time": pd.Series(later).where(installed),
        "numeric": np.where(installed, random.lognormal(size=rows), 0),
        "categorical": np.where(installed & (random.random(rows) < 0.7), log["app"], ""),
        "multi": log["app"] + np.where(installed, "|paid", "|seen"),
        "vector": [f"[{random.random():.2f}, {y + random.random() / 50:.3f}]" for y in installed],
    }
    return log, leaks


@pytest.mark.parametrize("kind", ["time", "numeric", "categorical", "multi", "vector"])
def test_a_field_that_tells_the_label_is_refused_unless_it_is_meant(tmp_path, kind):
    log, leaks = installs(8000, 1)
    field = {"type": kind} | ({"part": "hour"} if kind == "time" else {})
    fields = categorical("app") | {"after": field}
    config = make_config(tmp_path, log.assign(after=leaks[kind]), fields, **DEFAULTS)
    with pytest.raises(Withheld, match="target leakage: after alone"):
        api.run(config)
    assert api.status(config)["served"] is None
    draft = change(drafted(tmp_path / "log.csv", "click"), workdir=str(tmp_path / "drafted"))
    assert list(draft.fields) == ["app"]
    if kind == "time":
        fresh, _ = installs(8000, 2)
        api.run(draft)
        assert roc_auc_score(fresh["click"], api.predict(draft, fresh)["score"]) > 0.7
        assert api.run(change(config, data__allow_leaks=["after"]))["test"]["auc"] == 1


def test_a_field_that_starts_to_leak_withholds_the_update(served):
    config, log = served(), day("binary", 2)
    with pytest.raises(Withheld, match="fields: target leakage: price"):
        api.update(config, saved(log.assign(price=log["price"].where(log["label"] > 0)), "new.csv"))


def amounts(rows, seed, sigma):
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    user, item = (random.random((2, rows)) ** 2 * [[1000], [300]]).astype(int)
    center = 6 + world.normal(0, 0.4, 1000)[user] + world.normal(0, 0.5, 300)[item]
    log = pd.DataFrame({"user": user, "item": item, "y": random.lognormal(center, sigma).round(2)})
    return log, np.exp(center + sigma**2 / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("sigma", "most"), [(1, 0.7), (2, 1.0)])
def test_sampling_does_not_ruin_a_model_of_heavy_tails(tmp_path, sigma, most):
    (log, _), (fresh, means) = amounts(30_000, 1, sigma), amounts(30_000, 2, sigma)
    fields, train = categorical("user", "item"), {"objective": "squared"}
    api.run(config := make_config(tmp_path, log, fields, "y", model={}, train=train))
    constant = root_mean_squared_error(means, np.full(len(means), log["y"].mean()))
    assert root_mean_squared_error(means, api.predict(config, fresh)["score"]) < most * constant


@pytest.mark.parametrize("command", ["run", "update"])
def test_a_refit_that_ruins_the_model_is_undone(served, monkeypatch, command):
    before, refit = gain(config := served("regression"), "regression"), SGD._refit

    def ruinous(trainer, held_out, *others):
        refit(trainer, held_out, *others)
        if held_out.records.id == trainer.records.id:
            trainer.model.table.factors[::7] *= -20

    monkeypatch.setattr(SGD, "_refit", ruinous)
    if command == "run":
        api.run(config := change(config, name="again", train__gibbs_sweeps=0))
    else:
        api.update(config, write_day(".", "regression", 2))
    assert gain(config, "regression") > before - 0.05


def test_a_recommender_that_finds_nothing_or_trails_popularity_is_withheld(tmp_path):
    config = api.load_config(write_config(tmp_path, "retrieval", time=True))
    log = day("retrieval", 1)
    saved(log.assign(item=log["user"] + (log["time"] // 20_000).astype(str)), config.data.train[0])
    with pytest.raises(Withheld, match=r"data\.item, now 'item', must name things that many users"):
        api.run(config)
    popular = (np.random.default_rng(0).random(len(log)) ** 4 * 500).astype(int)
    saved(log.assign(item=popular), config.data.train[0])
    untrained = {"objective": "pairwise", "learning_rate": 1e-9, "epochs": 1}
    with pytest.raises(
        Withheld, match=r"worse than popularity.*without your own train\.learning_rate"
    ):
        api.run(change(config, train=untrained))
    assert api.status(config)["served"] is None


def test_a_log_too_small_to_judge_is_refused_unless_no_validation_is_asked_for(tmp_path):
    log = pd.DataFrame({"ad": list("abab"), "click": [0, 1, 0, 0]})
    config = change(
        drafted(saved(log[:3], tmp_path / "log.csv"), "click"), workdir=str(tmp_path / "w")
    )
    with pytest.raises(UserError, match=r"no rows are left for training"):
        api.run(config)
    api.run(change(config, data__split={"validation": 0, "test": 0}))
    with pytest.warns(UserWarning, match="too few to hold any out"):
        model = api.XFMClassifier().fit(log[["ad"]], log["click"])
    with pytest.raises(UserError, match="too few to hold any out"):
        model.export(tmp_path / "export")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_sound_log_with_a_handful_of_positives_is_not_blamed_on_its_settings(
    tmp_path, capsys, seed
):
    def rare(rows, seed):
        log, _ = installs(rows, seed)
        thinned = np.random.default_rng([5, seed]).random(rows) < 0.02
        return log.assign(click=log["click"] * thinned, site=log.index % 50)

    log, fresh = rare(5000, seed), rare(200_000, 99)
    api.run(config := make_config(tmp_path, log, categorical("app", "site"), **DEFAULTS))
    assert "held-out rows have only" in capsys.readouterr().out
    constant = log_loss(fresh["click"], np.full(len(fresh), log["click"].mean()))
    assert log_loss(fresh["click"], api.predict(config, fresh)["score"]) < 1.1 * constant


def test_few_positives_do_not_excuse_a_broken_model(tmp_path):
    log, _ = installs(5000, 0)
    log["click"] = (log.index % 1000 == 7) * 1
    config = make_config(tmp_path, log, categorical("app"), **DEFAULTS)
    api.preprocess(config)
    api.train(config)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Withheld, match="have only"):
        patch.setattr(check, "held_out_scores", overconfident)
        api.export(config)


def overconfident(*arguments):
    scores = held_out_scores(*arguments)
    return scores._replace(model=replace(scores.model, outputs=scores.model.outputs + 4))


def shuffled(column, random):
    return lambda log: log.assign(**{column: random.permutation(log[column].to_numpy())})


def inverted(column):
    def spoil(log):
        values, places = np.unique(log[column], return_inverse=True)
        return log.assign(**{column: values[::-1][places]})

    return spoil


def damages(task, random):
    """By input, ways to spoil it. Implicit feedback has its item for a label."""
    column, label = random.choice(["user", "item"]), "item" if task == "retrieval" else "label"
    return {
        "rows": [
            lambda log: pd.concat([log, log]),
            lambda log: pd.concat([log, log.sample(frac=0.3, random_state=0)]),
            lambda log: log[: len(log) // 50],
        ],
        "labels": [
            shuffled(label, random),
            lambda log: log.assign(**{label: log[label].min()}),
            inverted(label),
        ],
        "column": [
            shuffled(column, random),
            lambda log: log.assign(**{column: ""}),
            lambda log: log.assign(**{column: log[column].str.upper()}),
        ],
        "table": list(BROKEN_TABLES.values()),
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("DAMAGE_SEEDS", 4))))
@pytest.mark.parametrize("task", TASKS)
def test_no_damage_to_one_input_makes_the_served_model_clearly_worse(served, task, seed):
    random = np.random.default_rng([TASKS.index(task), seed])
    before = gain(config := served(task), task)
    target, ways = list(damages(task, random).items())[seed % 4]
    spoil, days = (
        ways[random.integers(len(ways))],
        [day(task, n) for n in range(2, 2 + random.integers(1, 4))],
    )
    if target == "table":
        saved(spoil(item_table()), "items.csv")
        days = days[1:]
    else:
        broken = random.integers(len(days))
        days[broken] = spoil(days[broken])
    in_one_file = len(days) > 1 and task != "ranking" and random.random() < 0.5
    paths = [
        saved(log, f"new-{n}.csv")
        for n, log in enumerate([pd.concat(days)] if in_one_file else days)
    ]
    for _ in range(2):  # as a scheduler retries
        with suppress(UserError):
            api.update(config, paths)
    assert gain(config, task) > 0.93 * before
    if target != "table" and len(days) > 1:
        assert api.status(config)["served"] == 2
