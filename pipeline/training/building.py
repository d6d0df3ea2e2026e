"""Building a new model and its trainer from a config and records, with all defaults resolved."""

from dataclasses import replace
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

MAX_MEMORY_SHARE = 0.9  # for the embedding table; libraries and a window of rows need the rest
# The default `train.epochs` visits about this many rows, since a small log needs more epochs.
ROW_BUDGET, EPOCHS_RANGE = 20_000_000, (20, 100)
# The default `train.patience` is sqrt(PATIENCE_ROWS / rows), since a small log's epochs are short
# and its validation is noisy.
PATIENCE_ROWS, PATIENCE_RANGE = 2_000_000, (2, 15)


def build_trainer(
    config: Config, records: Records, parent: Trained | None = None, cluster: Cluster = ONE_WORKER
) -> Trainer:
    """Build a trainer for a new model. Raises UserError for unusable labels or lack of memory."""
    if cluster.size > 1 and not config.trainer.distributed:
        raise UserError(
            f"{config.optimizer_name} does not support distributed training. Run it on one worker"
        )
    config = with_dim(config, records, parent)
    model = _new_model(config, records, parent, cluster)
    trainer: Trainer = config.trainer(
        State(model), _with_defaults(config, model, records), records, cluster
    )
    return trainer


def with_dim(config: Config, records: Records, parent: Trained | None = None) -> Config:
    """Resolve `model.dim`: the config's value, else the parent's, else the trainer's default."""
    if config.model.dim:
        return config
    derived = config.trainer.default_dim(
        config.model.entry.dim, records.schema, records.rows("train")
    )
    return changed(config, {"model.dim": parent.summary.architecture.dim if parent else derived})


def table_bytes(config: Config, records: Records, stage: str, workers: int = 1) -> int:
    """Print, and return, the memory of the embedding table and its training state."""
    schema = records.schema
    head = Architecture.of(config, schema).build_head(schema)
    floats = config.trainer.floats_per_id(config, (head.linear_width, head.factor_width), workers)
    needed = int(4 * floats * schema.table_rows)
    say(stage, f"{schema.table_rows:,} embedding rows take {size(needed)} in training")
    return needed


def _new_model(config: Config, records: Records, parent: Trained | None, cluster: Cluster) -> Model:
    """Build a model that predicts the mean label, and measure the rows for its defaults."""
    labels, schema = records.report["splits"]["train"], records.schema
    scale, offset = config.objective.start(labels, config)
    config.task.check_records(records)
    needed, memory = table_bytes(config, records, "train", cluster.size), memory_limit()
    if needed > MAX_MEMORY_SHARE * memory:
        raise UserError(
            f"the table needs {size(needed)}, and this machine has {size(memory)}. Lower "
            "model.dim, or set a lower `max_ids` or `buckets` on the largest fields"
        )
    architecture = Architecture.of(config, schema)
    model = Model(architecture, schema, architecture.build_head(schema, config.train.seed))
    model.label_range = (labels["label_min"], labels["label_max"])
    model.recalibrate(scale, offset)
    if config.data.item:
        continues = config.train.continue_from or records.retrains
        older = parent.model.feedback if parent and continues else None
        if older and records.retrains:  # they have every pair, each in its own split
            older = replace(older, pairs=older.pairs[:0], splits=older.splits[:0])
        if older and older.records == records.id:  # these rows bring their own pairs
            older = older.before("validation")
        if parent and older and parent.schema.encodes_like(schema):
            older = older.renumbered(parent.schema.ids_in(schema))
        model.feedback = Feedback.of(records, config, older)
    rows = records.read(records.blocks("train")[:1])
    values = rows.get("values", np.ones(rows["ids"].shape))
    model.row_width = max(model.row_width, float(np.square(values).sum(axis=1).mean()))
    _, id_indices = np.unique(rows["ids"].ravel(), return_inverse=True)
    mean_row = np.bincount(id_indices, values.ravel()) / len(values)
    model.overlap = float(np.square(mean_row).sum())
    return model


def _with_defaults(config: Config, model: Model, records: Records) -> Config:
    """Fill in every unset key that training reads."""
    layer, rows = model.head.interaction, records.rows("train")
    defaults: dict[str, Any] = {
        "train.epochs": int(np.clip(ROW_BUDGET / rows, *EPOCHS_RANGE)),
        "train.patience": int(np.clip((PATIENCE_ROWS / rows) ** 0.5, *PATIENCE_RANGE)),
        "train.monitor": config.objective.own_metric,
        "train.sampler.kind": config.objective.default_sampler,
        "train.threads": 1,
        "train.learned_penalties": [],
    } | dict.fromkeys(["train.average", "train.table_l2", "train.linear_l2"], 0.0)
    defaults |= config.trainer.defaults(config, model, rows)
    unset = {k: v for k, v in defaults.items() if reduce(getattr, k.split("."), config) is None}
    options = {key: layer.get_config()[key] for key in config.model.entry.options} if layer else {}
    return changed(config, unset | {"model.options": options | config.model.options})
