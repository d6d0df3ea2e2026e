"""The state in which training starts: new, from a trained FM, or from yesterday's model."""

import numpy as np

from fm_layers import Head, Interaction
from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.feedback import Feedback
from pipeline.features.records import Records
from pipeline.features.schema import Schema
from pipeline.model import checkpoints
from pipeline.model.architecture import Architecture
from pipeline.model.checkpoints import Trained
from pipeline.model.model import Model
from pipeline.runtime.console import say, size
from pipeline.runtime.process import memory_limit
from pipeline.runtime.threads import THREADS
from pipeline.training.descent import GradientLearner
from pipeline.training.learner import Learner

PRIOR_FLOATS = 6  # for each id, beside one for each thread


def new_model(config: Config, records: Records, parent: Trained | None = None) -> Model:
    """A model that predicts the mean label, if the labels suit it and it fits in memory."""
    labels, schema = records.report["splits"]["train"], records.schema
    scale, offset = config.objective.start(labels, config)
    config.objective.check_records(records, config)
    architecture = Architecture.of(config, schema, records.rows("train"))
    head = architecture.build_head(schema, config.train.seed)
    needed, memory = announce_memory(config, schema, head, "train"), memory_limit()
    if needed > 0.9 * memory:
        raise UserError(
            f"the table needs {size(needed)}, and this machine has {size(memory)}. Lower "
            "model.dim, or give the largest fields a max_ids, or fewer buckets"
        )
    model = Model(architecture, schema, head)
    model.label_range = (labels["label_min"], labels["label_max"])
    model.recalibrate(scale, offset)
    if config.data.item:
        older = parent.model.feedback if parent and config.train.continue_from else None
        if parent and older and parent.schema.encodes_like(schema):
            older = older.renumbered(parent.schema.ids_in(schema))
        model.feedback = Feedback.of(records, config, older)
    rows = records.read(records.blocks("train")[:1])
    values = rows.get("values", np.ones(rows["ids"].shape))
    model.row_width = max(model.row_width, float(np.square(values).sum(axis=1).mean()))
    sums = np.bincount(np.unique(rows["ids"].ravel(), return_inverse=True)[1], values.ravel())
    model.overlap = float(np.square(sums / len(values)).sum())
    return model


def announce_memory(config: Config, schema: Schema, head: Head, stage: str) -> int:
    """Say, and return, the bytes of the table and its optimizer's state."""
    train, widths = config.train, (head.linear_width, head.factor_width)
    by_default = config.optimizer.learns_penalties and train.l2 is None and not train.ranks
    copies = 2 if (by_default if train.average is None else train.average) else 1
    floats = (
        PRIOR_FLOATS
        + (train.threads or THREADS)
        + sum(copies * width + config.optimizer.state_width(width) for width in widths)
    )
    needed = 4 * floats * schema.table_rows
    say(stage, f"{schema.table_rows:,} table rows take {size(needed)} in training")
    return needed


def inherit(learner: Learner, parent: Trained) -> None:
    """Take over the state of the model that the config names."""
    train = learner.config.train
    source = train.continue_from or train.init_from
    if not parent.schema.encodes_like(learner.model.schema):
        raise UserError(f"{source} was trained with another schema than data.frozen_schema")
    (continue_from if train.continue_from else _start_from_fm)(learner, parent)
    say("train", f"starting from the model in {source}")


def continue_from(learner: Learner, parent: Trained) -> None:
    model = learner.model
    differences = [
        f"{key} was {stored}, and is now {getattr(model.architecture, key)}"
        for key, stored in parent.architecture
        if stored != getattr(model.architecture, key)
    ]
    if differences:
        raise UserError(
            f"cannot continue {learner.config.train.continue_from}: " + "; ".join(differences)
        )
    today = model.label_range
    renumbering = parent.schema.ids_in(model.schema, drop=True)
    checkpoints.restore(parent.checkpoint, model, learner.state, ("waiting_",), renumbering)
    learner.next_day()
    model.label_range = (min(today[0], model.label_range[0]), max(today[1], model.label_range[1]))


def _start_from_fm(learner: Learner, parent: Trained) -> None:
    assert isinstance(learner, GradientLearner)
    model, theirs, ours = learner.model, parent.architecture, learner.model.architecture
    is_fm = theirs.layer == "fm_layers:FM" and not theirs.tower
    alike = (theirs.dim, theirs.objective) == (ours.dim, ours.objective)
    if not (is_fm and alike and model.head.factor_width):
        raise UserError(
            f"train.init_from needs a plain FM with dim {ours.dim} and the {ours.objective} "
            f"objective, and {learner.config.train.init_from} is not one, or this model has no "
            "factors"
        )
    fm, interaction = parent.model, model.head.interaction
    renumbering = fm.schema.ids_in(model.schema, drop=True)
    kept = np.flatnonzero(fm.table.live & (renumbering >= 0))
    ids, (weights, factors) = renumbering[kept], fm.table.values_of(kept)
    factors = interaction.from_fm(factors) if isinstance(interaction, Interaction) else factors
    model.table.assign(ids, weights if ours.linear == theirs.linear else 0, factors)
    for name in ("bias", "calibration"):
        model.view(getattr(model.head, name))[:] = fm.view(getattr(fm.head, name))
    learner.updater.adopt(ids)
