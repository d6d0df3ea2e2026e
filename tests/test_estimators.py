"""The estimators are the pipeline, and keep scikit-learn's conventions."""

import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from days import day_log
from helpers import in_session, make_config
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator

from pipeline import api
from pipeline.api import UserError, XFMClassifier, XFMRanker, XFMRegressor

pytestmark = pytest.mark.usefixtures("no_report")
NOT_APPLICABLE = {
    f"check_sample_weight_equivalence_on_{form}_data": "repeats change the order of the steps"
    for form in ("dense", "sparse")
}


@pytest.fixture(scope="module")
def rows(ads):
    return ads.drop(columns=["request", "click"]), ads["click"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [XFMClassifier, XFMRegressor])
def test_scikit_learns_checks(kind):
    check_estimator(kind(), expected_failed_checks=NOT_APPLICABLE)


@pytest.mark.parametrize("kind", [XFMClassifier, XFMRegressor])
def test_an_estimator_its_config_its_export_and_its_pickle_agree(kind, rows, tmp_path, monkeypatch):
    (X, y), weights = rows, pd.Series(np.linspace(0.5, 2, len(rows[1])), name="importance")
    monkeypatch.chdir(tmp_path)
    model = kind(dim=4, epochs=3).fit(X, y, weights)

    def scores(model):
        return model.predict_proba(X)[:, 1] if kind is XFMClassifier else model.predict(X)

    pd.concat([X, y, weights], axis=1).to_csv("log.csv", index=False)
    api.run(model.to_config("log.csv", save="log.yaml"))
    np.testing.assert_allclose(api.predict("log.yaml", X)["score"], scores(model), atol=1e-5)
    again = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(scores(again), scores(model))
    np.testing.assert_allclose(
        api.predict(again.export("m/1"), X)["score"], scores(model), atol=1e-5
    )
    assert set(in_session("m/1").signatures["serving_default"].inputs) == set(X)
    with pytest.raises(UserError, match="never replaced"):
        model.export("m/1")


def test_a_search_is_quiet_and_leaves_no_files(rows, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    steps = make_pipeline(FunctionTransformer(), XFMClassifier(epochs=10))
    choices = {"xfmclassifier__interaction": ["none", "fm"]}
    X = pd.DataFrame(np.random.default_rng(0).choice(["a", "b"], (2000, 2)), columns=["x", "y"])
    search = GridSearchCV(steps, choices, cv=2).fit(X, np.where(X["x"] == X["y"], "same", "other"))
    assert search.best_estimator_[-1].interaction == "fm" and search.best_score_ == 1
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_the_vectors_and_the_explanation_give_the_score(rows):
    X, y = rows[0][["user", "ad"]], rows[1]
    model = XFMClassifier(dim=3, epochs=3).fit(X[:3000], y[:3000], eval_set=(X[3000:], y[3000:]))
    user, ad = (model.vectors().loc[name].loc[X[name][:5]].to_numpy() for name in X)
    terms, p = model.explain(X[:5]), model.predict_proba(X[:5])[:, 1]
    bias = terms.query("term == 'bias'")["share"].to_numpy()
    logits = bias + user[:, 0] + ad[:, 0] + (user[:, 1:] * ad[:, 1:]).sum(1)
    np.testing.assert_allclose(logits, np.log(p / (1 - p)), atol=1e-4)
    np.testing.assert_allclose(terms.groupby("row")["share"].sum(), logits, atol=1e-4)
    assert model.metrics_["auc"] == pytest.approx(
        roc_auc_score(y[3000:], model.predict_proba(X[3000:])[:, 1]), abs=1e-4
    )


def test_a_wide_sparse_matrix_comes_close_to_logistic_regression():
    random = np.random.default_rng(0)
    X = scipy.sparse.random_array((4000, 500), density=0.02, format="csr", rng=random)
    y = X @ random.normal(size=500) > 0
    model = XFMClassifier(epochs=8).fit(X[:3000], y[:3000])
    ours, linear = (
        roc_auc_score(y[3000:], each.predict_proba(X[3000:])[:, 1])
        for each in (model, LogisticRegression().fit(X[:3000], y[:3000]))
    )
    assert ours > linear - 0.02
    np.testing.assert_allclose(model.predict_proba(X[:9].toarray()), model.predict_proba(X[:9]))


def test_the_ranker():
    random, groups = np.random.default_rng(0), np.arange(300).repeat(12)
    X = pd.DataFrame(random.normal(size=(len(groups), 2)), columns=["good", "noise"])
    y = (X["good"] > 0).astype(int) + (X["good"] > 1)
    model = XFMRanker(epochs=5).fit(X, y, groups=groups)
    gains, scores = (2.0**y - 1).to_numpy().reshape(-1, 12), model.predict(X).reshape(-1, 12)
    expected = ndcg_score(gains[gains.any(1)], scores[gains.any(1)], k=10)
    assert model.score(X, y, groups) == pytest.approx(expected) and expected > 0.975
    with pytest.raises(ValueError, match="group"):
        clone(model).fit(X, y)


def test_the_api_takes_frames_dicts_and_records(ads, tmp_path):
    known, fresh = ads[:2500], ads[2500:]
    drafted = api.init(known, label="click", workdir=tmp_path / "work")
    config = drafted.model_dump(exclude_defaults=True) | {"train": {"epochs": 1}}
    api.run(config)
    ids = ["user", "site", "device", "ad"]
    linear = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(known[ids], known["click"])
    reference = roc_auc_score(fresh["click"], linear.decision_function(fresh[ids]))
    assert roc_auc_score(fresh["click"], api.predict(config, fresh)["score"]) > reference
    expected = api.predict(config, ads[:3])["score"]
    np.testing.assert_allclose(api.predict(config, ads[:3].to_dict("records"))["score"], expected)
    np.testing.assert_allclose(api.predict(config, ads[:3].to_dict("list"))["score"], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda config: api.run(3), "a config is a YAML file.*not 3"),
        (lambda config: api.run(config, colour="red"), "run: .*unexpected keyword.*'colour'"),
        (lambda config: api.predict(config, "rows.csv"), "rows cannot be 'rows.csv'.*DataFrame"),
        (lambda config: api.predict(config, [1, 2]), r"rows cannot be \[1, 2\].*list of dicts"),
        (lambda config: api.tune(config, 0), "trials cannot be 0.*greater than 0"),
        (lambda config: api.prune(config, "all"), "keep cannot be 'all'.*integer"),
        (lambda config: api.update(config, None), "data cannot be None"),
        (lambda config: api.load_config(["a.yaml"]), r"a config is a YAML file.*not \['a.yaml'\]"),
    ],
    ids=range(8),
)
def test_a_wrong_argument_is_named(call, message, ads, tmp_path):
    config = make_config(tmp_path, ads[:9])
    with pytest.raises(UserError, match=message):
        call(config)


def test_partial_fit_matches_fit_on_all_rows_and_survives_pickling():
    *days, fresh = (day_log(day, rows) for day, rows in enumerate([600, 600, 600, 5000]))
    X, y = (
        [log[["site", "ad"]].astype(str) for log in (*days, fresh)],
        [log["click"] for log in (*days, fresh)],
    )
    model = XFMClassifier(fields={"ad": "categorical"}).partial_fit(X[0], y[0], classes=[0, 1])
    first = log_loss(y[3], model.predict_proba(X[3]))
    for day in (1, 2):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[day], y[day])))
    scores = model.predict_proba(X[3])
    whole = clone(model).fit(pd.concat(X[:3]), pd.concat(y[:3]))
    assert log_loss(y[3], scores) < min(first, 1.01 * log_loss(y[3], whole.predict_proba(X[3])))
    assert {"only-0-41", "only-2-41"} <= set(model.vectors().loc["ad"].index)
    np.testing.assert_array_equal(model.partial_fit(X[1], y[1]).predict_proba(X[3]), scores)
    with pytest.raises(ValueError, match="sample_weight in every call"):
        model.partial_fit(X[3], y[3], sample_weight=np.ones(len(fresh)))
    shipped = pickle.loads(pickle.dumps(whole))  # it holds no training rows, and can still go on
    assert not shipped.model_.run_files
    assert shipped.partial_fit(X[3], y[3]).score(X[3], y[3]) > whole.score(X[3], y[3])
