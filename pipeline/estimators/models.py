"""A classifier, a regressor and a ranker. `XFM` describes their parameters."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from pipeline.errors import UserError
from pipeline.estimators.base import XFM, InputError
from pipeline.tasks.metrics import Predictions


class XFMClassifier(ClassifierMixin, XFM):
    """For two classes.

    Example:
        XFMClassifier().fit(frame.drop(columns="click"), frame["click"]).predict_proba(new)[:, 1]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _labels(self, y: np.ndarray, reset: bool) -> np.ndarray:
        if y.dtype.kind == "f":
            super()._labels(y, reset)
        check_classification_targets(y)
        if reset:
            self.classes_ = np.unique(y)
        if (count := len(np.union1d(y, self.classes_))) != 2:
            found = "1 class" if count == 1 else f"{count} classes"
            raise UserError(f"Only binary classification is supported. The target y has {found}")
        return np.asarray(y == self.classes_[1], np.int8)

    def _label_settings(self) -> dict[str, Any]:
        negative, positive = self.classes_.tolist()
        return (
            {} if (negative, positive) == (0, 1) else {"negative": negative, "positive": positive}
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`."""
        positive = self._scores(X)
        return np.column_stack([1 - positive, positive])

    def predict(self, X: Any) -> np.ndarray:
        more_likely = self._scores(X) > 0.5
        return self.classes_[more_likely.astype(int)]


class XFMRegressor(RegressorMixin, XFM):
    """For ratings and other numbers.

    Example:
        XFMRegressor().fit(ratings[["user", "film"]], ratings["stars"]).predict(pairs)
    """

    objective = "squared"

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)


class XFMRanker(XFM):
    """LambdaFM. It needs `groups` in `fit`, or the `group` column.

    Example:
        XFMRanker(group="query").fit(results.drop(columns="grade"), results["grade"])
    """

    objective = "lambda"

    def predict(self, X: Any) -> np.ndarray:
        """Scores that order the rows of a group."""
        return self._scores(X)

    def score(self, X: Any, y: Any, groups: Any = None) -> float:
        """NDCG at `train.k`."""
        if groups is None and not self.group:
            raise InputError("score needs groups, or a ranker whose `group` is a column of X")
        keys = pd.factorize(pd.Series(X[self.group] if groups is None else groups))[0]
        rows = Predictions(self.predict(X), np.asarray(y, float), np.ones(len(keys)), keys)
        return float(self.model_.config.task.metrics["ndcg"](rows) or 0.0)
