"""Fit: train the plan's model, resuming from a checkpoint. A finished training is skipped."""

from functools import partial

from pipeline.config import Config
from pipeline.config.loading import changed, to_yaml
from pipeline.config.settings import data_settings, file_patterns, model_settings
from pipeline.errors import AlreadyLearned, UserError
from pipeline.evaluation.tensorboard import log_epoch
from pipeline.features.records import SPLITS, Records
from pipeline.lifecycle.plan import Plan
from pipeline.lifecycle.replay import training_rows
from pipeline.model.checkpoints import Trained
from pipeline.runs.ledger import Entry
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.training import fitting
from pipeline.training.building import build_trainer
from pipeline.training.trainers.base import HeldOut, Trainer
from pipeline.training.trainers.sgd import REPLAY_EPOCHS
from pipeline.training.warm_start import check_architecture

CONTINUED_EPOCHS = REPLAY_EPOCHS + 1  # the last is over the new rows alone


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
    used = changed(trainer.config, {"train.continue_from": plan.config.train.continue_from})
    entry.used, entry.metrics = used.model_dump(), None
    if plan.cluster.is_chief:
        plan.run.save(entry)
        files.write_bytes(f"{folder.training(entry.id)}/config.yaml", to_yaml(used).encode())
    _announce_replay(plan, trainer.records)
    on_epoch = partial(log_epoch, folder.tensorboard(entry.id))
    refits = _refits(plan, trainer.records)
    start, backlog = (None, None) if trainer.records.retrains else (parent, _backlog(plan))
    plan.trained = fitting.fit(trainer, folder.training(entry.id), on_epoch, start, backlog, refits)
    plan.trained.records = plan.records  # metrics are those of the new rows alone


def _announce_replay(plan: Plan, rows: Records) -> None:
    earlier = sum(rows.rows(split) - plan.needed_records().rows(split) for split in SPLITS)
    if rows.retrains:
        say("train", f"the log is small: retraining on the new rows and {earlier:,} earlier ones")
    elif earlier:
        say("train", f"replaying {earlier:,} earlier rows with the new ones")
    if half_life := plan.entry.half_life:
        say("train", f"the data drifts, so a row's weight halves every {half_life:,} rows")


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
    rows = training_rows(plan)
    config = _training_config(plan, rows)
    if not rows.retrains:
        return build_trainer(config, rows, parent, plan.cluster)
    assert parent
    anew = changed(config, {"train.continue_from": None})
    trainer = build_trainer(anew, rows, parent, plan.cluster)
    check_architecture(trainer.model, parent, str(config.train.continue_from))
    trainer.model.learned = parent.learned
    # Validation can stall for a while in the first epochs. The parent shows what lies past that.
    trainer.min_epochs = parent.progress.best + 1
    return trainer


def _training_config(plan: Plan, rows: Records) -> Config:
    config, entry = plan.config, plan.entry
    if entry.used:  # resume with the recorded settings, even if the defaults have changed
        model, train = model_settings(entry.used)
        starts = config.train.model_dump(include={"init_from", "continue_from"})
        return changed(config, {"model": model, "train": train | starts})
    if not plan.is_update or rows.retrains:
        return config
    # A `train.epochs` that the first training had too was meant for a new model.
    if config.train.epochs != plan.run.lineage(entry)[0].asked.get("train", {}).get("epochs"):
        return config
    most = CONTINUED_EPOCHS if rows.rows("validation") or rows.intake.corrected else 1
    return changed(config, {"train.epochs": min(config.train.epochs or most, most)})


def _refits(plan: Plan, rows: Records) -> list[list[str]]:
    """Return the refits in order, each as the held-out splits that it learns."""
    config, splits = plan.config, _held_out_of_log(plan.entry, rows)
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
