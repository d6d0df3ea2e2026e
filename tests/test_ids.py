"""Every admitted value has a row to itself, and every other value its field's unknown row."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import categorical, change, in_session, make_config, records_dir, run_dir, trained_of
from scipy.special import expit

from pipeline import api
from pipeline.errors import UserError
from pipeline.features.fingerprints import fingerprint
from pipeline.features.records import Records
from pipeline.preprocess import admission, shards
from pipeline.preprocess.stage import RecordsSpec, write_records
from pipeline.runs.ledger import InputFile
from pipeline.training.building import build_trainer
from pipeline.training.warm_start import continue_from

pytestmark = pytest.mark.usefixtures("no_report")
WHOLE = {"validation": 0, "test": 0}


def keys_of(texts):
    return fingerprint(tf.constant([str(text) for text in texts], tf.string)).numpy()


def saved(folder, name, log):
    log.to_csv(folder / f"{name}.csv", index=False)
    return str(folder / f"{name}.csv")


def visits(users, rates, seed=0):
    random = np.random.default_rng(seed)
    tags = [f"t{user}|all" for user in users]
    return pd.DataFrame(
        {"user": users, "tags": tags, "click": 1 * (random.random(len(users)) < rates)}
    )


def test_no_stranger_gets_anothers_row_and_only_learned_rows_are_exported(tmp_path):
    users = np.arange(60_000) % 30_000
    fields = categorical("user") | {"tags": {"type": "multi"}}
    config = make_config(tmp_path, visits(users, 0.1 + 0.8 * (users % 2)), fields, model__dim=16)
    api.run(config)
    run, texts = in_session(folder := f"{run_dir(config)}/export/1"), np.arange(5000).astype(str)

    def scores(users, tags):
        return run({"user": np.array(users, object), "tags": np.array(tags, object)})["score"]

    for users, tags in (
        (["new" + t for t in texts], ["t1|all"] * 5000),
        (["1"] * 5000, [f"x{t}|y{t}|all" for t in texts]),
    ):
        assert np.ptp(scores(users, tags)) < 1e-6
    assert len(np.unique(scores(texts, ["all"] * 5000))) > 4000
    model = trained_of(config).model
    assert len(model.table.live_ids()) < len(model.table) - 300  # values of test rows alone
    size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    assert size < 1.1 * 4 * model.parameters + 8 * len(model.table.live_ids())


@pytest.mark.parametrize("kind", ["visitors differ from regulars", "no user is rare"])
def test_cold_users_get_their_true_rate(tmp_path, kind):
    random = np.random.default_rng(1)
    users, rates = random.integers(1000, size=100_000), expit(random.normal(-2, 1.5, 101_000))
    if kind == "visitors differ from regulars":
        users[:30_000], rates[1000:] = 1000 + np.arange(30_000), 0.4
    log = visits(users, rates[users]).assign(site=random.integers(10, size=len(users)))
    api.run(config := make_config(tmp_path, log, categorical("user", "site"), train={}))
    cold = api.predict(config, log[:1000].assign(user="new"))["score"]
    assert cold.mean() == pytest.approx(rates[1000:].mean(), rel=0.05)


@pytest.mark.parametrize(("seed", "min_count", "max_ids"), [(0, 1, 10**6), (1, 3, 40), (2, 1, 70)])
def test_admission_and_expiry_equal_a_plain_loop(tmp_path, monkeypatch, seed, min_count, max_ids):
    monkeypatch.setattr(admission, "RANGE_KEYS", 40)
    monkeypatch.setattr(shards, "SHARD_ROWS", 90)
    random, schema, counts, last_seen, owners = np.random.default_rng(seed), None, Counter(), {}, []
    fields = {"user": {"type": "categorical", "min_count": min_count, "max_ids": max_ids}}
    for day in range(4):
        users = random.zipf(1.3, 300 if day % 2 else 120) % 150 + 20 * day
        config = make_config(tmp_path / str(day), visits(users, 0.5), fields, data__split=WHOLE)
        inputs = [InputFile(split="train", path=config.data.train[0])]
        records = write_records(
            RecordsSpec(config, inputs, schema, grow=True), str(tmp_path / f"r{day}")
        )
        schema, today = records.schema, keys_of(users).tolist()

        counts.update(today)
        last_seen |= dict.fromkeys(today, day)
        ranked = sorted(counts, key=lambda key: (-last_seen[key], -counts[key], key))
        eligible = {*owners, *(key for key in today if counts[key] >= min_count)}
        owners = sorted([key for key in ranked if key in eligible][:max_ids])
        waiting = [key for key in ranked if key not in eligible][:max_ids]
        counts = Counter({key: counts[key] for key in owners + waiting})

        assert schema.fields[0].key_set.keys.tolist() == owners
        expected = [2 + owners.index(key) if key in owners else 1 for key in today]
        assert next(records.stream("train"))["ids"][:, 0].tolist() == expected
        assert records.report["fields"]["user"]["unknown"] == expected.count(1)


@pytest.mark.slow
def test_growth_moves_rows_with_their_state_and_a_returning_value_starts_afresh(
    tmp_path, monkeypatch
):
    days = [np.arange(2000) % 100 + start for start in (0, 50, 0)]
    logs = [visits(users, 0.2 + 0.6 * (users % 2), seed) for seed, users in enumerate(days)]
    fields = {"user": {"type": "categorical", "max_ids": 120}}
    config = make_config(tmp_path, logs[0], fields, data__split=WHOLE, update__checks=[])
    monkeypatch.setattr("pipeline.lifecycle.replay._replayable", lambda plan: [])
    api.run(config)

    def state(trained):
        """By user, all numbers of its row, on taking a model over into the newest schema."""
        records = Records(records_dir(config))
        trainer = build_trainer(config, records)
        continue_from(trainer, trained)
        table, ids = trainer.model.table, records.schema.fields[0].key_set.find(keys_of(range(150)))
        rows = np.hstack(
            [table.arrays[name] for name in table.arrays if name not in trainer.state.not_inherited]
        )
        return {user: rows[at].tolist() for user, at in enumerate(ids) if at > 1 and table.live[at]}

    first = state(trained_of(config))
    api.update(config, saved(tmp_path, 1, logs[1]))
    second = state(updated := trained_of(config))
    absent = second.keys() & range(50)
    assert (len(first), len(second), len(absent)) == (100, 120, 20)
    assert all(second[user] == first[user] for user in absent)
    api.update(config, saved(tmp_path, 2, logs[2]))
    assert state(updated).keys() & range(50) == absent
    assert api.predict(config, logs[0][:2], 1)["score"].diff()[1] > 0.03
    assert api.rollback(config) == 2
    api.update(config, saved(tmp_path, 3, visits(days[2] + 7, 0.5, 3)))
    assert len(state(trained_of(config))) == 120


def test_the_gate_scores_a_version_with_other_ids_on_its_own(tmp_path):
    users = np.arange(4000) % 100
    log = visits(users, 0.1 + 0.8 * (users % 2))
    held = saved(tmp_path, "held", visits(users, 0.1 + 0.8 * (users % 2), seed=1))
    config = make_config(tmp_path, log, categorical("user"), data__validation=held, export__gate={})
    api.run(config)
    respelt = saved(tmp_path, "respelt", log.eval("user = user + 1000"))
    with pytest.raises(
        UserError, match=r"withheld: logloss on the validation rows is 0\.[67].*has 0\.[345]"
    ):
        api.run(change(config, data__train=respelt))


def test_a_schema_without_its_keys_is_refused(tmp_path):
    api.preprocess(config := make_config(tmp_path, visits(range(99), 0.5), categorical("user")))
    (tmp_path / "schema.json").write_text(Path(records_dir(config), "schema.json").read_text())
    with pytest.raises(UserError, match=r"keys\.arrow is missing"):
        api.preprocess(
            change(
                config,
                workdir=str(tmp_path / "new"),
                data__frozen_schema=str(tmp_path / "schema.json"),
            )
        )
