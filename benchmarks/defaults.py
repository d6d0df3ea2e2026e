"""Default settings on seven public data sets: test log loss, or RMSE for ratings and wines."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.data_sets import NAMES, DataSet, load
from benchmarks.harness import Lines, main, run
from pipeline import api
from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.config.registry import INTERACTIONS
from pipeline.lifecycle.plan import planning

HERE = Path(__file__).parent
SEEDS = range(int(os.environ.get("XFM_SEEDS", 3)))
CHOSEN = os.environ.get("XFM_SETS", " ".join(NAMES)).split()


def _seeded(data: DataSet, seed: int, **changes: Any) -> Config:
    config = data.config(train__seed=seed, data__split__seed=seed, **changes)
    shutil.rmtree(f"{config.workdir}/{config.name}", ignore_errors=True)
    return config


def _served(data: DataSet, config: Config) -> float:
    """From the export's scores, by scikit-learn."""
    api.run(config)
    loss = log_loss if data.binary else root_mean_squared_error
    return float(loss(data.test["y"], api.predict(config, data.test)["score"]))


def _trained(config: Config) -> float:
    """The same without an export, which saves time."""
    api.preprocess(config)
    api.train(config)
    with planning(config, build=False) as planner:
        plan = planner.plan()
        predictions = config.task.predict(plan.trained.model, plan.needed_records(), "test")
    return float(config.task.own_metric(predictions))


def ours() -> Lines:
    """the linear model and FM, as means over the seeds"""
    for data in map(load, CHOSEN):
        linear = [_trained(_seeded(data, seed, model__interaction="none")) for seed in SEEDS]
        fm = [_served(data, _seeded(data, seed)) for seed in SEEDS]
        yield {"data": data.name, "linear": np.mean(linear), "FM": np.mean(fm)}


def peers() -> Lines:
    """myFM, LightGBM and CatBoost on the same files, with one seed"""
    python = HERE.parent / ".venv-trees/bin/python"
    for data in map(load, CHOSEN):
        files = data.config().data
        given = *files.train, *(files.test or ()), 0, *data.numeric
        output = run(python, HERE / "peers/untuned.py", *given).output
        yield {"data": data.name} | json.loads(output.splitlines()[-1])


def interactions() -> Lines:
    """every interaction, and DeepFM"""
    models: dict[str, Any] = {name: {"interaction": name} for name in INTERACTIONS}
    models["deepfm"] = {"deep": {}}
    for data in map(load, CHOSEN):
        yield {"data": data.name} | {
            name: np.mean([_trained(_seeded(data, seed, model=model)) for seed in SEEDS])
            for name, model in models.items()
        }


def tuned() -> Lines:
    """the best config of `xfm tune --trials 30`"""
    for data in map(load, CHOSEN):
        best = (api.tune(changed(_seeded(data, s), {"name": f"seed{s}"}), 30) for s in SEEDS)
        yield {"data": data.name, "tuned": np.mean([_trained(config) for config in best])}


if __name__ == "__main__":
    main(ours, peers, interactions, tuned)
