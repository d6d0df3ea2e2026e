"""The whole config, and the rules that span its sections."""

import dataclasses
import keyword
import re
from typing import Annotated, Self

from pydantic import BeforeValidator, PrivateAttr, model_validator

from pipeline import limits
from pipeline.config.data import DataConfig, FieldConfig
from pipeline.config.section import Location, Section, require
from pipeline.config.training import (
    ExportConfig,
    ModelConfig,
    SamplerConfig,
    TrainConfig,
    UpdateConfig,
)
from pipeline.registry import INTERACTIONS

RESERVED_NAMES = ("records", "records.d")
# TensorFlow passes a signature's inputs as keyword arguments.
FIELD_NAME = re.compile(rf"(?!(self|{'|'.join(keyword.kwlist)})$)[A-Za-z][A-Za-z0-9_]*")


def field_name_for(column: str) -> str:
    """A name that a SavedModel accepts for an input."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", column).strip("_")
    return name if FIELD_NAME.fullmatch(name) else f"f_{name}".rstrip("_")


def _without_nulls(given: object) -> object:
    if isinstance(given, dict):
        return {name: field for name, field in given.items() if field is not None}
    return given


@dataclasses.dataclass(frozen=True)
class Source:
    """The file that a config was read from. It plays no part in comparing configs."""

    path: str | None = dataclasses.field(default=None, compare=False)
    gives_name: bool = dataclasses.field(default=True, compare=False)


class Config(Section):
    name: str
    workdir: Location
    data: DataConfig
    fields: Annotated[dict[str, FieldConfig], BeforeValidator(_without_nulls)] = {}
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    update: UpdateConfig = UpdateConfig()
    export: ExportConfig = ExportConfig()

    _source: Source = PrivateAttr(Source())

    @property
    def source(self) -> Source:
        return self._source

    @property
    def metrics(self) -> list[str]:
        """The metrics that apply to this data and objective."""
        if self.data.implicit:
            return ["ndcg", "recall", "mrr"]
        own = {"logistic": ["logloss"], "squared": ["rmse"]}.get(self.train.objective, [])
        return [*own, "auc", *(["gauc", "ndcg", "mrr"] if self.data.group else [])]

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        require(
            re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII) and self.name not in RESERVED_NAMES,
            f"name: {self.name!r} cannot name a run. Use letters, digits, '.', '_' and '-', and "
            "not 'records' or 'records.d'",
        )
        require(len(self.fields) <= limits.FIELDS, f"fields: the limit is {limits.FIELDS}")
        require(
            len({name.lower() for name in self.fields}) == len(self.fields),
            "fields: two names differ only in letter case",
        )
        for name, field in self.fields.items():
            require(
                FIELD_NAME.fullmatch(name),
                f"fields: {name!r} cannot name a model input. Write "
                f"`{field_name_for(name)}: {{column: {name!r}, type: {field.type}}}`",
            )
            require(
                (field.column or name).lower() != (self.data.label or "").lower(),
                f"fields: {name!r} is the label, so the model would be given the answer",
            )
        return self

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        data, train, objective = self.data, self.train, self.train.objective
        require(
            data.implicit or objective != "softmax", "objective softmax needs `data.implicit: true`"
        )
        require(
            train.ranks or not data.implicit,
            "implicit data needs the objective pairwise, lambda or softmax",
        )
        require(data.group or not train.ranks, f"objective {objective} needs data.group")
        require(
            train.sampler == SamplerConfig() or (data.implicit and objective != "softmax"),
            "train.sampler applies to implicit data under the objective pairwise or lambda",
        )
        holds_out = not (data.validation and data.test)
        require(
            not (train.ranks and holds_out) or data.implicit or data.split_by == "group",
            f"objective {objective} needs whole groups: write `data.split.by: group`, or give "
            "validation and test files",
        )
        require(
            data.keep_negatives == 1 or (objective == "logistic" and not train.uses_solver),
            "data.keep_negatives needs the logistic objective and adagrad, adam or ftrl",
        )
        gate = self.export.gate
        for metric in filter(None, (train.monitor, gate and gate.metric)):
            require(
                metric in self.metrics,
                f"{metric} is not measured here. Choose from: {', '.join(self.metrics)}",
            )
        require(
            data.validation or data.split.validation or not (train.robust or gate),
            "train.robust and export.gate need validation rows",
        )
        return self

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        model, train = self.model, self.train
        sides = {field.side for field in self.fields.values()}
        require(
            not self.data.item or sides == {"context", "item"},
            "data.item needs at least one field with `side: item` and one with `side: context`",
        )
        splitting = ", ".join(name for name, entry in INTERACTIONS.items() if entry.quadratic)
        require(
            model.splits or train.objective != "softmax",
            "objective softmax needs a model that splits into a context and an item vector: "
            f"{splitting}, with no deep tower",
        )
        require(
            model.splits or self.data.implicit or not self.data.item,
            "data.item asks for retrieval, which needs a model that splits into a context and an "
            f"item vector: {splitting}, with no deep tower",
        )
        plain_fm = (model.interaction, model.deep, model.linear) == ("fm", None, "weight")
        require(
            plain_fm or not (train.uses_solver or train.robust),
            f"{'train.robust' if train.robust else train.optimizer} is defined for plain FM: "
            "`interaction: fm`, `linear: weight` and no deep tower",
        )
        require(
            model.linear == "weight" or not train.ftrl.zero_factors_with_weight,
            "zero_factors_with_weight needs `model.linear: weight`",
        )
        return self
