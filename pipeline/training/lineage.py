"""Which training a config means, and what came before it."""

from typing import Any

from pipeline import files
from pipeline.checkpoints import Trained
from pipeline.config import Config
from pipeline.config.variants import next_day
from pipeline.errors import UserError
from pipeline.features.records import Records
from pipeline.preprocess.stage import is_source_of


def training_of(config: Config, records: Records) -> Trained:
    """Each recipe and parent has its own folder, so no training continues or replaces another."""
    recipe, parent = _recipe(config, records), _parent(config)
    if (
        parent
        and config.train.init_from
        and files.absolute(config.train.init_from) == files.absolute(config.run_dir)
    ):
        raise UserError("train.init_from names this run itself. Give the new run another name")
    if parent and _is_update(config):
        if parent.summary["recipes"][-1] == recipe:
            return parent  # the same update, asked for again
        if recipe in parent.summary["recipes"]:
            raise UserError("this run's model has already learned these logs, and later ones")
    return Trained.named(config.run_dir, files.digest(recipe, parent and parent.id))


def lineage_of(config: Config, records: Records) -> dict[str, Any]:
    """What a finished training stores: the recipes that led to it, and the first one's input."""
    parent = _parent(config)
    before = parent.summary if parent and _is_update(config) else {}
    return {
        "recipes": [*before.get("recipes", []), _recipe(config, records)],
        "origin": before.get("origin") or {"settings": _settings(config), "source": records.source},
        "train": [files.absolute(path) for path in config.data.train],
    }


def with_updates(config: Config) -> Config:
    """If the run's model is this config's after daily updates, the config of the last update.

    The unchanged config would otherwise bring back the first day's model.
    """
    if config.train.continue_from or not files.exists(f"{config.run_dir}/model.json"):
        return config
    current = Trained.current(config.run_dir)
    if not current.finished or len(current.summary["recipes"]) == 1:
        return config
    origin = current.summary["origin"]
    same = origin["settings"] == _settings(config) and is_source_of(origin["source"], config)
    return next_day(config, current.summary["train"]) if same else config


def _parent(config: Config) -> Trained | None:
    source = config.train.continue_from or config.train.init_from
    return Trained.current(source) if source else None


def _is_update(config: Config) -> bool:
    source = config.train.continue_from
    return source is not None and files.absolute(source) == files.absolute(config.run_dir)


def _settings(config: Config) -> str:
    train = config.train.model_dump(exclude={"continue_from", "init_from"}, exclude_defaults=True)
    return files.digest(config.model.model_dump(exclude_defaults=True), train)


def _recipe(config: Config, records: Records) -> str:
    return files.digest(
        records.id, _settings(config), bool(config.train.init_from), config.data.item
    )
