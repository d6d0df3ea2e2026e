"""scikit-learn estimators that run the pipeline on data in memory."""

from pipeline.runtime.process import import_tensorflow

import_tensorflow()  # import TensorFlow first, to silence its start-up logs

from pipeline import migrations
from pipeline.estimators.models import XFMClassifier, XFMRanker, XFMRegressor

migrations.alias_pickled_modules()

__all__ = ["XFMClassifier", "XFMRanker", "XFMRegressor"]
