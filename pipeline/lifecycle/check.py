"""Check: the reasons to withhold a model, from its inputs and from its held-out scores."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from tempfile import TemporaryDirectory

from pipeline.errors import AlreadyLearned, UserError, Withheld
from pipeline.evaluation.comparison import Comparison
from pipeline.evaluation.files import predict_files
from pipeline.evaluation.held_out import held_out_scores
from pipeline.evaluation.summaries import score_agreement, summarize_data, summarize_model
from pipeline.features.records import SPLITS, Records
from pipeline.lifecycle import input_checks
from pipeline.lifecycle.input_checks import Day
from pipeline.lifecycle.plan import Plan, discarding_updates
from pipeline.lifecycle.publish import write_version
from pipeline.model.checkpoints import Trained
from pipeline.preprocess.stage import temporary_records
from pipeline.runs.ledger import ModelSummary
from pipeline.runtime.console import say
from pipeline.serving.exports import Export
from pipeline.serving.tables import as_served
from pipeline.tasks.metrics import Predictions, joined

BASELINE_SIGMAS = 2
BASELINE_TOLERANCE = (
    0.01  # of the baseline's metric: a model of pure noise is about that far behind
)
UPDATE_SIGMAS = 3  # an update is judged every night, so its false alarms must be rarer


def check_inputs(plan: Plan) -> None:
    """Before an update trains: set its rows beside those of the run's history."""
    entry, records = plan.entry, plan.needed_records()
    assert plan.parent and entry.data
    splits = [split for split in SPLITS if records.rows(split)]
    entry.before = entry.before or summarize_model(plan.parent.model, records, splits, plan.config)
    name = plan.config.task.monitor.name
    if (value := entry.before.metrics[name]) is not None:
        say("update", f"before learning these logs, the model has {name} {value:.4f} on them")
    today, history = Day(entry.data, entry.before, len(entry.training_files), True), _history(plan)
    checks = input_checks.CHECKS.items() if history else ()
    _judge(plan, {name: check(today, history) for name, check in checks})


def check_model(plan: Plan) -> None:
    """Before a model is published. Raises `Withheld` with the reasons."""
    if plan.is_served:  # it has passed before, but may be exported with less precision
        if reason := _fails_gate(plan):
            raise Withheld(f"the export is withheld: {reason}")
        return
    if plan.trained.summary.pending:
        raise UserError("this model has yet to learn its held-out rows. Run `xfm train` again")
    if not (plan.is_update or plan.restart):
        _check_replacing(plan)
    faults = [worse_than_baseline(plan)]
    if plan.is_update:
        faults = (
            [*faults, *_worse_than_served(plan)] if "model" in plan.config.update.checks else []
        )
    results = {"model": "; ".join(filter(None, faults)), "gate": _fails_gate(plan)}
    _judge(plan, plan.entry.faults | results)
    for reason in plan.entry.faults.values():
        say("update", f"going on, although {reason}")


def _judge(plan: Plan, results: dict[str, str | None]) -> None:
    """Note the results in the ledger, and stop unless the checks passed or are overridden."""
    wanted = {*plan.config.update.checks, "gate"} if plan.is_update else results
    failed = {name: reason for name, reason in results.items() if reason and name in wanted}
    others = {name: reason for name, reason in plan.entry.faults.items() if name not in results}
    plan.entry.faults = others | failed
    plan.run.save(plan.entry)
    if failed and not plan.is_update:
        reasons = "; ".join(failed.values())
        raise Withheld(
            f"the export is withheld: {reasons}. The model stays in {plan.trained.folder}"
        )
    if failed and not plan.force:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in failed.items())
        raise Withheld(
            f"the update is withheld, and the served model is unchanged:{reasons}\n"
            "If these logs are right, add --force"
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
    """On all held-out rows together, or on the last split, by which the export is judged."""
    task, splits = plan.config.task, plan.records.held_out if plan.records else []
    found = {split: held_out_scores(plan.trained, split, plan.config) for split in splits}
    scores = {split: each for split, each in found.items() if each}
    baseline = task.baseline_description
    for names in dict.fromkeys([tuple(scores)[-1:], tuple(scores)]) if scores else ():
        pair = map(joined, zip(*(scores[name] for name in names), strict=True))
        result = Comparison(task.own_metric, *pair)
        figures = result.describe(f"the {' and '.join(names)} rows", baseline)
        if result.is_worse(BASELINE_SIGMAS, BASELINE_TOLERANCE * abs(result.reference)):
            return (
                f"the model is worse than {baseline}: {figures}. If the held-out rows are like the "
                "others, lower train.learning_rate or leave the penalties to be learned"
            )
    if scores and result.gain <= BASELINE_TOLERANCE / 4 * abs(result.reference) + result.noise(0.5):
        say("export", f"the model is no better than {baseline}: {figures}")
    return None


def _worse_than_served(plan: Plan) -> Iterator[str | None]:
    """The reasons why an update's model should not replace its parent."""
    assert plan.parent
    config, records, parent = plan.config, plan.needed_records(), plan.parent
    pairs: dict[str, tuple[Predictions, Predictions]] = {}
    if parent.records and (history := _history(plan)) and (usual := history[-1].model):
        agreement = score_agreement(plan.trained.model, parent.model, parent.records, config)
        yield input_checks.check_forgetting(agreement, usual)
    for split in records.held_out[:1]:
        if ours := held_out_scores(plan.trained, split, config):
            theirs = config.task.predict(parent.model, records, split)
            pairs[f"the new {split} rows"] = ours.model, theirs
    if reference := config.update.reference:
        with TemporaryDirectory() as folder:
            write_version(plan, f"{folder}/export")
            exports = Export(f"{folder}/export"), Export.of(config)
            new, served = (predict_files(config, export, reference) for export in exports)
        pairs["update.reference"] = new, served
    for rows, pair in pairs.items():
        result = Comparison(config.task.own_metric, *pair)
        if result.is_worse(UPDATE_SIGMAS, config.update.tolerance * abs(result.reference)):
            yield result.describe(rows, "the served model")


def _fails_gate(plan: Plan) -> str | None:
    """Whether the model is behind the served one by more than `export.gate` allows."""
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
    """Any model's on the plan's held-out rows, at that precision if it has not learned them."""
    config, records, own = plan.config, plan.needed_records(), trained.records
    is_own = own is not None and not own.split_ids(split).isdisjoint(records.split_ids(split))
    if is_own and (precision == "float32" or trained.has_learned(records, split)):
        scores = held_out_scores(trained, split, config)
        return scores.model if scores else None
    # An update's records tell apart every value that its parent knows. Other records need not.
    fits = trained.id == plan.entry.parent or trained.schema == records.schema
    encoding = (
        nullcontext(records)
        if fits
        else temporary_records(config, plan.entry.inputs, trained.schema)
    )
    with encoding as same_rows, suppress(AlreadyLearned):
        return config.task.predict(as_served(trained.model, precision), same_rows, split)
    return None


def _history(plan: Plan) -> list[Day]:
    """The trainings that led to an update's parent, each with a model's results on its rows."""
    assert plan.parent
    *_, base = lineage = plan.run.lineage(plan.entry)[:-1][-input_checks.HISTORY :]
    if records := plan.parent.records:
        base.data = base.data or summarize_data(records, plan.config)
        base.held_out = base.before or base.held_out or _on_unseen_rows(plan, records)
    return [
        Day(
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
