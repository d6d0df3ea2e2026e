"""Training several models on the same records, and picking one by validation."""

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
from pipeline.lifecycle import steps
from pipeline.lifecycle.evaluate import evaluate
from pipeline.lifecycle.plan import Plan, first_training, planning
from pipeline.lifecycle.publish import write_version
from pipeline.runs.layout import RunFolder
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.serving.exports import Export
from pipeline.serving.requests import example_rows
from pipeline.workflows.variants import BASELINE, variant

REQUESTS = 200
TABLE_NOTE = (
    "Best on validation first. An interval that spans 0 is no clear difference. Latency is for one "
    "row, in a Session."
)


def compare_models(config: Config, models: Sequence[str]) -> pd.DataFrame:
    """One row per model, the best on validation first."""
    config = first_training(config)
    configs = {name: variant(config, name) for name in dict.fromkeys([BASELINE, *models])}
    task, lines, histories, predictions = config.task, [], {}, {}
    monitor = task.monitor.name
    keys = dict.fromkeys([monitor, *(metric.name for metric in [*task.metrics.values()][:2])])
    with planning(config, build=True) as planner:
        base = planner.from_scratch()
        records = base.needed_records()
        if not records.rows("validation"):
            raise UserError("compare picks by the validation rows, and there are none")
        *_, split = splits = records.held_out
        for name, candidate in configs.items():
            say("compare", f"{name}: {candidate.description}")
            plan, results, latency = _run_on(candidate, base)
            if not (scores := held_out_scores(plan.trained, split, candidate)):
                raise UserError(f"{plan.trained.folder} has no saved scores. Delete that run")
            predictions[name], history = scores.model, plan.trained.progress.history
            histories[name] = [epoch["validation"][monitor] for epoch in history]
            lines.append(
                {"model": name}
                | {f"{split} {key}": results[split][key] for split in splits for key in keys}
                | {
                    "parameters": results["train"]["parameters"],
                    "train s": sum(epoch["seconds"] for epoch in history),
                    "latency us": latency,
                }
            )
        table = pd.DataFrame(lines).dropna(axis=1, how="all")
        ascending = not task.monitor.higher_is_better
        table = table.sort_values(f"validation {monitor}", ascending=ascending, ignore_index=True)
        best, *others = table["model"]
        gaps = (Comparison(task.monitor, predictions[name], predictions[best]) for name in others)
        intervals = [f"{c.candidate - c.reference:+.4f} ± {c.noise(1.96):.4f}" for c in gaps]
        title = f"{split} {monitor} minus {best}'s (95%)"
        table.insert(len(table.columns) - 3, title, ["picked", *intervals])
        panels = [
            Panel("Models", TABLE_NOTE, table),
            Panel("Learning curves", "On the validation rows.", charts.curves(histories, monitor)),
            *report.score_panels(config, predictions, results[split]),
            *report.data_panels(records),
        ]
    figures = {name: float(table[name][0]) for name in table if name.endswith(f" {monitor}")}
    title, subtitle = f"{config.name}: comparison", f"{len(table)} models on the same rows"
    page = report.render(title, subtitle, {"picked": best} | figures, panels)
    files.write_bytes(path := RunFolder.of(config).comparison, page.encode())
    say("compare", f"picked {best}; the report is {path}")
    return table


def _run_on(config: Config, base: Plan) -> tuple[Plan, dict[str, Any], int]:
    """As `xfm run`, on the records of `base`. Also returns the metrics and the latency."""
    records = base.needed_records()
    if base.parent:
        config = changed(config, {"data.frozen_schema": f"{records.folder}/schema.json"})
    with planning(config, build=False) as planner, TemporaryDirectory() as scratch:
        entry = planner.entry(config, records, base.entry.inputs, None)
        plan = planner.exclusive(lambda: Plan(planner, config, entry, records))
        steps.train(plan)
        results, folder = evaluate(plan), None
        # A model that is now updated daily stays served, and a useless one is still compared.
        if not (plan.run.has_updates or plan.run.withdrawn_version(entry)):
            with suppress(Withheld):
                folder = steps.ensure_exported(plan)
        if not folder:
            write_version(plan, folder := f"{scratch}/export")
        return plan, results, _latency(Export(folder))


def _latency(export: Export) -> int:
    row, times = example_rows(export.inputs, 1), []
    for _ in range(REQUESTS):
        started = time.perf_counter()
        export.run("serving_default", row)
        times.append(time.perf_counter() - started)
    return round(float(np.median(times)) * 1e6)
