"""Searching for a better config: each trial changes a little of the best one so far."""

from typing import Any

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from pipeline.config import Config
from pipeline.config.loading import changed, to_yaml
from pipeline.config.registry import entry
from pipeline.config.variants import SearchSpace
from pipeline.errors import Diverged, UserError
from pipeline.evaluation.metrics import gain, lower_is_better
from pipeline.features.records import Records
from pipeline.model.checkpoints import Trained
from pipeline.preprocess.stage import Order, write_records
from pipeline.runs.layout import RunFolder
from pipeline.runtime import files
from pipeline.runtime.console import quiet, say
from pipeline.training.cluster import Cluster
from pipeline.training.stage import Start, fit, new_learner
from pipeline.training.starting import new_model
from pipeline.workflows import crosses
from pipeline.workflows.planning import Plan, first_training, planning

MODELS = ("fm", "fwfm", "fvfm", "nfm", "hofm")  # none costs more with the fields than FwFM
TOWERS = {"128-64": [128, 64], "256-128": [256, 128], "400-400-400": [400, 400, 400]}
ENDED = (TrialState.COMPLETE, TrialState.PRUNED)

Changes = dict[str, Any]  # by dotted key


def tune_model(config: Config, trials: int, keep_model: bool = False) -> Config:
    """Search until `trials` trials have ended, earlier calls included. Never reads test rows."""
    config = first_training(config)
    folder, watched = RunFolder.of(config).tuning, config.train.watched
    if not files.is_local(folder):
        raise UserError("tune keeps its journal in a local file, and needs a local workdir")
    with files.locked(folder), planning(config, build=True) as planner:
        search = Search(planner.afresh(), keep_model)
        study = search.study
        while len(ended := study.get_trials(states=ENDED)) < trials:
            with quiet():
                study.optimize(search.run_trial, n_trials=1)
            last = study.trials[-1]
            result = (
                f"{watched} {last.value:.4f}" if last.state == TrialState.COMPLETE else "pruned"
            )
            say(
                "tune",
                f"trial {len(ended) + 1} of {trials}: {result}{_described(last)}",
            )
        files.remove(search.scratch)
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise UserError("every trial diverged. Run more trials")
        best = changed(config, search.best | {"name": f"{config.name}-best"})
        files.write_bytes(f"{folder}/best.yaml", to_yaml(best, everything=False).encode())
    if not search.best:
        say("tune", "nothing beat the config as it stands")
    say(
        "tune",
        f"best validation {watched} {study.best_value:.4f}. Next: xfm run {folder}/best.yaml",
    )
    return best


def _described(trial: optuna.trial.FrozenTrial) -> str:
    move = trial.user_attrs["move"]
    return "".join(f", {key}" + f" {value}" * (key[:7] != "fields.") for key, value in move.items())


class Search:
    """The first trial is the config as it stands, so the result is never worse than that."""

    def __init__(self, plan: Plan, keep_model: bool) -> None:
        self.plan, self.config, self.records = plan, plan.config, plan.needed_records()
        config, train, folder = plan.config, plan.config.train, plan.run.folder.tuning
        if not self.records.rows("validation"):
            raise UserError("tune needs validation rows, and there are none")
        self.scratch = files.absolute(f"{folder}/trials")
        self.trained: tuple[Trained, Records] | None = None  # the best
        files.remove(self.scratch)  # a killed search may have left checkpoints
        self.afresh = not (train.init_from or train.continue_from)
        free = self.afresh and not keep_model
        self.crosses = free and config.fields and not (train.ranks or config.data.frozen_schema)
        tied = config.optimizer.plain_fm_only or train.robust or not config.model.is_plain_fm
        self.models = (
            []
            if tied or not free
            else [m for m in MODELS if not config.data.item or entry(m).quadratic]
        )
        self.study = optuna.create_study(
            study_name=files.digest(
                self.records.id, config.model.model_dump(), train.model_dump(), keep_model
            ),
            storage=JournalStorage(JournalFileBackend(f"{folder}/journal.log")),
            direction="minimize" if lower_is_better(train.watched) else "maximize",
            pruner=optuna.pruners.PercentilePruner(75, n_startup_trials=5, n_warmup_steps=8),
            load_if_exists=True,
        )

    @property
    def best(self) -> Changes:
        done = self.study.get_trials(states=[TrialState.COMPLETE])
        return dict(self.study.best_trial.user_attrs["changes"]) if done else {}

    @property
    def _best_number(self) -> int:
        return self.study.best_trial.number if self.best else 0

    def run_trial(self, trial: optuna.Trial) -> float:
        watched, best = self.config.train.watched, self.best
        earlier = self.study.get_trials(states=ENDED)
        self.study.sampler = optuna.samplers.RandomSampler(self.config.train.seed + trial.number)
        move = self._move(trial, earlier) if earlier else {}
        if "model.interaction" in move:
            best = {key: best[key] for key in best if not key.startswith("model.options")}
        trial.set_user_attr("move", move)
        trial.set_user_attr("changes", best | move)

        def on_epoch(epoch: int, results: dict[str, Any]) -> None:
            trial.report(results["validation"][watched], epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        try:
            trained, records = self._train(best | move, on_epoch)
        except Diverged:
            raise optuna.TrialPruned from None
        value = float(trained.validation[watched])
        if (
            not any(t.state == TrialState.COMPLETE for t in earlier)
            or gain(watched, value, self.study.best_value) > 0
        ):
            self.trained = trained, records
        return value

    def _train(self, changes: Changes, on_epoch: Any) -> tuple[Trained, Records]:
        tried, records, folder = (
            changed(self.config, changes),
            self.records,
            f"{self.scratch}/model",
        )
        if tried.fields != self.config.fields:
            name = files.digest(tried.model_dump(include={"fields"}))
            for other in set(files.children(self.scratch)) - {
                name,
                self.trained and self.trained[1].key,
            }:
                files.remove(f"{self.scratch}/{other}")
            made = files.exists(f"{self.scratch}/{name}/manifest.json")
            order = Order(tried, self.plan.entry.inputs)
            records = (
                Records(f"{self.scratch}/{name}")
                if made
                else write_records(order, f"{self.scratch}/{name}")
            )
        files.remove(folder)
        learner = new_learner(
            new_model(tried, records, self.plan.parent), tried, records, Cluster()
        )
        start = Start(self.plan.parent) if self.plan.parent else None
        return fit(learner, folder, start, on_epoch), records

    def _move(self, trial: optuna.Trial, earlier: list[optuna.trial.FrozenTrial]) -> Changes:
        """Every third trial looks for crosses. The others begin with the usual larger steps."""
        config, made = changed(self.config, self.best), [t.user_attrs["move"] for t in earlier]
        if len(earlier) % 3 == 1 and self.crosses and (move := self._crosses(config, made)):
            return move
        openings: list[Changes] = [{"model.interaction": "fvfm"}] if self.models else []
        openings += [{"model.deep": {}}] if self.models and not config.data.item else []
        openings += (
            [{"model.dim": 2 * config.model.entry.dim}] if self._may_change_dim(config) else []
        )
        if unmade := [move for move in openings if move not in made]:
            return unmade[0]
        space = self._space(trial, config)
        random = np.random.default_rng([self.config.train.seed, trial.number])
        now = config.model_dump()
        since = (t.user_attrs["move"] for t in earlier if t.number >= self._best_number)
        known = [pair for move in since for pair in move.items()]
        keys = [k for k, value in space.items() if value != _at(now, k) and (k, value) not in known]
        keys = random.permutation(keys)[: random.integers(1, 3)].tolist()
        shapes = [key for key in keys if key in ("model.deep", "model.interaction")]
        return {key: space[key] for key in shapes or keys}

    def _may_change_dim(self, config: Config) -> bool:
        has_factors = config.model.interaction != "none" or config.model.deep is not None
        return has_factors and self.afresh and self.config.model.dim is None

    def _space(self, trial: optuna.Trial, config: Config) -> Changes:
        """A random value for every setting that may change."""
        model, space = config.model, SearchSpace(trial, config)
        config.optimizer.search(space)
        if model.deep or model.interaction not in ("none", "fm", "ffm", "hofm"):
            space.number("train.dense_learning_rate", 3e-4, 0.03)
        if model.deep:
            space.number("model.deep.dropout", 0, 0.5, log=False)
            space.choice("model.deep.layers", TOWERS)
        if "dropout" in model.entry.options:
            space.number("model.options.dropout", 0, 0.5, log=False)
        if self._may_change_dim(config):
            space.changes["model.dim"] = round(
                model.entry.dim * 2.0 ** trial.suggest_int("doublings", -1, 2)
            )
        if self.models:
            space.choice("model.interaction", {name: name for name in self.models})
        if self.models and not (config.data.item or model.deep):
            space.changes["model.deep"] = {}
        return space.changes

    def _crosses(self, config: Config, made: list[Changes]) -> Changes:
        """The best model's. After several that did not help together, the first by itself."""
        tried = [
            [frozenset(v["of"]) for k, v in move.items() if k[:7] == "fields."] for move in made
        ]
        failed = {parts for each in tried for parts in each[len(each) > 1 :]}
        self.trained = self.trained or self._train(self.best, lambda *_: None)
        trained, records = self.trained
        proposed = crosses.propose(trained.model, records, config, failed)
        named = {"_x_".join(parts): {"type": "cross", "of": parts} for parts in proposed}
        taken = {name.lower() for name in config.fields}
        return {f"fields.{name}": kind for name, kind in named.items() if name.lower() not in taken}


def _at(settings: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        settings = (settings or {}).get(key)
    return settings
