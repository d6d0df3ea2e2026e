"""The pipeline as scikit-learn's estimators."""

from pipeline.runtime.process import import_tensorflow

import_tensorflow()  # before any module that would import it aloud

from pipeline import migrations
from pipeline.estimators.models import XFMClassifier, XFMRanker, XFMRegressor

migrations.alias_pickled_modules()

__all__ = ["XFMClassifier", "XFMRanker", "XFMRegressor"]
