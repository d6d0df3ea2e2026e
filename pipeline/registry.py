"""The interactions that a config can name. Nothing here imports TensorFlow."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PositiveInt

Rate = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Entry:
    """Where an interaction's layer is, the options it takes, and settings that suit it."""

    layer: str | None
    options: dict[str, Any] = field(default_factory=dict)
    quadratic: bool = False  # its score splits into a context vector and an item vector
    dim: int = 16
    init_scale: float = 0.01
    dense_learning_rate: float = 0.001
    small_log_table_l2: float = 10


INTERACTIONS = {
    "none": Entry(None, quadratic=True),
    "fm": Entry("fm_layers:FM", quadratic=True),
    "ffm": Entry("fm_layers:FFM", quadratic=True, dim=4, small_log_table_l2=0),
    "fwfm": Entry("fm_layers:FwFM", quadratic=True, dense_learning_rate=0.01),
    "fvfm": Entry("fm_layers:FvFM", quadratic=True, dense_learning_rate=0.01),
    "fmfm": Entry("fm_layers:FmFM", quadratic=True, dense_learning_rate=0.003),
    "afm": Entry("fm_layers:AFM", {"attention": PositiveInt, "dropout": Rate}),
    "nfm": Entry(
        "fm_layers:NFM",
        {"layers": list[PositiveInt], "dropout": Rate, "pair_dropout": Rate, "batch_norm": bool},
    ),
    "hofm": Entry("fm_layers:HigherOrderFM", {"order": Annotated[int, Field(ge=2, le=6)]}),
}


def entry(interaction: str) -> Entry:
    """The entry of a registered name, or of a user's own layer, given as `module:Class`."""
    return INTERACTIONS.get(interaction) or Entry(interaction)
