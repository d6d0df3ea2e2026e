"""Publish: write the model as a SavedModel, and make that the next version."""

import tempfile

from pipeline.evaluation.comparison import Comparison
from pipeline.lifecycle.plan import Plan
from pipeline.preprocess.side_tables import PreparedTables
from pipeline.runs import pointer
from pipeline.runtime import files
from pipeline.runtime.console import say, size
from pipeline.serving.tables import as_served
from pipeline.serving.writing import export_settings, write_export


def publish(plan: Plan, tables: PreparedTables | None) -> str:
    """Export the model, serve it as the next version, and return that version's folder."""
    run, staging = plan.run, files.temporary_path(plan.run.folder.exports)
    _report_quantization(plan)
    # TensorFlow writes to a local folder; for a bucket that is a temporary one.
    with tempfile.TemporaryDirectory() as scratch:
        local = staging if files.is_local(staging) else f"{scratch}/export"
        try:
            written = write_version(plan, local, tables)
            number = pointer.publish(run, plan.entry, export_settings(plan.config, tables), local)
        finally:
            files.remove(local)
    say("export", f"{run.folder.export(number)}, checked in a Session; tables {size(written)}")
    return files.absolute(run.folder.export(number))


def write_version(plan: Plan, folder: str, tables: PreparedTables | None) -> int:
    """Write the SavedModel to a local folder, and return its embeddings' size in bytes."""
    learned = [file.content for _, file in plan.run.learned(plan.entry) if file.content]
    return write_export(folder, plan.config, plan.entry, plan.trained, learned, tables)


def published_folder(plan: Plan, tables: PreparedTables | None) -> str | None:
    """Return the served version's folder, if it is this model with these export settings."""
    served, folder = plan.run.served, plan.run.folder
    if not (served and plan.is_served and served.export == export_settings(plan.config, tables)):
        return None
    return folder.export(served.number) if folder.is_exported(served.number) else None


def _report_quantization(plan: Plan) -> None:
    task, precision, records = plan.config.task, plan.config.export.precision, plan.records
    if precision == "float32" or not records:
        return
    for split in [s for s in records.held_out if not plan.trained.has_learned(records, s)][:1]:
        models = as_served(plan.trained.model, precision), plan.trained.model
        result = Comparison(task.monitor, *(task.predict(m, records, split) for m in models))
        change = result.candidate - result.reference
        say("export", f"{precision} moves {split} {task.monitor.name} by {change:+.5f}")
