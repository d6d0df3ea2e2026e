"""Refit: train a model on held-out rows, after it has been scored on them."""

from pipeline.lifecycle.fit import starting_model, trainer_for
from pipeline.lifecycle.plan import Plan
from pipeline.model import checkpoints
from pipeline.model.checkpoints import Progress
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.tasks.metrics import Metric
from pipeline.training.trainers.base import HeldOut

MAX_JOINT_EPOCHS = 8  # the moving average has then mostly forgotten the epochs before the refit
# A model whose best epoch came sooner overfits fast, and gets one pass: 0.6% less RMSE on Wine.
MIN_EPOCHS = 5
# Joint epochs end where validation had got this much worse: 0.7% less loss on planted pairs.
OVERFITTING = 0.005


def refit(plan: Plan) -> None:
    """Learn the next of the training's pending splits, into a checkpoint of its own."""
    trained, records, cluster = plan.trained, plan.needed_records(), plan.cluster
    summary, previous = trained.summary, trained.checkpoint
    splits, *later = summary.pending
    progress = summary.progress
    trainer = plan.trainer or trainer_for(plan, starting_model(plan))
    if not (plan.trainer and plan.config.trains_calibrated):  # calibration changes the weights
        checkpoints.restore(previous, trainer.state)
    plan.trainer = trainer
    is_joint = splits == ["validation"] and not plan.is_update
    epochs = _joint_epochs(progress, plan.config.task.monitor) if is_joint else 0
    trainer.refit(HeldOut(records, splits), progress.best + 1, epochs)
    changes = {
        "checkpoint": f"refit-{splits[-1]}.npz",
        "fitted": None if plan.is_update else summary.fitted,  # `init_from` may want it
        "learned": sorted(trainer.model.learned),
        "refitted": summary.refitted + splits,
        "pending": later,
    }
    trained.summary = summary.model_copy(update=changes)
    cluster.all_gather("restored")  # before the chief deletes that checkpoint
    if cluster.is_chief:
        checkpoints.save(trained.checkpoint, progress, trainer.state)
        is_last_use = summary.checkpoint != trained.summary.fitted
        if is_last_use:
            checkpoints.check(trained.checkpoint)
        trained.save(trained.summary)
        if is_last_use:
            files.remove(previous)
    trained.adopt(trainer.model)
    rows = sum(map(records.rows, splits))
    say("train", f"learned the {rows:,} {' and '.join(splits)} rows too, after scoring them")
    cluster.all_gather("done")


def _joint_epochs(progress: Progress, monitor: Metric) -> int:
    """Choose how many epochs to train on the training and validation rows together."""
    if progress.best + 1 < MIN_EPOCHS:
        return 0
    best, *later = (
        epoch["validation"][monitor.name] for epoch in progress.history[progress.best :]
    )
    # A low patience shows too few later epochs to reveal overfitting, so take at most half as many
    # as led to the best one. At a patience of 2, that gains up to 0.9% on planted pairs.
    limit = min((progress.best + 1) // 2, MAX_JOINT_EPOCHS)
    for harmless_epochs, value in enumerate(later):
        if monitor.gain(best, value) > OVERFITTING * best:
            return min(harmless_epochs, limit)
    return limit
