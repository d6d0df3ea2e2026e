"""Hyperparameter search: each trial changes one or two settings of the best config so far."""

from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import BaseModel

from pipeline.config import Config
from pipeline.config.loading import changed, to_yaml
from pipeline.config.registry import entry
from pipeline.config.search import SearchSpace
from pipeline.errors import Diverged, UserError
from pipeline.features.records import Records
from pipeline.lifecycle.fit import starting_model
from pipeline.lifecycle.plan import Plan, first_training, planning
from pipeline.model.checkpoints import Trained
from pipeline.preprocess.stage import RecordsSpec, write_records
from pipeline.runs.layout import RECORDS_MARKER, RunFolder
from pipeline.runtime import files
from pipeline.runtime.console import quiet, say
from pipeline.training.building import build_trainer
from pipeline.training.fitting import fit
from pipeline.training.loop import OnEpoch
from pipeline.workflows import crosses

MODELS = ("fm", "fwfm", "fvfm", "nfm", "hofm")  # none costs more with the fields than FwFM
TOWERS = {"128-64": [128, 64], "256-128": [256, 128], "400-400-400": [400, 400, 400]}
# A trial is pruned if it is among the worst quarter at an epoch, once there is enough to go by.
PRUNED_SHARE, PRUNING_TRIALS, PRUNING_EPOCHS = 0.25, 5, 8

Changes = dict[str, Any]  # by dotted key


class Trial(BaseModel):
    move: Changes  # from the best trial of its time
    changes: Changes  # from the user's config
    curve: list[float] = []  # the validation metric after each epoch
    value: float | None = None  # None if it was pruned, or diverged


class _Pruned(Exception):
    pass


def tune_model(config: Config, trials: int, keep_model: bool = False) -> Config:
    """Search until `trials` trials have ended, earlier calls included. Never reads test rows."""
    config = first_training(config)
    folder, name = RunFolder.of(config).tuning, config.task.monitor.name
    with files.locked(folder), planning(config, build=True) as planner:
        search = Search(planner.from_scratch(), keep_model)
        while len(search.trials) < trials:
            with quiet():
                trial = search.run_trial()
            result = "pruned" if trial.value is None else f"{name} {trial.value:.4f}"
            moves = (k if k.startswith("fields.") else f"{k} {v}" for k, v in trial.move.items())
            say("tune", ", ".join([f"trial {len(search.trials)} of {trials}: {result}", *moves]))
        files.remove(search.scratch)
        if not (best := search.best):
            raise UserError("every trial diverged. Run more trials")
        config = changed(config, best.changes | {"name": f"{config.name}-best"})
        files.write_bytes(f"{folder}/best.yaml", to_yaml(config, everything=False).encode())
    if not best.changes:
        say("tune", "nothing beat the config as it stands")
    say("tune", f"best validation {name} {best.value:.4f}. Next: xfm run {folder}/best.yaml")
    return config


class Search:
    """Random local search. The first trial is the config as it stands."""

    def __init__(self, plan: Plan, keep_model: bool) -> None:
        self.plan, self.config, self.records = plan, plan.config, plan.needed_records()
        config, train, folder = plan.config, plan.config.train, plan.run.folder.tuning
        if not self.records.rows("validation"):
            raise UserError("tune needs validation rows, and there are none")
        self.metric, self.parent = config.task.monitor, starting_model(plan)
        self.scratch = files.absolute(f"{folder}/trials")
        self.trained: Trained | None = None  # the best trial's model
        files.remove(self.scratch)  # a killed search may have left checkpoints
        is_free = not (self.parent or keep_model)
        has_residuals = config.task.predicts_label and not config.data.frozen_schema
        self.tries_crosses = is_free and config.fields and has_residuals
        is_tied = config.trainer.plain_fm_only or train.robust or not config.model.is_plain_fm
        allowed = [name for name in MODELS if not config.data.item or entry(name).quadratic]
        self.models = allowed if is_free and not is_tied else []
        settings = config.model_dump(include={"model", "train"})
        self.journal = f"{folder}/trials-{files.digest(self.records.id, settings, keep_model)}.json"
        stored = files.read_json(self.journal) if files.exists(self.journal) else []
        self.trials = [Trial(**trial) for trial in stored]

    @property
    def best(self) -> Trial | None:
        complete = (trial for trial in self.trials if trial.value is not None)
        return max(complete, key=lambda trial: self.metric.gain(trial.value or 0, 0), default=None)

    def run_trial(self) -> Trial:
        kept = self.best.changes if self.best else {}
        move = self._move(changed(self.config, kept)) if self.trials else {}
        if "model.interaction" in move:
            kept = {key: kept[key] for key in kept if not key.startswith("model.options")}
        trial = Trial(move=move, changes=kept | move)

        def on_epoch(epoch: int, results: dict[str, Any]) -> None:
            trial.curve.append(results["validation"][self.metric.name])
            if self._is_hopeless(trial.curve):
                raise _Pruned

        with suppress(_Pruned, Diverged):
            trained = self._train(trial.changes, on_epoch)
            trial.value = trained.summary.validation[self.metric.name]
        self.trials.append(trial)
        if self.best is trial:
            self.trained = trained
        files.write_json(self.journal, [each.model_dump() for each in self.trials])
        return trial

    def _is_hopeless(self, curve: list[float]) -> bool:
        complete = [trial.curve for trial in self.trials if trial.value is not None]
        others = [self.metric.gain(c[len(curve) - 1], 0) for c in complete if len(c) >= len(curve)]
        if len(complete) < PRUNING_TRIALS or len(curve) < PRUNING_EPOCHS or not others:
            return False
        best = max(self.metric.gain(value, 0) for value in curve)
        return bool(best < np.quantile(others, PRUNED_SHARE))

    def _train(self, changes: Changes, on_epoch: OnEpoch) -> Trained:
        config, records = changed(self.config, changes), self.records
        if config.fields != self.config.fields:
            key = files.digest(config.model_dump(include={"fields"}))
            in_use = {key, self.trained and self.trained.records and self.trained.records.key}
            for other in set(files.children(self.scratch)) - in_use:
                files.remove(f"{self.scratch}/{other}")
            if not files.exists(f"{self.scratch}/{key}/{RECORDS_MARKER}"):
                write_records(RecordsSpec(config, self.plan.entry.inputs), f"{self.scratch}/{key}")
            records = Records(f"{self.scratch}/{key}")
        files.remove(folder := f"{self.scratch}/model")
        trained = fit(build_trainer(config, records, self.parent), folder, on_epoch, self.parent)
        trained.model.table.drop_state()
        return trained

    def _move(self, config: Config) -> Changes:
        """Every third trial looks for crosses. The others begin with the usual larger steps."""
        made = [trial.move for trial in self.trials]
        if len(made) % 3 == 1 and self.tries_crosses and (move := self._crosses(config, made)):
            return move
        openings: list[Changes] = [{"model.interaction": "fvfm"}] if self.models else []
        openings += [{"model.deep": {}}] if self.models and not config.data.item else []
        space = SearchSpace(config, np.random.default_rng([config.train.seed, len(made)]))
        if may_change_dim := space.has_factors and not (self.parent or self.config.model.dim):
            openings.append({"model.dim": 2 * config.model.entry.dim})
        if unmade := [move for move in openings if move not in made]:
            return unmade[0]
        self._draw(space, may_change_dim)
        now, since_best = config.model_dump(), self.trials.index(self.best) if self.best else 0
        tried = [pair for move in made[since_best:] for pair in move.items()]
        new = [k for k, v in space.changes.items() if v != _at(now, k) and (k, v) not in tried]
        keys = space.random.permutation(new)[: space.random.integers(1, 3)].tolist()
        shapes = [key for key in keys if key in ("model.deep", "model.interaction")]
        return {key: space.changes[key] for key in shapes or keys}

    def _draw(self, space: SearchSpace, may_change_dim: bool) -> None:
        """A random value for every setting that may change."""
        config, model = space.config, space.config.model
        config.trainer.search(space)
        if model.deep or model.interaction not in ("none", "fm", "ffm", "hofm"):
            space.number("train.dense_learning_rate", 3e-4, 0.03)
        if model.deep:
            space.number("model.deep.dropout", 0, 0.5, log=False)
            space.choice("model.deep.layers", TOWERS)
        if "dropout" in model.entry.options:
            space.number("model.options.dropout", 0, 0.5, log=False)
        if may_change_dim:
            space.changes["model.dim"] = round(
                model.entry.dim * 2.0 ** space.random.integers(-1, 3)
            )
        if self.models:
            space.choice("model.interaction", {name: name for name in self.models})
        if self.models and not (config.data.item or model.deep):
            space.changes["model.deep"] = {}

    def _crosses(self, config: Config, made: list[Changes]) -> Changes:
        """The best model's. After several that did not help together, the first by itself."""
        if not self.best:
            return {}
        tried = [
            [frozenset(v["of"]) for k, v in m.items() if k.startswith("fields.")] for m in made
        ]
        failed = {parts for each in tried for parts in each[len(each) > 1 :]}
        trained = self.trained = self.trained or self._train(self.best.changes, lambda *_: None)
        assert trained.records
        proposed = crosses.propose(trained.model, trained.records, config, failed)
        named = {"_x_".join(parts): {"type": "cross", "of": parts} for parts in proposed}
        taken = {name.lower() for name in config.fields}
        return {f"fields.{name}": kind for name, kind in named.items() if name.lower() not in taken}


def _at(settings: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        settings = (settings or {}).get(key)
    return settings
