"""`xfm compare`: train several models on the same records and pick the best on validation."""

import time
from collections.abc import Sequence
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.errors import UserError, Withheld
from pipeline.evaluation import charts, report
from pipeline.evaluation.comparison import Comparison
from pipeline.evaluation.held_out import held_out_scores
from pipeline.evaluation.report import Panel
from pipeline.lifecycle import side_tables, steps
from pipeline.lifecycle.evaluate import evaluate
from pipeline.lifecycle.plan import Plan, first_training, planning
from pipeline.lifecycle.publish import write_version
from pipeline.runs.layout import RunFolder
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.serving.exports import Export
from pipeline.serving.requests import example_rows
from pipeline.workflows.variants import BASELINE, variant

LATENCY_REQUESTS = 200  # enough for a stable median
Z_95 = 1.96  # standard errors in a two-sided 95% confidence interval
TABLE_NOTE = (
    "Sorted by the validation metric, best first. An interval that includes 0 means no significant "
    "difference. Latency is for one row in a TensorFlow Session."
)


def compare_models(config: Config, models: Sequence[str]) -> pd.DataFrame:
    """Train the models and the baseline. Return one row per model, best on validation first."""
    config = first_training(config)
    configs = {name: variant(config, name) for name in dict.fromkeys([BASELINE, *models])}
    task = config.task
    rows, histories, predictions = [], {}, {}
    monitor = task.monitor.name
    main_metrics = list(task.metrics.values())[:2]
    metric_names = dict.fromkeys([monitor, *(metric.name for metric in main_metrics)])
    with planning(config, build=True) as planner:
        base = planner.from_scratch()
        records = base.needed_records()
        if not records.rows("validation"):
            raise UserError("compare needs validation rows. Set data.split or data.validation")
        splits = records.held_out
        split = splits[-1]  # test if there is one, otherwise validation
        for name, candidate in configs.items():
            say("compare", f"{name}: {candidate.description}")
            plan, results, latency = _train_and_measure(candidate, base)
            if not (scores := held_out_scores(plan.trained, split, candidate)):
                raise UserError(f"{plan.trained.folder} has no saved scores. Delete that run")
            predictions[name] = scores.model
            history = plan.trained.progress.history
            histories[name] = [epoch["validation"][monitor] for epoch in history]
            rows.append(
                {"model": name}
                | {
                    f"{split} {key}": results[split][key]
                    for split in splits
                    for key in metric_names
                }
                | {
                    "parameters": results["train"]["parameters"],
                    "train s": sum(epoch["seconds"] for epoch in history),
                    "latency us": latency,
                }
            )
        table = pd.DataFrame(rows).dropna(axis=1, how="all")
        ascending = not task.monitor.higher_is_better
        table = table.sort_values(f"validation {monitor}", ascending=ascending, ignore_index=True)
        best, *others = table["model"]
        comparisons = (
            Comparison(task.monitor, predictions[name], predictions[best]) for name in others
        )
        intervals = [
            f"{c.candidate - c.reference:+.4f} ± {c.margin_of_error(Z_95):.4f}" for c in comparisons
        ]
        title = f"{split} {monitor} minus {best}'s (95%)"
        table.insert(len(table.columns) - 3, title, ["picked", *intervals])
        panels = [
            Panel("Models", TABLE_NOTE, table),
            Panel("Learning curves", "On the validation rows.", charts.curves(histories, monitor)),
            *report.score_panels(config, predictions, results[split]),
            *report.data_panels(records),
        ]
    headline = {name: float(table[name][0]) for name in table if name.endswith(f" {monitor}")}
    title, subtitle = f"{config.name}: comparison", f"{len(table)} models on the same rows"
    page = report.render(title, subtitle, {"picked": best} | headline, panels)
    files.write_bytes(path := RunFolder.of(config).comparison, page.encode())
    say("compare", f"picked {best}; the report is {path}")
    return table


def _train_and_measure(config: Config, base: Plan) -> tuple[Plan, dict[str, Any], int]:
    """Do `xfm run` on the records of `base`. Return the plan, the metrics and the latency."""
    records = base.needed_records()
    if base.parent:
        config = changed(config, {"data.frozen_schema": f"{records.folder}/schema.json"})
    with planning(config, build=False) as planner, TemporaryDirectory() as scratch:
        entry = planner.entry(config, records, base.entry.inputs, None)
        plan = planner.exclusive(lambda: Plan(planner, config, entry, records))
        steps.train(plan)
        results = evaluate(plan)
        folder = None
        # Do not replace a served model that has daily updates. If nothing is published, measure
        # the latency on a temporary export.
        if not (plan.run.has_updates or plan.run.withdrawn_version(entry)):
            with suppress(Withheld):
                folder = steps.ensure_exported(plan)
        if not folder:
            folder = f"{scratch}/export"
            write_version(plan, folder, side_tables.for_export(plan))
        return plan, results, _median_latency_us(Export(folder))


def _median_latency_us(export: Export) -> int:
    row, times = example_rows(export.inputs, 1), []
    for _ in range(LATENCY_REQUESTS):
        started = time.perf_counter()
        export.run("serving_default", row)
        times.append(time.perf_counter() - started)
    return round(float(np.median(times)) * 1e6)
