"""From a config and records to a new model and its trainer, with every setting resolved."""

from functools import reduce
from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.errors import UserError
from pipeline.features.feedback import Feedback
from pipeline.features.records import Records
from pipeline.model.architecture import Architecture
from pipeline.model.checkpoints import State, Trained
from pipeline.model.model import Model
from pipeline.runtime.cluster import ONE_WORKER, Cluster
from pipeline.runtime.console import say, size
from pipeline.runtime.process import memory_limit
from pipeline.training.trainers.base import Trainer

MAX_MEMORY_SHARE = 0.9  # for the table; the libraries and a window of rows need the rest


def build_trainer(
    config: Config, records: Records, parent: Trained | None = None, cluster: Cluster = ONE_WORKER
) -> Trainer:
    """Its model predicts the mean label. Raises UserError if the labels or memory do not allow."""
    if cluster.size > 1 and not config.trainer.distributed:
        raise UserError(f"{config.optimizer_name} is sequential, and cannot use several workers")
    config = with_dim(config, records, parent)
    model = _new_model(config, records, parent, cluster)
    trainer: Trainer = config.trainer(
        State(model), _with_defaults(config, model, records), records, cluster
    )
    return trainer


def with_dim(config: Config, records: Records, parent: Trained | None = None) -> Config:
    """The only place where `model.dim` is derived. A model that starts from another has its dim."""
    if config.model.dim:
        return config
    derived = config.trainer.default_dim(
        config.model.entry.dim, records.schema, records.rows("train")
    )
    return changed(config, {"model.dim": parent.summary.architecture.dim if parent else derived})


def table_bytes(config: Config, records: Records, stage: str, workers: int = 1) -> int:
    """Print, and return, the memory of the table and of all that training keeps for each id."""
    schema = records.schema
    head = Architecture.of(config, schema).build_head(schema)
    floats = config.trainer.floats_per_id(config, (head.linear_width, head.factor_width), workers)
    needed = int(4 * floats * schema.table_rows)
    say(stage, f"{schema.table_rows:,} table rows take {size(needed)} in training")
    return needed


def _new_model(config: Config, records: Records, parent: Trained | None, cluster: Cluster) -> Model:
    labels, schema = records.report["splits"]["train"], records.schema
    scale, offset = config.objective.start(labels, config)
    config.task.check_records(records)
    needed, memory = table_bytes(config, records, "train", cluster.size), memory_limit()
    if needed > MAX_MEMORY_SHARE * memory:
        raise UserError(
            f"the table needs {size(needed)}, and this machine has {size(memory)}. Lower "
            "model.dim, or give the largest fields a max_ids, or fewer buckets"
        )
    architecture = Architecture.of(config, schema)
    model = Model(architecture, schema, architecture.build_head(schema, config.train.seed))
    model.label_range = (labels["label_min"], labels["label_max"])
    model.recalibrate(scale, offset)
    if config.data.item:
        older = parent.model.feedback if parent and config.train.continue_from else None
        if older and older.records == records.id:  # these rows bring their own pairs
            older = older.before("validation")
        if parent and older and parent.schema.encodes_like(schema):
            older = older.renumbered(parent.schema.ids_in(schema))
        model.feedback = Feedback.of(records, config, older)
    rows = records.read(records.blocks("train")[:1])
    values = rows.get("values", np.ones(rows["ids"].shape))
    model.row_width = max(model.row_width, float(np.square(values).sum(axis=1).mean()))
    sums = np.bincount(np.unique(rows["ids"].ravel(), return_inverse=True)[1], values.ravel())
    model.overlap = float(np.square(sums / len(values)).sum())
    return model


def _with_defaults(config: Config, model: Model, records: Records) -> Config:
    """With a value for every key that training reads. Values that it has are kept."""
    layer, rows = model.head.interaction, records.rows("train")
    defaults: dict[str, Any] = {
        "train.epochs": int(np.clip(20_000_000 / rows, 20, 100)),
        # An epoch of a small log is short, and its validation noisy.
        "train.patience": int(np.clip((2_000_000 / rows) ** 0.5, 2, 15)),
        "train.monitor": config.objective.own_metric,
        "train.sampler.kind": config.objective.default_sampler,
        "train.threads": 1,
        "train.learned_penalties": [],
    } | dict.fromkeys(["train.average", "train.table_l2", "train.linear_l2"], 0.0)
    defaults |= config.trainer.defaults(config, model, rows)
    unset = {k: v for k, v in defaults.items() if reduce(getattr, k.split("."), config) is None}
    options = {key: layer.get_config()[key] for key in config.model.entry.options} if layer else {}
    return changed(config, unset | {"model.options": options | config.model.options})
