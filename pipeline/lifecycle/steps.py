"""The steps in order. Each command runs a consecutive range, and skips what is up to date.

    plan -> check inputs -> fit -> (score -> refit)... -> evaluate -> check model -> publish
            |------------- train ---------------------|               |------ export ------|

Held-out rows are scored before the model learns them, and those scores are saved. So the check
comes last, where it sees both the out-of-sample scores and the model that would be served.
"""

from collections.abc import Callable
from typing import Any

from pipeline.errors import UserError
from pipeline.lifecycle import check, drift, evaluate, publish, side_tables
from pipeline.lifecycle.fit import fit
from pipeline.lifecycle.plan import Plan, Planner
from pipeline.lifecycle.refit import refit
from pipeline.lifecycle.screening import screen
from pipeline.runs import digests, pointer
from pipeline.runtime.console import say


def start(planner: Planner, choose: Callable[[], Plan]) -> Plan:
    """Lock the run, and return the plan that `choose` makes, less any broken inputs."""
    return planner.exclusive(lambda: screen(choose()))


def run(plan: Plan) -> dict[str, Any]:
    """Every step. Returns the metrics, or nothing on a worker other than the chief."""
    if not plan.run.folder.is_trained(plan.entry.id):
        check.refuse_leaks(plan)  # `export` would too, but only after the training
    train(plan)
    if not plan.cluster.is_chief:
        return {}
    results = evaluate.evaluate(plan)
    ensure_exported(plan)
    say("evaluate", f"{plan.run.folder.copy_of('metrics.json')} and report.html")
    return results


def update(plan: Plan) -> dict[str, Any]:
    """Run every step on the new rows. With none, export again if the side tables changed."""
    digest, versions = digests.of_tables(plan.config), plan.run.versions
    is_forced = plan.force and plan.is_served
    if (fault := plan.run.table_fault(digest)) and not is_forced:
        if plan.is_served and digest in versions.withheld_tables:
            raise check.tables_withheld(fault)
        say("update", f"keeping the served side tables, and not the new ones: {fault}")
    if not plan.is_served:
        return run(plan)
    tables, served = side_tables.for_export(plan), plan.run.check_published()
    if tables and tables.digest != served.export.get("tables"):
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
            if not plan.entry.used:  # a resumed training keeps its choice
                drift.measure(plan)
    plan.entry.half_life = cluster.all_gather(plan.entry.half_life)[0]
    fit(plan)
    while pending := plan.trained.summary.pending:
        evaluate.score(plan, pending[0])
        refit(plan)
    if plan.trainer:  # free the optimizer state for the later steps
        plan.trainer.model.table.drop_state()
        plan.trainer = None
    if cluster.is_chief and not plan.run.served:
        pointer.show_training(plan.run, plan.entry.id)


def export(plan: Plan) -> str:
    """Check the model, and publish it as the next version. Returns that version's folder."""
    tables = side_tables.for_export(plan)
    check.check_model(plan, tables)
    return publish.publish(plan, tables)


def ensure_exported(plan: Plan) -> str:
    """`export`, unless the served version is this one already."""
    if not (folder := publish.published_folder(plan, side_tables.for_export(plan))):
        return export(plan)
    say("export", f"up to date: {folder}")
    pointer.refresh(plan.run)
    return folder
