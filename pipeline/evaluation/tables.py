"""Results as DataFrames, for both the terminal and the report."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

from fm_layers.head import Gathered
from pipeline.config import Config
from pipeline.features.records import Records, Rows, mean_label, shuffled, take
from pipeline.model.explanation import contributions
from pipeline.model.model import Model
from pipeline.tasks.metrics import Predictions

SLICED_FIELDS, SLICES_PER_FIELD = 6, 8  # keep the table of slices short enough to read
MIN_SLICE_ROWS = 30  # metrics on fewer rows are mostly noise
SHUFFLED_CELLS = 1 << 18  # rows x fields, which bounds the time of permutation importance
MIN_SHUFFLED_ROWS = 256  # enough to rank the fields
PAIR_FLOATS = 1 << 22  # bounds the memory of a batch of pair contributions
PAIR_ROWS, PAIR_BATCHES = 512, 8  # bound the time; the heat map needs only a rough estimate


def metrics_table(results: dict[str, Any]) -> pd.DataFrame:
    before = ", before learning them" if "models" in results else ""
    names = {"validation": f"validation{before}", "test": "test"}
    names["before_update"] = "all, before the update"
    names["older_version"] = "all, by an older version"
    rows = [{"split": name} | results[key] for key, name in names.items() if key in results]
    for baseline, how in (("constant", "a constant"), ("popularity", "popularity")):
        by_split = results.get(baseline, {}).items()
        rows += [{"split": f"{split}, by {how}"} | measured for split, measured in by_split]
    return pd.DataFrame(rows).dropna(axis=1, how="all")


def splits_table(report: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(
        {"split": split, "rows": summary["rows"], "mean label": mean_label(summary)}
        for split, summary in report["splits"].items()
        if summary["rows"]
    )


def fields_table(report: dict[str, Any]) -> pd.DataFrame:
    names = {
        "type": "type",
        "distinct": "distinct",
        "table_rows": "table rows",
        "slots": "slots",
        "missing_share": "missing",
        "truncated_share": "truncated",
        "collision_share": "colliding",
        "unknown": "unknown",
    }
    frame = pd.DataFrame(report["fields"].values(), pd.Index(report["fields"], name="field"))
    return frame.filter(list(names)).rename(columns=names).reset_index()


def field_importance(model: Model, rows: Rows) -> pd.Series:
    """Compute permutation importance: the mean change in the logit when a field is shuffled."""
    # Every field costs a pass over every slot, so use fewer rows when there are many fields.
    sample_rows = max(SHUFFLED_CELLS // len(model.schema.fields), MIN_SHUFFLED_ROWS)
    rows = take(rows, slice(None, None, max(len(rows["ids"]) // sample_rows, 1)))
    base, importances = model.logits(rows), {}
    for field in model.schema.fields:
        permuted = shuffled(rows, model.schema.columns([field]))
        importances[field.name] = float(np.abs(model.logits(permuted) - base).mean())
    return pd.Series(importances).sort_values(ascending=False)


def pair_strength(model: Model, rows: Rows) -> pd.DataFrame:
    """Compute the standard deviation of each field pair's contribution to the logit."""
    head = model.update_head()
    step = max(PAIR_FLOATS // (head.field_count * len(head.fields) * head.factor_width), 1)
    starts = range(0, min(len(rows["ids"]), PAIR_BATCHES * step, PAIR_ROWS), min(step, PAIR_ROWS))
    batches = (model.gather(take(rows, slice(start, start + starts.step))) for start in starts)
    tensors = (
        Gathered(*(part if part is None else tf.constant(part) for part in batch))
        for batch in batches
    )
    deviations = np.concatenate([contributions(head, batch)["pairs"] for batch in tensors]).std(
        axis=0
    )
    names = [field.name for field in model.schema.fields]
    return pd.DataFrame(deviations + np.triu(deviations, 1).T, names, names)


def slices_table(
    config: Config, records: Records, split: str, scored: Predictions, importance: pd.Series
) -> pd.DataFrame:
    """Compute metrics for the most common values of important low-cardinality fields."""
    schema, summary = records.schema, records.report["fields"]
    by_name = {field.name: field for field in schema.fields}
    named = [name for name in importance.index if summary[name]["values"]]
    fields = [by_name[name] for name in named[:SLICED_FIELDS]]
    slots = [schema.slot_fields.index(schema.fields.index(field)) for field in fields]
    ids = np.concatenate([rows["ids"][:, slots] for rows in records.stream(split)])
    lines = []
    for field, column in zip(fields, ids.T, strict=True):
        texts = ["", *summary[field.name]["values"]]
        names: dict[int, list[str]] = {}
        kind = field.settings
        local_ids, _ = kind.look_up_distinct(field, kind.prepare_distinct(pa.array(texts)))
        for text, row in zip(texts, np.asarray(local_ids)[0] + field.offset, strict=True):
            names.setdefault(row, []).append(text or "(missing)")
        counts = pd.Series(column).value_counts()
        for row in counts[counts >= MIN_SLICE_ROWS].index[:SLICES_PER_FIELD]:
            sliced = scored.take(column == row)
            if sliced.weights.any():
                lines.append(
                    {"field": field.name, "value": ", ".join(names.get(row, ["(unseen)"]))}
                    | config.task.measure(sliced)
                )
    return pd.DataFrame(lines).dropna(axis=1, how="all")
