"""The `model`, `train`, `update` and `export` sections."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from pipeline.config import registry
from pipeline.config.data import Files
from pipeline.config.registry import INTERACTIONS, InteractionSpec, Rate, entry
from pipeline.config.section import Location, Section, require
from pipeline.errors import suggest

Check = Literal["rows", "label", "fields", "scores", "tables", "model"]


class DeepConfig(Section):
    """`model.deep`: the MLP tower that is added to the interaction."""

    layers: Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(min_length=1)] = [256, 128]
    dropout: Rate = 0.0
    batch_norm: bool = False


class ModelConfig(Section):
    """`model`: the architecture. Unset values default by interaction and data."""

    PLAIN_FM: ClassVar = "plain FM: `interaction: fm`, `linear: weight` and no deep tower"
    SEPARABLE_MODELS: ClassVar = (
        "a model that splits into a context and an item vector: "
        f"{', '.join(name for name in INTERACTIONS if entry(name).quadratic)}, with no deep tower"
    )

    interaction: str = "fm"
    options: dict[str, Any] = {}
    dim: Annotated[int, Field(ge=1, le=1024)] | None = None
    linear: Literal["weight", "feature_vector", "field_vector"] = "weight"
    init_scale: PositiveFloat | None = None
    deep: DeepConfig | None = None

    @property
    def entry(self) -> InteractionSpec:
        return entry(self.interaction)

    @property
    def is_plain_fm(self) -> bool:
        return (self.interaction, self.deep, self.linear) == ("fm", None, "weight")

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
    """`train.sampler`: negative sampling for implicit feedback."""

    kind: Literal["uniform", "static", "dynamic", "rank_aware"] | None = None
    rho: PositiveFloat = 0.3
    candidates: Annotated[int, Field(ge=1, le=1000)] = 10
    margin: NonNegativeFloat = 1.0


class FtrlRule(Section):
    """FTRL-Proximal hyperparameters for one group of parameters."""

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
    """`train.discrete`: settings of the discrete FM solver."""

    balance: PositiveFloat = 1.0
    relaxed_rounds: PositiveInt = 10


class AlsConfig(Section):
    """`train.als`: settings of alternating least squares on implicit feedback."""

    confidence: PositiveFloat = 6.0
    penalty: PositiveFloat | None = None


class RobustConfig(Section):
    """`train.robust`: the perturbation radii of robust FM training."""

    linear_radius: NonNegativeFloat = 0.01
    pair_radius: NonNegativeFloat = 0.05


class TrainConfig(Section):
    """`train`: the objective, optimizer, regularization and early stopping."""

    objective: str = "logistic"
    optimizer: str = "adagrad"
    epochs: PositiveInt | None = None
    patience: PositiveInt | None = None
    learn_validation: bool = True
    monitor: str | None = None
    k: Annotated[int, Field(ge=1, le=10_000)] = 10
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    batch_size: Annotated[int, Field(ge=1, le=65536)] | None = None
    learning_rate: PositiveFloat | None = None
    dense_learning_rate: PositiveFloat | None = None
    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    average: Rate | None = None
    l2: NonNegativeFloat | None = None
    table_l2: NonNegativeFloat | None = None
    linear_l2: NonNegativeFloat | None = None
    learned_penalties: list[Literal["weights", "factors"]] | None = None
    gibbs_sweeps: Annotated[int, Field(ge=0, le=10_000)] = 100
    threads: Annotated[int, Field(ge=1, le=64)] | None = None
    init_from: Location | None = None
    continue_from: Location | None = None
    sampler: SamplerConfig = SamplerConfig()
    ftrl: FtrlConfig = FtrlConfig()
    discrete: DiscreteConfig = DiscreteConfig()
    als: AlsConfig = AlsConfig()
    robust: RobustConfig | None = None

    @field_validator("objective", "optimizer")
    @classmethod
    def _check_registered(cls, name: str, info: ValidationInfo) -> str:
        getattr(registry, str(info.field_name))(name)
        return name

    @model_serializer(mode="wrap")
    def _without_unused_optimizer(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        settings = dump(self)
        if self.objective == "als":
            settings.pop("optimizer", None)
        return settings

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            not (self.init_from and self.continue_from), "give init_from or continue_from, not both"
        )
        for name in ("ftrl", "discrete"):
            unchanged = getattr(self, name) == TrainConfig.model_fields[name].default
            require(unchanged or self.optimizer == name, f"{name} needs `optimizer: {name}`")
        require(self.als == AlsConfig() or self.objective == "als", "als needs `objective: als`")
        return self


class UpdateConfig(Section):
    """`update`: the replay and the data validation checks of incremental training."""

    window: PositiveInt = 28
    retrain_rows: NonNegativeInt = 1_000_000
    checks: list[Check] = list(get_args(Check))
    reference: Files | None = None
    tolerance: NonNegativeFloat = 0.05


class GateConfig(Section):
    """`export.gate`: the metric check that a model must pass to be published."""

    metric: str | None = None
    tolerance: NonNegativeFloat = 0.0


class ExportConfig(Section):
    """`export`: quantization, recommendation defaults and deployment."""

    precision: Literal["float32", "float16", "int8"] = "float32"
    top_k: Annotated[int, Field(ge=1, le=10_000)] = 10
    exclude_seen: bool | None = None
    server: Annotated[str, Field(pattern="^https?://")] | None = None
    gate: GateConfig | None = None
