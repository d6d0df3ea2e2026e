"""What a daily update does beyond a training: its checks, and learning every row."""

from collections.abc import Sequence

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.errors import UserError
from pipeline.evaluation import baseline, metrics
from pipeline.evaluation.scoring import score_split
from pipeline.evaluation.stage import labelled_file
from pipeline.evaluation.trials import summarise, try_model
from pipeline.features.records import SPLITS, Records
from pipeline.runs import checks
from pipeline.runs.ledger import Entry, Trial, data_settings, file_patterns
from pipeline.runs.run import Run
from pipeline.runtime.console import say
from pipeline.serving.stage import check_gate
from pipeline.training.learner import HeldOut
from pipeline.training.stage import learn_held_out
from pipeline.workflows.planning import Plan, Planner


def next_day(run: Run, config: Config, data: Sequence[str]) -> Config:
    """The config that continues its own run on `data`, holding out rows of that data."""
    logs = {"data.train": list(data), "data.validation": None, "data.test": None}
    return changed(config, logs | {"train.init_from": None, "train.continue_from": run.folder.path})


class Update:
    """A plan whose entry has a parent."""

    def __init__(self, planner: Planner, plan: Plan, force: bool) -> None:
        assert plan.parent and plan.entry.parent
        self.plan, self.force, self.parent = plan, force, plan.parent
        self.config, self.entry, self.records = plan.config, plan.entry, plan.needed_records()
        self.lineage = plan.run.lineage(plan.run.entry(plan.entry.parent))
        self.base, self.base_records = self.lineage[-1], planner.records_of(self.lineage[-1])
        if feedback := self.parent.model.feedback:
            self.parent.model.feedback = feedback.completed(self.base_records, self.config)
        self._base_trial = self.base.before
        self._forced: set[str] = set()

    @property
    def backlog(self) -> HeldOut | None:
        """The first training's held-out rows. Every update learns its own."""
        alike = data_settings(self.base.asked)[0] == data_settings(self.entry.asked)[0]
        if self.base_records is None or not alike or self.parent.has_learned_held_out:
            return None
        return _held_out(self.base, self.base_records, self.parent.unseen_splits)

    def epochs(self) -> int | None:
        """With nothing to stop on, one pass, unless this update was given a number of its own."""
        first, today = (
            e.asked.get("train", {}).get("epochs") for e in (self.lineage[0], self.entry)
        )
        return self.config.train.epochs if self.records.rows("validation") or today != first else 1

    def check_day(self) -> None:
        """Before any training: set the day beside the run's history."""
        entry, splits = self.entry, [split for split in SPLITS if self.records.rows(split)]
        entry.before = entry.before or try_model(
            self.parent.model, self.records, splits, self.config
        )
        key = self.config.train.watched
        if (value := entry.before.metrics[key]) is not None:
            say("update", f"before learning these logs, the model has {key} {value:.4f} on them")
        assert entry.data
        today = checks.Day(entry.data, entry.before, len(entry.training_files), True)
        history = self._history()
        self._judge(
            {
                name: check(today, history) if history else None
                for name, check in checks.DATA_CHECKS.items()
            }
        )

    def finish(self) -> None:
        """After the metrics are taken: check the model, and then give it the held-out rows."""
        plan, faults = self.plan, self.entry.faults
        if plan.trained.has_learned_held_out:
            return self._judge(dict(faults))
        model = self._check_model() if "model" in self.config.update.checks else None
        gate = check_gate(plan.run, self.config, plan.trained, self.records, self.entry)
        self._judge(faults | {"model": model, "gate": gate})
        if held_out := _held_out(self.entry, self.records):
            plan.trained = learn_held_out(plan.trained, self.entry.config_used(), held_out)
        return None

    def _history(self) -> list[checks.Day]:
        if self.base_records and not self.base.data:
            self.base.data = summarise(self.base_records, self.config)
        return [
            checks.Day(
                entry.data,
                self._trial_of_base() if entry is self.base else entry.before,
                max(len(entry.training_files), 1),
                bool(entry.parent),
            )
            for entry in self.lineage[-checks.HISTORY :]
            if entry.data
        ]

    def _trusted_splits(self) -> list[str]:
        records = self.base_records
        return [split for split in self.parent.unseen_splits if records and records.rows(split)]

    def _trial_of_base(self) -> Trial | None:
        """A first training had no model before it, so its own held-out rows stand in."""
        if not self._base_trial and self.base_records and (splits := self._trusted_splits()):
            self._base_trial = try_model(self.parent.model, self.base_records, splits, self.config)
        return self._base_trial

    def _check_model(self) -> str | None:
        config, model, faults = self.config, self.plan.trained.model, []
        if self.base_records and (earlier := self._trial_of_base()):
            splits = self._trusted_splits() or ["train"]
            faults.append(
                checks.check_memory(try_model(model, self.base_records, splits, config), earlier)
            )
        if not config.train.ranks:
            faults.append(baseline.check(self.plan.trained, self.records, config))
            split = next(s for s in ("validation", "test", "train") if self.records.rows(s))
            faults.append(self._compare(self.records, split, f"the new {split} rows"))
        if reference := config.update.reference:
            with labelled_file(config, reference, self.parent.schema) as records:
                faults.append(self._compare(records, "train", "update.reference"))
        return "; ".join(filter(None, faults)) or None

    def _compare(self, records: Records, split: str, where: str) -> str | None:
        config, key = self.config, self.config.train.metric_key(self.config.objective.own_metric)
        new, served = (
            score_split(each.model, records, split, config)
            for each in (self.plan.trained, self.parent)
        )
        ours, theirs = (metrics.metric(key, scored, config) or 0 for scored in (new, served))
        noise = checks.SIGMAS * metrics.difference_error(key, new, served, config)
        if metrics.gain(key, theirs, ours) > max(config.update.tolerance * theirs, noise):
            return f"{key} on {where} is {ours:.4f}, and the served model has {theirs:.4f}"
        return None

    def _judge(self, results: dict[str, str | None]) -> None:
        """Note the results in the ledger, and stop unless the checks passed or are overridden."""
        wanted = {*self.config.update.checks, "gate"}
        failed = {name: reason for name, reason in results.items() if reason and name in wanted}
        others = {name: why for name, why in self.entry.faults.items() if name not in results}
        self.entry.faults = others | failed
        self.plan.run.save(self.entry)
        if failed and not self.force:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in failed.items())
            raise UserError(
                f"the update is withheld, and the served model is unchanged:{reasons}\n"
                "If these logs are right, add --force"
            )
        for name in sorted(failed.keys() - self._forced):
            say("update", f"going on, although {failed[name]}")
        self._forced |= failed.keys()


def _held_out(entry: Entry, records: Records, splits: Sequence[str] = SPLITS[1:]) -> HeldOut | None:
    """Files of their own for validation or test are no part of the log."""
    given = file_patterns(entry.asked)
    splits = [split for split in splits if records.rows(split) and not given[split]]
    return HeldOut(records, splits) if splits else None
