"""Derive a config for a different model from the user's config."""

from pipeline.config.loading import changed
from pipeline.config.registry import INTERACTIONS
from pipeline.config.root import Config
from pipeline.config.training import TrainConfig
from pipeline.errors import UserError, suggest

BASELINE = "linear"


def variant(config: Config, model: str) -> Config:
    """Return `config` with another model, replacing settings that the model does not support.

    `model` is an interaction (`fm`), an interaction with a tower (`deepfm`), `linear` or
    `wide_deep`.
    """
    known = {BASELINE: ("none", False), "wide_deep": ("none", True)}
    for name in INTERACTIONS.keys() - {"none"}:
        known |= {name: (name, False), f"deep{name}": (name, True)}
    if model not in known:
        raise UserError(f"unknown model {model!r}. {suggest(model, sorted(known))}")
    interaction, deep = known[model]
    current = config.model
    changes = {
        "name": f"{config.name}-{model}",
        "model.interaction": interaction,
        "model.options": current.options if interaction == current.interaction else {},
        "model.deep": (current.deep.model_dump() if current.deep else {}) if deep else None,
        "train.init_from": None,
        "train.continue_from": None,
        "export.gate": None,
    }
    if model == BASELINE:
        changes["model.linear"] = "weight"
    if model != "fm":
        changes["train.robust"] = None
        if config.train.objective == "als":
            is_dot_product = not deep and INTERACTIONS[interaction].quadratic
            changes |= {
                "train.objective": "softmax" if is_dot_product else "lambda",
                "train.als": {},
            }
        elif config.trainer.plain_fm_only:
            defaults = TrainConfig().model_dump(include={"optimizer", "discrete", "learning_rate"})
            changes |= {f"train.{key}": value for key, value in defaults.items()}
    return changed(config, changes)
