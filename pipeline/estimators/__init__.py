"""The pipeline as scikit-learn's estimators."""

from pipeline.runtime.process import import_tensorflow

import_tensorflow()  # before any module that would import it aloud

from pipeline.estimators.faces import XFMClassifier, XFMRanker, XFMRegressor

__all__ = ["XFMClassifier", "XFMRanker", "XFMRegressor"]
