"""The `model`, `train`, `update` and `export` sections."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from pipeline.config.data import Files
from pipeline.config.section import Location, Section, require
from pipeline.errors import suggest
from pipeline.registry import INTERACTIONS, Entry, Rate, entry

Metric = Literal["logloss", "auc", "rmse", "gauc", "ndcg", "mrr", "recall"]
Check = Literal["rows", "label", "fields", "scores", "model"]


class DeepConfig(Section):
    layers: Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(min_length=1)] = [256, 128]
    dropout: Rate = 0.0
    batch_norm: bool = False


class ModelConfig(Section):
    interaction: str = "fm"
    options: dict[str, Any] = {}
    dim: Annotated[int, Field(ge=1, le=1024)] | None = None
    linear: Literal["weight", "feature_vector", "field_vector"] = "weight"
    init_scale: PositiveFloat | None = None
    deep: DeepConfig | None = None

    @property
    def entry(self) -> Entry:
        return entry(self.interaction)

    @property
    def splits(self) -> bool:
        """Whether the score is a dot product of a context vector and an item vector."""
        return self.entry.quadratic and self.deep is None

    @model_validator(mode="after")
    def _check(self) -> Self:
        name, known = self.interaction, self.entry.options
        if re.fullmatch(r"[\w.]+:\w+", name):
            return self
        if name.lower().startswith("deep") and name[4:].lower() in INTERACTIONS:
            raise ValueError(
                f"for {name}, write `interaction: {name[4:].lower()}` and `deep: {{}}`"
            )
        require(
            name in INTERACTIONS, f"unknown interaction {name!r}. {suggest(name, INTERACTIONS)}"
        )
        for key, value in self.options.items():
            require(known, f"{name} takes no options, but was given {key!r}")
            require(key in known, f"{name} has no option {key!r}. {suggest(key, known)}")
            try:
                TypeAdapter(known[key]).validate_python(value, strict=True)
            except ValidationError as error:
                raise ValueError(f"option {key}: {error.errors()[0]['msg'].lower()}") from None
        return self


class SamplerConfig(Section):
    kind: Literal["uniform", "static", "dynamic", "rank_aware"] | None = None
    rho: PositiveFloat = 0.3
    candidates: Annotated[int, Field(ge=1, le=1000)] = 10
    margin: NonNegativeFloat = 1.0


class FtrlRule(Section):
    alpha: PositiveFloat = 0.05
    beta: PositiveFloat | None = None
    l1: NonNegativeFloat = 1.0
    l2: NonNegativeFloat = 1.0


class FtrlFactorRule(FtrlRule):
    l1: NonNegativeFloat = 0.0


class FtrlConfig(Section):
    weights: FtrlRule = FtrlRule()
    factors: FtrlFactorRule = FtrlFactorRule()
    zero_factors_with_weight: bool = False


class DiscreteConfig(Section):
    balance: PositiveFloat = 1.0
    relaxed_rounds: PositiveInt = 10


class RobustConfig(Section):
    linear_radius: NonNegativeFloat = 0.01
    pair_radius: NonNegativeFloat = 0.05


class TrainConfig(Section):
    objective: Literal["logistic", "squared", "pairwise", "lambda", "softmax"] = "logistic"
    optimizer: Literal["adagrad", "adam", "ftrl", "sketched_ftrl", "discrete"] = "adagrad"
    epochs: PositiveInt = 20
    patience: PositiveInt = 2
    monitor: Metric | None = None
    k: Annotated[int, Field(ge=1, le=10_000)] = 10
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    batch_size: Annotated[int, Field(ge=1, le=65536)] | None = None
    learning_rate: PositiveFloat | None = None
    dense_learning_rate: PositiveFloat | None = None
    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    average: Rate = 0.0
    l2: NonNegativeFloat | None = None
    table_l2: NonNegativeFloat | None = None
    linear_l2: NonNegativeFloat = 0.0
    threads: Annotated[int, Field(ge=1, le=16)] = 2
    init_from: Location | None = None
    continue_from: Location | None = None
    sampler: SamplerConfig = SamplerConfig()
    ftrl: FtrlConfig = FtrlConfig()
    discrete: DiscreteConfig = DiscreteConfig()
    robust: RobustConfig | None = None

    @property
    def ranks(self) -> bool:
        return self.objective in ("pairwise", "lambda", "softmax")

    @property
    def uses_solver(self) -> bool:
        """Whether the model is fitted by something other than gradient descent."""
        return self.optimizer in ("sketched_ftrl", "discrete")

    @property
    def own_metric(self) -> str:
        return {"logistic": "logloss", "squared": "rmse"}.get(self.objective, "ndcg")

    @property
    def watched(self) -> str:
        """The key in the metrics that early stopping follows."""
        return self.metric_key(self.monitor or self.own_metric)

    def metric_key(self, metric: str) -> str:
        return f"{metric}@{self.k}" if metric in ("ndcg", "recall") else metric

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            not (self.init_from and self.continue_from), "give init_from or continue_from, not both"
        )
        for name in ("ftrl", "discrete"):
            unchanged = getattr(self, name) == TrainConfig.model_fields[name].default
            require(unchanged or self.optimizer == name, f"{name} needs `optimizer: {name}`")
        require(
            self.optimizer != "ftrl"
            or not (
                self.learning_rate or self.l2 or self.table_l2 or self.linear_l2 or self.decay < 1
            ),
            "FTRL takes its rates and penalties from train.ftrl.weights and train.ftrl.factors",
        )
        require(
            not self.uses_solver or not (self.ranks or self.robust),
            f"{self.optimizer} fits only the plain logistic and squared objectives",
        )
        require(
            not self.uses_solver or not (self.init_from or self.continue_from),
            f"{self.optimizer} cannot start from another run",
        )
        require(
            not self.average or self.optimizer in ("adagrad", "adam"),
            "average needs adagrad or adam",
        )
        require(
            not self.robust or self.objective == "logistic", "robust needs `objective: logistic`"
        )
        require(
            not self.ranks or 2 <= (self.batch_size or 2) <= 4096,
            "a ranking objective compares the rows of a batch: batch_size is from 2 to 4096",
        )
        return self


class UpdateConfig(Section):
    checks: list[Check] = list(get_args(Check))
    reference: Files | None = None
    tolerance: NonNegativeFloat = 0.05


class GateConfig(Section):
    metric: Metric | None = None
    tolerance: NonNegativeFloat = 0.0


class ExportConfig(Section):
    precision: Literal["float32", "float16", "int8"] = "float32"
    top_k: Annotated[int, Field(ge=1, le=10_000)] = 10
    gate: GateConfig | None = None
