"""Test metrics on real data, which the folder `XFM_DATA` holds (default: data)."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.harness import FOLDER, Lines, main, trained_of
from pipeline import api
from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.evaluation.held_out import held_out_scores
from pipeline.lifecycle.plan import prepared_records
from pipeline.model.checkpoints import Trained

CONFIGS = Path(__file__).parent.parent / "configs"
# AUC and log loss on the BARS leaderboard for Frappe_x1; "best" is its top entry, FinalMLP.
PUBLISHED = {
    "lr": (0.9356, 0.3076),
    "fm": (0.9671, 0.2065),
    "ffm": (0.9786, 0.1860),
    "fwfm": (0.9776, 0.2030),
    "fmfm": (0.9749, 0.2004),
    "afm": (0.9697, 0.2264),
    "nfm": (0.9804, 0.2058),
    "hofm": (None, None),
    "deepfm": (0.9842, 0.1482),
    "best": (0.9861, 0.1484),
}


def config_of(path: str, workdir: str | None = None, **changes: Any) -> Config:
    config = api.load_config(CONFIGS / f"{path}.yaml")
    changes["workdir"] = str(FOLDER / (workdir or Path(config.workdir).name))
    return changed(config, {key.replace("__", "."): value for key, value in changes.items()})


def tested(config: Config) -> dict[str, Any]:
    api.preprocess(config)
    api.train(config)
    model = trained_of(config).model
    return config.task.measure(config.task.predict(model, prepared_records(config), "test"))


def frappe() -> Lines:
    """configs/frappe beside the published figures"""
    for name, (auc, loss) in PUBLISHED.items():
        found = tested(config_of(f"frappe/{name}"))
        yield {
            "config": name,
            "auc": found["auc"],
            "published": auc,
            "logloss": found["logloss"],
            "published loss": loss,
        }


def frappe_rmse() -> Lines:
    """the squared objective at dim 128, for labels of -1 and +1: twice the error for 0 and 1"""
    for name, published in (("fm_squared", 0.3437), ("nfm_squared", 0.3127)):
        yield {
            "config": name,
            "rmse": 2 * tested(config_of(f"frappe/{name}"))["rmse"],
            "published": published,
        }


def mq2008() -> Lines:
    """test NDCG@10 in each of MQ2008's five folds"""
    folder = os.environ.get("XFM_DATA", "data")
    for name in ("pointwise", "pairwise", "lambda"):
        found = {}
        for fold in range(5):
            *train, validation, test = (
                f"{folder}/mq2008/S{(fold + part) % 5 + 1}.txt.gz" for part in range(5)
            )
            config = config_of(
                f"mq2008/{name}",
                f"mq2008-{fold}",
                data__train=train,
                data__validation=validation,
                data__test=test,
            )
            found[f"fold {fold + 1}"] = tested(config)["ndcg@10"]
        yield {"config": name, "mean": pd.Series(found).mean()} | found


def implicit() -> Lines:
    """Frappe's positives alone, ranked among all items"""
    for name in ("bpr", "static", "dynamic", "rank_aware", "softmax"):
        yield {"config": name} | tested(config := config_of(f"frappe/implicit/{name}"))
    scores = held_out_scores(
        Trained(trained_of(config).folder, prepared_records(config)), "test", config
    )
    assert scores
    yield {"config": "popularity"} | config.task.measure(scores.baseline)


if __name__ == "__main__":
    main(frappe, frappe_rmse, mq2008, implicit)
