"""Check: the reasons to withhold a model, from its inputs and from its held-out scores."""

import math
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from tempfile import TemporaryDirectory

from pipeline.errors import AlreadyLearned, UserError, Withheld
from pipeline.evaluation.comparison import Comparison
from pipeline.evaluation.files import predict_files
from pipeline.evaluation.held_out import held_out_scores
from pipeline.evaluation.summaries import (
    sample_rows,
    score_agreement,
    summarize_data,
    summarize_model,
)
from pipeline.features.leakage import leaking_fields
from pipeline.features.records import SPLITS, Records
from pipeline.lifecycle import input_checks, side_tables
from pipeline.lifecycle.input_checks import TrainingSummary
from pipeline.lifecycle.plan import Plan, discarding_updates
from pipeline.lifecycle.publish import write_version
from pipeline.model.checkpoints import Trained
from pipeline.preprocess.side_tables import PreparedTables
from pipeline.preprocess.stage import temporary_records
from pipeline.runs.ledger import ModelSummary
from pipeline.runtime.console import say
from pipeline.serving.exports import Export
from pipeline.serving.tables import as_served
from pipeline.tasks.metrics import Predictions, joined

BASELINE_SIGMAS = 2
BASELINE_TOLERANCE = 0.01  # relative to the baseline's metric; fitting noise costs about this
NO_GAIN = BASELINE_TOLERANCE / 4  # a smaller lead over the baseline is reported as none
UPDATE_SIGMAS = 3  # an update is judged every night, so its false alarms must be rarer


def check_inputs(plan: Plan) -> None:
    """Validate an update's data against earlier trainings. Raises `Withheld` unless forced."""
    entry, records = plan.entry, plan.needed_records()
    assert plan.parent
    results: dict[str, str | None] = {}
    if entry.data:
        splits, config = [split for split in SPLITS if records.rows(split)], plan.config
        entry.before = entry.before or summarize_model(plan.parent.model, records, splits, config)
        name = config.task.monitor.name
        if (value := entry.before.metrics[name]) is not None:
            say("update", f"before learning these logs, the model has {name} {value:.4f} on them")
        today = TrainingSummary(entry.data, entry.before, len(entry.training_files), True)
        history = history_of(plan)
        checks = input_checks.CHECKS.items() if history else ()
        results = {name: check(today, history) for name, check in checks}
        results["fields"] = results.get("fields") or find_leak(plan)
    if not (entry.data and (records.held_out or not plan.config.data.split.validation)):
        results["rows"] = f"{records.intake.new:,} rows are too few to train and judge a model on"
    if records.intake.corrected or plan.config.data.label_delay:
        results["rows"] = None  # few rows may be new, or old enough, in a complete log
    results["label"] = records.intake.fault or results.get("label")
    _judge(plan, results)


def check_model(plan: Plan, tables: PreparedTables | None) -> None:
    """Check a model and its side tables before publishing. Raises `Withheld` if they fail."""
    config = plan.config
    if not plan.is_served:
        if plan.trained.summary.pending:
            raise UserError("this model has yet to learn its held-out rows. Run `xfm train` again")
        if not (plan.is_update or plan.restart):
            _check_replacing(plan)
    is_overridden = plan.force or plan.restart
    if tables and not is_overridden and (fault := side_tables.withhold_if_broken(plan, tables)):
        raise tables_withheld(fault)
    if plan.is_served:  # it has passed before, but may be exported with less precision
        if reason := _fails_gate(plan):
            raise Withheld(f"the export is withheld: {reason}")
        return
    refuse_leaks(plan)
    faults = [worse_than_baseline(plan)]
    if plan.is_update and "model" in config.update.checks:
        faults += _worse_than_served(plan, tables)
    results = {"model": "; ".join(filter(None, faults)), "gate": _fails_gate(plan)}
    _judge(plan, plan.entry.faults | results)
    for reason in plan.entry.faults.values():
        say("update", f"going on, although {reason}")


def tables_withheld(reason: str) -> Withheld:
    return Withheld(
        f"the new side tables are withheld, and the served model is unchanged: {reason}. If they "
        "are right, use `xfm update --force` with no logs, or `xfm run --restart`"
    )


def refuse_leaks(plan: Plan) -> None:
    """Raise `Withheld` on target leakage. Skips updates, which `check_inputs` covers."""
    if not plan.is_update and (leak := find_leak(plan)):
        raise Withheld(leak)


def find_leak(plan: Plan) -> str | None:
    """Return a message naming the fields that leak the label, except `data.allow_leaks`."""
    if not ((records := plan.records) and records.rows("train")):
        return None
    found = leaking_fields(sample_rows(records, ["train"], plan.config), records.schema)
    if not (names := [name for name in found if name not in plan.config.data.allow_leaks]):
        return None
    return (
        f"target leakage: {', '.join(names)} alone, or whether it is missing, tells the label. "
        "Such a value is usually filled in after the event, and absent in serving. Remove "
        f"the field, or if it is known in time, write `data.allow_leaks: [{', '.join(names)}]`"
    )


def _judge(plan: Plan, results: dict[str, str | None]) -> None:
    """Note the results in the ledger, and stop unless the checks passed or are overridden."""
    wanted = {*plan.config.update.checks, "gate"} if plan.is_update else results
    failed = {name: reason for name, reason in results.items() if reason and name in wanted}
    others = {name: reason for name, reason in plan.entry.faults.items() if name not in results}
    plan.entry.faults = others | failed
    plan.run.save(plan.entry)
    hint = late_labels_hint(plan) if failed.keys() & {"label", "scores", "model", "gate"} else ""
    if failed and not plan.is_update:
        reasons = "; ".join(failed.values())
        raise Withheld(
            f"the export is withheld: {reasons}. {hint}The model stays in {plan.trained.folder}"
        )
    if failed and not plan.force:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in failed.items())
        raise Withheld(
            f"the update is withheld, and the served model is unchanged:{reasons}\n"
            f"{hint}If these logs are right, add --force"
        )


def late_labels_hint(plan: Plan) -> str:
    """Return a sentence that names label delay, if labels fall off towards the newest rows."""
    trend = plan.records.intake.label_trend if plan.records else None
    if plan.config.data.label_delay or not trend:
        return ""
    return (
        f"The mean label falls from {trend[0]:.3g} in the oldest rows to {trend[1]:.3g} in the "
        "newest, so the likely cause is labels that arrive late: set data.label_delay. "
    )


def _check_replacing(plan: Plan) -> None:
    if plan.run.has_updates:
        raise discarding_updates(plan.run)
    if version := plan.run.withdrawn_version(plan.entry):
        raise UserError(
            f"this model was version {version.number}, which was rolled back. To serve it again, "
            "use `xfm run --restart`"
        )


def worse_than_baseline(plan: Plan) -> str | None:
    """Return why the model fails against the task's baseline, or None.

    It is compared on the last held-out split, and then on all held-out splits pooled.
    """
    task, splits = plan.config.task, plan.records.held_out if plan.records else []
    found = {split: held_out_scores(plan.trained, split, plan.config) for split in splits}
    scores = {split: each for split, each in found.items() if each}
    if not scores:
        return None
    baseline, pooled = task.baseline_description, joined([each.model for each in scores.values()])
    if not plan.is_update and (reason := task.reason_unusable(pooled)):
        return reason
    lack = task.lack_of_evidence(pooled)
    for names in dict.fromkeys([tuple(scores)[-1:], tuple(scores)]):
        ours, theirs = map(joined, zip(*(scores[name] for name in names), strict=True))
        result = Comparison(task.own_metric, ours, theirs)
        figures = result.describe(f"the {' and '.join(names)} rows", baseline)
        tolerance = BASELINE_TOLERANCE * abs(result.reference)
        if lack:  # the log loss that one more row of the rare class would add
            tolerance += math.log(len(ours.labels) + 1) / len(ours.labels)
        if result.is_worse(BASELINE_SIGMAS, tolerance):
            return f"the model is worse than {baseline}: {figures}. {_likely_cause(plan, lack)}"
    if lack:
        say("export", f"{lack}, too few to tell if the model beats {baseline}. Give more rows")
    elif result.gain <= NO_GAIN * abs(result.reference) + result.margin_of_error(0.5):
        say("export", f"the model is no better than {baseline}: {figures}")
    return None


def _likely_cause(plan: Plan, lack_of_evidence: str | None) -> str:
    train = plan.entry.asked.get("train", {})
    tuned = [
        f"train.{key}" for key in ("learning_rate", "l2", "linear_l2", "table_l2") if key in train
    ]
    if tuned:
        return f"Try it without your own {' and '.join(tuned)}"
    if lack_of_evidence:
        return f"The log is too small: {lack_of_evidence}"
    return "Either the held-out rows are unlike the others, or the log is too small"


def _worse_than_served(plan: Plan, tables: PreparedTables | None) -> Iterator[str | None]:
    """The reasons why an update's model should not replace its parent."""
    assert plan.parent
    config, records, parent = plan.config, plan.needed_records(), plan.parent
    pairs: dict[str, tuple[Predictions, Predictions]] = {}
    last = next((old for _, old in reversed(plan.earlier) if old.rows("train")), None)
    if last and (history := history_of(plan)) and (usual := history[-1].model):
        agreement = score_agreement(plan.trained.model, parent.model, last, config)
        yield input_checks.check_forgetting(agreement, usual)
    for split in records.held_out[:1]:
        if ours := held_out_scores(plan.trained, split, config):
            theirs = config.task.predict(parent.model, records, split)
            pairs[f"the new {split} rows"] = ours.model, theirs
    if reference := config.update.reference:
        with TemporaryDirectory() as folder:
            write_version(plan, f"{folder}/export", tables)
            exports = Export(f"{folder}/export"), Export.of(config)
            new, served = (predict_files(config, export, reference) for export in exports)
        pairs["update.reference"] = new, served
    for rows, pair in pairs.items():
        result = Comparison(config.task.own_metric, *pair)
        if result.is_worse(UPDATE_SIGMAS, config.update.tolerance * abs(result.reference)):
            yield result.describe(rows, "the served model")


def _fails_gate(plan: Plan) -> str | None:
    """Return why the model fails `export.gate` against the served version, or None."""
    config, gate, served, records = (
        plan.config,
        plan.config.export.gate,
        plan.run.served,
        plan.records,
    )
    if not (gate and served and records and records.rows("validation")):
        return None
    if not (rival := plan.planner.trained(plan.run.entry(served.entry))).finished:
        raise UserError(
            f"export.gate cannot score version {served.number}: its checkpoint is gone. Export "
            "with no gate"
        )
    # A model of an earlier copy of this log may have learned what are now validation rows.
    prefers_test = not plan.is_update and "validation" in rival.summary.refitted
    for split in records.held_out[:: -1 if prefers_test else 1]:
        ours = _predictions(plan, plan.trained, split, config.export.precision)
        theirs = _predictions(plan, rival, split, served.export["precision"])
        if ours and theirs:
            metric = config.task.metrics[gate.metric] if gate.metric else config.task.monitor
            result = Comparison(metric, ours, theirs)
            figures = result.describe(f"the {split} rows", f"version {served.number}")
            if result.is_worse(sigmas=0, tolerance=gate.tolerance):
                return figures
            say("export", f"passed the gate: {figures}")
            return None
    return None if plan.is_served else f"version {served.number} has learned the held-out rows"


def _predictions(plan: Plan, trained: Trained, split: str, precision: str) -> Predictions | None:
    """Return `trained`'s predictions on one of the plan's held-out splits, or None.

    A model that has learned the split gives the float32 scores that it saved beforehand, if there
    are any. Otherwise it is scored at the export precision `precision`.
    """
    config, records, own = plan.config, plan.needed_records(), trained.records
    is_own = own is not None and not own.split_ids(split).isdisjoint(records.split_ids(split))
    if is_own and (precision == "float32" or trained.has_learned(records, split)):
        scores = held_out_scores(trained, split, config)
        return scores.model if scores else None
    # A parent can score its update's records. Any other schema needs the rows encoded again.
    fits = trained.id == plan.entry.parent or trained.schema == records.schema
    encoding = (
        nullcontext(records)
        if fits
        else temporary_records(config, plan.entry.inputs, trained.schema)
    )
    with encoding as same_rows, suppress(AlreadyLearned):
        return config.task.predict(as_served(trained.model, precision), same_rows, split)
    return None


def history_of(plan: Plan) -> list[TrainingSummary]:
    """Return summaries of up to `HISTORY` trainings, oldest first and ending with the parent."""
    assert plan.parent
    *_, base = lineage = plan.run.lineage(plan.entry)[:-1][-input_checks.HISTORY :]
    if (records := plan.parent.records) and records.rows("train"):
        base.data = base.data or summarize_data(records, plan.config)
        base.held_out = base.before or base.held_out or _on_unseen_rows(plan, records)
    return [
        TrainingSummary(
            each.data,
            each.before or each.held_out,
            max(len(each.training_files), 1),
            bool(each.parent),
        )
        for each in lineage
        if each.data
    ]


def _on_unseen_rows(plan: Plan, records: Records) -> ModelSummary | None:
    assert plan.parent
    unseen = [split for split in records.held_out if not plan.parent.has_learned(records, split)]
    return summarize_model(plan.parent.model, records, unseen, plan.config) if unseen else None
