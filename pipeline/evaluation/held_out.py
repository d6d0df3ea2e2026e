"""A training's predictions on its held-out rows: made once, before it learns them, and saved."""

import json
from typing import Any, NamedTuple

import numpy as np

from pipeline.config import Config
from pipeline.model.checkpoints import Trained
from pipeline.runtime import files
from pipeline.runtime.cluster import ONE_WORKER, Cluster
from pipeline.tasks.metrics import Predictions

VERSION = 1


class Scores(NamedTuple):
    model: Predictions
    baseline: Predictions


def held_out_scores(
    trained: Trained, split: str, config: Config, cluster: Cluster = ONE_WORKER
) -> Scores | None:
    """Return the model's and the baseline's predictions on a split, cached in a file.

    Without that file, returns None if the split is empty, the records are gone, or every kept
    checkpoint has learned the split.
    """
    path = f"{trained.folder}/scores-{split}{'-unseen-items' * config.excludes_seen}.npz"
    if not cluster.all_gather(files.exists(path))[0]:
        records, task = trained.records, config.task
        if not (records and records.rows(split)) or not (unseen := trained.before(records, split)):
            return None
        predictions = task.predict(unseen.model, records, split, cluster)
        with cluster.chief_first():
            if cluster.is_chief:
                baseline = task.predict_baseline(unseen.model, records, split, predictions)
                _save(path, Scores(predictions, baseline))
    return _load(path)


def _save(path: str, scores: Scores) -> None:
    about = {"version": VERSION, "extras": [each.extras for each in scores]}
    arrays: dict[str, Any] = scores.model.arrays | {"baseline": scores.baseline.outputs}
    # Scores, labels and weights come from float32, so this loses nothing.
    arrays = {name: a.astype(np.float32) if a.dtype == float else a for name, a in arrays.items()}
    with files.writing(path) as stream:
        np.savez(stream, about=json.dumps(about), **arrays)


def _load(path: str) -> Scores:
    with files.on_disk(path) as file, np.lib.npyio.NpzFile(file) as archive:
        arrays = {n: a.astype(float) if a.dtype == np.float32 else a for n, a in archive.items()}
    about, baseline = json.loads(arrays.pop("about").item()), arrays.pop("baseline")
    files.check_version(about["version"], VERSION, path)
    ours, theirs = about["extras"]
    return Scores(
        Predictions(**arrays, extras=ours),
        Predictions(**arrays | {"outputs": baseline}, extras=theirs),
    )
