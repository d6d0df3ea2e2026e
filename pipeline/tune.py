"""Searching a model's settings with Optuna."""

from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from pipeline import files
from pipeline.config import Config
from pipeline.config.loading import changed, to_yaml
from pipeline.console import console, say
from pipeline.errors import Diverged, UserError
from pipeline.evaluation.metrics import LOWER_IS_BETTER
from pipeline.planning import Plan, first_training, planning
from pipeline.runs.layout import RunFolder
from pipeline.training.cluster import Cluster
from pipeline.training.stage import Start, fit, new_learner
from pipeline.training.starting import new_model

TOWERS = {"128-64": [128, 64], "256-128": [256, 128], "400-400-400": [400, 400, 400]}
ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


def search_space(trial: optuna.Trial, config: Config) -> dict[str, Any]:
    """Changes to the config. A `model.dim` that the user gave is kept."""
    model, train = config.model, config.train
    changes: dict[str, Any] = {}
    has_factors = model.interaction != "none" or model.deep is not None

    def number(key: str, low: float, high: float, log: bool = True) -> None:
        changes[key] = float(f"{trial.suggest_float(key, low, high, log=log):.3g}")

    if train.optimizer == "ftrl":
        for part in ("weights", "factors"):
            number(f"train.ftrl.{part}.alpha", 0.01, 0.5)
            number(f"train.ftrl.{part}.l2", 0.1, 100)
        number("train.ftrl.weights.l1", 0.05, 5)
    elif train.optimizer == "discrete":
        number("train.discrete.balance", 0.1, 100)
    else:
        number("train.learning_rate", *((3e-4, 0.05) if train.optimizer == "adam" else (0.01, 0.7)))
    if train.optimizer in ("adagrad", "adam"):
        number("train.linear_l2", 1e-5, 0.1)
        if has_factors:
            number("train.l2", 1e-4, 0.1)
            number("train.table_l2", 0.03, 30)
        changes["train.average"] = trial.suggest_categorical("average", [0.0, 0.8])
    if has_factors and not train.uses_solver:
        number("model.init_scale", 0.003, 0.2)
    if model.deep or model.interaction not in ("none", "fm", "ffm", "hofm"):
        number("train.dense_learning_rate", 3e-4, 0.03)
    if model.deep:
        number("model.deep.dropout", 0, 0.5, log=False)
        changes["model.deep.layers"] = TOWERS[trial.suggest_categorical("layers", list(TOWERS))]
    if "dropout" in model.entry.options:
        number("model.options.dropout", 0, 0.5, log=False)
    if has_factors and model.dim is None and not (train.init_from or train.continue_from):
        changes["model.dim"] = round(
            model.entry.dim * 2.0 ** trial.suggest_int("dim doublings", -1, 2)
        )
    return changes


def tune_model(config: Config, trials: int) -> Config:
    """Search until `trials` trials have ended, earlier calls included. Never reads test rows."""
    config = first_training(config)
    folder, watched = RunFolder.of(config).tuning, config.train.watched
    if not files.is_local(folder):
        raise UserError("tune keeps its journal in a local file, and needs a local workdir")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with files.locked(folder), planning(config, build=True) as planner:
        plan = planner.afresh()
        records = plan.needed_records()
        if not records.rows("validation"):
            raise UserError("tune needs validation rows, and there are none")
        search = files.digest(records.id, config.model.model_dump(), config.train.model_dump())
        study = optuna.create_study(
            study_name=search,
            storage=JournalStorage(JournalFileBackend(f"{folder}/journal.log")),
            direction="minimize" if watched in LOWER_IS_BETTER else "maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=4),
            load_if_exists=True,
        )
        study.sampler = optuna.samplers.TPESampler(seed=config.train.seed + len(study.trials))
        while len(ended := study.get_trials(states=ENDED)) < trials:
            study.optimize(lambda trial: _try(trial, plan, first=not ended), n_trials=1)
            last = study.trials[-1]
            result = (
                f"{watched} {last.value:.4f}" if last.state == TrialState.COMPLETE else "pruned"
            )
            say("tune", f"trial {len(ended) + 1} of {trials}: {result}")
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise UserError("every trial diverged. Run more trials")
        best = changed(
            config, study.best_trial.user_attrs["changes"] | {"name": f"{config.name}-best"}
        )
        files.write_bytes(f"{folder}/best.yaml", to_yaml(best, everything=False).encode())
    say(
        "tune",
        f"best validation {watched} {study.best_value:.4f}. Next: xfm run {folder}/best.yaml",
    )
    return best


def _try(trial: optuna.Trial, plan: Plan, first: bool) -> float:
    """The first trial is the config as it stands, so the result is never worse than that."""
    config, records, watched = plan.config, plan.needed_records(), plan.config.train.watched
    changes = {} if first else search_space(trial, config)
    trial.set_user_attr("changes", changes)
    own, folder = changed(config, changes), f"{plan.run.folder.tuning}/trial"
    files.remove(folder)  # a killed search may have left another trial's checkpoints

    def on_epoch(epoch: int, results: dict[str, Any]) -> None:
        trial.report(results["validation"][watched], epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    quiet, console.quiet = console.quiet, True
    try:
        learner = new_learner(new_model(own, records), own, records, Cluster())
        start = Start(plan.parent) if plan.parent else None
        progress = fit(learner, folder, start, on_epoch).progress
    except Diverged:
        raise optuna.TrialPruned from None
    finally:
        console.quiet = quiet
        files.remove(folder)
    return float(progress.history[progress.best]["validation"][watched])
