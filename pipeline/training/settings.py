"""What a config's unset rates, penalties and sizes come to on given records."""

from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.features.records import Records
from pipeline.model import Model

MIN_STEPS = 256  # in an epoch, which sets the batch size of a small data set
MIN_BATCH = 32
LIST_BATCH = 256
SUMMED_BATCH = 2048
SKETCH_RATE = {"logistic": 0.5, "squared": 0.1}


def settled(config: Config, model: Model, records: Records) -> Config:
    """`config` with a value for every key that training reads. Values that it has are kept."""
    entry, train, rows = config.model.entry, config.train, records.rows("train")
    layer = model.head.interaction
    options = {key: layer.get_config()[key] for key in entry.options} if layer else {}
    defaults: dict[str, Any] = {"model.dim": entry.dim, "train.monitor": train.own_metric}
    if train.optimizer == "sketched_ftrl":
        defaults["train.learning_rate"] = SKETCH_RATE[train.objective]
    if not train.uses_solver:
        defaults |= _descent(config, model, rows)
    if config.data.implicit and train.objective != "softmax":
        defaults["train.sampler.kind"] = "dynamic" if train.objective == "lambda" else "uniform"
    unset = {key: value for key, value in defaults.items() if _value(config, key) is None}
    plain = {key: list(own) if isinstance(own, tuple) else own for key, own in options.items()}
    return changed(config, unset | {"model.options": plain | config.model.options})


def _descent(config: Config, model: Model, rows: int) -> dict[str, Any]:
    """All of a row's fields move its score at once, so more fields need smaller steps. L2 is paid
    on every occurrence, so more rows need less of it. A small log also needs its rare features
    shrunk, unless they were learned before.
    """
    entry, train, fields = config.model.entry, config.train, model.head.field_count
    batch_size = train.batch_size or _batch_size(config, model, rows)
    common = {
        "model.init_scale": entry.init_scale,
        "train.batch_size": batch_size,
        "train.dense_learning_rate": entry.dense_learning_rate,
    }
    if train.optimizer == "ftrl":
        # FTRL has no warm-up, so its beta has to damp the first steps of a whole batch.
        beta = max(batch_size * fields / 1500, 1.0)
        return common | {"train.ftrl.weights.beta": beta**0.5, "train.ftrl.factors.beta": beta}
    afresh = not (train.continue_from or train.init_from)
    shrinks = afresh and train.optimizer == "adagrad" and not train.ranks
    small_log_l2 = entry.small_log_table_l2 if shrinks else 0
    return common | {
        "train.table_l2": float(np.interp(rows, [100_000, 200_000], [small_log_l2, 0])),
        "train.learning_rate": min(0.3 / fields**0.5, 0.1)
        / (30 if train.optimizer == "adam" else 1),
        "train.l2": min(2 / rows**0.5, 0.02),
    }


def _batch_size(config: Config, model: Model, rows: int) -> int:
    if config.train.ranks:
        return LIST_BATCH
    wanted = 2 ** int(np.log2(max(rows / MIN_STEPS, MIN_BATCH)))
    summed = model.head.needs_only_sums and not config.train.robust
    return int(min(wanted, SUMMED_BATCH if summed else model.batch_limit))


def _value(section: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        section = getattr(section, name)
    return section
