import numpy as np
import pandas as pd
import pytest
from helpers import (
    categorical,
    change,
    make_config,
    read_split,
    records_dir,
)

from pipeline import api
from pipeline.features.records import Records
from pipeline.training.building import build_trainer
from pipeline.training.objectives.pairwise import Pairwise
from pipeline.training.objectives.sampled_pairs import SampledPairs, _decaying_ranks

FIELDS = categorical("user") | {
    "film": {"type": "categorical", "side": "item"},
    "tags": {"type": "multi", "side": "item"},
}


def film_log(rows, seed=0):
    """A user likes the films whose number is the user's, modulo 5."""
    user, film = np.random.default_rng(seed).integers(100, size=(2, rows))
    tags = [f"t{number % 7}|u{number % 3}" for number in film]
    return pd.DataFrame(
        {"user": user, "film": film, "tags": tags, "click": (user % 5 == film % 5) * 1}
    )


@pytest.fixture(scope="module")
def queries(tmp_path_factory):
    log = film_log(6000)
    log["query"] = log["user"] * 3 + log.index % 3
    return make_config(
        tmp_path_factory.mktemp("queries"),
        log,
        FIELDS,
        data__group="query",
        model__dim=8,
        train={"epochs": 25, "patience": 25, "learning_rate": 0.3},
    )


@pytest.fixture(scope="module")
def implicit(tmp_path_factory):
    changes = {"data__implicit": True, "data__group": "user", "data__item": "film", "model__dim": 8}
    train = {
        "objective": "pairwise",
        "epochs": 25,
        "patience": 25,
        "batch_size": 64,
        "learning_rate": 0.3,
    }
    config = make_config(
        tmp_path_factory.mktemp("implicit"), film_log(6000), FIELDS, train=train, **changes
    )
    api.preprocess(config)
    return config


@pytest.mark.parametrize(
    ("objective", "model"),
    [
        ("pairwise", {}),
        ("lambda", {}),
        ("lambda", {"interaction": "nfm", "deep": {"layers": [16]}}),
    ],
)
def test_ranking_objectives_learn_the_order(queries, objective, model):
    config = change(queries, train__objective=objective, model={"dim": 8} | model)
    api.preprocess(config)
    assert api.train(config)["validation.ndcg@10"].max() > 0.98


def objective_of(kind, config, size):
    records = Records(records_dir(config))
    trainer = build_trainer(config, records)
    return kind(trainer.model, trainer.config, records, size)


@pytest.mark.parametrize("size", [8, 100])
def test_batches_hold_every_row_once_and_cut_only_groups_that_cannot_fit(queries, size):
    api.preprocess(queries)
    rows = read_split(queries)
    plan = objective_of(Pairwise, queries, size).plan(rows, np.random.default_rng(0))
    assert sorted(np.concatenate(plan)) == list(range(len(rows["label"])))
    assert max(map(len, plan)) <= size
    batches = pd.Series(
        np.concatenate([np.unique(rows["group"][picks]) for picks in plan])
    ).value_counts()
    assert (batches[pd.Series(rows["group"]).value_counts() <= size] == 1).all()


@pytest.mark.parametrize("kind", ["uniform", "static", "dynamic", "rank_aware"])
def test_negatives_are_never_the_users_own(implicit, kind):
    rows = read_split(implicit)
    sampler = objective_of(
        SampledPairs, change(implicit, train__sampler={"kind": kind}), len(rows["label"])
    )
    batch = sampler.batch(rows, np.arange(sampler.size), (0,))
    positives, negatives = np.split(batch.rows["ids"], 2)  # slots: film, user, tags
    assert (batch.targets["pair_weight"] > 0).all()
    assert (negatives[:, 1] == positives[:, 1]).all()
    assert not set(map(tuple, negatives)) & set(map(tuple, positives))
    assert set(map(tuple, negatives[:, [0, 2, 3]])) <= set(map(tuple, positives[:, [0, 2, 3]]))


def test_ranks_decay_as_published():
    found = np.bincount(_decaying_ranks(10, 0.3, (200_000,), np.random.default_rng(0))) / 200_000
    expected = np.exp(-np.arange(1, 11) / 3)
    np.testing.assert_allclose(found, expected / expected.sum(), atol=0.003)


@pytest.mark.parametrize(
    "changes",
    [
        {"train__objective": "lambda"},
        {
            "train__sampler": {"kind": "rank_aware"},
            "model__deep": {"layers": [8]},
            "train__epochs": 12,
        },
        {"train__objective": "softmax", "model__interaction": "fwfm"},
    ],
)
def test_implicit_objectives_beat_popularity(implicit, changes):
    found = api.run(change(implicit, **changes))
    assert found["test"]["recall@10"] > found["popularity"]["test"]["recall@10"] + 0.4
