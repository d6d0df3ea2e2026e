"""The state in which training starts: new, from a trained FM, or from yesterday's model."""

import os
from pathlib import Path

import numpy as np

from fm_layers import Head, Interaction
from pipeline import checkpoints
from pipeline.checkpoints import Trained
from pipeline.config import Config
from pipeline.console import say, size
from pipeline.errors import UserError
from pipeline.evaluation.metrics import MAX_GRADE
from pipeline.features.records import Records
from pipeline.features.schema import Schema
from pipeline.model import Architecture, Model, build_head
from pipeline.training.learner import GradientLearner
from pipeline.training.updates import floats_per_row


def new_model(config: Config, records: Records) -> Model:
    """A model that predicts the mean label, if the labels suit it and it fits in memory."""
    labels, objective = records.report["splits"]["train"], config.train.objective
    one_class = labels["label_min"] == labels["label_max"]
    if not config.data.implicit and (
        one_class or (objective == "logistic" and labels["positive_share"] in (0, 1))
    ):
        raise UserError(
            f"every training row has the same {config.data.label!r}: there is nothing to learn. "
            "For a log of positives alone, see data.implicit"
        )
    if objective == "lambda" and labels["label_max"] > MAX_GRADE:
        raise UserError(
            f"objective lambda takes relevance grades up to {MAX_GRADE}, "
            f"but a label is {labels['label_max']:g}"
        )
    architecture, schema = Architecture.of(config), records.schema
    head = build_head(architecture, schema, config.train.seed)
    needed, memory = 4 * schema.table_rows * floats_per_row(config, head), memory_limit()
    say("train", describe_memory(config, schema, head))
    if needed > 0.9 * memory:
        raise UserError(
            f"the table needs {size(needed)}, and this machine has {size(memory)}. Lower "
            "model.dim, or give the largest fields fewer buckets or a min_count"
        )
    model = Model(architecture, schema, head)
    model.label_range = (labels["label_min"], labels["label_max"])
    if objective == "logistic":
        odds = labels["positive_share"] / (1 - labels["positive_share"])
        model.recalibrate(1, np.log(odds * config.data.keep_negatives))
    elif objective == "squared":
        model.recalibrate(labels["label_deviation"] or 1, labels["label_mean"])
    return model


def describe_memory(config: Config, schema: Schema, head: Head | None = None) -> str:
    floats = floats_per_row(config, head or build_head(Architecture.of(config), schema))
    return (
        f"{schema.table_rows:,} table rows take {size(4 * floats * schema.table_rows)} in training"
    )


def memory_limit() -> int:
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return min(machine, int(limit)) if limit.isdigit() else machine


def inherit(learner: GradientLearner, parent: Trained) -> None:
    """Take over the state of the model that the config names."""
    train = learner.config.train
    source = train.continue_from or train.init_from
    if parent.schema != learner.model.schema:
        raise UserError(f"{source} was trained with another schema than data.frozen_schema")
    (continue_from if train.continue_from else _start_from_fm)(learner, parent)
    say("train", f"starting from the model in {source}")


def continue_from(learner: GradientLearner, parent: Trained) -> None:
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
    optimizer_state = (
        {name: array for name, array in state.items() if not name.startswith("waiting_")}
        for state in (learner.row_state, learner.other_state)
    )
    checkpoints.restore(parent.checkpoint, model, *optimizer_state)
    model.label_range = (min(today[0], model.label_range[0]), max(today[1], model.label_range[1]))


def _start_from_fm(learner: GradientLearner, parent: Trained) -> None:
    model, theirs, ours = learner.model, parent.architecture, learner.model.architecture
    if (theirs.layer, theirs.tower, theirs.dim, theirs.objective) != (
        "fm_layers:FM",
        None,
        ours.dim,
        ours.objective,
    ) or not model.head.factor_width:
        raise UserError(
            f"train.init_from needs a plain FM with dim {ours.dim} and the {ours.objective} "
            f"objective, and {learner.config.train.init_from} is not one, or this model has no "
            "factors"
        )
    fm, interaction = parent.model, model.head.interaction
    rows = np.flatnonzero(fm.live)
    factors = fm.factors[rows]
    model.factors[rows] = (
        interaction.from_fm(factors) if isinstance(interaction, Interaction) else factors
    )
    if ours.linear == theirs.linear:
        model.weights[rows] = fm.weights[rows]
    model.live[rows] = True
    for name in ("bias", "calibration"):
        model.view(getattr(model.head, name))[:] = fm.view(getattr(fm.head, name))
    learner.updater.adopt(rows)
