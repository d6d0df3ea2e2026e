"""Which side tables an export gets, and the check that a new one must pass."""

from collections.abc import Iterator

import numpy as np

from pipeline.config.settings import data_settings, explicit_settings
from pipeline.evaluation.summaries import degradation, known_value_shares
from pipeline.features.records import Rows, take
from pipeline.lifecycle.plan import Plan
from pipeline.model.model import Model
from pipeline.preprocess import log_sample, side_tables
from pipeline.preprocess.log_sample import LogSample
from pipeline.preprocess.side_tables import PreparedTables
from pipeline.runs import digests
from pipeline.runtime import files

MIN_KEPT = 0.5  # of a table's keys, or a field's known values; less means a truncated or wrong file


def for_export(plan: Plan) -> PreparedTables | None:
    """Return the side tables to export: those in the config's files, prepared if need be.

    An update or a re-export keeps the served tables if the files are missing, or were withheld or
    rolled back.
    """
    config, digest = plan.config, digests.of_tables(plan.config)
    if not config.data.tables:
        return None
    if plan.is_served or plan.is_update:
        is_refused = plan.run.table_fault(digest) and not (plan.force and plan.is_served)
        if (is_refused or digest is None) and (served := plan.planner.served_tables()):
            return served
    if plan.records and digest in (None, own := plan.records.source["tables"]):
        return PreparedTables(own, plan.records.folder)
    folder = plan.run.folder.tables(plan.entry.id, digest)
    fields = plan.trained.schema.with_columns(config.fields)
    for name in config.data.tables:
        if not files.exists(side_tables.path_of(folder, name)):
            side_tables.prepare(name, config.data, fields, folder)
    return PreparedTables(digest, folder)


def withhold_if_broken(plan: Plan, tables: PreparedTables) -> str | None:
    """Run the `tables` check if it is enabled. Record a failure in the ledger, and return it."""
    fault = _find_fault(plan, tables) if "tables" in plan.config.update.checks else None
    if fault:
        plan.run.withhold_tables(tables.digest, fault)
    return fault


def _find_fault(plan: Plan, new: PreparedTables) -> str | None:
    """Return why new tables must not replace the served ones.

    The served model scores the plan's rows with each, so only the tables differ.
    """
    config, old, entry = plan.config, plan.planner.served_tables(), plan.run.served_entry
    if not (old and entry) or new.digest == old.digest:
        return None
    served = plan.planner.trained(entry)
    if (
        data_settings(entry.asked) != data_settings(explicit_settings(config))
        or not served.finished
    ):
        return None
    faults = list(_lost_keys(plan, new, old))
    if not faults and plan.records and (sample := LogSample.of(plan.records)):
        model = served.model
        rows = [log_sample.encode(sample.joined(each.folder), model.schema) for each in (new, old)]
        faults = list(_lost_values(model, *rows))
        # Keys come and go, so only the rows that are in both tables, or in neither, are scored.
        names, task = config.data.tables, config.task
        ours, theirs = ([sample.has_row_in(t.folder, name) for name in names] for t in (new, old))
        same_keys = np.equal(ours, theirs).all(axis=0) & (rows[0]["weight"] > 0)
        if not faults and same_keys.any():
            pair = (task.check_predictions(model, take(each, same_keys)) for each in rows)
            if result := degradation(config, *pair):
                faults = [result.describe("the log's rows with them", "the served version")]
    return "; ".join(faults) or None


def _lost_keys(plan: Plan, new: PreparedTables, old: PreparedTables) -> Iterator[str]:
    for name in plan.config.data.tables:
        ours, theirs = (side_tables.read(each.folder, name) for each in (new, old))
        kept = side_tables.contains(ours, theirs["_key"].to_numpy()[:-1])
        if kept.mean() < MIN_KEPT:
            lost, now = theirs["_key/text"][int(kept.argmin())], ours["_key/text"][0]
            yield (
                f"the table {name} has lost {1 - kept.mean():.0%} of its keys, such as "
                f"{lost.as_py()!r}, and has keys such as {now.as_py()!r}"
            )


def _lost_values(model: Model, new: Rows, old: Rows) -> Iterator[str]:
    ours, theirs = (known_value_shares(model, rows) for rows in (new, old))
    for name, kind in model.schema.settings.items():
        if kind.table and ours[name] < MIN_KEPT * theirs[name]:
            yield (
                f"the new table {kind.table} gives {ours[name]:.0%} of the rows a {name} that the "
                f"model knows, and the served one {theirs[name]:.0%}"
            )
