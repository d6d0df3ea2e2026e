"""Rows that were delivered twice, and rows that are equal by chance."""

import numpy as np
import pandas as pd
import pytest
from helpers import all_rows, categorical, change, make_config, records_id
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import log_loss

from pipeline import api
from pipeline.preprocess import duplicates
from pipeline.reading import framing

pytestmark = pytest.mark.usefixtures("no_report")
FIELDS = categorical("user", "ad", "site")


def clicks(rows, seed):
    """Nearly every row is distinct, so a model can learn each by heart."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    user, ad, site = (random.integers(size, size=rows) for size in (1500, 300, 20))
    chances = expit(-1 + world.normal(0, 1, 300)[ad] + world.normal(0, 0.5, 20)[site])
    log = pd.DataFrame({"user": user, "ad": ad, "site": site})
    return log.assign(id=seed * 10**6 + log.index, click=1 * (random.random(rows) < chances))


def fresh_loss(config):
    fresh = clicks(20_000, 99)
    return log_loss(fresh["click"], api.predict(config, fresh)["score"])


REDELIVERIES = {
    "twice": lambda log: pd.concat([log, log]),
    "three times": lambda log: pd.concat([log] * 3),
    "each row twice": lambda log: log.loc[log.index.repeat(2)],
    "a fifth": lambda log: pd.concat([log, log.sample(frac=0.2, random_state=0)]),
}


@pytest.mark.parametrize("key", [None, "id"])
@pytest.mark.parametrize("kind", REDELIVERIES)
def test_a_log_that_was_delivered_again_gives_the_clean_records(tmp_path, monkeypatch, kind, key):
    monkeypatch.setattr(framing, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(duplicates, "PARTITION_ROWS", 1500)
    log = clicks(3000, 1).drop_duplicates(list(FIELDS))
    again = REDELIVERIES[kind](log)
    clean, repeated = (
        make_config(tmp_path / name, rows, FIELDS, data__key=key)
        for name, rows in (("clean", log), ("again", again))
    )
    assert api.preprocess(clean)["rows"]["duplicates"] == 0
    assert api.preprocess(repeated)["rows"]["duplicates"] == len(again) - len(log)
    assert records_id(repeated) == records_id(clean)
    kept = api.preprocess(change(repeated, data__deduplicate=False))["rows"]
    assert kept["written"] == len(again)


@pytest.mark.slow
def test_a_doubled_log_and_a_doubled_day_give_the_clean_model(tmp_path):
    losses = []
    for copies in (1, 2):
        first, day = (
            pd.concat([clicks(5000, n)] * copies).sample(frac=1, random_state=0) for n in (1, 2)
        )
        config = make_config(tmp_path / str(copies), first, FIELDS, model={}, train={})
        reported = api.run(config)["test"]["logloss"]
        losses.append([fresh_loss(config)])
        assert reported == pytest.approx(losses[-1][0], abs=0.05)
        day.to_csv(path := tmp_path / f"day{copies}.csv", index=False)
        api.update(config, path)
        losses[-1].append(fresh_loss(config))
    assert losses[1] == pytest.approx(losses[0], abs=0.005)


def test_an_event_keeps_its_last_label_and_rows_with_no_key_all_stay(tmp_path):
    log = clicks(2000, 1).astype({"id": "Int64"})
    late = log[log["click"] == 0][:50].assign(click=1)
    keyless = pd.concat([log[:1].assign(id=pd.NA)] * 30)
    api.preprocess(
        config := make_config(tmp_path, pd.concat([log, late, keyless]), FIELDS, data__key="id")
    )
    labels = all_rows(config)["label"]
    assert (len(labels), labels.sum()) == (2030, log["click"].sum() + 50 + keyless["click"].sum())


@pytest.mark.parametrize("key", ["user", "request", "id"])
def test_a_key_loses_no_row_that_is_an_event_of_its_own(tmp_path, key):
    log = clicks(4000, 1).eval("user = user % 5\nad = ad % 4\nsite = 0")
    log["request"] = log.index // 3
    assert (
        api.preprocess(make_config(tmp_path, log, FIELDS, data__key=key))["rows"]["written"] == 4000
    )


@given(
    st.integers(0, 10**6),
    st.floats(0, 1.5),
    st.sampled_from([30, 2000, 10**4, 10**5]),
    st.booleans(),
)
def test_independent_events_are_never_taken_for_copies(seed, skew, values, deterministic):
    random = np.random.default_rng(seed)
    chances = np.arange(1.0, values + 1) ** -skew
    rows = random.choice(values, 20_000, p=chances / chances.sum())
    labels = rows % 2 if deterministic else random.random(len(rows)) < 0.2
    assert duplicates.delivery_count(rows, 1.0 * labels) == 1
    if values >= 10**4:
        assert duplicates.delivery_count(np.tile(rows, 2), np.tile(1.0 * labels, 2)) == 2


@pytest.mark.parametrize("rate", [0.5, 0.02])
def test_a_study_that_asks_everything_twice_keeps_both_answers(rate):
    labels = 1.0 * (np.random.default_rng(0).random(10_000) < rate)
    assert duplicates.delivery_count(np.arange(5000).repeat(2), labels) == 1
