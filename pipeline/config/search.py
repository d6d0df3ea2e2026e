"""The hyperparameters that `xfm tune` may vary."""

from typing import Any

import numpy as np

from pipeline.config.root import Config


class SearchSpace:
    """Samples one random trial for hyperparameter tuning, collecting its values in `changes`."""

    def __init__(self, config: Config, random: np.random.Generator) -> None:
        self.config, self.random = config, random
        self.changes: dict[str, Any] = {}
        self.has_factors = config.model.interaction != "none" or config.model.deep is not None

    def number(self, key: str, low: float, high: float, log: bool = True) -> None:
        """Sample `key` between `low` and `high`, log-uniformly by default, to three digits."""
        share = self.random.random()
        value = low * (high / low) ** share if log else low + (high - low) * share
        self.changes[key] = float(f"{value:.3g}")

    def choice(self, key: str, choices: dict[str, Any]) -> None:
        """Sample `key` uniformly from the values of `choices`."""
        self.changes[key] = list(choices.values())[self.random.integers(len(choices))]
