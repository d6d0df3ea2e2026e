"""Results as DataFrames, for the terminal and the report alike."""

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

SLICED_FIELDS, SLICES_PER_FIELD, MIN_SLICE_ROWS = 6, 8, 30
PAIR_FLOATS, SHUFFLED_CELLS = 1 << 22, 1 << 18


def metrics_table(results: dict[str, Any]) -> pd.DataFrame:
    before = ", before learning them" if "models" in results else ""
    names = {"validation": f"validation{before}", "test": "test"}
    names["before_update"] = "all, before the update"
    rows = [{"split": name} | results[key] for key, name in names.items() if key in results]
    for baseline, how in (("constant", "a constant"), ("popularity", "popularity")):
        by_split = results.get(baseline, {}).items()
        rows += [{"split": f"{split}, by {how}"} | measured for split, measured in by_split]
    return pd.DataFrame(rows).dropna(axis=1, how="all")


def splits_table(report: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(
        {"split": split, "rows": described["rows"], "mean label": mean_label(described)}
        for split, described in report["splits"].items()
        if described["rows"]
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
    """How far the logit moves, on average, when a field is shuffled among the rows."""
    # Every field costs a pass over every slot, so wide rows are fewer.
    wanted = max(SHUFFLED_CELLS // len(model.schema.fields), 256)
    rows = take(rows, slice(None, None, max(len(rows["ids"]) // wanted, 1)))
    base, moved = model.logits(rows), {}
    for field in model.schema.fields:
        mixed = shuffled(rows, model.schema.columns([field]))
        moved[field.name] = float(np.abs(model.logits(mixed) - base).mean())
    return pd.Series(moved).sort_values(ascending=False)


def pair_strength(model: Model, rows: Rows) -> pd.DataFrame:
    """The standard deviation of each field pair's contribution to the logit."""
    head = model.update_head()
    step = max(PAIR_FLOATS // (head.field_count * len(head.fields) * head.factor_width), 1)
    starts = range(0, min(len(rows["ids"]), 8 * step, 512), min(step, 512))
    batches = (model.gather(take(rows, slice(start, start + starts.step))) for start in starts)
    tensors = (
        Gathered(*(part if part is None else tf.constant(part) for part in batch))
        for batch in batches
    )
    spread = np.concatenate([contributions(head, batch)["pairs"] for batch in tensors]).std(axis=0)
    names = [field.name for field in model.schema.fields]
    return pd.DataFrame(spread + np.triu(spread, 1).T, names, names)


def slices_table(
    config: Config, records: Records, split: str, scored: Predictions, importance: pd.Series
) -> pd.DataFrame:
    """Metrics for the commonest values of the most important fields that have few values."""
    schema, described = records.schema, records.report["fields"]
    by_name = {field.name: field for field in schema.fields}
    named = [name for name in importance.index if described[name]["values"]]
    fields = [by_name[name] for name in named[:SLICED_FIELDS]]
    slots = [schema.slot_fields.index(schema.fields.index(field)) for field in fields]
    ids = np.concatenate([rows["ids"][:, slots] for rows in records.stream(split)])
    lines = []
    for field, column in zip(fields, ids.T, strict=True):
        texts = ["", *described[field.name]["values"]]
        names: dict[int, list[str]] = {}
        kind = field.settings
        own, _ = kind.look_up_distinct(field, kind.prepare_distinct(pa.array(texts)))
        for text, row in zip(texts, np.asarray(own)[0] + field.offset, strict=True):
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
