"""The evaluate stage."""

from typing import Any

from pipeline import files
from pipeline.checkpoints import Trained
from pipeline.config import Config
from pipeline.evaluation.metrics import measure
from pipeline.evaluation.report import run_report
from pipeline.evaluation.scoring import rank_by_popularity, score_split
from pipeline.features.records import Records


def stored_metrics(trained: Trained) -> dict[str, Any] | None:
    """The metrics of this training, if it was evaluated before."""
    path = f"{trained.folder}/metrics.json"
    return dict(files.read_json(path)) if files.exists(path) else None


def evaluate_model(config: Config, trained: Trained, records: Records) -> dict[str, Any]:
    model, history = trained.model, trained.progress.history
    splits = [split for split in ("validation", "test") if records.rows(split)]
    scored = {split: score_split(model, records, split, config) for split in splits}
    found: dict[str, Any] = {split: measure(scored[split], config) for split in splits}
    if config.data.implicit:
        found["popularity"] = {
            split: measure(rank_by_popularity(records, split), config) for split in splits
        }
    found["train"] = {
        "rows": records.rows("train"),
        "epochs": len(history),
        "best_epoch": trained.progress.best + 1,
        "parameters": model.parameters,
    }
    if (
        config.train.objective == "logistic"
        and config.train.optimizer != "discrete"
        and not config.train.robust
    ):
        # In the first epoch every row is scored before it is learned.
        found["train"]["progressive_logloss"] = history[0]["loss"]
    if config.train.optimizer == "ftrl":
        found["train"]["zero_row_share"] = 1 - len(model.nonzero_rows()) / int(model.live.sum())
    page = run_report(config, trained, records, found, scored)
    files.write_bytes(f"{trained.folder}/report.html", page.encode())
    files.write_json(f"{trained.folder}/metrics.json", found)
    trained.make_current(config.run_dir)
    return found
