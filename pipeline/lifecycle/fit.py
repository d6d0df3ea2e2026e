"""Fit: train the plan's model, resuming from a checkpoint. A finished training is skipped."""

from functools import partial

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.config.settings import data_settings, file_patterns, model_settings
from pipeline.errors import AlreadyLearned, UserError
from pipeline.evaluation.tensorboard import log_epoch
from pipeline.features.records import Records
from pipeline.lifecycle.plan import Plan
from pipeline.model.checkpoints import Trained
from pipeline.runs.ledger import Entry
from pipeline.runtime.console import say
from pipeline.training import fitting
from pipeline.training.building import build_trainer
from pipeline.training.trainers.base import HeldOut, Trainer


def fit(plan: Plan) -> None:
    entry, folder = plan.entry, plan.run.folder
    if plan.cluster.all_gather(folder.is_trained(entry.id))[0]:
        say("train", "up to date")
        return
    if entry.parent and not plan.parent:
        raise UserError(
            f"{folder.training(entry.id)}, the served update's checkpoint, is gone. Restore it, "
            "or use `xfm run --restart` to train anew without the updates"
        )
    parent = starting_model(plan)
    trainer = plan.trainer = trainer_for(plan, parent)
    entry.used, entry.metrics = trainer.config.model_dump(), None
    if plan.cluster.is_chief:
        plan.run.save(entry)
    on_epoch = partial(log_epoch, folder.tensorboard(entry.id))
    plan.trained = fitting.fit(
        trainer, folder.training(entry.id), on_epoch, parent, _backlog(plan), _refits(plan)
    )


def starting_model(plan: Plan) -> Trained | None:
    """Return the parent's latest checkpoint that has not learned this plan's held-out rows."""
    parent, records = plan.parent, plan.needed_records()
    for split in records.held_out:
        if parent and not (parent := parent.before(records, split)):
            raise AlreadyLearned(
                f"the model to start from has learned these {split} rows, so they cannot be held "
                "out. Train it with `train.learn_validation: false`, or give other rows"
            )
    return parent


def trainer_for(plan: Plan, parent: Trained | None) -> Trainer:
    return build_trainer(_training_config(plan), plan.needed_records(), parent, plan.cluster)


def _training_config(plan: Plan) -> Config:
    config, entry = plan.config, plan.entry
    if entry.used:  # resume with the recorded settings, even if the defaults have changed
        model, train = model_settings(entry.used)
        starts = config.train.model_dump(include={"init_from", "continue_from"})
        return changed(config, {"model": model, "train": train | starts})
    if plan.is_update and not plan.needed_records().rows("validation"):
        # No early stopping is possible: one epoch, unless `train.epochs` differs from the first's.
        first = plan.run.lineage(entry)[0].asked.get("train", {}).get("epochs")
        return changed(config, {"train.epochs": 1}) if config.train.epochs == first else config
    return config


def _refits(plan: Plan) -> list[list[str]]:
    """Return the refits in order, each as the held-out splits that it learns."""
    config, splits = plan.config, _held_out_of_log(plan.entry, plan.needed_records())
    if plan.is_update:
        return [splits] if splits else []
    if not (config.train.learn_validation and config.trainer.can_continue):
        return []
    # A model that is calibrated on the validation rows has to stay as it was then.
    wanted = {"validation": config.trains_calibrated, "test": config.task.refits_on_test}
    return [[split] for split in splits if wanted[split]]


def _backlog(plan: Plan) -> HeldOut | None:
    """The held-out rows of an update's parent that it has not learned."""
    parent = plan.parent
    if not (plan.entry.parent and parent and (records := parent.records)):
        return None
    base = plan.run.entry(plan.entry.parent)
    splits = [s for s in _held_out_of_log(base, records) if not parent.has_learned(records, s)]
    alike = data_settings(base.asked)[0] == data_settings(plan.entry.asked)[0]
    return HeldOut(records, splits) if splits and alike else None


def _held_out_of_log(entry: Entry, records: Records) -> list[str]:
    """Return the held-out splits that were cut from `data.train`, not given as separate files."""
    return [split for split in records.held_out if not file_patterns(entry.asked)[split]]
