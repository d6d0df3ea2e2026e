"""Refit: train a model on held-out rows, after it has been scored on them."""

from typing import Any

from pipeline.evaluation.summaries import degradation, sample_rows
from pipeline.lifecycle.fit import starting_model, trainer_for
from pipeline.lifecycle.plan import Plan
from pipeline.model import checkpoints
from pipeline.model.checkpoints import Progress
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.tasks.metrics import Metric
from pipeline.training.trainers.base import HeldOut, Trainer

MAX_JOINT_EPOCHS = 8  # the moving average has then mostly forgotten the epochs before the refit
# A model whose best epoch came sooner overfits fast, and gets one pass: 0.6% less RMSE on Wine.
MIN_EPOCHS = 5
# Joint epochs (on training and validation rows) are limited to as many as the fit ran past its best
# epoch before validation got worse by this fraction: 0.7% less loss on synthetic interactions.
OVERFITTING = 0.005


def refit(plan: Plan) -> None:
    """Train on the next pending held-out splits, and revert if the model gets clearly worse."""
    trained, config, cluster = plan.trained, plan.config, plan.cluster
    summary, previous = trained.summary, trained.checkpoint
    splits, *later = summary.pending
    trainer = plan.trainer or trainer_for(plan, starting_model(plan))
    if not (plan.trainer and config.trains_calibrated):  # calibration changes the weights
        checkpoints.restore(previous, trainer.state)
    plan.trainer = trainer
    changes: dict[str, Any] = {"pending": later}
    if _learn(plan, trainer, splits):
        changes |= {
            "checkpoint": f"refit-{splits[-1]}.npz",
            "fitted": None if plan.is_update else summary.fitted,  # `init_from` may want it
            "learned": sorted(trainer.model.learned),
            "refitted": summary.refitted + splits,
        }
    else:
        checkpoints.restore(previous, trainer.state)
    trained.summary = summary.model_copy(update=changes)
    cluster.all_gather("restored")  # before the chief deletes that checkpoint
    if cluster.is_chief:
        if trained.checkpoint != previous:
            checkpoints.save(trained.checkpoint, summary.progress, trainer.state)
        is_last_use = summary.checkpoint not in (trained.summary.fitted, trained.summary.checkpoint)
        if is_last_use:
            checkpoints.check(trained.checkpoint)
        trained.save(trained.summary)
        if is_last_use:
            files.remove(previous)
    trained.adopt(trainer.model)
    cluster.all_gather("done")


def _learn(plan: Plan, trainer: Trainer, splits: list[str]) -> bool:
    """Refit the trainer's model, and return False if that made it clearly worse.

    The test uses a sample of the last held-out split. If the refit trains on those rows, the test
    is biased in its favour, so a failure is conclusive. The result is never reported as a metric.
    """
    config, records, progress = plan.config, trainer.records, plan.trained.progress
    rows, names = sample_rows(records, records.held_out[-1:], config), " and ".join(splits)
    before = config.task.check_predictions(trainer.model, rows)
    is_joint = records.retrains or (splits == ["validation"] and not plan.is_update)
    epochs = (
        _joint_epochs(progress, config.task.monitor)
        if is_joint and records.rows("validation")
        else 0
    )
    trainer.refit(HeldOut(records, splits), progress.best + 1, epochs)
    if degradation(config, config.task.check_predictions(trainer.model, rows), before):
        say("train", f"learning the {names} rows made the model clearly worse, and was undone")
        return False
    say(
        "train",
        f"learned the {sum(map(records.rows, splits)):,} {names} rows too, after scoring them",
    )
    return True


def _joint_epochs(progress: Progress, monitor: Metric) -> int:
    """Choose how many epochs to train on the training and validation rows together."""
    if progress.best + 1 < MIN_EPOCHS:
        return 0
    best, *later = (
        epoch["validation"][monitor.name] for epoch in progress.history[progress.best :]
    )
    # A low patience shows too few later epochs to reveal overfitting, so take at most half as many
    # as led to the best one. At a patience of 2, that gains up to 0.9% on synthetic data.
    limit = min((progress.best + 1) // 2, MAX_JOINT_EPOCHS)
    for harmless_epochs, value in enumerate(later):
        if monitor.gain(best, value) > OVERFITTING * abs(best):
            return min(harmless_epochs, limit)
    return limit
