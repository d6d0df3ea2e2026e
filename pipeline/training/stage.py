"""The train stage."""

from dataclasses import dataclass
from typing import Any

from pipeline.config import Config
from pipeline.config.loading import to_yaml
from pipeline.errors import UserError
from pipeline.evaluation import baseline, metrics
from pipeline.evaluation.scoring import score_split
from pipeline.features.records import Records
from pipeline.model import checkpoints
from pipeline.model.checkpoints import Progress, Trained
from pipeline.model.model import Model
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.training import gibbs
from pipeline.training.cluster import Cluster
from pipeline.training.descent import GradientLearner
from pipeline.training.learner import HeldOut, Learner
from pipeline.training.loop import Loop, OnEpoch
from pipeline.training.starting import continue_from, inherit


@dataclass(frozen=True)
class Start:
    """A model to start from, and any of its own rows that it has yet to learn."""

    parent: Trained
    backlog: HeldOut | None = None


def new_learner(model: Model, config: Config, records: Records, cluster: Cluster) -> Learner:
    kind = config.optimizer if issubclass(config.optimizer, Learner) else GradientLearner
    if cluster.size > 1 and kind is not GradientLearner:
        raise UserError(f"{kind.__name__} is sequential, and cannot use several workers")
    return kind(model, config, records, cluster)


def fit(
    learner: Learner, folder: str, start: Start | None, on_epoch: OnEpoch, finish: bool = False
) -> Trained:
    """Train into `folder`, or resume. To `finish` is to learn the validation rows in the end."""
    config, records, cluster = learner.config, learner.records, learner.cluster
    loop, trained = Loop(learner, folder, on_epoch), Trained(folder, learner.model)
    if not loop.resume() and start:
        inherit(learner, start.parent)
        if start.backlog:
            rows = learner.learn_once(start.backlog)
            say("train", f"learned the {rows:,} rows that were held out of that model")
    if len(set(cluster.all_gather(loop.progress.file_name))) > 1:
        raise UserError("the workers see different checkpoints: they must share one workdir")
    if cluster.is_chief:
        files.remove_partial(folder)
        records.schema.save(f"{folder}/schema.json")
        files.write_bytes(f"{folder}/config.yaml", to_yaml(config).encode())
        if learner.model.feedback:
            learner.model.feedback.save(folder)
    progress = loop.run()
    summary = {"architecture": learner.model.architecture.model_dump()}
    summary["progress"] = progress.model_dump()
    ending = _after_best_epoch(learner, folder, progress, finish)
    if cluster.is_chief:
        if ending:
            checkpoints.save(
                f"{folder}/{checkpoints.FINAL}", progress, learner.model, learner.state
            )
        trained.finish(summary | ending)
        _ = trained.model  # be sure of the checkpoint that stays before the others go
        loop.prune(keep_latest=0)
        if ending:
            files.remove(f"{folder}/{progress.best_file_name}")
    kept = f"kept epoch {progress.best + 1} of {progress.epoch}"
    if progress.best + 1 == config.train.epochs != 1 and records.rows("validation"):
        kept += "; more train.epochs may help"
    if "sampled" in ending:
        key = config.train.watched
        kept += f"; Gibbs sampling took its {key} to {ending['sampled'][key]:.4f}"
    if "validation_rows_learned" in ending:
        kept += "; then learned the validation rows too"
    if cluster.size > 1:
        rows = max(progress.epoch * records.rows("train") // cluster.size, 1)
        kept += f"; each worker sent {cluster.bytes_sent / rows:,.0f} bytes for each of its rows"
    say("train", kept)
    cluster.all_gather("done")
    return trained


def _after_best_epoch(
    learner: Learner, folder: str, progress: Progress, finish: bool
) -> dict[str, Any]:
    """Sample, and learn the validation rows, where those apply. Returns what was done."""
    config, records, best = learner.config, learner.records, progress.best
    of_log = records.rows("validation") and not config.data.validation
    wanted = finish and of_log and config.train.learn_validation and config.trains_calibrated
    # The validation rows stay unseen if the gate has no others.
    wanted = wanted and not (config.export.gate and not records.rows("test"))
    if not (learner.continues and (wanted or gibbs.applies(learner))):
        return {}

    def restore() -> None:
        learner.cluster.all_gather("saved")
        checkpoints.restore(f"{folder}/{progress.best_file_name}", learner.model, learner.state)
        learner.cluster.all_gather("restored")  # before the chief deletes that file

    restore()
    ending: dict[str, Any] = {}
    wanted = wanted and not baseline.worse(learner.model, records, "validation", config)
    if gibbs.applies(learner):
        descended = score_split(learner.model, records, "validation", config)
        gibbs.sample(learner, ["train"])
        scored, key = (
            score_split(learner.model, records, "validation", config),
            config.train.watched,
        )
        sampled, kept = metrics.measure(scored, config), progress.history[best]["validation"]
        # These rows chose the best epoch, and so flatter it.
        noise = metrics.difference_error(key, scored, descended, config)
        if metrics.gain(key, sampled[key] or 0, kept[key]) > -2 * noise:
            ending["sampled"] = sampled
        if wanted:
            restore()
    if wanted:
        learner.learn_validation(best + 1, _harmless_epochs(progress, config.train.watched))
        if ending:
            gibbs.sample(learner, ["train", "validation"])
        ending["validation_rows_learned"] = records.rows("validation")
    return ending


def _harmless_epochs(progress: Progress, key: str) -> int:
    """An average takes several epochs to forget that rows were missing, but a tower overfits in a
    few. The epochs after the best have shown how soon."""
    best, *later = (entry["validation"][key] for entry in progress.history[progress.best :])
    worse = (n for n, value in enumerate(later) if metrics.gain(key, best, value) > 0.005 * best)
    return min((progress.best + 1) // 2, 8, next(worse, 8)) if progress.best > 3 else 0


def learn_held_out(trained: Trained, config: Config, held_out: HeldOut) -> Trained:
    """Give a finished model, whose metrics have been taken, the rows that they were taken on."""
    measured, progress = trained.checkpoint, trained.progress
    learner = new_learner(trained.model, config, held_out.records, Cluster())
    continue_from(learner, trained)
    rows = learner.learn_once(held_out, progress.best)
    checkpoints.save(
        f"{trained.folder}/{checkpoints.FINAL}", progress, learner.model, learner.state
    )
    final = Trained(trained.folder, learner.model)
    final.finish(trained.summary | {"held_out_rows_learned": rows})
    _ = final.model
    if measured != final.checkpoint:
        files.remove(measured)
    say("train", f"learned the {rows:,} held-out rows too; the metrics are from before that")
    return final
