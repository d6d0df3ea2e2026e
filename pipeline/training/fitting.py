"""Fitting a model into a training's folder."""

from collections.abc import Sequence

from pipeline.errors import UserError
from pipeline.model import checkpoints
from pipeline.model.checkpoints import Progress, Summary, Trained
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.training.loop import Loop, OnEpoch
from pipeline.training.trainers.base import HeldOut, Trainer
from pipeline.training.warm_start import warm_start


def fit(
    trainer: Trainer,
    folder: str,
    on_epoch: OnEpoch,
    parent: Trained | None = None,
    backlog: HeldOut | None = None,
    refits: Sequence[list[str]] = (),
) -> Trained:
    """Train with early stopping, or resume.

    Args:
        trainer: an unused trainer. It ends with the state of the result's checkpoint.
        folder: where checkpoints are written.
        on_epoch: called after each epoch.
        parent: a model to start from.
        backlog: the parent's own held-out rows, if it has yet to learn them.
        refits: the held-out splits that this model is to learn later.
    """
    records, cluster, model = trainer.records, trainer.cluster, trainer.model
    loop, trained = Loop(trainer, folder, on_epoch), Trained(folder, records)
    if not loop.resume() and parent:
        warm_start(trainer, parent)
        if backlog:
            trainer.refit(backlog)
            rows = sum(map(backlog.records.rows, backlog.splits))
            say("train", f"learned the {rows:,} held-out rows that the starting model had not")
    if len(set(cluster.all_gather(loop.progress.file_name))) > 1:
        raise UserError("the workers see different checkpoints: they must share one workdir")
    if cluster.is_chief:
        files.remove_partial(folder)
        records.schema.save(f"{folder}/schema.json")
        if model.feedback:
            model.feedback.save(folder)
    progress = loop.run()
    cluster.all_gather("saved")
    checkpoints.restore(f"{folder}/{progress.best_file_name}", trainer.state)
    improved = trainer.improve_best_epoch()
    name = "fitted.npz" if improved else progress.best_file_name
    trained.summary = Summary(
        architecture=model.architecture,
        progress=progress.of(model),
        validation=improved or progress.history[progress.best]["validation"],
        fitted=name,
        checkpoint=name,
        learned=sorted(model.learned),
        pending=list(refits),
    )
    cluster.all_gather("restored")  # before the chief deletes any checkpoint
    if cluster.is_chief:
        if improved:
            checkpoints.save(trained.checkpoint, progress, trainer.state)
        trained.save(trained.summary)
        loop.prune(keep_latest=0, keep_best=not improved)
    trained.adopt(model)
    _announce(trainer, progress)
    cluster.all_gather("done")
    return trained


def _announce(trainer: Trainer, progress: Progress) -> None:
    """Print which epoch was kept and, in distributed training, the network traffic."""
    records, cluster = trainer.records, trainer.cluster
    kept = f"kept epoch {progress.best + 1} of {progress.epoch}"
    max_epochs = trainer.config.train.epochs
    if (
        progress.best + 1 == max_epochs
        and max_epochs != 1
        and records.rows("validation")
        and not trainer.config.train.continue_from
    ):
        kept += "; more train.epochs may help"
    if cluster.size > 1:
        rows = max(progress.epoch * records.rows("train") // cluster.size, 1)
        kept += f"; each worker sent {cluster.bytes_sent / rows:,.0f} bytes for each of its rows"
    say("train", kept)
