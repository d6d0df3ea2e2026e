"""A classifier, a regressor and a ranker. `XFM` describes their parameters."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from pipeline.errors import UserError
from pipeline.estimators.base import XFM, InputError
from pipeline.tasks.metrics import Predictions


class XFMClassifier(ClassifierMixin, XFM):
    """A factorization machine for binary classification. See `XFM` for the parameters.

    Example:
        XFMClassifier().fit(frame.drop(columns="click"), frame["click"]).predict_proba(new)[:, 1]
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def partial_fit(  # type: ignore[override]  # scikit-learn's classifiers have `classes` third
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Learn more rows. See `XFM.partial_fit`.

        Args:
            classes: both labels. It is optional, since the first call's y must have both.

        Returns:
            The fitted estimator.
        """
        known = getattr(self, "classes_", None)
        if (
            classes is not None
            and y is not None
            and set(classes) != set(np.unique(np.asarray(y)) if known is None else known)
        ):
            raise InputError(
                f"classes is {list(classes)}, but must be the two labels of the first y"
            )
        return super().partial_fit(X, y, sample_weight, groups)

    def _labels(self, y: np.ndarray, reset: bool) -> np.ndarray:
        if y.dtype.kind == "f":
            super()._labels(y, reset)  # rejects NaN and infinity
        check_classification_targets(y)
        if reset:
            self.classes_ = np.unique(y)
        count = len(np.union1d(y, self.classes_))
        if count != 2:
            found = "1 class" if count == 1 else f"{count} classes"
            raise UserError(f"Only binary classification is supported. The target y has {found}")
        return np.asarray(y == self.classes_[1], np.int8)

    def _label_settings(self) -> dict[str, Any]:
        negative, positive = self.classes_.tolist()
        return (
            {} if (negative, positive) == (0, 1) else {"negative": negative, "positive": positive}
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict class probabilities.

        Args:
            X: rows with the same columns as in `fit`.

        Returns:
            An array of shape `(rows, 2)`, with columns in the order of `classes_`.
        """
        positive = self._scores(X)
        return np.column_stack([1 - positive, positive])

    def predict(self, X: Any) -> np.ndarray:
        """Return the more probable class for each row of X."""
        more_likely = self._scores(X) > 0.5
        return self.classes_[more_likely.astype(int)]


class XFMRegressor(RegressorMixin, XFM):
    """A factorization machine for regression. See `XFM` for the parameters.

    Example:
        XFMRegressor().fit(ratings[["user", "film"]], ratings["stars"]).predict(pairs)
    """

    objective = "squared"

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted value for each row of X."""
        return self._scores(X)


class XFMRanker(XFM):
    """A factorization machine for learning to rank (LambdaFM). See `XFM` for the parameters.

    It needs either `groups` in `fit` or the `group` parameter.

    Example:
        XFMRanker(group="query").fit(results.drop(columns="grade"), results["grade"])
    """

    objective = "lambda"

    def predict(self, X: Any) -> np.ndarray:
        """Return a score for each row of X. Within a group, higher scores rank first."""
        return self._scores(X)

    def score(self, X: Any, y: Any, groups: Any = None) -> float:
        """Measure the quality of the ranking.

        Args:
            X: rows with the same columns as in `fit`.
            y: each row's relevance grade.
            groups: each row's query; by default the `group` column of X.

        Returns:
            NDCG at `train.k`.
        """
        if groups is None and not self.group:
            raise InputError("score needs groups, or a ranker whose `group` is a column of X")
        keys = pd.factorize(pd.Series(X[self.group] if groups is None else groups))[0]
        rows = Predictions(self.predict(X), np.asarray(y, float), np.ones(len(keys)), keys)
        return float(self.model_.config.task.metrics["ndcg"](rows) or 0.0)
