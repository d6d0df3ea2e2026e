"""The evaluate stage, and the metrics of a version on any labelled file."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pipeline.config import Config
from pipeline.config.data import SplitConfig
from pipeline.evaluation.baseline import constant
from pipeline.evaluation.metrics import measure
from pipeline.evaluation.recommendations import by_popularity, repeat_share
from pipeline.evaluation.report import run_report
from pipeline.evaluation.scoring import score_split
from pipeline.features.records import Records
from pipeline.features.schema import Schema
from pipeline.model.checkpoints import Trained
from pipeline.preprocess.stage import Order, write_records
from pipeline.reading.formats import format_by_extension
from pipeline.runs.ledger import InputFile
from pipeline.runtime import files, listing
from pipeline.runtime.console import say


def evaluate_model(
    config: Config, trained: Trained, records: Records, days: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """`days` has, for each update up to this one, its parent's metrics on its rows."""
    model, history = trained.model, trained.progress.history
    splits = [split for split in trained.unseen_splits if records.rows(split)]
    scored = {split: score_split(model, records, split, config) for split in splits}
    results: dict[str, Any] = {split: measure(scored[split], config) for split in splits}
    if trained.has_learned_validation:
        results = {"validation": trained.validation} | results
        results["models"] = {"validation": "before it learned those rows", "test": "as exported"}
        if config.data.implicit and not config.data.test:
            results["models"]["test"] = results["models"]["validation"]
    if not config.data.implicit:
        flat = (constant(model, scored[split], records, config) for split in splits)
        results["constant"] = {
            s: measure(each, config) for s, each in zip(splits, flat, strict=True)
        }
    if days:
        results["before_update"] = days[-1]
    if config.data.implicit:
        results["popularity"] = {
            split: measure(by_popularity(model, records, split, config), config)
            for split in ("validation", "test")
            if records.rows(split)
        }
    if config.data.implicit and config.excludes_seen and records.rows("validation"):
        results["repeats"] = repeats = repeat_share(model, records, "validation", config)
        if repeats > 0.5:
            say(
                "evaluate",
                f"in {repeats:.0%} of the validation rows a user comes back to an item. Seen items "
                "are left out of the lists, so those count as misses. To recommend them too, set "
                "export.exclude_seen: false",
            )
    results["train"] = {
        "rows": records.rows("train"),
        "epochs": len(history),
        "best_epoch": trained.progress.best + 1,
        "parameters": model.parameters,
    }
    if config.objective.binary and config.trains_calibrated:
        # In the first epoch every row is scored before it is learned.
        results["train"]["progressive_logloss"] = history[0]["loss"]
    results["train"] |= config.optimizer.figures(model.table)
    if penalties := history[trained.progress.best].get("penalties"):
        results["train"]["penalties"] = penalties
    page = run_report(config, trained, records, results, scored, days)
    files.write_bytes(f"{trained.folder}/report.html", page.encode())
    files.write_json(f"{trained.folder}/metrics.json", results)
    return results


@contextmanager
def labelled_file(config: Config, patterns: Sequence[str], schema: Schema) -> Iterator[Records]:
    """Temporary records with every row of these files, unsampled, in the split `train`."""
    paths = listing.expand(patterns)
    whole = {"split": SplitConfig(by="row", validation=0, test=0), "keep_negatives": 1.0}
    named = {"format": None} if all(map(format_by_extension, paths)) else {}
    data = config.data.model_copy(update=whole | named | {"layout": "packed"})
    inputs = [InputFile(split="train", path=path) for path in paths]
    with encoded_again(config.model_copy(update={"data": data}), inputs, schema) as records:
        if rejected := records.report["rows"]["rejected"]:
            say("evaluate", f"{rejected:,} rows cannot be read, and are left out")
        yield records


@contextmanager
def encoded_again(config: Config, inputs: list[InputFile], schema: Schema) -> Iterator[Records]:
    """Temporary records of these files, split as the config says, under a model's schema."""
    # The config may have renamed a column, or dropped or changed a field, since that training.
    config = config.model_copy(update={"fields": schema.with_columns(config.fields)})
    with tempfile.TemporaryDirectory() as folder:
        yield write_records(Order(config, inputs, schema), folder)
