"""The steps in order. Each command is a stretch of them, and skips what is up to date.

    plan -> check inputs -> fit -> (score -> refit)... -> evaluate -> check model -> publish
            |------------- train ---------------------|               |------ export ------|

Held-out rows are scored before the model learns them, and those scores are saved. So the check
comes last, where it sees both the honest scores and the model that would be served.
"""

from typing import Any

from pipeline.errors import UserError
from pipeline.lifecycle import check, evaluate, publish
from pipeline.lifecycle.fit import fit
from pipeline.lifecycle.plan import Plan
from pipeline.lifecycle.refit import refit
from pipeline.runs import pointer
from pipeline.runtime.console import say


def run(plan: Plan) -> dict[str, Any]:
    """Every step. Returns the metrics, or nothing on a worker other than the chief."""
    train(plan)
    if not plan.cluster.is_chief:
        return {}
    results = evaluate.evaluate(plan)
    ensure_exported(plan)
    say("evaluate", f"{plan.run.folder.copy_of('metrics.json')} and report.html")
    return results


def update(plan: Plan) -> dict[str, Any]:
    """`run`, or with no new rows, the served model with any new side tables."""
    if not plan.is_served:
        return run(plan)
    if publish.has_new_tables(plan):
        export(plan)
    pointer.refresh(plan.run)
    return plan.entry.metrics or {}


def train(plan: Plan) -> None:
    cluster = plan.cluster
    if len(set(cluster.all_gather(plan.entry.id))) > 1:
        raise UserError("the workers have different configs or records")
    with cluster.chief_first():
        if plan.is_update and cluster.is_chief:
            check.check_inputs(plan)
    fit(plan)
    while pending := plan.trained.summary.pending:
        evaluate.score(plan, pending[0])
        refit(plan)
    if plan.trainer:  # the later steps need the memory of its optimizer
        plan.trainer.model.table.drop_state()
        plan.trainer = None
    if cluster.is_chief and not plan.run.served:
        pointer.show_training(plan.run, plan.entry.id)


def export(plan: Plan) -> str:
    """Check the model, and publish it as the next version. Returns that version's folder."""
    check.check_model(plan)
    return publish.publish(plan)


def ensure_exported(plan: Plan) -> str:
    """`export`, unless the served version is this one already."""
    if not (folder := publish.published_folder(plan)):
        return export(plan)
    say("export", f"up to date: {folder}")
    pointer.refresh(plan.run)
    return folder
