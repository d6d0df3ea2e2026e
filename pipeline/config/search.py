"""The hyperparameters that `xfm tune` may vary."""

from typing import Any

import numpy as np

from pipeline.config.root import Config


class SearchSpace:
    """Draws a random value for each setting that it is told of, into `changes`."""

    def __init__(self, config: Config, random: np.random.Generator) -> None:
        self.config, self.random, self.changes = config, random, dict[str, Any]()
        self.has_factors = config.model.interaction != "none" or config.model.deep is not None

    def number(self, key: str, low: float, high: float, log: bool = True) -> None:
        share = self.random.random()
        value = low * (high / low) ** share if log else low + (high - low) * share
        self.changes[key] = float(f"{value:.3g}")

    def choice(self, key: str, choices: dict[str, Any]) -> None:
        self.changes[key] = list(choices.values())[self.random.integers(len(choices))]
