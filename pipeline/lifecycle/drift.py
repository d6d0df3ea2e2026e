"""Measures how a model decays, and chooses how soon earlier rows should lose their weight.

The served model and an older one both score the new rows, which neither has learned. The difference
of their scores is the direction in which the model has moved. If going further that way predicts
the new labels better, the model may trail a drift, and if going back does, it may follow noise.
This is the tracking signal of adaptive exponential smoothing. It only proposes a half-life: that is
adopted if a model trained with it on the earlier rows does better on the new ones.
"""

from dataclasses import replace

from pipeline.config.loading import changed
from pipeline.evaluation.comparison import Comparison
from pipeline.evaluation.summaries import CORRELATION, sample_rows, summarize_model
from pipeline.features.records import SPLITS
from pipeline.lifecycle import replay
from pipeline.lifecycle.plan import Plan
from pipeline.model.model import Model
from pipeline.runs.ledger import OlderResults
from pipeline.runtime.console import quiet
from pipeline.tasks.metrics import Predictions
from pipeline.training.building import build_trainer
from pipeline.training.trainers.base import exhaust
from pipeline.training.warm_start import continue_from

OLDER_BY = 6  # updates; `xfm prune --keep 7` keeps that model
STEP = 0.25  # of the difference; small, so that the test sees the slope of the loss
MIN_HALF_LIFE = 0.25  # of the new rows; all earlier ones have next to no weight by then
SIGMAS = 2  # for the signal, and again for the trial


def measure(plan: Plan) -> None:
    """Set the entry's `older` and `half_life`."""
    assert plan.parent
    entry, records = plan.entry, plan.needed_records()
    *ancestors, parent = plan.run.lineage(entry)[:-1]
    kept = (each for each in ancestors[-OLDER_BY:] if plan.run.folder.is_trained(each.id))
    entry.half_life = parent.half_life
    if not (entry.data and (first := next(kept, None))):
        return
    older, splits = plan.planner.trained(first).model, [s for s in SPLITS if records.rows(s)]
    metrics = summarize_model(older, records, splits, plan.config).metrics
    entry.older = OlderResults(training=first.id, metrics=metrics)
    # A retraining trial costs as much as the update, so none is made soon after one clearly lost.
    has_lost = any(each.lost_trial for each in [*ancestors, parent][-OLDER_BY:])
    if (has_lost and replay.retrains(plan)) or not replay.has_replay(plan):
        return
    served = _on_new_rows(plan, plan.parent.model)
    proposal = _proposed_half_life(plan, served, _on_new_rows(plan, older))
    if proposal == entry.half_life:
        return
    if not replay.retrains(plan):  # any further training helps, so both half-lives get the same
        served = _on_new_rows(plan, _trial_model(plan, entry.half_life))
    direction = _direction(plan, _on_new_rows(plan, _trial_model(plan, proposal)), served)
    entry.lost_trial = direction < 0
    if direction > 0:
        entry.half_life = proposal


def _proposed_half_life(plan: Plan, served: Predictions, older: Predictions) -> int | None:
    step, current = STEP * (served.outputs - older.outputs), plan.entry.half_life
    ahead, behind = (replace(served, outputs=served.outputs + sign * step) for sign in (1, -1))
    longest = sum(each.data.rows for each, _ in plan.earlier if each.data) // 2
    if (direction := _direction(plan, ahead, behind)) > 0:
        shortest = int(MIN_HALF_LIFE * plan.needed_records().rows("train")) + 1
        return max(min(current or longest, longest) // 2, shortest)
    if direction < 0 and current:
        return 2 * current if 2 * current < longest else None
    return current


def _trial_model(plan: Plan, half_life: int | None) -> Model:
    """Retrain for as many epochs as the served model took, or else continue it for one."""
    assert plan.parent
    rows = replay.earlier_rows(plan, half_life)
    config = changed(plan.config, {"train.continue_from": None}) if rows.retrains else plan.config
    with quiet():
        trainer = build_trainer(config, rows, plan.parent)
    if not rows.retrains:
        continue_from(trainer, plan.parent)
    for epoch in range(plan.parent.progress.best + 1 if rows.retrains else 1):
        exhaust(trainer.epoch(epoch, 0))
    return trainer.model


def _on_new_rows(plan: Plan, model: Model) -> Predictions:
    records = plan.needed_records().under(model.schema)
    splits = [split for split in SPLITS[:2] if records.rows(split)]  # test rows choose nothing
    return plan.config.task.check_predictions(model, sample_rows(records, splits, plan.config))


def _direction(plan: Plan, one: Predictions, other: Predictions) -> int:
    """Return 1 if `one` is significantly better, -1 if it is significantly worse, or else 0."""
    task = plan.config.task
    result = Comparison(task.own_metric if task.predicts_label else CORRELATION, one, other)
    margin = result.margin_of_error(SIGMAS)
    return int(result.gain > margin) - int(result.gain < -margin)
