"""Matches a config against the trainings in its run's ledger."""

from pipeline.config import Config
from pipeline.config.settings import data_settings, explicit_settings, file_patterns, model_settings
from pipeline.runs import digests
from pipeline.runs.ledger import Entry
from pipeline.runs.run import Run


def entry_of(run: Run, config: Config) -> Entry:
    """Return the training that has the config's settings, preferring the served one.

    If none has them, return the run's current model.
    """
    asked = explicit_settings(config)
    if run.has_updates and has_served_settings(run, config):
        return run.model_entry()
    for entry in filter(None, [run.served_entry, *reversed(run.entries())]):
        alike = all(part(entry.asked) == part(asked) for part in (model_settings, data_settings))
        if alike and not entry.parent and run.folder.is_trained(entry.id):
            return entry
    return run.model_entry()


def has_served_settings(run: Run, config: Config) -> bool:
    """Return whether the config matches the served model.

    Its data settings must be those of the first training, and its model settings those of the first
    training or of the latest update.
    """
    lineage, asked = run.lineage(run.served_entry), explicit_settings(config)
    fitted = [model_settings(entry.asked) for entry in (lineage[0], lineage[-1])]
    return (
        data_settings(asked) == data_settings(lineage[0].asked) and model_settings(asked) in fitted
    )


def has_first_file_patterns(run: Run, config: Config) -> bool:
    """Return whether the config has the same file patterns as the first training."""
    first = file_patterns(run.lineage(run.served_entry)[0].asked)
    return not first["train"] or first == file_patterns(explicit_settings(config))


def has_no_new_files(run: Run, config: Config) -> bool:
    """Return whether the served model was built from all of the config's files that still exist."""
    lineage = run.lineage(run.served_entry)
    paths = digests.input_paths(explicit_settings(config), missing_ok=True)
    present = digests.identify(paths, run.folder.workdir)
    if not has_first_file_patterns(run, config):
        first = {(file.split, file.content) for file in lineage[0].inputs}
        return first == {(file.split, file.content) for file in present}
    known = {file.content for entry in lineage for file in entry.inputs}
    by_path = [file for entry in lineage for file in entry.inputs if not file.content]
    return not lineage[0].inputs or all(
        file.content in known or any(map(file.has_path_of, by_path)) for file in present
    )
