"""The top-level `Config`, and the validation rules that span several sections."""

import dataclasses
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, model_validator

from pipeline.config import limits, registry
from pipeline.config.data import DataConfig, as_field_kind
from pipeline.config.inputs import FIELD_NAME, Inputs, field_name_for
from pipeline.config.section import Location, Section, require
from pipeline.config.training import (
    ExportConfig,
    ModelConfig,
    SamplerConfig,
    TrainConfig,
    UpdateConfig,
)

AnyField = Annotated[Any, BeforeValidator(as_field_kind)]
RESERVED_NAMES = ("records", "records.d")


def _without_nulls(given: object) -> object:
    """Drop fields set to null, which is how a config removes a field that it inherits."""
    if isinstance(given, dict):
        return {name: field for name, field in given.items() if field is not None}
    return given


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a config was read from. This is ignored when configs are compared."""

    path: str | None = dataclasses.field(default=None, compare=False)
    gives_name: bool = dataclasses.field(default=True, compare=False)
    export: str | None = dataclasses.field(default=None, compare=False)  # if read from an export


class Config(Section):
    """A validated, immutable config. docs/config.md describes every key."""

    name: str
    workdir: Location
    data: DataConfig
    fields: Annotated[dict[str, AnyField], BeforeValidator(_without_nulls)] = {}
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    update: UpdateConfig = UpdateConfig()
    export: ExportConfig = ExportConfig()

    _source: Source = PrivateAttr(Source())

    @property
    def source(self) -> Source:
        return self._source

    @property
    def objective(self) -> Any:
        """The `Objective` class, or its implicit-feedback variant if the data needs one."""
        named = registry.objective(self.train.objective)
        return (self.data.implicit and named.on_implicit_data) or named

    @property
    def task(self) -> Any:
        """The `Task`, which says what the labels mean."""
        return self.objective.task(self)

    @property
    def trainer(self) -> Any:
        """The `Trainer` class: a solver that `train.optimizer` names, or else the objective's."""
        named = self.train.optimizer
        return registry.trainer(named if named in registry.SOLVERS else self.objective.trainer)

    @property
    def optimizer(self) -> Any:
        """The `RowOptimizer` class, for trainers that take gradient steps."""
        return registry.optimizer(self.train.optimizer)

    @property
    def optimizer_name(self) -> str:
        return "als" if self.train.objective == "als" else self.train.optimizer

    @property
    def description(self) -> str:
        """A one-line description of the model."""
        model = self.model
        tower = f" + tower {'-'.join(map(str, model.deep.layers))}" if model.deep else ""
        name = "linear" if model.interaction == "none" else model.interaction
        dim = f", dim {model.dim}" if model.dim and (model.deep or name != "linear") else ""
        return f"{name}{tower}{dim}, {self.train.objective} objective, {self.optimizer_name}"

    @property
    def group_is_field(self) -> bool:
        """Whether `data.group` is also a field, meaning that groups are users, not queries."""
        columns = {
            (field.column or name).casefold()
            for name, field in self.fields.items()
            if not field.table
        }
        return (self.data.group or "").casefold() in columns

    @property
    def has_users(self) -> bool:
        """Whether the model stores its users and their items, to make recommendations."""
        return bool(self.data.item and (self.data.implicit or self.group_is_field))

    @property
    def excludes_seen(self) -> bool:
        given = self.export.exclude_seen
        return self.data.implicit if given is None else given

    @property
    def trains_calibrated(self) -> bool:
        return bool(self.trainer.calibrated and not self.train.robust)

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
                field.table or (field.column or name).lower() != (self.data.label or "").lower(),
                f"fields: {name!r} is the label, which would leak into the model. Remove the field",
            )
        return self

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        """Check side tables and sides, and mark fields derived from item inputs as item-side."""
        fields, tables = self.fields, self.data.tables
        for name, field in fields.items():
            require(
                field.table in (None, *tables),
                f"fields.{name}.table: {field.table!r} is not in data.tables",
            )
            fields[name] = field.within(name, self)
        for name in tables.keys() - {field.table for field in fields.values()}:
            raise ValueError(f"data.tables.{name}: no field has `table: {name}`")
        sources = Inputs(fields, {name: table.key for name, table in tables.items()}).of
        Inputs(fields, self.data.joined_keys)  # raises if the export's inputs conflict
        item_inputs = {sources[name] for name in sources if fields[name].side == "item"}
        for name, field in fields.items():
            if item_inputs & {sources.get(each) for each in (name, *field.parts)}:
                fields[name] = field.model_copy(update={"side": "item"})
        for name, field in fields.items():
            sides = {field.side, *(fields[part].side for part in field.parts)}
            require(
                len(sides) == 1 or not self.data.item,
                f"fields.{name} crosses context and item, so the score is not a dot product. That "
                "rules out data.item, and with it `retrieve` and implicit data. Remove one",
            )
        return self

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        data, train, objective = self.data, self.train, self.objective
        needs = f"objective {train.objective} needs `data.implicit: {not data.implicit}`".lower()
        targets = objective.task.targets
        require(
            targets.positives_only == data.implicit, f"{needs}. Pairwise and lambda take either"
        )
        objective.check(self)
        self.trainer.check(self)
        require(
            2 <= (train.batch_size or 2) <= 4096 or not objective.compares_rows,
            "a ranking objective compares the rows of a batch: batch_size is from 2 to 4096",
        )
        require(
            train.sampler == SamplerConfig() or objective.default_sampler,
            "train.sampler applies to implicit data under the objective pairwise or lambda",
        )
        for key, given in (
            ("data.keep_negatives", data.keep_negatives < 1),
            ("robust", train.robust),
        ):
            require(targets.binary or not given, f"{key} needs the logistic objective")
        gate, metrics = self.export.gate, self.task.metrics
        for metric in filter(None, (train.monitor, gate and gate.metric)):
            require(
                metric in metrics,
                f"{metric} is not measured here. Choose from: {', '.join(metrics)}",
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
        retrieves = self.data.item and not self.data.implicit
        require(model.splits or not retrieves, f"data.item needs {model.SEPARABLE_MODELS}")
        require(
            self.has_users or not self.export.exclude_seen,
            "export.exclude_seen needs data.item, and a data.group that is also a field",
        )
        require(model.is_plain_fm or not train.robust, f"robust is defined for {model.PLAIN_FM}")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _choose_objective(cls, given: Any, check: Callable[[Any], Self]) -> Self:
        """Default implicit data to the first of als, softmax and lambda that suits the config."""
        sections = (
            [given.get(key, {}) for key in ("data", "train")] if isinstance(given, dict) else []
        )
        if not (sections and all(isinstance(section, dict) for section in sections)):
            return check(given)
        data, train = sections
        if data.get("implicit") is not True or "objective" in train:
            return check(given)
        for objective in ("als", "softmax"):
            with suppress(ValueError):
                config = check(given | {"train": train | {"objective": objective}})
                if config.objective.suits(config):
                    return config
        return check(given | {"train": train | {"objective": "lambda"}})
