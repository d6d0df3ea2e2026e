"""`xfm init`: a config drafted from a sample of the data."""

import json
import math
import re
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from pipeline.config import limits
from pipeline.config.root import field_name_for
from pipeline.errors import UserError
from pipeline.reading.cells import DECIMAL, as_numbers
from pipeline.reading.coded import distinct_of
from pipeline.reading.sample import sample_file
from pipeline.runtime import files

ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|user|item|zip|code|key|uid|sku)s?$)|[a-z]I[dD]$")
TIME_NAME = re.compile(r"(?i)time|date|(^|_)(ts|at)$")
AMOUNT_NAME = re.compile(
    r"(?i)(^|[^a-z])(age|amount|count|distance|duration|length|price|size|time|year)s?$"
)
FEW_INTEGERS = 32
LEAK_ROWS = 20  # in each group of rows whose labels are compared


def draft_config(pattern: str, label: str) -> str:
    path = files.expand([pattern])[0]
    table, label, data = sample_file(path, label)
    labels, unreadable = as_numbers(table[label].combine_chunks())
    if unreadable.mean() > 0.5:
        raise UserError(
            f"{label} holds text such as {table[label][int(unreadable.argmax())].as_py()!r}. "
            "A label is a number, or true/false"
        )
    binary = np.isin(labels[~np.isnan(labels)], (-1, 0, 1)).mean() > 0.99
    name = field_name_for(PurePath(path).name.partition(".")[0])
    lines = [
        f"# Drafted from {len(table):,} rows. Check the types, and add `side: item` to item fields."
    ]
    lines += [f"workdir: runs/{name}", "data:", f"  train: {_quoted(pattern)}"]
    lines += [f"  {key}: {_quoted(value)}" for key, value in (data | {"label": label}).items()]
    objective = "logistic" if binary else "squared"
    if data.get("format") in ("libsvm", "libffm"):
        if any(table["qid"].to_pylist()):
            lines, objective = [*lines, "  group: qid"], "lambda"
        lines.append("# The fields come from the file.")
    else:
        lines += _field_lines(table.drop_columns(label), labels, data.get("decimal", "."))
    lines += [
        "model:",
        "  interaction: fm  # `xfm compare` tries others",
        "train:",
        f"  objective: {objective}",
    ]
    return "\n".join(lines) + "\n"


def _field_lines(table: pa.Table, labels: np.ndarray, decimal: str) -> list[str]:
    if table.num_columns > limits.FIELDS:
        raise UserError(
            f"there are {table.num_columns:,} columns; the limit is {limits.FIELDS:,} fields"
        )
    roles: dict[str, str] = {}
    lines, names = [], set()
    for column in table.column_names:
        text = table[column].combine_chunks()
        settings, note = _guess(column, text, decimal)
        if isinstance(settings, dict) and _gives_away(labels, text, decimal):
            settings, note = None, "it gives the label away, so it is probably not known in time"
        if isinstance(settings, dict):
            name = field_name_for(column)
            while name.lower() in names:
                name += "_"
            names.add(name.lower())
            settings = ({} if name == column else {"column": column}) | settings
            written = ", ".join(f"{key}: {_quoted(value)}" for key, value in settings.items())
            lines.append(f"  {_quoted(name)}: {{{written}}}  # {note}")
        else:
            lines.append(f"  # {_quoted(column)} is left out: {note}")
            if settings:
                roles.setdefault(settings, _quoted(column))
    if not names:
        raise UserError(
            "no column can be a field: each is constant, unique or gives the label away"
        )
    head = [f"  key: {roles['key']}"] if "key" in roles else []
    if "time" in roles:
        head.append(f"  # time: {roles['time']}  # uncomment to test on the latest rows")
    return [*head, "fields:", *lines]


def _guess(name: str, text: pa.Array, decimal: str) -> tuple[dict[str, Any] | str | None, str]:
    """A field's settings, or else the column's role if it has one; and why."""
    text = pc.utf8_trim_whitespace(text)
    present = text.filter(pc.not_equal(text, ""))
    distinct, missing = len(present.unique()), 1 - len(present) / len(text)
    note = f"{distinct:,} values" + (f", {missing:.0%} missing" if missing >= 0.005 else "")
    if len(text.unique()) == 1:
        return None, "it is the same in every row"
    numbers, unreadable = as_numbers(present, decimal)
    numbers = numbers[np.isfinite(numbers)]
    numeric = len(numbers) > 0 and unreadable.mean() <= 0.005
    dated = _share(present, r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})(\b|T)") > 0.99
    if distinct > FEW_INTEGERS and (
        dated or (numeric and TIME_NAME.search(name) and numbers.min() > 1e8)
    ):
        return "time", "it is a time"
    if numeric and (numbers != numbers.round()).any():
        return {"type": "numeric"}, note
    if _share(present, r"^\[.*\]$") > 0.9:
        return None, "it holds printed lists; save them as Parquet lists, or join them with |"
    if multi := _multi(present, distinct):
        return multi, note
    if distinct == len(text) or distinct > max(0.98 * len(text), 1000):
        return "key", "it is different in every row"
    if not numeric or distinct <= FEW_INTEGERS or ID_NAME.search(name) or _share(present, r"^0\d"):
        return {"type": "categorical"}, note
    if AMOUNT_NAME.search(name) or _looks_like_counts(numbers):
        return {"type": "numeric"}, f"{note}; make it categorical if these are ids"
    return {"type": "categorical"}, f"{note}; make it numeric if these are amounts"


def _gives_away(labels: np.ndarray, text: pa.Array, decimal: str) -> bool:
    """Whether the column's common values, or its rank as a number, explain nearly all the label."""
    known = np.isfinite(labels)
    labels, text = labels[known], text.filter(known)
    if len(labels) < 10 * LEAK_ROWS:
        return False
    values = distinct_of(text)[1] + 1
    values[np.bincount(values)[values] < LEAK_ROWS] = 0
    numbers = as_numbers(text, decimal)[0]
    edges = np.sort(numbers)[::LEAK_ROWS]
    for groups in (values, np.searchsorted(edges, numbers)):
        means = np.bincount(groups, labels) / np.maximum(np.bincount(groups), 1)
        if np.var(labels - means[groups]) < 0.02 * np.var(labels):
            return True
    return False


def _multi(present: pa.Array, distinct: int) -> dict[str, Any] | None:
    """Lists reuse few values in many combinations; names that hold a comma do not."""
    for separator in "|;, ":
        if _share(present, re.escape(separator)) < 0.1:
            continue
        tokens = pc.utf8_trim_whitespace(pc.split_pattern(present, separator).flatten())
        settings = {"type": "multi", "separator": separator}
        if _share(tokens, f"^[^:]+:{DECIMAL}$") > 0.9:
            return settings | {"weighted": True}
        if separator == "|" or len(tokens.unique()) < distinct / 2:
            return settings
    return None


def _looks_like_counts(numbers: np.ndarray) -> bool:
    """Amounts have a long upper tail, and neighbouring amounts are about equally common."""
    _, counts = np.unique(numbers, return_counts=True)
    both, gaps = counts[1:] + counts[:-1], np.diff(counts)
    rough = (both >= 20).sum() >= 5 and np.median((gaps**2 / both)[both >= 20]) > 3
    low, middle, high = np.quantile(numbers, [0.001, 0.5, 0.999])
    return bool(not rough and high - middle > 2 * (middle - low))


def _share(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0)


def _quoted(value: object) -> str:
    """YAML for a value, on one line whatever it holds."""
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"(?!(?i:null|true|false)$)[A-Za-z][\w./-]*", value, re.ASCII):
        return value
    return yaml.safe_dump(value, default_style='"', width=math.inf, allow_unicode=True).strip()
