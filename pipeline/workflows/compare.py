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


def compare_models(config: Config, models: Sequence[str]) -> pd.DataFrame:
    """One row per model, the best on validation first."""
    config = first_training(config)
    configs = {name: variant(config, name) for name in dict.fromkeys([BASELINE, *models])}
    watched, lines, histories = config.train.watched, [], {}
    scored: dict[str, dict[str, Scored]] = {}
    with planning(config, build=True) as planner:
        base = planner.afresh()
        records = base.needed_records()
        if not records.rows("validation"):
            raise UserError("compare picks by the validation rows, and there are none")
        splits = [split for split in ("validation", "test") if records.rows(split)]
        for name, own in configs.items():
            say("compare", f"{name}: {report.describe(own)}")
            trained, found, export = _run_on(own, base)
            history = trained.progress.history
            histories[name] = [entry["validation"][watched] for entry in history]
            for split in splits:
                scored.setdefault(split, {})[name] = score_split(trained.model, records, split, own)
            keys = dict.fromkeys([watched, *map(config.train.metric_key, config.metrics[:2])])
            lines.append(
                {"model": name}
                | {f"{split} {key}": found[split][key] for split in splits for key in keys}
                | {
                    "parameters": found["train"]["parameters"],
                    "train s": sum(entry["seconds"] for entry in history),
                    "latency us": _latency(export),
                }
            )
        table = pd.DataFrame(lines).dropna(axis=1, how="all")
        table = table.sort_values(
            f"validation {watched}", ascending=metrics.lower_is_better(watched), ignore_index=True
        )
        best, split = table["model"][0], splits[-1]
        intervals = [
            difference(scored[split][name], scored[split][best], config) if name != best else None
            for name in table["model"]
        ]
        table.insert(
            len(table.columns) - 3,
            f"{split} {watched} minus {best}'s (95%)",
            [
                "picked" if found is None else f"{found[0]:+.4f} ± {found[1]:.4f}"
                for found in intervals
            ],
        )
        panels = [
            report.Panel(
                "Models",
                "Best on validation first. An interval that spans 0 is no clear difference. "
                "Latency is for one row, in a Session.",
                table,
            ),
            report.Panel(
                "Learning curves", "On the validation rows.", charts.curves(histories, watched)
            ),
            *report.score_panels(config, scored[split], found[split]),
            *report.data_panels(records),
        ]
    headline = {"picked": best} | {
        name: float(table[name][0]) for name in table if name.endswith(f" {watched}")
    }
    path = RunFolder.of(config).comparison
    files.write_bytes(
        path,
        report.render(
            f"{config.name}: comparison", f"{len(table)} models on the same rows", headline, panels
        ).encode(),
    )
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
            found = stages.evaluate(again=False)
        else:
            found = stages.all()
        return stages.plan.trained, found, Export.of(stages.run)


def difference(one: Scored, other: Scored, config: Config) -> tuple[float, float]:
    """`one`'s metric minus `other`'s, and the half-width of its 95% interval.

    A paired bootstrap: both models get the same resample, of whole groups where there are any.
    """
    key, random = config.train.watched, np.random.default_rng(0)
    units = (
        np.arange(len(one.labels))
        if one.groups is None
        else np.unique(one.groups, return_inverse=True)[1]
    )

    def gap(weights: np.ndarray) -> float:
        values = [
            metrics.metric(key, each._replace(weights=weights), config) for each in (one, other)
        ]
        return float(np.subtract(*np.array(values, float)))

    gaps = [
        gap(one.weights * random.exponential(size=units.max() + 1)[units]) for _ in range(RESAMPLES)
    ]
    return gap(one.weights), 1.96 * float(np.std(gaps, ddof=1))


def _latency(export: Export) -> int:
    row, times = made_up_rows(export.schema, 1), []
    for _ in range(REQUESTS):
        started = time.perf_counter()
        export.run("serving_default", row)
        times.append(time.perf_counter() - started)
    return round(float(np.median(times)) * 1e6)
