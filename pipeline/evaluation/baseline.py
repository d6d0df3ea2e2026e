"""The constant that a model has to beat."""

import math

import numpy as np

from pipeline.config import Config
from pipeline.evaluation import metrics
from pipeline.evaluation.metrics import Scored
from pipeline.evaluation.scoring import as_scored, score_split
from pipeline.features.records import Records
from pipeline.model.checkpoints import Trained
from pipeline.model.model import Model
from pipeline.runtime.console import say

SIGMAS, MARGIN = 2, 0.01


def constant(model: Model, scored: Scored, records: Records, config: Config) -> Scored:
    """The same rows, all with the score of an untrained model: the mean training label."""
    _, offset = config.objective.start(records.report["splits"]["train"], config)
    logits = np.full(len(scored.labels), offset, np.float32)
    return scored._replace(outputs=as_scored(model, logits, {"label": logits}, config).outputs)


def _compare(
    model: Model, records: Records, split: str, config: Config
) -> tuple[float, float, str]:
    """The model's gain over the constant, the largest gap that does not count, and the figures."""
    key, scored = (
        config.train.metric_key(config.objective.own_metric),
        score_split(model, records, split, config),
    )
    flat = constant(model, scored, records, config)
    ours, theirs = (metrics.metric(key, each, config) or 0 for each in (scored, flat))
    error = metrics.difference_error(key, scored, flat, config)
    if config.train.ranks and scored.groups is not None:  # a list's result is between 0 and 1
        error = 0.3 / len(np.unique(scored.groups)) ** 0.5
    figures = f"{split} {key} is {ours:.4f}, and a constant has {theirs:.4f}"
    return metrics.gain(key, ours, theirs), max(SIGMAS * error, MARGIN * theirs), figures


def worse(model: Model, records: Records, split: str, config: Config) -> bool:
    if config.data.implicit:
        return False
    gain, noise, _ = _compare(model, records, split, config)
    return gain < -noise


def check(trained: Trained, records: Records, config: Config) -> str | None:
    """Why the model is useless, if it is. One that is merely no better is said to be so."""
    if config.data.implicit:
        return None
    unseen = [split for split in trained.unseen_splits if records.rows(split)]
    results = [_compare(trained.model, records, split, config) for split in unseen or ["train"]]
    gains, noises, figures = zip(*results, strict=True)
    gain, noise, worst = sum(gains), math.hypot(*noises), figures[int(np.argmin(gains))]
    if not gain >= -noise:
        return (
            f"the model is worse than a constant: {worst}. If the held-out rows are like the "
            "others, lower train.learning_rate or leave the penalties to be learned"
        )
    if gain < noise / 4:
        say("export", f"the model is no better than a constant: {worst}")
    return None
