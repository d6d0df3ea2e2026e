"""`xfm init`: draft a config from a sample of the data."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pandas as pd
import xxhash
import yaml

from pipeline.config import Config, DataConfig, limits, load_config
from pipeline.config.inputs import field_name_for
from pipeline.config.loading import from_yaml
from pipeline.errors import UserError, suggest
from pipeline.reading import frames
from pipeline.reading.block import matching_indices
from pipeline.reading.cells import as_labels, normalize_text
from pipeline.reading.conversions import as_numbers
from pipeline.reading.sample import Sample, sample_files
from pipeline.reading.sources import SPARSE_FORMATS
from pipeline.runtime import files
from pipeline.workflows.type_inference import Cells, Guess, Settings, guess_vector

QUERY_NAME = re.compile(r"(?i)^(qid|query|(query|search|srch)[ _]?id)$")
USER_NAME = re.compile(r"(?i)user|uid|customer|member|visitor|account|session")
ITEM_NAME = re.compile(r"(?i)item|iid|product|movie|film|song|track|artist|book|article|sku|video")
LABEL_NAME = re.compile(r"(?i)^(y|target|class|rating|score|outcome|.*(click|label|convert).*)$")
NON_EVENT_TIME_NAME = re.compile(r"(?i)birth|dob|sign|regist|join|release|publish|expir|since")
POSITIVE_TEXT = re.compile(r"^(t|y|pos|good|click|convert|buy|bought|purchase|like|success|won|>)")
NEGATIVE_TEXT = re.compile(r"^(f|n|un|dis|bad|<)")

MAX_STRAY_LABELS = 0.01  # relative to the rarer class; a few typos do not make a third class
MIN_LABELS_PER_QUERY = 1.05  # mean distinct labels; ranking needs queries whose labels differ
SMALL_DATA = 50  # with fewer rows or queries, the default split would hold out too few
MAX_TIED_TIMES = 0.15  # equal times go to one split, so a common time would distort the shares


def draft_config(
    pattern: str,
    label: str | None = None,
    objective: str | None = None,
    implicit: bool = False,
    tables: Sequence[str] = (),
) -> str:
    """Return a drafted config as YAML.

    Without `label`, a column named "label" is used. If there is none, a log of only users and items
    is treated as implicit feedback.
    """
    draft = Draft(sample_files(pattern, label), objective, implicit, tables)
    return draft.yaml({"workdir": f"runs/{_name_for(pattern)}"}, {"train": pattern})


def drafted_config(
    data: str | pd.DataFrame,
    label: str | None,
    objective: str | None,
    implicit: bool,
    tables: Sequence[str],
    workdir: str | None,
) -> Config:
    """Draft a config. A DataFrame is saved under its content hash, so no other is overwritten."""
    if isinstance(data, pd.DataFrame):
        workdir = workdir or "runs/frame"
        saved = frames.save(frames.as_table(data), files.temporary_path(f"{workdir}/rows.parquet"))
        data = f"{workdir}/rows-{xxhash.xxh3_64_hexdigest(files.read_mapped(saved))}.parquet"
        files.mirror(saved, data)
        files.remove(saved)
    settings = from_yaml(draft_config(data, label, objective, implicit, tables))
    return load_config(settings | ({"workdir": workdir} if workdir else {}))


def _name_for(pattern: str) -> str:
    stem = re.sub(r"[*?\[].*", "", pattern).rstrip("/")
    return field_name_for(PurePath(stem).name.partition(".")[0] or "model")


def infer_columns(sample: Sample) -> tuple[dict[str, Cells], dict[str, Guess]]:
    """Return each column's cells and its inferred type, both by column name."""
    table, decimal = sample.table, sample.settings.get("decimal", ".")
    cells = {
        name: Cells(name, table[name].combine_chunks(), decimal) for name in table.column_names
    }
    guesses = {name: each.guess(name in sample.lists) for name, each in cells.items()}
    return cells, guesses | {name: guess_vector(each) for name, each in sample.vectors.items()}


class Draft:
    """The settings inferred from a sample, with the reasons to print as YAML comments."""

    def __init__(
        self, sample: Sample, objective: str | None, implicit: bool, tables: Sequence[str]
    ) -> None:
        self.sample = sample
        self.data = dict(sample.settings)  # the config's `data` section
        self.notes: dict[str, str] = {}  # comments, by key of `data`
        self.joined: dict[str, dict[str, Guess]] = {}  # by side table and column
        self.cells, self.guesses = infer_columns(sample)
        columns = sample.table.column_names
        if not implicit and (matches := matching_indices("label", columns)):
            self.data.setdefault("label", columns[matches[0]])
        label = self.cells.pop(self.data["label"]) if "label" in self.data else None
        self.guesses.pop(self.data.get("label", ""), None)
        self.objective = self._read_labels(label, objective) if label else "pairwise"
        if implicit or not label:
            self._choose_user_and_item(implicit)
        else:
            self._choose_query()
        self.objective = objective or self.objective
        for table in tables:
            self._add_table(table)
        self._choose_roles()
        self._choose_split()

    def _read_labels(self, label: Cells, objective: str | None) -> str:
        """Validate the labels, exclude columns that leak them, and return a suitable objective."""
        texts = normalize_text(label.present).to_pandas()
        counts, numbers = texts.value_counts(), label.numbers
        if len(counts) < 2 and self.sample.whole:
            raise UserError(
                f"{label.name} is the same in every row. If all rows are positives, add --implicit"
            )
        classes = counts.index[:2].tolist()
        is_binary = len(classes) == 2 and counts[2:].sum() <= MAX_STRAY_LABELS * counts.iloc[1]
        standard_numbers = any(np.isin(numbers, pair).all() for pair in ((0, 1), (-1, 1)))
        standard_classes = is_binary and set(classes) in ({"0", "1"}, {"-1", "1"})
        is_standard = (standard_numbers and label.numeric) or standard_classes
        if is_binary and not is_standard and objective != "squared":
            values = as_numbers(normalize_text(label.present), label.decimal)[0]

            def positive_rank(text: str) -> tuple[float, ...]:
                """The positive class is the larger number, the yes-like word, or the rarer one."""
                number = np.nan_to_num(values[(texts == text).argmax()])
                return (
                    number,
                    bool(POSITIVE_TEXT.match(text)) - bool(NEGATIVE_TEXT.match(text)),
                    -counts[text],
                )

            originals = (
                label.present[(texts == c).argmax()].as_py()
                for c in sorted(classes, key=positive_rank)
            )
            self.data["negative"], self.data["positive"] = originals
            self.notes["positive"] = "scores are the probability of this class"
        elif len(label.words) > len(label.present) / 2:
            raise UserError(
                f"{label.name} holds text such as {label.words[0].as_py()!r}, with {len(counts):,} "
                "distinct values. A label must be a number, or one of two classes"
            )
        elif not objective and label.is_id(named="columns" not in self.data):
            raise UserError(
                f"{label.name} looks like an id, which cannot be predicted as a number. For a "
                "log of users and their items, leave out --label. If it is an amount, add "
                "--objective squared"
            )
        self.labels = as_labels(label.text, DataConfig(train=["-"], **self.data))
        for name, guess in self.guesses.items():
            is_input = guess.settings or guess.parts or guess.role == "time"
            length = (guess.settings or {}).get("length")
            cells = self.cells.get(name)
            if is_input and cells and cells.leaks_label(self.labels, length):
                self.guesses[name] = Guess(
                    "it leaks the label, so it is probably not available at serving time"
                )
        return "logistic" if is_standard or "positive" in self.data else "squared"

    def _choose_user_and_item(self, implicit: bool) -> None:
        """Set up implicit feedback, keeping only columns that describe the user or the item."""
        names = [name for name in self.cells if self.guesses[name].role != "time"]
        for name in self.guesses.keys() - names:
            self.guesses[name] = replace(self.guesses[name], settings=None, parts={})
        names = [
            n
            for n in names
            if self.guesses[n].settings or USER_NAME.search(n) or ITEM_NAME.search(n)
        ]
        is_pair_log = len(names) == 2 and not any(map(LABEL_NAME.match, names))
        if len(names) < 2 or not (implicit or is_pair_log):
            likely = [name for name in self.cells if LABEL_NAME.match(name)] or list(self.cells)
            raise UserError(
                f"name the column to predict with --label. {suggest('label', likely)} For a log of "
                "users and the items that they chose, add --implicit"
            )
        user = min(
            names, key=lambda name: (not USER_NAME.search(name), bool(ITEM_NAME.search(name)))
        )

        def item_rank(name: str) -> tuple[bool, bool]:
            """An order's or a session's id belongs to one user, and so is not an item."""
            values = self.cells[name].text.to_numpy(False)
            return _is_function_of(self.cells[user], values), not ITEM_NAME.search(name)

        item = min((name for name in names if name != user), key=item_rank)
        self.data |= {"implicit": True, "group": user, "item": item}
        self.notes["implicit"] = "every row is a positive"
        self.objective = "als"
        users, items = (self.cells[name].text.to_numpy(False) for name in (user, item))
        for name in names:
            if name not in (user, item) and not _is_function_of(self.cells[name], users):
                self.guesses[name] = Guess("it is not known when items are recommended")
                if not _is_function_of(self.cells[name], items):
                    continue
                guess = self.cells[name].guess(name in self.sample.lists)
                if guess.settings:
                    self.guesses[name] = Guess(guess.note, guess.settings | {"side": "item"})
        for name, side in ((user, {}), (item, {"side": "item"})):
            self.guesses[name] = Guess(
                f"{len(self.cells[name].distinct):,} values", {"type": "categorical"} | side
            )

    def _choose_query(self) -> None:
        """Switch to ranking if a query id column groups rows with different labels."""
        for name in filter(QUERY_NAME.match, self.cells):
            queries = self.cells[name].text.to_numpy(False)
            pairs = set(zip(queries, np.nan_to_num(self.labels), strict=True))
            query_count = len(self.cells[name].text.unique())
            if query_count > 1 and len(pairs) > MIN_LABELS_PER_QUERY * query_count:
                self.data["group"] = name
                self.guesses[name] = Guess("it is the query")
                self.objective = (
                    "lambda" if np.nanmax(self.labels) <= limits.MAX_GRADE else "pairwise"
                )
                return

    def _choose_roles(self) -> None:
        """Choose `data.key`, `data.missing` and `data.time`."""

        def with_role(role: str) -> list[str]:
            return [name for name, guess in self.guesses.items() if guess.role == role]

        if keys := with_role("key"):
            self.data["key"] = keys[0]
        if words := {
            w for _, _, g in self._columns() if g.settings for w in g.data.get("missing", ())
        }:
            self.data["missing"] = sorted(words)
        events = [name for name in with_role("time") if not NON_EVENT_TIME_NAME.search(name)]
        complete = [
            name for name in events if len(self.cells[name].present) == len(self.sample.table)
        ]
        time = max(complete, key=lambda name: len(self.cells[name].distinct), default=None)
        by_query = "group" in self.data and "implicit" not in self.data
        if time and not by_query and _can_be_split(self.cells[time]):
            self.data |= {"time": time} | self.guesses[time].data
            self.notes["time"] = "the latest rows are held out, since serving sees later data"

    def _choose_split(self) -> None:
        by_query = "group" in self.data and "implicit" not in self.data
        units = len(self.cells[self.data["group"]].distinct) if by_query else self.sample.rows
        if units < SMALL_DATA:
            self.data["split"] = {"validation": 0.25, "test": 0.25}
            self.notes["split"] = f"there are only {units} {'queries' if by_query else 'rows'}"

    def _add_table(self, pattern: str) -> None:
        """Add a side table. Its join key is the shared column with the most distinct values."""
        sample = sample_files(pattern, None)
        cells, guesses = infer_columns(sample)
        shared = [name for name in cells if matching_indices(name, list(self.cells))]
        if not shared:
            raise UserError(f"{pattern} shares no column with the log, so it has no join key")
        key = max(shared, key=lambda name: len(cells[name].distinct))
        settings = {"path": pattern, "key": key} | {
            k: v for k, v in sample.settings.items() if k == "columns"
        }
        name = _name_for(pattern)
        self.data.setdefault("tables", {})[name] = settings
        self.joined[name] = {column: guesses[column] for column in guesses if column != key}
        if not any(guess.settings or guess.parts for guess in self.joined[name].values()):
            raise UserError(f"no column of {pattern} can be a field: each is constant or unique")

    def _columns(self) -> list[tuple[str | None, str, Guess]]:
        """List the side table (None for the log), name and guess of every column."""
        by_table = [(None, self.guesses), *self.joined.items()]
        return [(table, *pair) for table, guesses in by_table for pair in guesses.items()]

    def yaml(self, top: Settings, data: Settings) -> str:
        sample = self.sample
        read = f"{sample.rows:,} rows" if sample.whole else "a sample of the rows"
        bad = f", of which {len(sample.rejects):,} cannot be read" if sample.rejects else ""
        lines = [
            f"# Drafted from {read}{bad}. Check the types, and add `side: item` to item fields.",
            "# Remove fields that are known only after the event: they leak the label.",
        ]
        lines += [*(f"{key}: {_inline_yaml(value)}" for key, value in top.items()), "data:"]
        for key, value in (data | self.data).items():
            lines.append(
                f"  {key}: {_inline_yaml(value)}"
                + (f"  # {self.notes[key]}" if key in self.notes else "")
            )
        if self.data.get("format") in SPARSE_FORMATS:
            lines.append("# The fields come from the file.")
        else:
            lines.append("fields:")
            for name, (settings, note) in named_fields(self._columns()).items():
                lines.append(f"  {_inline_yaml(name)}: {_inline_yaml(settings)}  # {note}")
            unused = [
                (name, g.note) for _, name, g in self._columns() if not (g.settings or g.parts)
            ]
            lines += [f"  # {_inline_yaml(name)} is left out: {why}" for name, why in unused]
        lines += ["model:", "  interaction: fm  # `xfm compare` tries others"]
        return "\n".join([*lines, "train:", f"  objective: {_inline_yaml(self.objective)}", ""])


def named_fields(
    columns: Iterable[tuple[str | None, str, Guess]],
) -> dict[str, tuple[Settings, str]]:
    """Turn (side table, column, guess) triples into each field's settings and note, by name."""
    fields: dict[str, tuple[Settings, str]] = {}
    for table, column, guess in columns:
        named = {f"{column}_{part}": settings for part, settings in guess.parts.items()}
        for name, settings in ({column: guess.settings} if guess.settings else named).items():
            name = field_name_for(name)
            while name.lower() in map(str.lower, fields):
                name += "_"
            source = {} if name == column else {"column": column}
            if table:
                source["table"] = table
            fields[name] = settings | source, guess.note
    if not fields:
        raise UserError("no column can be a field: each is constant, unique or leaks the label")
    return fields


def _is_function_of(cells: Cells, keys: np.ndarray) -> bool:
    """Check whether rows with the same key always have the same value in `cells`."""
    return len(set(zip(keys, cells.text.to_pylist(), strict=True))) == len(set(keys))


def _can_be_split(time: Cells) -> bool:
    """Check that no single timestamp covers too many rows for a split by time."""
    return bool(time.present.to_pandas().value_counts(normalize=True).iloc[0] <= MAX_TIED_TIMES)


def _inline_yaml(value: object) -> str:
    """Format any value as one line of YAML."""
    if isinstance(value, list):
        return f"[{', '.join(map(_inline_yaml, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_inline_yaml(k)}: {_inline_yaml(v)}" for k, v in value.items())
        return "{" + ", ".join(pairs) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"(?!(?i:null|true|false)$)[A-Za-z][\w./-]*", value, re.ASCII):
        return value
    return yaml.safe_dump(value, default_style='"', width=math.inf, allow_unicode=True).strip()
