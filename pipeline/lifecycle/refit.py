"""Refit: give a model the held-out rows that it has been scored on."""

from pipeline.lifecycle.fit import starting_model, trainer_for
from pipeline.lifecycle.plan import Plan
from pipeline.model import checkpoints
from pipeline.model.checkpoints import Progress
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.tasks.metrics import Metric
from pipeline.training.trainers.base import HeldOut

MAX_JOINT_EPOCHS = (
    8  # the moving average of the weights has then all but forgotten the epochs before
)
MIN_EPOCHS = 5  # a model whose best epoch came sooner overfits fast, and gets one pass
OVERFITTING = 0.005  # a loss of this share of the validation metric ends the harmless epochs


def refit(plan: Plan) -> None:
    """Learn the next of the training's pending splits, into a checkpoint of its own."""
    trained, records, cluster = plan.trained, plan.needed_records(), plan.cluster
    summary, previous = trained.summary, trained.checkpoint
    (splits, *later), progress = summary.pending, summary.progress
    trainer = plan.trainer or trainer_for(plan, starting_model(plan))
    if not (plan.trainer and plan.config.trains_calibrated):  # calibration changes the weights
        checkpoints.restore(previous, trainer.state)
    plan.trainer, is_joint = trainer, splits == ["validation"] and not plan.is_update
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
    """How many more epochs are safe, as far as the epochs after the best one have shown."""
    if progress.best + 1 < MIN_EPOCHS:
        return 0
    best, *later = (
        epoch["validation"][monitor.name] for epoch in progress.history[progress.best :]
    )
    worse = (n for n, value in enumerate(later) if monitor.gain(best, value) > OVERFITTING * best)
    return min((progress.best + 1) // 2, MAX_JOINT_EPOCHS, next(worse, MAX_JOINT_EPOCHS))
