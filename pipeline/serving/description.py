"""The model card (README.md) that is written into each export."""

from collections.abc import Sequence

from pipeline.config import Config
from pipeline.config.inputs import Inputs
from pipeline.runs.ledger import Entry
from pipeline.runtime.console import cell

INPUT_FORMATS = {
    "text": 'a string; "" is missing',
    "list": "a string of values with {kind.separator!r} between them",
    "number": "a float; NaN is missing",
    "vector": "{kind.length} floats",
    "time": "a string: a Unix time, ISO 8601, or the column's own format",
}


def describe(config: Config, inputs: Inputs, signatures: Sequence[str], entry: Entry) -> str:
    """Return the README. User text goes in indented blocks, so it is not parsed as Markdown."""
    metrics = entry.metrics or {}
    input_lines = [
        f"{name} ({kind.side}, column {kind.column!r}): "
        f"{INPUT_FORMATS[kind.reads].format(kind=kind)}"
        for name, kind in inputs.kinds.items()
    ]
    names = [file.path.rpartition("/")[2] for file in entry.training_files]
    rows = f"{entry.data.rows:,} rows of " if entry.data else ""
    sections = {
        "Model": [
            config.description,
            f"predicts {config.task.description}",
            f"signatures: {', '.join(signatures)}",
        ],
        "Inputs": input_lines,
        "Data": [
            f"{'updated' if entry.parent else 'trained'} on {entry.started[:10]}",
            f"from {rows}{len(names):,} files, such as {names[:3]!r}",
        ],
        "Metrics": [
            f"{split}: "
            + ", ".join(f"{k} {cell(v)}" for k, v in metrics[split].items() if v is not None)
            for split in ("validation", "test", "before_update")
            if metrics.get(split)
        ],
        "Use": ["xfm predict THIS_FOLDER rows.csv --output scores.csv", "xfm serve THIS_FOLDER"],
    }
    blocks = (
        f"## {title}\n\n" + "".join(f"    {line}\n" for line in lines)
        for title, lines in sections.items()
        if lines
    )
    return "\n".join([f"# {config.name}\n", *blocks])
