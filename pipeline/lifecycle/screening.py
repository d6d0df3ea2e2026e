"""Keeps an update's broken inputs out, so that its sound ones are still learned.

A broken file, day or side table can hide among good ones, where the checks of the whole update
would pass. So each is checked by itself first, and the update is planned again without it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.config.settings import explicit_settings
from pipeline.evaluation.summaries import SampleSummaries
from pipeline.lifecycle import input_checks, side_tables
from pipeline.lifecycle.check import history_of
from pipeline.lifecycle.input_checks import TrainingSummary
from pipeline.lifecycle.plan import Plan
from pipeline.preprocess.intake import NO_FILE
from pipeline.preprocess.log_sample import LogSample
from pipeline.preprocess.side_tables import PreparedTables
from pipeline.reading.times import day_name, day_numbers
from pipeline.runs.ledger import DataSummary, Entry, InputFile
from pipeline.runtime import files
from pipeline.runtime.console import say

PART_CHECKS = ("label", "fields", "scores")
MIN_PART_ROWS = 30  # in the sample; fewer can fail no check
MIN_SOUND_SHARE = 0.1  # if a smaller share of rows passes, the update is checked as a whole
MAX_UNUSUAL_FILES = 16  # remembered for each training


class Part(NamedTuple):
    """One of an update's files or days. Exactly one of the first two is set."""

    file: int | None
    day: int | None
    rows: np.ndarray  # a mask over the sample


def screen(plan: Plan) -> Plan:
    """Return the plan of an update without its broken inputs. Other plans stay as they are."""
    while plan.is_update and not plan.force and not plan.run.folder.is_trained(plan.entry.id):
        inputs = _without_broken_parts(plan) if _tables_pass(plan) else plan.entry.inputs
        if inputs is None:
            break
        plan = plan.planner.update_on(plan.config, inputs, force=False)
    return plan


def _tables_pass(plan: Plan) -> bool:
    records = plan.needed_records()
    tables = PreparedTables(records.source["tables"], records.folder)
    return not side_tables.withhold_if_broken(plan, tables)


def _without_broken_parts(plan: Plan) -> list[InputFile] | None:
    """Return the inputs without failing files and days, or None if none or nearly all fail."""
    assert plan.parent
    records, inputs = plan.needed_records(), plan.entry.inputs
    if (
        not (plan.entry.data and (sample := LogSample.of(records)))
        or len(parts := list(_parts(sample, plan))) < 2
    ):
        return None
    summaries = SampleSummaries(sample, records, plan.config, plan.parent.model)
    history, unusual = history_of(plan), _unusual_files(plan)
    days = [summaries.of(part.rows) for part in parts]
    # Scores correlate less with labels within one segment, such as a country, than in a whole log.
    # So the history's correlations are capped at that of the best part.
    history = input_checks.with_correlation_at_most(
        history, max(m.correlation for _, m in days if m)
    )

    def faults_of(part: Part, rows: np.ndarray) -> dict[str, str]:
        today = TrainingSummary(*summaries.of(rows), files=1, is_update=True)
        known = history if part.file is None else [*unusual, *history]
        names = (name for name in PART_CHECKS if name in plan.config.update.checks)
        return {name: fault for name in names if (fault := input_checks.CHECKS[name](today, known))}

    # A broken day also spoils its file, and a broken file its day. The smaller one is the cause.
    sound, broken = np.ones(len(sample.table), bool), []
    for part in sorted(parts, key=lambda part: part.rows.sum()):
        rows = part.rows & sound
        if history and rows.sum() >= MIN_PART_ROWS and (faults := faults_of(part, rows)):
            broken.append((part, faults))
            sound &= ~rows
    if not broken or sound.mean() < MIN_SOUND_SHARE:
        return None
    return _withhold(plan, broken, [file.model_copy(deep=True) for file in inputs])


def _parts(sample: LogSample, plan: Plan) -> Iterator[Part]:
    numbers = sample.table["_file"].to_numpy()
    if len(distinct := np.unique(numbers)) > 1:
        yield from (Part(int(n), None, numbers == n) for n in distinct if n != NO_FILE)
    if "_time" in sample.table.column_names:
        days = day_numbers(sample.table["_time"].to_numpy(), plan.config.data.time_format)
        if len(distinct := np.unique(days)) > 1:
            yield from (Part(None, int(day), days == day) for day in distinct)


def _unusual_files(plan: Plan) -> list[TrainingSummary]:
    """Return summaries of learned files that were outliers within their own training's data.

    Where logs come as one file for each country or platform, such files are to be expected.
    """
    lineage = plan.run.lineage(plan.entry)[:-1][-input_checks.HISTORY :]
    if lineage[-1].unusual_files is None:
        lineage[-1].unusual_files = list(_unlike_their_log(plan))[:MAX_UNUSUAL_FILES]
        if plan.cluster.is_chief:
            plan.run.save(lineage[-1])
    return [
        TrainingSummary(data, None, 1, True)
        for entry in lineage
        for data in entry.unusual_files or ()
    ]


def _unlike_their_log(plan: Plan) -> Iterator[DataSummary]:
    records = plan.parent and plan.parent.records
    if not (records and (sample := LogSample.of(records))):
        return
    summaries = SampleSummaries(sample, records, plan.config)
    whole = [TrainingSummary(*summaries.of(np.ones(len(sample.table), bool)), 1, True)]
    for part in (part for part in _parts(sample, plan) if part.file is not None):
        file = TrainingSummary(*summaries.of(part.rows), 1, True)
        if input_checks.check_label(file, whole) or input_checks.check_fields(file, whole):
            yield file.data


def _withhold(
    plan: Plan, broken: list[tuple[Part, dict[str, str]]], inputs: list[InputFile]
) -> list[InputFile]:
    """Note the broken parts in the ledger, and return the inputs without them."""
    withheld = set()
    for part, faults in broken:
        reason = "; ".join(faults.values())
        if part.file is None:
            assert part.day is not None
            # Rows that waited for their labels are in no file, so the first one notes their day.
            for file in [file for file in inputs if part.day in file.days] or inputs[:1]:
                file.withheld_days[part.day] = reason
            say("update", f"withholding the rows of {day_name(part.day)}: {reason}")
            continue
        withheld.add(part.file)
        file, parent = plan.entry.inputs[part.file], plan.entry.parent
        entry = Entry(id=files.digest(file.content, parent), asked=explicit_settings(plan.config))
        entry.parent, entry.inputs, entry.faults = parent, [file], faults
        if plan.cluster.is_chief:
            plan.run.save(entry)
        say("update", f"withholding {file.path}: {reason}")
    return [file for number, file in enumerate(inputs) if number not in withheld]
