"""Evaluate: score held-out rows while they are still unseen, and report on the saved scores."""

from collections.abc import Sequence
from typing import Any

from pipeline.evaluation.held_out import held_out_scores
from pipeline.evaluation.report import run_report
from pipeline.evaluation.summaries import summarize_model
from pipeline.lifecycle.plan import Plan
from pipeline.runtime import files


def score(plan: Plan, splits: Sequence[str]) -> None:
    """Save the model's predictions on these held-out splits, before the refit learns them."""
    trained, records = plan.trained, plan.needed_records()
    for split in splits:
        held_out_scores(trained, split, plan.config, plan.cluster)
    # The reference for the first update's checks. Each update stores its own in `entry.before`.
    if plan.cluster.is_chief and not plan.is_update and splits[-1] == records.held_out[-1]:
        plan.entry.held_out = summarize_model(trained.model, records, splits, plan.config)
        plan.run.save(plan.entry)


def evaluate(plan: Plan, again: bool = False) -> dict[str, Any]:
    """Write `metrics.json` and `report.html` unless that is done, and return the metrics."""
    entry, trained, config, task = plan.entry, plan.trained, plan.config, plan.config.task
    if entry.metrics and not (again and plan.records and plan.records.rows("train")):
        return entry.metrics
    records, summary = plan.needed_records(), trained.summary
    found = {split: held_out_scores(trained, split, config) for split in records.held_out}
    if entry.metrics and not all(found.values()):
        return entry.metrics
    scores = {split: each for split, each in found.items() if each}
    results: dict[str, Any] = {"validation": summary.validation} if summary.validation else {}
    results |= {split: task.measure(each.model) for split, each in scores.items()}
    results[task.baseline] = {split: task.measure(each.baseline) for split, each in scores.items()}
    if summary.refitted:
        before = dict.fromkeys(summary.refitted, "before it learned those rows")
        results["models"] = {"test": "as exported"} | before
    if entry.before:
        results["before_update"] = entry.before.metrics
    if entry.older:
        results["older_version"] = entry.older.metrics
    results |= task.extra_results(trained.model, records) | {"train": _training_results(plan)}
    # An update with no rows of its own is shown on the latest that there are.
    shown = next(r for _, r in [(entry, records), *plan.earlier[::-1]] if r.rows("train"))
    updates = [each for each in plan.run.lineage(entry) if each.before]
    page = run_report(
        config, trained, shown, results, {s: scores[s].model for s in scores}, updates
    )
    files.write_bytes(f"{trained.folder}/report.html", page.encode())
    files.write_json(f"{trained.folder}/metrics.json", results)
    entry.metrics = results
    plan.run.save(entry)
    return results


def _training_results(plan: Plan) -> dict[str, Any]:
    config, model, progress = plan.config, plan.trained.model, plan.trained.progress
    results = {
        "rows": plan.needed_records().rows("train"),
        "epochs": len(progress.history),
        "best_epoch": progress.best + 1,
        "parameters": model.parameters,
    }
    if config.objective.loss_is_own_metric and config.trains_calibrated and not plan.entry.parent:
        # In the first epoch every row is scored before it is learned.
        results[f"progressive_{config.objective.own_metric}"] = progress.history[0]["loss"]
    if penalties := progress.history[progress.best].get("penalties"):
        results["penalties"] = penalties
    return results | config.trainer.extra_results(config, model.table)
