"""What FTRL, sketches, bits, robustness and small tables cost, and what they give."""

from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import yaml
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.accuracy import CONFIGS, config_of, tested
from benchmarks.click_log import click_config
from benchmarks.harness import Lines, main, trained_of
from pipeline import api
from pipeline.features.records import concatenate
from pipeline.lifecycle.plan import prepared_records
from pipeline.serving.tables import ServedTables, as_served


def _system(name: str) -> dict[str, Any]:
    return dict(yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()), name=name)


def _megabytes(folder: str) -> float:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / 1e6


def ftrl() -> Lines:
    """one pass over 1,000,000 synthetic clicks"""
    for changes in ({"name": "adagrad", "train__epochs": 1}, _system("ftrl_fm")):
        found = api.run(config := click_config(1_000_000, **changes))
        extra = {key: found["train"].get(key) for key in ("progressive_logloss", "zero_row_share")}
        yield {
            "config": config.name,
            "logloss": found["test"]["logloss"],
            "export MB": _megabytes(api.export(config)),
        } | extra


def sketch() -> Lines:
    """one pass over the coupon data; the linear models have their best rate of five"""
    for name, changes in {
        "linear, AdaGrad": {
            "model__interaction": "none",
            "train__epochs": 1,
            "train__batch_size": 1,
        },
        "sketched_ftrl": _system("sketched_ftrl"),
    }.items():
        results = []
        for rate in (0.02, 0.05, 0.1, 0.2, 0.4) if name != "sketched_ftrl" else (None,):
            found = tested(config := config_of("coupon", **changes, train__learning_rate=rate))
            results.append((trained_of(config).progress.history[0]["loss"], found["auc"]))
        yield {"model": name, "progressive logloss": min(results)[0], "test auc": min(results)[1]}


def discrete() -> Lines:
    """Frappe at dim 64; bytes of factors for each feature"""
    for config in (config_of("frappe/fm_64"), config_of("frappe/discrete")):
        found, trained = tested(config), trained_of(config)
        stored = ServedTables(trained.model, "float32").factors.rows
        yield {
            "config": config.name,
            "auc": found["auc"],
            "logloss": found["logloss"],
            "bytes": stored.shape[1] * stored.dtype.size,
        }


def robust() -> Lines:
    """Frappe: test AUC and log loss when values are perturbed, and the time of an epoch"""
    for config in (config_of("frappe/fm"), config_of("frappe/robust")):
        tested(config)
        trained, random = trained_of(config), np.random.default_rng(0)
        rows = concatenate(list(prepared_records(config).stream("test")))
        noises = {
            "clean": np.ones(rows["ids"].shape),
            "x +-30%": random.uniform(0.7, 1.3, rows["ids"].shape),
            "10% dropped": random.random(rows["ids"].shape) > 0.1,
        }
        line = {
            "config": config.name,
            "epoch s": median(e["seconds"] for e in trained.progress.history),
        }
        for name, values in noises.items():
            scores = trained.model.link(
                trained.model.logits(rows | {"values": values.astype("f4")})
            ).numpy()
            auc, loss = roc_auc_score(rows["label"], scores), log_loss(rows["label"], scores)
            line[name] = f"{auc:.4f} / {loss:.4f}"
        yield line


def precision() -> Lines:
    """Frappe FM at dim 10"""
    tested(config := config_of("frappe/fm"))
    model, records = trained_of(config).model, prepared_records(config)
    parameters = 4 * api.load_model(config).count_params() / 1e6
    for name in ("float32", "float16", "int8"):
        found = config.task.measure(config.task.predict(as_served(model, name), records, "test"))
        stored = _megabytes(
            api.export(config_of("frappe/fm", export__precision=name)) + "/variables"
        )
        yield {
            "precision": name,
            "auc": f"{found['auc']:.5f}",
            "variables MB": stored,
            "to float32 parameters": stored / parameters,
        }


if __name__ == "__main__":
    main(ftrl, sketch, discrete, robust, precision)
