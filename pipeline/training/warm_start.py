"""Warm start from a trained model: from all of its state, or from an FM's embeddings."""

import numpy as np

from fm_layers import Interaction
from pipeline.errors import UserError
from pipeline.model import checkpoints
from pipeline.model.checkpoints import Trained
from pipeline.model.model import Model
from pipeline.runtime.console import say
from pipeline.training.trainers.base import Trainer
from pipeline.training.trainers.sgd import SGD


def warm_start(trainer: Trainer, parent: Trained) -> None:
    """Start from the model that `train.continue_from` or `train.init_from` names."""
    train = trainer.config.train
    source = train.continue_from or train.init_from
    if not parent.schema.encodes_like(trainer.model.schema):
        raise UserError(f"{source} was trained with another schema than data.frozen_schema")
    if train.continue_from:
        continue_from(trainer, parent)
    else:
        _start_from_fm(trainer, parent)
    trainer.model.learned = parent.learned
    say("train", f"starting from the model in {source}")


def check_architecture(model: Model, parent: Trained, source: str) -> None:
    """Raise unless the model has the architecture of the parent, which is in `source`."""
    differences = [
        f"{key} was {stored}, and is now {getattr(model.architecture, key)}"
        for key, stored in parent.summary.architecture
        if stored != getattr(model.architecture, key)
    ]
    if differences:
        raise UserError(f"cannot continue {source}: " + "; ".join(differences))


def continue_from(trainer: Trainer, parent: Trained) -> None:
    """Restore the parent's weights and optimizer state, under this model's ids."""
    model = trainer.model
    check_architecture(model, parent, str(trainer.config.train.continue_from))
    new_low, new_high = model.label_range
    renumbering = parent.schema.ids_in(model.schema, drop=True)
    checkpoints.restore(parent.checkpoint, trainer.state, renumbering)
    trainer.on_continue()
    old_low, old_high = model.label_range
    model.label_range = (min(new_low, old_low), max(new_high, old_high))


def _start_from_fm(trainer: Trainer, parent: Trained) -> None:
    """Copy a plain FM's embeddings and bias into a model with any interaction."""
    assert isinstance(trainer, SGD)
    model = trainer.model
    source, target = parent.summary.architecture, model.architecture
    is_fm = source.layer == "fm_layers:FM" and not source.tower
    matches = (source.dim, source.objective) == (target.dim, target.objective)
    if not (is_fm and matches and model.head.factor_width):
        raise UserError(
            f"train.init_from needs a plain FM with dim {target.dim} and the {target.objective} "
            f"objective, and {trainer.config.train.init_from} is not one, or this model has no "
            "factors"
        )
    fm, interaction = parent.model, model.head.interaction
    renumbering = fm.schema.ids_in(model.schema, drop=True)
    kept = np.flatnonzero(fm.table.live & (renumbering >= 0))
    ids = renumbering[kept]
    weights, factors = fm.table.values_of(kept)
    factors = interaction.from_fm(factors) if isinstance(interaction, Interaction) else factors
    model.table.assign(ids, weights if target.linear == source.linear else 0, factors)
    for name in ("bias", "calibration"):
        model.view(getattr(model.head, name))[:] = fm.view(getattr(fm.head, name))
    trainer.updater.adopt(ids)
