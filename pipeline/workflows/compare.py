"""Training several models on the same records, and picking one by validation."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.config.variants import BASELINE, variant
from pipeline.errors import UserError
from pipeline.evaluation import charts, metrics, report
from pipeline.evaluation.metrics import Scored
from pipeline.evaluation.report import Panel
from pipeline.evaluation.scoring import score_split
from pipeline.model.checkpoints import Trained
from pipeline.runs.layout import RunFolder
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.serving.exports import Export
from pipeline.serving.requests import made_up_rows
from pipeline.stages import Stages
from pipeline.workflows.planning import Plan, first_training, planning

RESAMPLES = 100
REQUESTS = 200
TABLE_NOTE = (
    "Best on validation first. An interval that spans 0 is no clear difference. Latency is for one "
    "row, in a Session."
)


def compare_models(config: Config, models: Sequence[str]) -> pd.DataFrame:
    """One row per model, the best on validation first."""
    config = first_training(config)
    if not (
        config.data.test or config.data.split.test
    ):  # no other rows could tell the models apart
        config = changed(config, {"train.learn_validation": False})
    configs = {name: variant(config, name) for name in dict.fromkeys([BASELINE, *models])}
    watched, lines, histories = config.train.watched, [], {}
    scored: dict[str, Scored] = {}
    with planning(config, build=True) as planner:
        base = planner.afresh()
        records = base.needed_records()
        if not records.rows("validation"):
            raise UserError("compare picks by the validation rows, and there are none")
        splits = [split for split in ("validation", "test") if records.rows(split)]
        for name, candidate in configs.items():
            say("compare", f"{name}: {report.describe(candidate)}")
            trained, results, export = _run_on(candidate, base)
            history = trained.progress.history
            histories[name] = [entry["validation"][watched] for entry in history]
            scored[name] = score_split(trained.model, records, splits[-1], candidate)
            keys = dict.fromkeys([watched, *map(config.train.metric_key, config.metrics[:2])])
            lines.append(
                {"model": name}
                | {f"{split} {key}": results[split][key] for split in splits for key in keys}
                | {
                    "parameters": results["train"]["parameters"],
                    "train s": sum(entry["seconds"] for entry in history),
                    "latency us": _latency(export),
                }
            )
        table = pd.DataFrame(lines).dropna(axis=1, how="all")
        table = table.sort_values(
            f"validation {watched}", ascending=metrics.lower_is_better(watched), ignore_index=True
        )
        best, split = table["model"][0], splits[-1]
        gaps = [difference(scored[n], scored[best], config) for n in table.model[1:]]
        intervals = ["picked", *(f"{gap:+.4f} ± {width:.4f}" for gap, width in gaps)]
        table.insert(len(table.columns) - 3, f"{split} {watched} minus {best}'s (95%)", intervals)
        panels = [
            Panel("Models", TABLE_NOTE, table),
            Panel("Learning curves", "On the validation rows.", charts.curves(histories, watched)),
            *report.score_panels(config, scored, results[split]),
            *report.data_panels(records),
        ]
    figures = {name: float(table[name][0]) for name in table if name.endswith(f" {watched}")}
    title, subtitle = f"{config.name}: comparison", f"{len(table)} models on the same rows"
    page = report.render(title, subtitle, {"picked": best} | figures, panels)
    files.write_bytes(path := RunFolder.of(config).comparison, page.encode())
    say("compare", f"picked {best}; the report is {path}")
    return table


def _run_on(config: Config, base: Plan) -> tuple[Trained, dict[str, Any], Export]:
    """As `xfm run`, on the records of `base`. A model that is now updated daily stays served."""
    records = base.needed_records()
    if base.parent:
        config = changed(config, {"data.frozen_schema": f"{records.folder}/schema.json"})
    with planning(config, build=False) as planner:
        entry = planner.entry(config, records, base.entry.inputs, None)
        stages = Stages(planner, lambda: Plan(planner.run, config, entry, records))
        if stages.run.has_updates or stages.run.withdrawn_version(entry):
            stages.train()
            results = stages.evaluate(again=False)
        else:
            results = stages.all()
        return stages.plan.trained, results, Export.of(config)


def difference(one: Scored, other: Scored, config: Config) -> tuple[float, float]:
    """`one`'s metric minus `other`'s, and the half-width of its 95% interval.

    A paired bootstrap: both models get the same resample, of whole groups where there are any.
    """
    key, random = config.train.watched, np.random.default_rng(0)
    groups = np.arange(len(one.labels)) if one.groups is None else one.groups
    units = np.unique(groups, return_inverse=True)[1]

    def gap(weights: np.ndarray) -> float:
        resampled = (each._replace(weights=weights) for each in (one, other))
        values = [metrics.metric(key, each, config) for each in resampled]
        return float(np.subtract(*np.array(values, float)))

    draws = (random.exponential(size=units.max() + 1)[units] for _ in range(RESAMPLES))
    gaps = [gap(one.weights * draw) for draw in draws]
    return gap(one.weights), 1.96 * float(np.std(gaps, ddof=1))


def _latency(export: Export) -> int:
    row, times = made_up_rows(export.inputs, 1), []
    for _ in range(REQUESTS):
        started = time.perf_counter()
        export.run("serving_default", row)
        times.append(time.perf_counter() - started)
    return round(float(np.median(times)) * 1e6)
