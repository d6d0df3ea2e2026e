"""Starting from a trained model: all of its state, or only the vectors of an FM."""

import numpy as np

from fm_layers import Interaction
from pipeline.errors import UserError
from pipeline.model import checkpoints
from pipeline.model.checkpoints import Trained
from pipeline.runtime.console import say
from pipeline.training.trainers.base import Trainer
from pipeline.training.trainers.sgd import SGD


def warm_start(trainer: Trainer, parent: Trained) -> None:
    """From the model that `train.continue_from` or `train.init_from` names."""
    train = trainer.config.train
    source = train.continue_from or train.init_from
    if not parent.schema.encodes_like(trainer.model.schema):
        raise UserError(f"{source} was trained with another schema than data.frozen_schema")
    (continue_from if train.continue_from else _start_from_fm)(trainer, parent)
    trainer.model.learned = parent.learned
    say("train", f"starting from the model in {source}")


def continue_from(trainer: Trainer, parent: Trained) -> None:
    model = trainer.model
    differences = [
        f"{key} was {stored}, and is now {getattr(model.architecture, key)}"
        for key, stored in parent.summary.architecture
        if stored != getattr(model.architecture, key)
    ]
    if differences:
        raise UserError(
            f"cannot continue {trainer.config.train.continue_from}: " + "; ".join(differences)
        )
    today, renumbering = model.label_range, parent.schema.ids_in(model.schema, drop=True)
    checkpoints.restore(parent.checkpoint, trainer.state, renumbering)
    trainer.on_continue()
    model.label_range = (min(today[0], model.label_range[0]), max(today[1], model.label_range[1]))


def _start_from_fm(trainer: Trainer, parent: Trained) -> None:
    assert isinstance(trainer, SGD)
    model, theirs, ours = trainer.model, parent.summary.architecture, trainer.model.architecture
    is_fm = theirs.layer == "fm_layers:FM" and not theirs.tower
    alike = (theirs.dim, theirs.objective) == (ours.dim, ours.objective)
    if not (is_fm and alike and model.head.factor_width):
        raise UserError(
            f"train.init_from needs a plain FM with dim {ours.dim} and the {ours.objective} "
            f"objective, and {trainer.config.train.init_from} is not one, or this model has no "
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
    trainer.updater.adopt(ids)
