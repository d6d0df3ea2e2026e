"""The built-in components that a config can name. Custom ones are named as `module:Class`.

Interaction layers import TensorFlow, so their options and defaults are declared here, where
validation can read them without that import.
"""

import pkgutil
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from pipeline.errors import suggest

Rate = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class InteractionSpec:
    """An interaction's layer class, the options that it takes, and its default hyperparameters."""

    layer: str | None
    options: dict[str, Any] = field(default_factory=dict)
    quadratic: bool = False  # its score splits into a context vector and an item vector
    dim: int = 16
    init_scale: float = 0.01
    dense_learning_rate: float = 0.001
    # AdaGrad's learning rate under learned regularization, times sqrt(embedding row width).
    rate: float = 1.5
    # Scales the factors' initial L2 strength (see `LearnedL2`). It is lower for models that can
    # suppress field pairs by themselves.
    pair_prior: float = 0.2
    # L2 strength per epoch on the layer's own weights, so that they cannot undo the embeddings' L2.
    dense_l2: float = 0


INTERACTIONS = {
    "none": InteractionSpec(None, quadratic=True),
    "fm": InteractionSpec("fm_layers:FM", quadratic=True),
    "ffm": InteractionSpec("fm_layers:FFM", quadratic=True, dim=4, rate=0.6, pair_prior=0.02),
    "fwfm": InteractionSpec(
        "fm_layers:FwFM", quadratic=True, pair_prior=0.07, dense_learning_rate=0.01
    ),
    "fvfm": InteractionSpec("fm_layers:FvFM", quadratic=True, dense_learning_rate=0.01, dense_l2=1),
    "fmfm": InteractionSpec(
        "fm_layers:FmFM", quadratic=True, dense_learning_rate=0.003, dense_l2=10
    ),
    "afm": InteractionSpec("fm_layers:AFM", {"attention": PositiveInt, "dropout": Rate}),
    "nfm": InteractionSpec(
        "fm_layers:NFM",
        {"layers": list[PositiveInt], "dropout": Rate, "pair_dropout": Rate, "batch_norm": bool},
    ),
    "hofm": InteractionSpec(
        "fm_layers:HigherOrderFM", {"order": Annotated[int, Field(ge=2, le=6)]}
    ),
}


def entry(interaction: str) -> InteractionSpec:
    """Return the spec of a built-in interaction, or a default spec for a `module:Class` layer."""
    return INTERACTIONS.get(interaction) or InteractionSpec(interaction)


FIELD_KINDS = {
    "categorical": "pipeline.features.categorical:Categorical",
    "numeric": "pipeline.features.numeric:Numeric",
    "multi": "pipeline.features.multi:Multi",
    "time": "pipeline.features.time:Time",
    "cross": "pipeline.features.cross:Cross",
    "vector": "pipeline.features.vector:Vector",
}
OBJECTIVES = {
    "logistic": "pipeline.training.objectives.logistic:Logistic",
    "squared": "pipeline.training.objectives.squared:Squared",
    "pairwise": "pipeline.training.objectives.pairwise:Pairwise",
    "lambda": "pipeline.training.objectives.lambda_rank:Lambda",
    "softmax": "pipeline.training.objectives.softmax:Softmax",
    "als": "pipeline.training.objectives.als:WholeCatalogue",
}
OPTIMIZERS = {
    "adagrad": "pipeline.training.optimizers.adagrad:AdaGrad",
    "adam": "pipeline.training.optimizers.adam:Adam",
    "ftrl": "pipeline.training.optimizers.ftrl:FTRL",
}
TRAINERS = {
    "sgd": "pipeline.training.trainers.sgd:SGD",
    "gibbs": "pipeline.training.trainers.gibbs:Gibbs",
    "als": "pipeline.training.trainers.als:ALS",
    "sketched_ftrl": "pipeline.training.trainers.sketched_ftrl:SketchedFTRL",
    "discrete": "pipeline.training.trainers.discrete:Discrete",
}
SOLVERS = ("sketched_ftrl", "discrete")  # the trainers that `train.optimizer` can name


def field_kind(name: str) -> Any:
    return _find(name, FIELD_KINDS, "pipeline.features.kind:FieldKind")


def objective(name: str) -> Any:
    return _find(name, OBJECTIVES, "pipeline.training.objectives.base:Objective")


def optimizer(name: str) -> Any:
    """Return the class that `train.optimizer` names: a `RowOptimizer` or a solver's `Trainer`."""
    if name in SOLVERS:
        return trainer(name)
    known = OPTIMIZERS | dict.fromkeys(SOLVERS, "")
    return _find(name, known, "pipeline.training.optimizers.base:RowOptimizer")


def trainer(name: str) -> Any:
    return _resolve(TRAINERS[name])


_resolve = cache(pkgutil.resolve_name)


def _find(name: str, known: dict[str, str], base: str) -> Any:
    """Import a built-in or `module:Class` component, and check that it subclasses `base`."""
    if name not in known and ":" not in name:
        raise ValueError(f"{name!r} is not a choice. {suggest(name, known)}")
    try:
        chosen = _resolve(known.get(name, name))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot use {name}: {error}") from None
    if not (isinstance(chosen, type) and issubclass(chosen, _resolve(base))):
        raise ValueError(f"{name} is not a subclass of {base}")
    return chosen
