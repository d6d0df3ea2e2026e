"""The train stage."""

from pipeline import checkpoints, files
from pipeline.checkpoints import Trained
from pipeline.config import Config
from pipeline.config.loading import to_yaml
from pipeline.console import say
from pipeline.errors import UserError
from pipeline.features.catalogue import Catalogue
from pipeline.features.records import Records
from pipeline.training.cluster import Cluster
from pipeline.training.learner import GradientLearner, Learner
from pipeline.training.lineage import lineage_of, training_of
from pipeline.training.loop import Loop, OnEpoch
from pipeline.training.solvers import DiscreteLearner, SketchLearner
from pipeline.training.starting import inherit, new_model

LEARNERS: dict[str, type[Learner]] = {"sketched_ftrl": SketchLearner, "discrete": DiscreteLearner}


def train_model(
    config: Config, records: Records, cluster: Cluster, on_epoch: OnEpoch | None = None
) -> Trained:
    """Train, resume, or find that the work is done. The caller holds the run folder's lock."""
    trained = training_of(config, records)
    if len(set(cluster.share(trained.id))) > 1:
        raise UserError("the workers have different configs or records")
    if cluster.share(trained.finished)[0]:
        say("train", "up to date")
    else:
        _fit(config, records, cluster, trained, on_epoch)
    if cluster.is_chief:
        trained.make_current(config.run_dir)
    return trained


def _fit(
    config: Config, records: Records, cluster: Cluster, trained: Trained, on_epoch: OnEpoch | None
) -> None:
    if cluster.size > 1 and config.train.uses_solver:
        raise UserError(f"{config.train.optimizer} is sequential, and cannot use several workers")
    if files.exists(f"{config.run_dir}/model.json"):
        say(
            "train",
            f"a new training; the earlier one stays in {Trained.current(config.run_dir).folder}",
        )
    model = new_model(config, records)
    learner = LEARNERS.get(config.train.optimizer, GradientLearner)(model, config, records, cluster)
    loop = Loop(learner, trained.folder, on_epoch)
    if not loop.resume():
        inherit(learner, config)
    if len(set(cluster.share(loop.progress.file_name))) > 1:
        raise UserError("the workers see different checkpoints: they must share one workdir")
    if cluster.is_chief:
        files.remove_partial(trained.folder)
        records.schema.save(f"{trained.folder}/schema.json")
        files.write_bytes(f"{trained.folder}/config.yaml", to_yaml(config).encode())
        if config.data.item:
            _catalogue(config, records).save(trained.folder)
    progress = loop.run()
    if cluster.is_chief:
        summary = {"version": checkpoints.VERSION, "architecture": model.architecture.model_dump()}
        summary |= {"mean_label": records.mean_label, "progress": progress.model_dump()}
        files.write_json(f"{trained.folder}/trained.json", summary | lineage_of(config, records))
        trained.reusable = model
        _ = trained.model  # be sure of the checkpoint that stays before the others go
        loop.prune(keep_latest=0)
    kept = f"kept epoch {progress.best + 1} of {progress.epoch}"
    if progress.best + 1 == progress.epoch > 1 and records.rows("validation"):
        kept += "; more train.epochs may help"
    if cluster.size > 1:
        kept += f"; each worker sent {cluster.bytes_sent // max(cluster.steps, 1):,} bytes a step"
    say("train", kept)
    cluster.share("done")


def _catalogue(config: Config, records: Records) -> Catalogue:
    """Today's items, and those of the run that this one continues."""
    catalogue, source = Catalogue.load(records.folder), config.train.continue_from
    if source and files.exists(f"{Trained.current(source).folder}/catalogue.parquet"):
        return catalogue.added_to(Catalogue.load(Trained.current(source).folder))
    return catalogue
