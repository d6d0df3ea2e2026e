"""The stages in order. `pipeline.api` is the public face of this."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pipeline.config.loading import changed
from pipeline.errors import UserError
from pipeline.evaluation import baseline
from pipeline.evaluation.stage import evaluate_model
from pipeline.evaluation.tensorboard import log_epoch
from pipeline.runs import pointer
from pipeline.runs.ledger import model_settings
from pipeline.runtime.console import say
from pipeline.serving.stage import check_gate, export_model, export_settings
from pipeline.training.cluster import join_cluster
from pipeline.training.learner import HeldOut
from pipeline.training.stage import Start, fit, learn_held_out, new_learner
from pipeline.training.starting import new_model
from pipeline.workflows.daily import Update
from pipeline.workflows.planning import Plan, Planner, discarding_updates


class Stages:
    """Training, evaluating and publishing one entry, with the run folder locked."""

    def __init__(self, planner: Planner, choose: Callable[[], Plan], force: bool = False) -> None:
        self.cluster = join_cluster()
        with self.cluster.chief_first():
            planner.own_run()
            self.plan = plan = choose()
        self.run, self.config, self.entry, self.force = plan.run, plan.config, plan.entry, force
        self.update = Update(planner, plan, force) if plan.parent and plan.entry.parent else None

    def all(self, restart: bool = False) -> dict[str, Any]:
        """Each stage that is not up to date. Returns the metrics (none on other workers)."""
        self.train()
        if not self.cluster.is_chief:
            return {}
        results = self.evaluate(again=False)
        served = self.run.served
        if not (
            served
            and (served.entry, served.export) == (self.entry.id, export_settings(self.config))
            and self.run.folder.is_exported(served.number)
        ):
            self.export(restart)
        else:
            say("export", f"up to date: {self.run.folder.export(served.number)}")
            pointer.refresh(self.run)
        say("evaluate", f"{self.run.folder.copy_of('metrics.json')} and report.html")
        return results

    def train(self) -> None:
        """Train, resume, or find that the work is done."""
        cluster, folder = self.cluster, self.run.folder
        if len(set(cluster.all_gather(self.entry.id))) > 1:
            raise UserError("the workers have different configs or records")
        with cluster.chief_first():
            if self.update and cluster.is_chief:
                self.update.check_day()
        if cluster.all_gather(folder.is_trained(self.entry.id))[0]:
            say("train", "up to date")
        elif self.entry.parent and not self.plan.parent:
            raise UserError(
                f"{folder.training(self.entry.id)}, the served update's checkpoint, is gone. "
                "Restore it, or use `xfm run --restart` to train anew without the updates"
            )
        else:
            self._fit()
        if cluster.is_chief and not self.run.served:
            pointer.show_training(self.run, self.entry.id)

    def _fit(self) -> None:
        plan, entry, config, folder = self.plan, self.entry, self.config, self.run.folder
        if entry.used:  # a checkpoint goes on as it began, whatever the defaults are by now
            model, train = model_settings(entry.used)
            starts = config.train.model_dump(include={"init_from", "continue_from"})
            config = changed(config, {"model": model, "train": train | starts})
        elif self.update:
            config = changed(config, {"train.epochs": self.update.epochs()})
        records = plan.needed_records()
        learner = new_learner(
            new_model(config, records, plan.parent), config, records, self.cluster
        )
        entry.used, entry.metrics = learner.config.model_dump(), None
        if self.cluster.is_chief:
            self.run.save(entry)
        backlog = self.update.backlog if self.update else None
        start = Start(plan.parent, backlog) if plan.parent else None
        on_epoch = partial(log_epoch, folder.tensorboard(entry.id))
        plan.trained = fit(learner, folder.training(entry.id), start, on_epoch, not self.update)

    def evaluate(self, again: bool = True) -> dict[str, Any]:
        """An update's metrics cannot be taken again, since it has learned those rows."""
        plan, entry, trained = self.plan, self.entry, self.plan.trained
        if not entry.metrics or (again and plan.records and not trained.has_learned_held_out):
            lineage = self.run.lineage(entry)
            days = [each.before.metrics for each in lineage if each.before]
            entry.metrics = evaluate_model(self.config, trained, plan.needed_records(), days)
            self.run.save(entry)
        return entry.metrics

    def export(self, restart: bool = False) -> str:
        """Check the model, and publish it as the next version. Returns its folder."""
        plan, run = self.plan, self.run
        if self.update:
            self.evaluate(again=False)
            self.update.finish()
        else:
            if not (plan.is_served or restart):
                self._check_replacing()
            useless = plan.records and baseline.check(plan.trained, plan.records, self.config)
            reason = useless or check_gate(run, self.config, plan.trained, plan.records, self.entry)
            if not plan.is_served:
                self.entry.faults = {"gate": reason} if reason else {}
                run.save(self.entry)
            if reason:
                raise UserError(
                    f"the export is withheld: {reason}. The model stays in {plan.trained.folder}"
                )
            self._learn_test_rows()
        return export_model(
            run, self.config, self.entry, plan.trained, plan.records, self.force or restart
        )

    def _learn_test_rows(self) -> None:
        """Of implicit data, whose latest rows say the most about what a user wants next."""
        plan, data = self.plan, self.config.data
        due = data.implicit and not (
            data.test or plan.is_served or plan.trained.has_learned_held_out
        )
        if (
            due
            and plan.records
            and plan.records.rows("test")
            and self.config.train.learn_validation
        ):
            self.evaluate(again=False)
            plan.trained = learn_held_out(
                plan.trained, self.entry.config_used(), HeldOut(plan.records, ["test"])
            )

    @property
    def has_new_tables(self) -> bool:
        """Whether the side tables differ from the served ones, and were not rolled back."""
        tables, versions = export_settings(self.config).get("tables"), self.run.versions
        tried = (
            v
            for v in versions.versions
            if v.number == versions.served or (v.withdrawn and not self.force)
        )
        return bool(tables) and all(version.export.get("tables") != tables for version in tried)

    def _check_replacing(self) -> None:
        if self.run.has_updates:
            raise discarding_updates(self.run)
        if version := self.run.withdrawn_version(self.entry):
            raise UserError(
                f"this model was version {version.number}, which was rolled back. To serve it "
                "again, use `xfm run --restart`"
            )
