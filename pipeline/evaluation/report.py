"""Build `report.html`, a single self-contained page."""

import html
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from pipeline.config import Config
from pipeline.evaluation import charts, tables
from pipeline.features.records import Records
from pipeline.model.checkpoints import Trained
from pipeline.runs.ledger import Entry
from pipeline.runtime.console import cell
from pipeline.tasks.metrics import Predictions

SAMPLE_ROWS = 2048  # for field importance and pair strength, which score the sample many times


class Panel(NamedTuple):
    title: str
    note: str
    content: str | pd.DataFrame  # a chart's data URL, or a table


class Page(str):
    """HTML that a notebook renders in an iframe, which isolates its styles."""

    def _repr_html_(self) -> str:
        return f'<iframe sandbox width="100%" height="900" srcdoc="{html.escape(self)}"></iframe>'

    def __repr__(self) -> str:
        return f"<a report of {len(self):,} characters>"


def run_report(
    config: Config,
    trained: Trained,
    records: Records,
    results: dict[str, Any],
    scored: dict[str, Predictions],
    updates: Sequence[Entry],
) -> str:
    """Render the report of one training. `updates` are the daily updates that led to it."""
    model, history = trained.model, trained.progress.history
    task, monitor = config.task, config.task.monitor.name
    split = list(scored)[-1] if scored else "train"
    sample = records.sample(split, SAMPLE_ROWS)
    importance = tables.field_importance(model, sample)
    lines = {"training": [entry["loss"] for entry in history]}
    panels = _update_panels(config, updates) if updates else []
    if "validation" in results:
        validation = {"validation": [entry["validation"][monitor] for entry in history]}
        if config.objective.loss_is_own_metric and monitor == config.objective.own_metric:
            lines |= validation
        else:
            chart = charts.curves(validation, monitor, trained.progress.best)
            panels.append(Panel("Validation", "Early stopping keeps the best epoch.", chart))
    chart = charts.curves(lines, "loss", trained.progress.best)
    panels.append(
        Panel("Learning curves", "The training loss is measured before each step.", chart)
    )
    panels += score_panels(config, scored, results.get(split, {}))
    note = f"The effect of shuffling one field among {split} rows."
    panels.append(Panel("Field importance", note, charts.importance(importance)))
    if model.head.interaction is not None:
        chart = charts.heat_map(tables.pair_strength(model, sample))
        panels.append(Panel("Field pairs", "How much each pair's contribution varies.", chart))
    if scored or "validation" in results:
        panels.append(Panel("Metrics", "", tables.metrics_table(results)))
    if scored and task.scores_rows:
        slices = tables.slices_table(config, records, split, scored[split], importance)
        note = f"The {split} rows with common values of important fields."
        panels += [Panel("Slices", note, slices)] if len(slices) else []
    headline = {
        f"{split} {key}": results[split][key]
        for key in (metric.name for metric in task.metrics.values())
        if scored and results[split][key] is not None
    }
    if baseline := results[task.baseline].get(split):
        key = task.own_metric.name
        headline[f"{task.baseline_description}'s {key}"] = baseline[key]
    headline |= {"training rows": records.rows("train"), "parameters": model.parameters}
    return render(config.name, config.description, headline, panels + data_panels(records))


def _update_panels(config: Config, updates: Sequence[Entry]) -> list[Panel]:
    """Chart the served model on each update's logs, and an older version on the same rows."""
    note = "The served model on each update's logs, before it was trained on them."
    served = [each.before.metrics if each.before else {} for each in updates]
    older = [each.older.metrics if each.older else {} for each in updates]
    panels = []
    for key in [metric.name for metric in config.task.metrics.values()][:2]:
        models = {"served": served} | ({"an older version": older} if any(older) else {})
        lines = {name: [day.get(key) for day in days] for name, days in models.items()}
        if served[-1].get(key) is not None:
            panels.append(Panel(f"Next-day {key}", note, charts.curves(lines, "", x="update")))
    if config.task.predicts_label:
        lines = {key: [day.get(key) for day in served] for key in ("mean_score", "mean_label")}
        panels.append(Panel("Next-day calibration", note, charts.curves(lines, "", x="update")))
    return panels


def score_panels(
    config: Config, scored: Mapping[str, Predictions], metrics: Mapping[str, Any]
) -> list[Panel]:
    """Build the ROC and calibration panels, where the task has them."""
    panels = []
    if metrics.get("auc") is not None:
        note = "How well the scores put positives above negatives."
        panels.append(Panel("ROC", note, charts.roc(scored)))
    if scored and config.task.predicts_label:
        note = f"{charts.CALIBRATION_BINS} bins with equally many rows. The diagonal is ideal."
        panels.append(Panel("Calibration", note, charts.calibration(scored, config)))
    return panels


def data_panels(records: Records) -> list[Panel]:
    counts = ", ".join(
        f"{count:,} {what.replace('_', ' ')}" for what, count in records.report["rows"].items()
    )
    note = (
        "Measured on the training rows. Colliding: the share of values that share a hash bucket. "
        "Unknown: occurrences of out-of-vocabulary values."
    )
    return [
        Panel("Data", f"Rows: {counts}.", tables.splits_table(records.report)),
        Panel("Fields", note, tables.fields_table(records.report)),
    ]


def render(title: str, subtitle: str, headline: Mapping[str, Any], panels: list[Panel]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.evaluation", "."), autoescape=True
    )
    environment.filters["cell"] = cell
    return environment.get_template("report.html.j2").render(
        title=title, subtitle=subtitle, headline=headline, panels=panels
    )
