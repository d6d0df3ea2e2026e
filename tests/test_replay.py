"""What an update learns from earlier rows: replay, late labels, corrections and drift."""

import numpy as np
import pandas as pd
import pytest
from helpers import categorical, change, make_config, trained_of
from scipy.special import expit

from pipeline import api
from pipeline.errors import UserError
from pipeline.features.records import SPLITS, concatenate
from pipeline.lifecycle import fit, replay
from pipeline.model.checkpoints import Trained
from pipeline.runs import pointer
from pipeline.runs.layout import RunFolder
from pipeline.runs.run import Run

pytestmark = pytest.mark.usefixtures("no_report")

DAY, START = 86400, 1_700_006_400
FIELDS = categorical("site", "ad")


def conversions(day, rows=3000, drift=0.0):
    """A synthetic day with its final labels. Odd ads convert within two days, others at once."""
    random = np.random.default_rng([day, rows])
    site, ad = random.integers(10, size=rows), random.integers(20, size=rows)
    times = START + DAY * (day + np.sort(random.random(rows)))
    chance = expit(-0.8 + np.cos(site + drift * day) + 0.7 * np.sin(7 * ad))
    return pd.DataFrame(
        {
            "id": day * 10**5 + np.arange(rows),
            "time": times,
            "site": site,
            "ad": ad,
            "click": 1 * (random.random(rows) < chance),
            "known": times + ad % 2 * random.uniform(0.8, 2, rows) * DAY,
            "chance": chance,
        }
    )


def as_of(log, day):
    """The labels that are known at the end of that day."""
    return log.assign(click=log["click"] * (log["known"] <= START + DAY * (day + 1)))


def late_positives(logs, day):
    log = pd.concat(logs[:day])
    return log[(as_of(log, day)["click"] > as_of(log, day - 1)["click"]).to_numpy()]


def saved(folder, name, log):
    log.to_csv(path := folder / f"{name}.csv", index=False)
    return str(path)


def ratios(config):
    """Predicted over true conversions of the fast ads, and of the slow ones."""
    log = conversions(99)
    sums = log.assign(score=api.predict(config, log)["score"]).groupby(log["ad"] % 2).sum()
    return (sums["score"] / sums["chance"]).tolist()


@pytest.fixture
def replayed(monkeypatch):
    """The records of each training. Nothing is exported, so an update builds on the last one."""
    found = []

    def spy(plan):
        found.append(replay.training_rows(plan))
        return found[-1]

    monkeypatch.setattr(fit, "training_rows", spy)
    monkeypatch.setattr("pipeline.lifecycle.steps.ensure_exported", lambda plan: None)
    monkeypatch.setattr("pipeline.lifecycle.drift.measure", lambda plan: None)  # it sets weights
    return found


def labels_by_id(records):
    """Each row's label, by the id that its weight spells."""
    rows = concatenate([part for split in SPLITS for part in records.stream(split)])
    ids = np.round((rows["weight"] - 1) * 2**20).astype(int)
    return pd.Series(rows["label"].astype(int), ids).sort_index()


@pytest.mark.parametrize(
    "settings",
    [
        {"data__key": "id", "data__label_delay": "36h"},
        {"data__keep_negatives": 0.5, "data__layout": "standard"},
        {"data__group": "site", "train__objective": "pairwise", "data__key": "id"},
    ],
    ids=["delay", "downsampled", "lists"],
)
def test_the_replay_has_each_row_once_with_its_latest_label(settings, tmp_path, replayed):
    logs = [conversions(day, 600).eval("weight = 1 + id / 2**20") for day in range(5)]
    settings = settings | {"data__time": "time", "data__weight": "weight", "update__checks": []}
    config = make_config(tmp_path, known := as_of(pd.concat(logs[:3]), 2), FIELDS, **settings)
    api.run(config)
    nights = [
        [as_of(pd.concat([logs[2][-120:], logs[3]]), 3)],
        [late_positives(logs, 3) if config.data.key else as_of(pd.concat(logs[1:3]), 3)],
        [logs[2].sample(frac=1, random_state=0), logs[4], logs[3].assign(click=0)[:20]],
    ]
    for night, given in enumerate(nights):
        api.update(config, [saved(tmp_path, f"{night}-{n}", log) for n, log in enumerate(given)])
        known = pd.concat([known, *given]).drop_duplicates("id", keep="last").sort_values("id")
        found, expected = labels_by_id(replayed[-1]), known.set_index("id")["click"]
        assert found.index.is_unique
        assert found.to_dict() == expected[found.index].to_dict()
        missing = known[~known["id"].isin(found.index)]
        if config.data.label_delay:
            ages = known["time"].max() - known["time"]
            assert (ages >= 1.51 * DAY).sum() <= len(found) <= (ages >= 1.5 * DAY).sum()
            assert len(missing) == Run.of(config).model_entry().intake["waiting"]
        elif config.data.keep_negatives < 1:
            assert not missing["click"].any()
            assert len(missing) / (known["click"] == 0).sum() == pytest.approx(0.45, abs=0.05)
        else:
            assert missing.empty


def test_a_first_training_with_its_own_validation_file_holds_out_a_share(tmp_path, replayed):
    logs = [conversions(day, 2000).eval("weight = 1 + id / 2**20") for day in range(3)]
    own = {"data__validation": saved(tmp_path, "validation", logs[1]), "data__weight": "weight"}
    api.run(config := make_config(tmp_path, logs[0], FIELDS, **own))
    api.update(config, saved(tmp_path, 2, logs[2]))
    assert labels_by_id(replayed[-1]).index.tolist() == [*logs[0]["id"], *logs[2]["id"]]
    held_out = sum(len(rows["label"]) for rows in replayed[-1].stream("validation"))
    assert held_out == pytest.approx(400, rel=0.15)


@pytest.mark.parametrize(
    ("retrain_rows", "key"), [(10**6, None), pytest.param(0, "id", marks=pytest.mark.slow)]
)
def test_late_positives_restore_the_calibration(retrain_rows, key, tmp_path):
    logs = [conversions(day, 12_000) for day in range(2)]
    settings = {"data__time": "time", "data__key": key, "update__retrain_rows": retrain_rows}
    api.run(config := make_config(tmp_path, logs[0], FIELDS, train={"patience": 2}, **settings))
    api.update(config, saved(tmp_path, 1, as_of(logs[1], 1)), force=True)
    assert ratios(config)[1] < 0.7
    late = logs[1][logs[1]["click"] > as_of(logs[1], 1)["click"]]
    with pytest.raises(UserError, match=r"label: [\d,]+ of 12,000 rows that came before now have"):
        api.update(config, saved(tmp_path, "inverted", logs[1].eval("click = 1 - click")))
    api.update(config, saved(tmp_path, "late" if key else 1, late if key else logs[1]))
    # A continued model moves slowly, so part of the slow ads' gap goes to the fast ones at first.
    assert (found := ratios(config)) == pytest.approx([1, 1], abs=0.04 if retrain_rows else 0.07)
    assert np.mean(found) == pytest.approx(1, abs=0.04)
    assert api.status(config)["versions"][-1]["intake"]["corrected"] == len(late)


@pytest.mark.slow
def test_under_label_delay_slow_and_fast_ads_stay_calibrated(tmp_path, no_report, capsys):
    logs = [conversions(day, 8000) for day in range(7)]
    first = as_of(pd.concat(logs[:4]), 3)
    settings = {"data__time": "time", "data__key": "id", "train": {"patience": 2}}
    config = make_config(tmp_path, first, FIELDS, data__label_delay="2d", **settings)
    api.run(config)
    for day in range(4, 7):
        late = pd.concat([late_positives(logs, day), logs[0][:3].assign(id=-1 - day, click=1)])
        api.update(
            config, [saved(tmp_path, "late", late), saved(tmp_path, "log", as_of(logs[day], day))]
        )
        api.prune(config, keep=1)
    assert ratios(config) == pytest.approx([1, 1], abs=0.04)
    assert "3 late positives match no row" in capsys.readouterr().out
    no_report.undo()
    api.update(config, saved(tmp_path, "late", late_positives(logs, 7)))  # no row is old enough
    assert api.status(config)["versions"][-1]["intake"]["waiting"] == pytest.approx(
        16_000, rel=0.01
    )
    assert ratios(config) == pytest.approx([1, 1], abs=0.04)


def test_a_broken_day_is_withheld_when_it_is_old_enough_and_later_days_go_on(tmp_path, replayed):
    logs = [conversions(day, 1500) for day in range(6)]
    settings = {"data__time": "time", "data__label_delay": "1d", "train": {"patience": 2}}
    api.run(config := make_config(tmp_path, pd.concat(logs[:3]), FIELDS, **settings))
    api.update(config, saved(tmp_path, 3, logs[3].eval("click = 1 - click")))
    with pytest.raises(UserError, match="withheld"):
        api.update(config, saved(tmp_path, 4, logs[4]))
    api.update(config, [saved(tmp_path, 4, logs[4]), saved(tmp_path, 5, logs[5])])
    assert sum(map(replayed[-1].rows, SPLITS)) == pytest.approx(4 * 1500, abs=10)


@pytest.mark.parametrize("objective", ["als", "softmax"])
def test_a_recommender_takes_an_update_whose_rows_all_wait(objective, tmp_path, replayed):
    fields = categorical("site") | {"ad": {"type": "categorical", "side": "item"}}
    data = {"implicit": True, "group": "site", "item": "ad", "time": "time", "label_delay": "2d"}
    settings = {f"data__{key}": value for key, value in data.items()}
    first = pd.concat(conversions(day, 500) for day in range(4))
    api.run(config := make_config(tmp_path, first, fields, train__objective=objective, **settings))
    before = trained_of(config).model.feedback
    api.update(config, saved(tmp_path, "more", conversions(3, 400)[:200]))
    entry = Run.of(config).entries()[-1]
    assert entry.parent
    assert entry.data is None
    after = Trained(RunFolder.of(config).training(entry.id)).model.feedback
    np.testing.assert_array_equal(after.pairs, before.pairs)


def test_a_failed_check_names_late_labels_only_if_they_fall_off(tmp_path, replayed):
    api.run(config := make_config(tmp_path, conversions(0), FIELDS, data__time="time"))
    log = conversions(1)
    share = np.random.default_rng(0).random(len(log))
    late, lost = share < np.linspace(0.6, 0, len(log)), share < 0.3
    for name, kept in (("late", late), ("lost", lost)):
        with pytest.raises(UserError, match="the mean label is") as raised:
            api.update(config, saved(tmp_path, name, log.assign(click=log["click"] * kept)))
        assert ("set data.label_delay" in str(raised.value)) == (name == "late")


@pytest.mark.slow
@pytest.mark.parametrize("drift", [0, 0.5])
def test_updates_match_retraining_and_beat_it_under_drift(drift, tmp_path, capsys):
    paths = [saved(tmp_path, day, conversions(day, 1500, drift)) for day in range(8)]
    config = make_config(tmp_path, paths[:2], FIELDS, data__time="time", train={"patience": 4})
    api.run(config)
    for path in paths[2:]:
        found = api.update(change(config, update__checks=[]), path)
    api.run(anew := change(config, name="anew", data__train=paths, data__split__test=0))
    fresh = saved(tmp_path, "fresh", conversions(8, 30_000, drift))
    updated, retrained = (api.evaluate(each, fresh)["logloss"] for each in (config, anew))
    assert updated < (0.97 if drift else 1.003) * retrained
    newest = api.status(config)["versions"][-1]
    assert (newest["half_life"] is not None, newest["older_version"]) == (bool(drift), 1)
    older = api.evaluate(config, paths[-1], version=1)
    assert found["older_version"] == pytest.approx(older, rel=1e-4)


def test_a_large_log_replays_a_bounded_sample_and_prune_keeps_the_window(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 0)
    update = {"retrain_rows": 0, "window": 2}
    config = make_config(tmp_path, conversions(0, 40_000), FIELDS, update=update, data__time="time")
    api.run(config)
    api.update(config, saved(tmp_path, 1, conversions(1, 1000)))
    printed = capsys.readouterr().out
    assert 3000 <= int(printed.split("replaying ")[1].split()[0].replace(",", "")) < 5200
    for day in (2, 3):
        api.update(config, saved(tmp_path, day, conversions(day, 1000)))
    api.prune(config, keep=1)
    printed = capsys.readouterr().out
    assert "deleted the records of 1 training (1,000 rows)" in printed  # version 1 has a label
    assert "kept the records of 2 trainings (2,000 rows)" in printed
    with pytest.raises(UserError, match="too old to be matched"):
        api.update(config, saved(tmp_path, 1, conversions(1, 1000)[5:]))
    assert api.update(config, saved(tmp_path, 2, conversions(2, 1000)[5:]))
    assert api.status(config)["served"] == 4
