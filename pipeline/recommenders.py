"""Importing TensorFlow Recommenders, which needs Keras 2 behind `tf.keras`."""

import os
from typing import Any

from pipeline.errors import UserError


def import_tfrs() -> Any:
    # `tf.keras` reads this when it is first used. `import keras` stays Keras 3.
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    try:
        import tensorflow_recommenders
    except ImportError as error:
        raise UserError(
            f"cannot import TensorFlow Recommenders ({error}). Set TF_USE_LEGACY_KERAS=1 before "
            "TensorFlow is imported"
        ) from None
    return tensorflow_recommenders
