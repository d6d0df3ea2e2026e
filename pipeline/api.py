"""The stages as Python functions, for notebooks and schedulers.

Each takes a `Config` from `load_config`, and raises `UserError` for a mistake in it or the data.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fm_layers import DeepXFM
from pipeline import stages
from pipeline.checkpoints import Trained
from pipeline.compare import compare_models
from pipeline.config import Config, load_config
from pipeline.config.variants import next_day
from pipeline.errors import UserError
from pipeline.evaluation.stage import evaluate_model
from pipeline.serving.batch import Scorer
from pipeline.serving.stage import export_model, write_item_vectors
from pipeline.training.cluster import join_cluster
from pipeline.training.lineage import with_updates
from pipeline.training.stage import train_model

__all__ = [
    "Config",
    "UserError",
    "compare",
    "evaluate",
    "explain",
    "export",
    "load_config",
    "load_model",
    "predict",
    "preprocess",
    "run",
    "train",
    "tune",
    "update",
]


def run(config: Config, beam_args: Sequence[str] = ()) -> dict[str, Any]:
    """All four stages, skipping what is up to date. Returns the metrics (none on other workers)."""
    config = with_updates(config)
    with stages.using_records(config, build=True, beam_args=beam_args) as records:
        if (cluster := join_cluster()).is_chief:
            return stages.run_on(config, records)[1]
        train_model(config, records, cluster)
        return {}


def update(config: Config, data: Sequence[str]) -> dict[str, Any]:
    """Continue the run's model on new logs, and export the next version."""
    return run(next_day(config, data))


def preprocess(config: Config, beam_args: Sequence[str] = ()) -> dict[str, Any]:
    """Raw files to records, unless they are up to date. Returns the data report."""
    config = with_updates(config)
    with stages.using_records(config, build=True, beam_args=beam_args) as records:
        return records.report


def train(config: Config) -> pd.DataFrame:
    """Train or resume. Returns a row per epoch."""
    config = with_updates(config)
    with stages.using_records(config, build=False) as records, stages.owning_run(config) as cluster:
        history = train_model(config, records, cluster).progress.history
    return pd.json_normalize(history).set_axis(pd.RangeIndex(1, len(history) + 1, name="epoch"))


def evaluate(config: Config) -> dict[str, Any]:
    """Write metrics.json and report.html. Returns the metrics."""
    config = with_updates(config)
    with stages.using_records(config, build=False) as records, stages.owning_run(config):
        return evaluate_model(config, stages.finished_training(config, records), records)


def export(config: Config, item_vectors: str | None = None) -> str:
    """Publish the next version, and perhaps item vectors as Parquet. Returns its folder."""
    config = with_updates(config)
    with stages.using_records(config, build=False) as records, stages.owning_run(config):
        trained = stages.finished_training(config, records)
        if item_vectors:
            write_item_vectors(config, trained, item_vectors)
        return export_model(config, trained, records).folder


def predict(config: Config, rows: pd.DataFrame, version: int | None = None) -> pd.DataFrame:
    """The export's `score` for each row, or an `error`, under the same index."""
    scorer = Scorer(config, version)
    return scorer.score(scorer.read_frame(rows)).to_pandas().set_axis(rows.index)


def explain(config: Config, rows: pd.DataFrame, version: int | None = None) -> pd.DataFrame:
    """Columns row, score, logit, term and share. A row's shares add up to its logit."""
    scorer = Scorer(config, version)
    return scorer.explain(scorer.read_frame(rows), rows.index)


def compare(config: Config, models: Sequence[str]) -> pd.DataFrame:
    """Train each model and the linear baseline. Returns a row for each, the best first."""
    return compare_models(config, models)


def tune(config: Config, trials: int) -> Config:
    """Search the model's settings. Returns the best config."""
    from pipeline.tune import tune_model

    return tune_model(config, trials)


def load_model(config: Config) -> DeepXFM:
    """The run's trained model as a Keras model, from the ids of the records to logits."""
    return Trained.current(config.run_dir).model.to_keras()
