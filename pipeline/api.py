"""The commands as Python functions, for notebooks and schedulers.

The `config` argument is a `Config` or anything that `load_config` accepts. Invalid input raises
`UserError`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
from pydantic import PositiveInt

from pipeline.runtime.process import import_tensorflow, library_settings

import_tensorflow()  # import TensorFlow first, to silence its start-up logs

from fm_layers import DeepXFM
from pipeline.arguments import AnyConfig, Frame, Path, validate_arguments
from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.estimators import XFMClassifier, XFMRanker, XFMRegressor
from pipeline.evaluation.files import evaluate_export
from pipeline.evaluation.report import Page
from pipeline.lifecycle import commands, steps
from pipeline.lifecycle.evaluate import evaluate as evaluate_plan
from pipeline.lifecycle.plan import planning, prepared_records, update_config
from pipeline.model.checkpoints import Trained
from pipeline.runs import pointer
from pipeline.runs.configs import load_config
from pipeline.runs.matching import entry_of
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.serving.batch import Scorer
from pipeline.serving.exports import Export
from pipeline.serving.outputs import check_output, recommendations, write_tables
from pipeline.serving.recommending import Recommender
from pipeline.serving.writing import write_item_vectors
from pipeline.workflows.compare import compare_models
from pipeline.workflows.init import drafted_config
from pipeline.workflows.tune import tune_model

__all__ = [
    "Config",
    "UserError",
    "XFMClassifier",
    "XFMRanker",
    "XFMRegressor",
    "compare",
    "evaluate",
    "explain",
    "export",
    "init",
    "load_config",
    "load_model",
    "predict",
    "preprocess",
    "prune",
    "recommend",
    "report",
    "rollback",
    "run",
    "status",
    "train",
    "tune",
    "update",
]


@validate_arguments
def init(
    data: Path | Frame,
    label: str | int | None = None,
    objective: str | None = None,
    implicit: bool = False,
    tables: Sequence[Path] = (),
    workdir: Path | None = None,
) -> Config:
    """Draft a config from a sample of the data, as `xfm init` does.

    Args:
        data: a file, folder or glob; or a DataFrame, which is then saved in the workdir.
        label: the column to predict; for a file with no header, its index.
        objective: the training objective; by default inferred from the label.
        implicit: whether the data is implicit feedback, where every row is a positive.
        tables: side tables to join to the log.
        workdir: the folder for the run's files; by default a folder in `runs`.

    Returns:
        The config.

    Example:
        run(init(frame, label="click"))
    """
    return drafted_config(
        data, None if label is None else str(label), objective, implicit, tables, workdir
    )


@validate_arguments
def run(config: AnyConfig, beam_args: Sequence[str] = (), restart: bool = False) -> dict[str, Any]:
    """Preprocess, train, evaluate and export, skipping stages that are up to date.

    Args:
        beam_args: Apache Beam pipeline options, such as `--runner=...`.
        restart: whether to train from scratch, replacing a model that has daily updates.

    Returns:
        The metrics of each split. In distributed training, only the chief returns them.

    Example:
        run(config)["test"]["auc"]
    """
    with planning(config, build=True, beam_args=beam_args) as planner:
        choose = planner.from_scratch if restart else planner.plan
        return steps.run(steps.start(planner, partial(choose, True)))


@validate_arguments
def update(
    config: AnyConfig,
    data: Path | Sequence[Path] = (),
    force: bool = False,
    beam_args: Sequence[str] = (),
) -> dict[str, Any]:
    """Train the served model incrementally on new logs, and publish the next version.

    Args:
        data: files, folders or globs. Files that the model was already trained on are skipped.
            With none, only side tables that have changed are published.
        force: whether to publish even if the checks fail.
        beam_args: Apache Beam pipeline options, such as `--runner=...`.

    Returns:
        The metrics of the model that is now served.

    Example:
        update(config, "logs/")["before_update"]["logloss"]
    """
    with planning(config, build=True, beam_args=beam_args) as planner:
        choose = partial(planner.nothing_new, force)
        if data:
            today = update_config(config, [data] if isinstance(data, str) else data)
            choose = partial(planner.update, today, force)
        elif not config.data.tables:
            raise UserError("name the new logs: this config has no side tables to refresh")
        return steps.update(steps.start(planner, choose))


@validate_arguments
def preprocess(config: AnyConfig, beam_args: Sequence[str] = ()) -> dict[str, Any]:
    """Convert the raw files to TFRecords, unless those are up to date.

    Args:
        beam_args: Apache Beam pipeline options, such as `--runner=...`.

    Returns:
        The data report.

    Example:
        preprocess(config)["rows"]["rejected"]
    """
    return prepared_records(config, beam_args).report


@validate_arguments
def train(config: AnyConfig) -> pd.DataFrame:
    """Train on the preprocessed records, resuming from a checkpoint if there is one.

    Returns:
        The training history, with one row per epoch.

    Example:
        train(config)["validation.logloss"].min()
    """
    with planning(config, build=False) as planner:
        plan = steps.start(planner, planner.plan)
        steps.train(plan)
        history = plan.trained.progress.history
    history = [{key: entry[key] for key in entry if key != "penalties"} for entry in history]
    return pd.json_normalize(history).set_axis(pd.RangeIndex(1, len(history) + 1, name="epoch"))


@validate_arguments
def evaluate(
    config: AnyConfig, data: Path | Sequence[Path] | None = None, version: int | None = None
) -> dict[str, Any]:
    """Write metrics.json and report.html, or evaluate an export on other data.

    Args:
        data: labelled files that the version was not trained on. If given, nothing is written.
        version: the export to use; by default the served one.

    Returns:
        The metrics of each split, or those on `data`.

    Example:
        evaluate(config, "today.csv", version=3)["auc"]
    """
    if data is not None:
        return evaluate_export(
            config, Export.of(config, version), [data] if isinstance(data, str) else data
        )
    if version is not None:
        raise UserError("--version needs labelled rows to evaluate on: give --data too")
    with planning(config, build=False) as planner:
        plan = steps.start(planner, planner.plan)
        results = evaluate_plan(plan, again=True)
        pointer.show_training(plan.run, plan.entry.id, results_only=True)
        return results


@validate_arguments
def report(config: AnyConfig) -> Page:
    """Return the report of the model trained with this config, or else of the served one.

    Returns:
        The HTML, as a string that notebooks render.

    Example:
        report(config)
    """
    run = Run.of(config)
    path = f"{run.folder.training(entry_of(run, config).id)}/report.html"
    if not files.exists(path):
        raise UserError("this model has no report yet. Call `run` or `evaluate` first")
    return Page(files.read_bytes(path).decode())


@validate_arguments
def export(config: AnyConfig, item_vectors: Path | None = None) -> str:
    """Check the trained model, and publish it as the next version.

    Args:
        item_vectors: a Parquet file to write the item vectors to. If given, a model that is
            already served is not published again.

    Returns:
        The version's folder.

    Example:
        tf.saved_model.load(export(config))
    """
    with planning(config, build=False) as planner:
        plan = steps.start(planner, planner.plan)
        if not item_vectors:
            return steps.export(plan)
        if not (config.data.item and plan.trained.model.split.is_dot_product):
            raise UserError(
                "item vectors need data.item, and a quadratic interaction with no tower"
            )
        folder = files.absolute(steps.ensure_exported(plan))
        write_item_vectors(folder, item_vectors)
        return folder


@validate_arguments
@library_settings()
def predict(config: AnyConfig, rows: Frame, version: int | None = None) -> pd.DataFrame:
    """Score rows with an export.

    Args:
        rows: a DataFrame of raw values, with the same column names as the logs.
        version: the export to use; by default the served one.

    Returns:
        A DataFrame with the index of `rows`. Each row has a `score`, or an `error` if it cannot
        be read.

    Example:
        predict(config, pd.read_csv("today.csv"))["score"]
    """
    scorer = Scorer(config, Export.of(config, version))
    return scorer.score(scorer.read_frame(rows)).to_pandas().set_axis(rows.index)


@validate_arguments
@library_settings()
def explain(config: AnyConfig, rows: Frame, version: int | None = None) -> pd.DataFrame:
    """Split each row's logit into the contributions of its fields and field pairs.

    Args:
        rows: a DataFrame of raw values, with the same column names as the logs.
        version: the export to use; by default the served one.

    Returns:
        Columns row, score, logit, term, share and values. A row's shares add up to its logit.

    Example:
        explain(config, rows.head(1))[["term", "share"]]
    """
    scorer = Scorer(config, Export.of(config, version))
    return scorer.explain(scorer.read_frame(rows), rows.index)


@validate_arguments
@library_settings()
def recommend(
    config: AnyConfig,
    rows: Path | Frame | None = None,
    k: int = 10,
    output: Path | None = None,
    include_seen: bool = False,
    version: int | None = None,
    beam_args: Sequence[str] = (),
) -> pd.DataFrame | None:
    """Recommend the top k items for every known user, or for each given context.

    Args:
        rows: contexts, as a DataFrame or as a file, folder or glob; by default all known users.
        k: the number of items for each user or context.
        output: a CSV, TSV or Parquet file, to which the lists are streamed.
        include_seen: whether to include items that the user interacted with in the log.
        version: the export to use; by default the served one.
        beam_args: Apache Beam pipeline options, for a job that writes `output`.

    Returns:
        A DataFrame of the user, `rank`, the item and `score`; None if `output` is given.

    Example:
        recommend(config, k=5).groupby("user")["item"].agg(list)
    """
    recommender = Recommender(config, Export.of(config, version), k, include_seen)
    source = rows if isinstance(rows, str) else None
    if output:
        check_output(config.data, source, output)
    if isinstance(rows, pd.DataFrame):
        tables = recommender.for_block(recommender.read_frame(rows))
    else:
        tables = recommendations(recommender, source, output, beam_args)
    if not output:
        results = list(tables)
        return pa.concat_tables(results).to_pandas() if results else pd.DataFrame()
    write_tables(tables, output)
    say("recommend", f"the top {k} in {output}, by version {recommender.folder.rpartition('/')[2]}")
    return None


@validate_arguments
def compare(config: AnyConfig, models: Sequence[str]) -> pd.DataFrame:
    """Train several models and the linear baseline on the same records.

    Args:
        models: interaction names. The prefix `deep` adds a tower, as in `deepfm`.

    Returns:
        One row per model, sorted by the validation metric, best first.

    Example:
        compare(config, ["fm", "deepfm"])["model"][0]
    """
    return compare_models(config, models)


@validate_arguments
def tune(config: AnyConfig, trials: PositiveInt, keep_model: bool = False) -> Config:
    """Tune hyperparameters on the validation rows.

    Args:
        trials: the total number of trials, including those of earlier calls.
        keep_model: whether to skip trying feature crosses and other models. A model other than
            plain FM is never replaced.

    Returns:
        The best config.

    Example:
        run(tune(config, 30))
    """
    return tune_model(config, trials, keep_model)


@validate_arguments
@library_settings()
def load_model(config: AnyConfig) -> DeepXFM:
    """Load the model trained with this config, or else the served one.

    Returns:
        A Keras model that maps encoded ids to logits.

    Example:
        load_model(config).save("model.keras")
    """
    run = Run.of(config)
    return Trained(run.folder.training(entry_of(run, config).id)).model.to_keras()


status = validate_arguments(commands.status)
rollback = validate_arguments(commands.rollback)
prune = validate_arguments(commands.prune)
