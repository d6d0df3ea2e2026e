"""A month of daily updates, their checks, and what they learn."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from days import day_log, stream_day
from helpers import categorical, change, make_config, run_dir, trained_of
from sklearn.metrics import log_loss

from pipeline import api
from pipeline.errors import UserError
from pipeline.lifecycle import input_checks as checks
from pipeline.runs.ledger import DataSummary
from pipeline.training.trainers.sgd import SGD

FIELDS = categorical("date", "site", "user", "ad") | {"price": {"type": "numeric"}}
ERASING = {"l2": 1e3, "linear_l2": 1e3, "patience": 2}
BROKEN = {
    "inverted": (lambda log: log.eval("click = 1 - click"), "label: .*\n.*scores: the labels"),
    "shuffled": (lambda log: log.assign(click=np.roll(log["click"], 1)), "scores: the labels"),
    "few clicks": (lambda log: log.eval("click = click * (index % 4 == 0)"), "label: the mean"),
    "no clicks": (lambda log: log.assign(click=0), "label: the mean label is 0,"),
    "cut short": (lambda log: log[:150], "rows: there are only 150 rows"),
    "emptied": (lambda log: log.assign(price=np.nan), "price is missing in 100.0%"),
    "renamed": (lambda log: log.rename(columns={"site": "publisher"}), "site is missing in 100"),
    "respelt": (lambda log: log.assign(ad="ID:" + log["ad"].astype(str)), "% of ad's values"),
    "filled": (lambda log: log.assign(user="null"), "user has one value throughout"),
}


def saved(folder, name, log):
    path = str(folder / f"{name}.{'jsonl' if 'publisher' in log else 'csv'}")
    if "publisher" in log:
        log.to_json(path, orient="records", lines=True)
    else:
        log.to_csv(path, index=False)
    return [path]


def stream_config(folder, **changes):
    return make_config(
        folder, stream_day(0), FIELDS, data__time="time", train={"patience": 2}, **changes
    )


def assert_withheld(config, folder, day, kind):
    spoil, reason = BROKEN[kind]
    before = api.status(config)["versions"]
    with pytest.raises(UserError, match=f"withheld(.|\n)*{reason}"):
        api.update(config, saved(folder, f"{kind}-{day}", spoil(stream_day(day))))
    assert api.status(config)["versions"] == before


@pytest.mark.slow
def test_a_month_raises_no_false_alarm_and_each_broken_day_is_withheld(tmp_path, no_report):
    api.run(config := stream_config(tmp_path, update__retrain_rows=15_000))  # the first few days
    for day in range(1, 31):
        for kind in BROKEN if day == 1 else list(BROKEN)[day % 9 :][: day > 21]:
            assert_withheld(config, tmp_path, day, kind)
        if day == 30:
            no_report.undo()
        log = stream_day(day)
        scores = api.predict(config, log)["score"] if day % 10 == 1 else None
        found = api.update(config, saved(tmp_path, day, log))
        if scores is not None:
            served = log_loss(log["click"], scores)
            assert found["before_update"]["logloss"] == pytest.approx(served, abs=1e-5)
        # The model trails the drift until it has chosen a half-life.
        assert found["before_update"]["auc"] > (0.68 if day > 22 else 0.65)
    assert api.status(config)["served"] == 31
    assert found["older_version"]["logloss"] > found["before_update"]["logloss"]
    assert "Next-day logloss" in Path(run_dir(config), "report.html").read_text()


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    api.run(config := stream_config(tmp_path_factory.mktemp("stream")))
    return config


@pytest.fixture
def config(first_day, tmp_path, no_report):
    shutil.copytree(first_day.workdir, tmp_path / "work", symlinks=True)
    return change(first_day, workdir=str(tmp_path / "work"))


def test_a_withheld_day_does_not_slip_in_among_others_but_can_be_forced(config, tmp_path):
    assert_withheld(config, tmp_path, 1, "shuffled")
    bad = [str(tmp_path / "shuffled-1.csv")]
    api.update(config, bad + saved(tmp_path, 2, stream_day(1, 2500)))
    api.update(config, bad, force=True)
    _, good, forced = api.status(config)["versions"]
    assert (good["data"], good["failed_checks"]) == ([str(tmp_path / "2.csv")], {})
    assert (forced["data"], next(iter(forced["failed_checks"]))) == (bad, "scores")


def test_a_model_that_training_spoilt_is_withheld(config, tmp_path):
    day, wild = (
        saved(tmp_path, 1, stream_day(1)),
        change(config, train={"learning_rate": 20.0, "l2": 0.02, "linear_l2": 0, "patience": 2}),
    )
    for _ in range(2):
        with pytest.raises(UserError, match=r"model: .*logloss on the new validation rows"):
            api.update(wild, day)
    erasing = change(config, data__split={"validation": 0}, train=ERASING)
    with pytest.raises(UserError, match=r"model: .*logloss on the new test rows"):
        api.update(erasing, day)
    inverted = saved(tmp_path, "inverted", stream_day(1).eval("click = 1 - click"))
    with pytest.raises(UserError, match="model: on the last training's rows"):
        unchecked = change(config, update__checks=["model"], train__l2=0.02, train__epochs=20)
        api.update(change(unchecked, data__positive=1), inverted)  # which ends the replay
    api.update(config, day)
    assert api.status(config)["served"] == 2


def test_a_reference_file_and_the_gate_judge_the_model(config, tmp_path):
    day = saved(tmp_path, 1, stream_day(1))
    strict = change(config, update__reference=saved(tmp_path, "other", stream_day(0, 2500)))
    with pytest.raises(UserError, match=r"model: .*logloss on update\.reference"):
        api.update(change(strict, train=ERASING), day)
    with pytest.raises(UserError, match="gate: logloss on the validation rows is"):
        api.update(change(config, export__gate={}, update__checks=[], train=ERASING), day)
    api.update(
        change(
            strict,
            update__reference=saved(tmp_path, "like", stream_day(1, 2500)),
            export__gate={"tolerance": 0.05},
        ),
        day,
    )
    assert api.status(config)["served"] == 2


def test_an_update_keeps_the_architecture_and_the_fields(config, tmp_path):
    day = saved(tmp_path, 1, stream_day(1))
    with pytest.raises(UserError, match="dim was 4, and is now 5"):
        api.update(change(config, model__dim=5), day)
    with pytest.raises(UserError, match="site is only in the schema"):
        api.update(change(config, fields__site=None), day)


def test_with_no_records_to_replay_each_row_is_learned_once_and_after_it_is_measured(
    config, tmp_path, monkeypatch
):
    learned, learn = [], SGD._learn

    def counting(trainer, window, *others):
        learned.append(len(window["label"]))
        return learn(trainer, window, *others)

    monkeypatch.setattr(SGD, "_learn", counting)
    yesterday, logs = np.load(trained_of(config).checkpoint), [stream_day(day) for day in (1, 2)]
    logs[0].loc[len(logs[0]) - 100 :, ["ad", "click"]] = [999, 1]  # among the newest rows alone
    once = change(config, train__epochs=1)
    monkeypatch.setattr("pipeline.lifecycle.replay._replayable", lambda plan: [])
    found = [api.update(once, saved(tmp_path, day, log)) for day, log in enumerate(logs)]
    first = api.status(config)["versions"][0]
    before = sum(first["metrics"][split]["rows"] for split in ("train", "validation"))
    assert sum(learned) + before == first["rows"] + sum(map(len, logs))
    assert np.load(trained_of(config).checkpoint)["bias_state"] > yesterday["bias_state"] > 0
    late, stranger = api.predict(config, logs[0][:2].assign(ad=[999, 998], user=0, site=0))["score"]
    assert late > stranger + 0.1
    assert found[0]["test"]["mean_score"] < found[0]["test"]["mean_label"] - 0.15
    assert api.evaluate(config) == found[1]


def test_with_no_validation_rows_a_continued_model_takes_one_pass(config, tmp_path):
    config = change(config, update__retrain_rows=0)
    found = api.update(change(config, data__split__validation=0), saved(tmp_path, 1, stream_day(1)))
    labels = stream_day(2)["click"]
    constant = log_loss(labels, np.full(len(labels), labels.mean()))
    assert found["train"]["epochs"] == 1
    assert api.evaluate(config, saved(tmp_path, 2, stream_day(2)))["logloss"] < constant - 0.04


def test_a_day_whose_time_is_its_date_is_split_by_row(config, tmp_path):
    found = api.update(config, saved(tmp_path, 1, stream_day(1).assign(time="2024-01-02")))
    assert found["validation"]["rows"] == pytest.approx(
        found["before_update"]["rows"] / 10, rel=0.2
    )


def test_sampled_negatives_stay_calibrated_through_an_update(tmp_path, no_report):
    logs = [stream_day(day, 20_000) for day in (0, 1)]
    config = make_config(tmp_path, logs[0], FIELDS, data__keep_negatives=0.2, data__time="time")
    api.run(config)
    before = api.update(config, saved(tmp_path, 1, logs[1]))["before_update"]
    assert before["mean_label"] == pytest.approx(logs[1]["click"].mean(), rel=0.05)
    scores = api.predict(config, logs[1])["score"]
    assert scores.mean() == pytest.approx(logs[1]["click"].mean(), rel=0.1)


def test_ratings_on_another_scale_are_withheld(tmp_path, no_report):
    logs = [day_log(day).eval("click = 2 + 2 * click + site / 10") for day in (1, 2)]
    config = make_config(tmp_path, logs[0], categorical("site", "ad"), train__objective="squared")
    api.run(config)
    with pytest.raises(UserError, match="label: the mean label is 6"):
        api.update(config, saved(tmp_path, "doubled", logs[1].eval("click = 2 * click")))
    found = api.update(config, saved(tmp_path, 2, logs[1]))
    assert found["before_update"]["rmse"] < 0.9 * logs[1]["click"].std()


def test_implicit_updates_add_every_item_and_are_checked(tmp_path, no_report):
    def plays(day, match=True):
        user, film = np.random.default_rng(day).integers(100, size=(2, 12_000))
        return pd.DataFrame({"user": user, "film": film + 20 * day})[
            (user % 5 == film % 5) == match
        ]

    fields = categorical("user") | {"film": {"type": "categorical", "side": "item"}}
    data = {"data__implicit": True, "data__group": "user", "data__item": "film"}
    train = {"objective": "softmax", "epochs": 8, "learning_rate": 0.3, "batch_size": 64}
    api.run(
        config := make_config(tmp_path, plays(0), fields, data__label=None, train=train, **data)
    )
    with pytest.raises(UserError, match="scores: the labels disagree"):
        api.update(config, saved(tmp_path, "wrong", plays(1, match=False)))
    rare = pd.DataFrame({"user": range(40), "film": range(500, 540)})
    api.update(config, saved(tmp_path, 1, pd.concat([plays(1), rare])))
    names = trained_of(config).model.feedback.catalogue.names.to_pylist()
    assert sorted(map(int, names)) == [*range(120), *range(500, 540)]
    top = api.recommend(config, k=5, include_seen=True).astype({"user": int, "film": int})
    assert (top["user"] % 5 == top["film"] % 5).mean() > 0.97


def summary(rows, mean=0.1, files=1, is_update=True):
    data = DataSummary(rows=rows, binary=True, label_mean=mean, label_deviation=0.3, fields={})
    return checks.TrainingSummary(data, None, files, is_update)


@pytest.mark.parametrize(
    ("first", "updates", "rows", "passes"),
    [
        (80_000, [], 500, True),  # five months in one file
        (80_000, [], 100, False),
        (1000, [], 1_000_000, True),  # a sample, and then whole days
        (80_000, [(7000, 7)], 500, True),  # a week's catching up, and then a Sunday
        (80_000, [(1000, 1)] * 3, 200, False),
        (1000, [(1000, 1)] * 3, 6000, False),
    ],
)
def test_row_counts_that_are_ordinary_pass(first, updates, rows, passes):
    history = [summary(first, is_update=False), *(summary(n, files=k) for n, k in updates)]
    assert (checks.check_rows(summary(rows), history) is None) == passes


@pytest.mark.parametrize(("rows", "rate"), [(300, 0.01), (5000, 0.001), (50, 0.5)])
def test_sampling_noise_alone_hardly_ever_fails_the_label_check(rows, rate):
    rates = np.random.default_rng(0).binomial(rows, rate, (2000, 2)) / rows
    failed = [checks.check_label(summary(rows, new), [summary(rows, old)]) for old, new in rates]
    assert sum(map(bool, failed)) < 10
    assert "mean label" in checks.check_label(
        summary(rows, min(20 * rate, 1)), [summary(rows, rate)]
    )
