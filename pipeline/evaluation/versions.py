"""`xfm evaluate --data`: a version's metrics on any labelled file."""

from collections.abc import Sequence
from typing import Any

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.errors import UserError
from pipeline.evaluation.metrics import measure
from pipeline.evaluation.scoring import score_split
from pipeline.evaluation.stage import labelled_file
from pipeline.features.catalogue import Catalogue
from pipeline.features.feedback import Feedback
from pipeline.features.records import Records
from pipeline.model.checkpoints import Trained
from pipeline.runs.ledger import Entry
from pipeline.runs.run import Run
from pipeline.runtime.process import contained
from pipeline.serving.tables import as_served


@contained()
def evaluate_version(config: Config, patterns: Sequence[str], number: int | None) -> dict[str, Any]:
    """From the numbers that the export holds. Nothing in the workdir is changed."""
    run = Run.of(config)
    version = run.version(number)
    entry, trained = run.entry(version.entry), Trained(run.folder.training(version.entry))
    if not trained.finished:
        raise UserError(f"version {version.number} cannot be evaluated: {trained.folder} is gone")
    if (objective := trained.architecture.objective) != config.train.objective:
        config = changed(config, {"train.objective": objective, "train.monitor": None})
    model = as_served(trained.model, version.export["precision"])
    feedback = _feedback(run, entry, trained) if config.data.implicit else None
    with labelled_file(config, patterns, trained.schema) as records:
        return measure(score_split(model, records, "train", config, feedback), config)


def _feedback(run: Run, entry: Entry, trained: Trained) -> Feedback:
    """All items that the version can return, less each user's own in its last training."""
    workdir = run.folder.workdir
    moved = entry.records and workdir.has_records(entry.records)
    records = Records(workdir.records(str(entry.records)) if moved else workdir.latest_records)
    if not moved and records.id != entry.records:
        raise UserError(f"the records of {run.name_of(entry)}, with its users' items, are gone")
    return Feedback.among(Catalogue.load(trained.folder), records)
