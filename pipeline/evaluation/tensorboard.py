"""TensorBoard logs."""

import time
from typing import Any

import tensorflow as tf

from pipeline.features.records import frame
from pipeline.runtime import files


def log_epoch(folder: str, epoch: int, entry: dict[str, Any]) -> None:
    """Write one event file per epoch, so resuming repeats no point and object storage works."""
    scalars = {f"validation/{name}": value for name, value in entry["validation"].items()}
    scalars |= {"train/loss": entry["loss"], "train/seconds": entry["seconds"]}
    event = tf.compat.v1.Event(wall_time=time.time(), step=epoch)
    for tag, value in scalars.items():
        if value is not None and tag not in ("validation/rows", "validation/users"):
            event.summary.value.add(tag=tag, simple_value=value)
    files.write_bytes(f"{folder}/events.out.tfevents.{epoch:05}", frame(event.SerializeToString()))
