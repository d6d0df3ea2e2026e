"""The same config with another model."""

from pipeline.config.loading import changed
from pipeline.config.registry import INTERACTIONS
from pipeline.config.root import Config
from pipeline.config.training import TrainConfig
from pipeline.errors import UserError, suggest

BASELINE = "linear"


def variant(config: Config, model: str) -> Config:
    """`model` is an interaction, `deep` and an interaction, `linear`, or `wide_deep`."""
    known = {BASELINE: ("none", False), "wide_deep": ("none", True)}
    for name in INTERACTIONS.keys() - {"none"}:
        known |= {name: (name, False), f"deep{name}": (name, True)}
    if model not in known:
        raise UserError(f"unknown model {model!r}. {suggest(model, sorted(known))}")
    interaction, deep = known[model]
    given = config.model
    changes = {
        "name": f"{config.name}-{model}",
        "model.interaction": interaction,
        "model.options": given.options if interaction == given.interaction else {},
        "model.deep": (given.deep.model_dump() if given.deep else {}) if deep else None,
        "train.init_from": None,
        "train.continue_from": None,
        "export.gate": None,
    }
    if model == BASELINE:
        changes["model.linear"] = "weight"
    if model != "fm":
        changes["train.robust"] = None
        if config.train.objective == "als":
            splits = not deep and INTERACTIONS[interaction].quadratic
            changes |= {"train.objective": "softmax" if splits else "lambda", "train.als": {}}
        elif config.trainer.plain_fm_only:
            usual = TrainConfig().model_dump(include={"optimizer", "discrete", "learning_rate"})
            changes |= {f"train.{key}": value for key, value in usual.items()}
    return changed(config, changes)
