"""`xfm status`: the ledger as a dict or as a printed table."""

from typing import Any

from pipeline.config import Config
from pipeline.reading.times import day_name
from pipeline.runs.ledger import Entry, Version
from pipeline.runs.run import Run
from pipeline.runs.server_files import read_models_config
from pipeline.runtime import files
from pipeline.runtime.console import cell, say, show, size
from pipeline.runtime.libraries import pd


def status_of(run: Run) -> dict[str, Any]:
    """Describe the run. `versions` lists its exports, and `trainings` its unexported models."""
    versions, exported = run.versions.versions, set(run.exported())
    published = {version.entry for version in versions}
    return {
        "name": run.folder.name,
        "served": run.versions.served,
        "labels": dict(sorted(read_models_config(run.folder).labels.items())),
        "versions": [
            {"version": version.number, "state": _state(run, version, exported)}
            | {"served": version.number == run.versions.served, "published": version.published}
            | _describe(run, run.entry(version.entry), version)
            for version in versions
        ],
        "trainings": [
            {"state": _training_state(run, entry)} | _describe(run, entry, None)
            for entry in run.entries()
            if entry.id not in published
        ],
    }


def _state(run: Run, version: Version, exported: set[int]) -> str:
    if version.pruned:
        return "pruned"
    if not version.published:
        return "interrupted"
    if version.number not in exported:
        return "missing"
    if version.number == run.versions.served:
        return "served"
    return "rolled back" if version.withdrawn else "replaced"


def _training_state(run: Run, entry: Entry) -> str:
    if entry.faults:
        return "withheld"
    if run.folder.is_trained(entry.id):
        return "trained"
    return "unfinished" if files.exists(run.folder.training(entry.id)) else "pruned"


def _last_version(run: Run, training: str | None, before: Version | None) -> int | None:
    numbers = (each.number for each in run.versions.versions if each.entry == training)
    return max((n for n in numbers if before is None or n < before.number), default=None)


def _describe(run: Run, entry: Entry, version: Version | None) -> dict[str, Any]:
    folders = {
        "checkpoints": run.folder.training(entry.id),
        "records": entry.records and run.folder.workdir.records(entry.records),
        "export": version and run.folder.export(version.number),
    }
    return {
        "training": entry.id,
        "parent": _last_version(run, entry.parent, version),
        "data": [file.path for file in entry.training_files],
        "rows": entry.data and entry.data.rows,
        "intake": entry.intake,
        "metrics": entry.metrics,
        "older_version": entry.older and _last_version(run, entry.older.training, version),
        "half_life": entry.half_life,
        "failed_checks": entry.faults,
        "withheld_days": {
            day_name(day): why for file in entry.inputs for day, why in file.withheld_days.items()
        },
        "settings": {section: entry.used.get(section) for section in ("model", "train")},
        "folders": folders,
        "bytes": {name: files.size_of(path) if path else 0 for name, path in folders.items()},
    }


def _older(described: dict[str, Any], key: str) -> str | None:
    """Return an older version's result on the same rows as the "before" column, and its number."""
    value = (described["metrics"] or {}).get("older_version", {}).get(key)
    return None if value is None else f"{cell(value)} ({cell(described['older_version'])})"


def show_status(status: dict[str, Any], config: Config) -> None:
    """Print the status. The "before" column is the parent's result on the update's new rows."""
    listed = status["versions"] + status["trainings"]
    key = config.task.monitor.name
    if not listed:
        say("status", f"{status['name']} has no model yet")
        return
    rows = []
    for each in listed:
        number, measured = each.get("version"), each["metrics"] or {}
        labels = [label for label, labelled in status["labels"].items() if labelled == number]
        names = [path.rpartition("/")[2] for path in each["data"]]
        data = names[0] if names else ""
        if len(names) > 1:
            data += f" + {len(names) - 1:,}"
        rows.append(
            {
                "version": cell(number),
                "state": ", ".join([each["state"], *labels]),
                "parent": cell(each["parent"]),
                "data": data,
                "rows": cell(each["rows"]),
                f"{key} before": measured.get("before_update", {}).get(key),
                "older version": _older(each, key),
                f"validation {key}": measured.get("validation", {}).get(key),
                "disk": size(sum(each["bytes"].values())),
            }
        )
    show(pd.DataFrame(rows).dropna(axis=1, how="all"))
    if waiting := next((e["intake"].get("waiting") for e in listed if e.get("served")), 0):
        say("status", f"{waiting:,} rows are younger than data.label_delay, and wait")
    for each, row in zip(listed, rows, strict=True):
        for reason in each["failed_checks"].values():
            say("forced" if "version" in each else "withheld", f"{row['data']}: {reason}")
        for day, reason in each["withheld_days"].items():
            say("withheld", f"{row['data']}, the rows of {day}: {reason}")
