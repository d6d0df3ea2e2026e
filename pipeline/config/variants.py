"""The same config with another model."""

from pipeline.config.loading import changed
from pipeline.config.root import Config
from pipeline.errors import UserError, suggest
from pipeline.registry import INTERACTIONS

BASELINE = "linear"


def variant(config: Config, model: str) -> Config:
    """`model` is an interaction, `deep` and an interaction, `linear`, or `wide_deep`."""
    known = {BASELINE: ("none", False), "wide_deep": ("none", True)}
    for name in INTERACTIONS.keys() - {"none"}:
        known |= {name: (name, False), f"deep{name}": (name, True)}
    if model not in known:
        raise UserError(f"unknown model {model!r}. {suggest(model, sorted(known))}")
    interaction, deep = known[model]
    own = config.model
    changes = {
        "name": f"{config.name}-{model}",
        "model.interaction": interaction,
        "model.options": own.options if interaction == own.interaction else {},
        "model.deep": (own.deep.model_dump() if own.deep else {}) if deep else None,
        "train.init_from": None,
        "train.continue_from": None,
        "export.gate": None,
    }
    if model == BASELINE:
        changes["model.linear"] = "weight"
    if model != "fm":
        changes["train.robust"] = None
        if config.train.uses_solver:
            changes |= {
                "train.optimizer": "adagrad",
                "train.discrete": {},
                "train.learning_rate": None,
            }
    return changed(config, changes)
