"""Searching a model's settings with Optuna."""

from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from pipeline.config import Config
from pipeline.config.loading import changed, to_yaml
from pipeline.config.registry import entry
from pipeline.config.variants import SearchSpace
from pipeline.errors import Diverged, UserError
from pipeline.evaluation.metrics import lower_is_better
from pipeline.runs.layout import RunFolder
from pipeline.runtime import files
from pipeline.runtime.console import console, say
from pipeline.training.cluster import Cluster
from pipeline.training.stage import Start, fit, new_learner
from pipeline.training.starting import new_model
from pipeline.workflows.planning import Plan, first_training, planning

MODELS = (
    "fm",
    "fwfm",
    "fvfm",
    "nfm",
    "hofm",
)  # their cost follows the fields no faster than FwFM's
TOWERS = {"128-64": [128, 64], "256-128": [256, 128], "400-400-400": [400, 400, 400]}
ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


def search_space(trial: optuna.Trial, config: Config, keep_model: bool) -> dict[str, Any]:
    """Changes to the config. A `model.dim` that the user gave is kept."""
    chosen = {} if keep_model else _choose_model(trial, config)
    config = changed(config, chosen)
    model, train, space = config.model, config.train, SearchSpace(trial, config)
    config.optimizer.search(space)
    if model.deep or model.interaction not in ("none", "fm", "ffm", "hofm"):
        space.number("train.dense_learning_rate", 3e-4, 0.03)
    if model.deep:
        space.number("model.deep.dropout", 0, 0.5, log=False)
        space.choice("model.deep.layers", TOWERS)
    if "dropout" in model.entry.options:
        space.number("model.options.dropout", 0, 0.5, log=False)
    if space.has_factors and model.dim is None and not (train.init_from or train.continue_from):
        doublings = trial.suggest_int("dim doublings", -1, 2)
        space.changes["model.dim"] = round(model.entry.dim * 2.0**doublings)
    return chosen | space.changes


def _choose_model(trial: optuna.Trial, config: Config) -> dict[str, Any]:
    """Only plain FM, the default, is open to change, where the rest of the config allows."""
    train = config.train
    tied = config.optimizer.plain_fm_only or train.robust or train.init_from or train.continue_from
    if tied or not config.model.is_plain_fm:
        return {}
    splits = config.data.item is not None
    choices = [name for name in MODELS if not splits or entry(name).quadratic]
    deep = not splits and trial.suggest_categorical("tower", [False, True])
    interaction = trial.suggest_categorical("model.interaction", choices)
    return {"model.interaction": interaction, "model.deep": {} if deep else None}


def tune_model(config: Config, trials: int, keep_model: bool = False) -> Config:
    """Search until `trials` trials have ended, earlier calls included. Never reads test rows."""
    config = first_training(config)
    folder, watched = RunFolder.of(config).tuning, config.train.watched
    if not files.is_local(folder):
        raise UserError("tune keeps its journal in a local file, and needs a local workdir")
    with files.locked(folder), planning(config, build=True) as planner:
        plan = planner.afresh()
        records = plan.needed_records()
        if not records.rows("validation"):
            raise UserError("tune needs validation rows, and there are none")
        search = files.digest(
            records.id, config.model.model_dump(), config.train.model_dump(), keep_model
        )
        study = optuna.create_study(
            study_name=search,
            storage=JournalStorage(JournalFileBackend(f"{folder}/journal.log")),
            direction="minimize" if lower_is_better(watched) else "maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=4),
            load_if_exists=True,
        )
        study.sampler = optuna.samplers.TPESampler(seed=config.train.seed + len(study.trials))
        while len(ended := study.get_trials(states=ENDED)) < trials:
            study.optimize(lambda trial: _try(trial, plan, not ended, keep_model), n_trials=1)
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
    if not study.best_trial.user_attrs["changes"]:
        say("tune", "nothing beat the config as it stands")
    say(
        "tune",
        f"best validation {watched} {study.best_value:.4f}. Next: xfm run {folder}/best.yaml",
    )
    return best


def _try(trial: optuna.Trial, plan: Plan, first: bool, keep_model: bool) -> float:
    """The first trial is the config as it stands, so the result is never worse than that."""
    config, records, watched = plan.config, plan.needed_records(), plan.config.train.watched
    changes = {} if first else search_space(trial, config, keep_model)
    trial.set_user_attr("changes", changes)
    tried, folder = changed(config, changes), f"{plan.run.folder.tuning}/trial"
    files.remove(folder)  # a killed search may have left another trial's checkpoints

    def on_epoch(epoch: int, results: dict[str, Any]) -> None:
        trial.report(results["validation"][watched], epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    quiet, console.quiet = console.quiet, True
    try:
        learner = new_learner(new_model(tried, records), tried, records, Cluster())
        start = Start(plan.parent) if plan.parent else None
        return float(fit(learner, folder, start, on_epoch).validation[watched])
    except Diverged:
        raise optuna.TrialPruned from None
    finally:
        console.quiet = quiet
        files.remove(folder)
