"""The early-stopping rule: counting the epochs since the validation metric last improved."""

from collections.abc import Sequence

from pipeline.tasks.metrics import Metric

MIN_RELATIVE_GAIN = 5e-4  # a smaller gain is not worth more epochs
# Factors start near zero, where their gradients are small, so training may begin on a plateau.
# Waiting it out takes LambdaFM on synthetic data, at a patience of 2, from NDCG 0.51 to 0.80.
PLATEAU_EPOCHS = 10  # a run that improves later than this has left the plateau
MIN_ACCELERATION = 1.2  # of the loss's drop from one epoch to the next; a margin against noise
PLATEAU_TOLERANCE = 0.02  # a validation metric this much worse than at first means overfitting


def stale_epochs(monitor: Metric, values: Sequence[float], losses: Sequence[float]) -> int:
    """Count the epochs since the last gain of `MIN_RELATIVE_GAIN` in the validation metric."""
    last_gain = 0
    for epoch, value in enumerate(values):
        reached = values[last_gain]
        if monitor.gain(value, reached) > MIN_RELATIVE_GAIN * abs(reached):
            last_gain = epoch
    if last_gain < PLATEAU_EPOCHS and _is_leaving_plateau(monitor, values, losses):
        return 0
    return len(values) - 1 - last_gain


def _is_leaving_plateau(monitor: Metric, values: Sequence[float], losses: Sequence[float]) -> bool:
    """Whether the training loss falls ever faster, while validation is about where it began."""
    if len(losses) < 3:
        return False
    previous_drop = max(losses[-3] - losses[-2], 0)
    is_accelerating = losses[-2] - losses[-1] > MIN_ACCELERATION * previous_drop
    is_level = monitor.gain(values[-1], values[0]) > -PLATEAU_TOLERANCE * abs(values[0])
    return is_accelerating and is_level
