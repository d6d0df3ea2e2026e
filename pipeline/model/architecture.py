"""The stored description of a model's layers, and stable names for their weights."""

import pkgutil
from collections.abc import Iterator
from typing import Any

import keras
from pydantic import BaseModel

import fm_layers
from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.schema import Schema
from pipeline.runtime.process import seeded


class Architecture(BaseModel):
    """The model settings with every default filled in, as stored beside the checkpoints."""

    layer: str | None
    options: dict[str, Any]
    dim: int
    linear: str
    tower: dict[str, Any] | None
    objective: str
    optimizer: str
    sparse: bool = False  # the export leaves out ids whose parameters are all zero
    factor_encoding: str | None = None  # how the export stores factors, whatever its precision

    @classmethod
    def of(cls, config: Config, schema: Schema) -> "Architecture":
        """Derive the architecture from a config whose `model.dim` is already set."""
        model = config.model.model_dump()
        layers = model | {"layer": config.model.entry.layer, "tower": model["deep"]}
        training = {"objective": config.train.objective, "optimizer": config.optimizer_name}
        return cls.model_validate(layers | training | config.trainer.architecture(config, schema))

    def layers(self) -> tuple[keras.layers.Layer | None, fm_layers.Tower | None]:
        """Create a new interaction and a new tower; either may be None."""
        tower = fm_layers.Tower(**self.tower) if self.tower else None
        if self.layer is None:
            return None, tower
        try:
            layer = pkgutil.resolve_name(self.layer)
            if not (isinstance(layer, type) and issubclass(layer, keras.layers.Layer)):
                raise TypeError("it is not a Keras layer")
            return layer(**self.options), tower
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"cannot use the interaction {self.layer}: {error}") from None

    def build_head(self, schema: Schema, seed: int = 0) -> fm_layers.Head:
        with seeded(seed):
            head = fm_layers.Head(schema.slot_fields, self.dim, *self.layers(), self.linear)
            head.build()
        return head


def weight_names(head: fm_layers.Head) -> dict[int, str]:
    """Map each weight's `id()` to its attribute path, such as `tower.kernels.0`.

    Keras's own names are not stable: they depend on how many layers the process has created.
    """
    names = {id(weight): f"unnamed.{index}" for index, weight in enumerate(head.weights)}
    paths = list(_weights_in(head, (), set()))
    return names | dict(reversed(paths))  # reversed, so that a shared weight keeps its first path


def _weights_in(holder: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[int, str]]:
    """Yield the `id()` and path of each variable that is reachable through public attributes."""
    if isinstance(holder, keras.Variable):
        yield id(holder), ".".join(path)
    elif isinstance(holder, keras.layers.Layer | dict | list | tuple) and id(holder) not in seen:
        seen.add(id(holder))
        parts = vars(holder) if isinstance(holder, keras.layers.Layer) else holder
        named_parts = parts.items() if isinstance(parts, dict) else enumerate(parts)
        for name, part in named_parts:
            if not str(name).startswith("_"):
                yield from _weights_in(part, (*path, str(name)), seen)
