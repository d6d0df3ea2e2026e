"""`xfm tune`: hyperparameter tuning by random local search around the best config so far."""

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

MODELS = ("fm", "fwfm", "fvfm", "nfm", "hofm")  # none scales worse with the fields than FwFM
TOWERS = {"128-64": [128, 64], "256-128": [256, 128], "400-400-400": [400, 400, 400]}
PRUNED_SHARE = 0.25  # a trial in the worst quarter at an epoch is stopped
PRUNING_TRIALS = 5  # completed trials before any is pruned; with fewer the quantile is noise
PRUNING_EPOCHS = 8  # warm-up epochs, so that a trial that starts slowly is not pruned
CROSS_INTERVAL = 3  # every third trial proposes crosses, which leaves most for hyperparameters

Changes = dict[str, Any]  # by dotted key


class Trial(BaseModel):
    move: Changes  # relative to the best trial when this one started
    changes: Changes  # relative to the user's config
    curve: list[float] = []  # the validation metric after each epoch
    value: float | None = None  # None if it was pruned, or diverged


class _Pruned(Exception):
    """Stops the training of an unpromising trial."""


def tune_model(config: Config, trials: int, keep_model: bool = False) -> Config:
    """Run trials until there are `trials`, counting earlier calls. Test rows are never read."""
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
        say("tune", "no trial was better than the original config")
    say("tune", f"best validation {name} {best.value:.4f}. Next: xfm run {folder}/best.yaml")
    return config


class Search:
    """Random local search.

    The first trial is the original config. Each later trial makes a move: it changes one or two
    settings of the best trial, or adds crosses. Trials are saved so that a search can resume.
    """

    def __init__(self, plan: Plan, keep_model: bool) -> None:
        self.plan, self.config, self.records = plan, plan.config, plan.needed_records()
        config, train, folder = plan.config, plan.config.train, plan.run.folder.tuning
        if not self.records.rows("validation"):
            raise UserError("tune needs validation rows. Set data.split or data.validation")
        self.metric = config.task.monitor
        self.parent = starting_model(plan)
        self.scratch = files.absolute(f"{folder}/trials")
        self.trained: Trained | None = None  # the best trial's model
        files.remove(self.scratch)  # a killed search may have left checkpoints
        may_change_model = not (self.parent or keep_model)
        has_residuals = config.task.predicts_label and not config.data.frozen_schema
        self.tries_crosses = may_change_model and config.fields and has_residuals
        needs_this_model = (
            config.trainer.plain_fm_only or train.robust or not config.model.is_plain_fm
        )
        allowed = [name for name in MODELS if not config.data.item or entry(name).quadratic]
        self.models = allowed if may_change_model and not needs_this_model else []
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
        move = self._next_move(changed(self.config, kept)) if self.trials else {}
        if "model.interaction" in move:
            kept = {key: kept[key] for key in kept if not key.startswith("model.options")}
        trial = Trial(move=move, changes=kept | move)

        def on_epoch(epoch: int, results: dict[str, Any]) -> None:
            trial.curve.append(results["validation"][self.metric.name])
            if self._should_prune(trial.curve):
                raise _Pruned

        with suppress(_Pruned, Diverged):
            trained = self._train(trial.changes, on_epoch)
            trial.value = trained.summary.validation[self.metric.name]
        self.trials.append(trial)
        if self.best is trial:
            self.trained = trained
        files.write_json(self.journal, [each.model_dump() for each in self.trials])
        return trial

    def _should_prune(self, curve: list[float]) -> bool:
        complete = [trial.curve for trial in self.trials if trial.value is not None]
        others = [self.metric.gain(c[len(curve) - 1], 0) for c in complete if len(c) >= len(curve)]
        if len(complete) < PRUNING_TRIALS or len(curve) < PRUNING_EPOCHS or not others:
            return False
        best = max(self.metric.gain(value, 0) for value in curve)
        return bool(best < np.quantile(others, PRUNED_SHARE))

    def _train(self, changes: Changes, on_epoch: OnEpoch) -> Trained:
        """Train with the changes, preprocessing again if they alter the fields."""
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

    def _next_move(self, config: Config) -> Changes:
        """Choose the next move: crosses, a large change that often helps, or a random change."""
        past_moves = [trial.move for trial in self.trials]
        crosses_due = self.tries_crosses and len(past_moves) % CROSS_INTERVAL == 1
        if crosses_due and (move := self._cross_move(config, past_moves)):
            return move
        first_moves: list[Changes] = [{"model.interaction": "fvfm"}] if self.models else []
        first_moves += [{"model.deep": {}}] if self.models and not config.data.item else []
        space = SearchSpace(config, np.random.default_rng([config.train.seed, len(past_moves)]))
        may_change_dim = space.has_factors and not (self.parent or self.config.model.dim)
        if may_change_dim:
            first_moves.append({"model.dim": 2 * config.model.entry.dim})
        if untried := [move for move in first_moves if move not in past_moves]:
            return untried[0]
        self._sample(space, may_change_dim)
        current = config.model_dump()
        since_best = self.trials.index(self.best) if self.best else 0
        tried = [pair for move in past_moves[since_best:] for pair in move.items()]
        new = [
            k
            for k, v in space.changes.items()
            if v != _setting_at(current, k) and (k, v) not in tried
        ]
        keys = space.random.permutation(new)[: space.random.integers(1, 3)].tolist()
        # A change of architecture is not combined with a change of another setting.
        architecture_keys = [key for key in keys if key in ("model.deep", "model.interaction")]
        return {key: space.changes[key] for key in architecture_keys or keys}

    def _sample(self, space: SearchSpace, may_change_dim: bool) -> None:
        """Sample a random value for every tunable setting."""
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

    def _cross_move(self, config: Config, past_moves: list[Changes]) -> Changes:
        """Propose crosses for the best model."""
        if not self.best:
            return {}
        tried = [
            [frozenset(v["of"]) for k, v in m.items() if k.startswith("fields.")]
            for m in past_moves
        ]
        # If several crosses did not help together, the first of them may be retried alone.
        failed = {parts for each in tried for parts in (each[1:] if len(each) > 1 else each)}
        if not self.trained:  # the search was resumed
            self.trained = self._train(self.best.changes, lambda *_: None)
        trained = self.trained
        assert trained.records
        proposed = crosses.propose(trained.model, trained.records, config, failed)
        named = {"_x_".join(parts): {"type": "cross", "of": parts} for parts in proposed}
        taken = {name.lower() for name in config.fields}
        return {f"fields.{name}": kind for name, kind in named.items() if name.lower() not in taken}


def _setting_at(settings: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        settings = (settings or {}).get(key)
    return settings
